"""pandas' series and frames. Their rows go by position, and keep their labels."""

from collections.abc import Sequence
from typing import Any, NoReturn

from torch import Tensor

from transferable import Handler, StructureError, register_collection

from .releases import rows_since


@register_collection("pandas.Series")
@register_collection("pandas.DataFrame")
@rows_since("pandas", "2.2")
class Frames(Handler[Any]):
    def batch_size(self, obj: Any) -> int:
        return len(obj)

    def take(self, obj: Any, indices: Tensor) -> Any:
        return obj.take(indices.cpu().numpy())

    def uncollate(self, obj: Any) -> list[Any]:
        """A frame's row is a dict, since a series would give all its values one dtype."""
        if obj.ndim == 2 and (obj.columns.empty or not obj.columns.is_unique):
            raise StructureError("this frame's rows make no dicts. Give it distinct columns.")
        return list(obj.to_dict("records") if obj.ndim == 2 else obj)

    def concat(self, obj: Any, others: Sequence[Any]) -> Any:
        import pandas as pd

        if any(
            type(each) is not type(obj) or _column_names(each) != _column_names(obj)
            for each in others
        ):
            raise StructureError("the parts differ in their class or their columns. Align them.")
        joined, start = pd.concat([obj, *others]), 0
        for part in (obj, *others):
            if _has_changed_values(part, joined.iloc[start : start + len(part)]):
                raise StructureError("one dtype cannot hold all these values. Cast them first.")
            start += len(part)
        return joined

    def put(self, obj: Any, indices: Tensor, other: Any) -> NoReturn:
        raise StructureError("a put does not write into pandas. Give the buffer arrays or lists.")


def _column_names(obj: Any) -> set[Any]:
    return set(getattr(obj, "columns", ()))


def _has_changed_values(old: Any, new: Any) -> bool:
    """Whether a join changed a value of `old`, as when it casts large integers to floats."""
    if old.ndim == 2:
        new = new if new.columns.equals(old.columns) else new[old.columns]
        return any(
            _has_changed_values(old.iloc[:, at], new.iloc[:, at]) for at in range(old.shape[1])
        )
    return bool(old.dtype != new.dtype and old.dropna().tolist() != new.dropna().tolist())
