"""pandas' series, frames, indexes and arrays. Their rows go by position, and keep their labels."""

from collections.abc import Sequence
from typing import Any, NoReturn

from torch import Tensor

from transferable import Handler, StructureError, forms, register_collection

from .releases import rows_since


@rows_since("pandas", "2.2")
class _ByPosition(Handler[Any]):
    def form(self, cls: type) -> forms.Form:
        return forms.LEAF  # Else an error would advise register_attributes for a frame.

    def batch_size(self, obj: Any) -> int:
        return len(obj)

    def take(self, obj: Any, indices: Tensor) -> Any:
        return obj.take(indices.cpu().numpy())

    def uncollate(self, obj: Any) -> list[Any]:
        """A frame's row is a dict, since a series would give all its values one dtype."""
        if obj.ndim == 2 and (obj.columns.empty or not obj.columns.is_unique):
            raise StructureError("this frame's rows make no dicts. Give it distinct columns.")
        return list(obj.to_dict("records") if obj.ndim == 2 else obj.tolist())

    def put(self, obj: Any, indices: Tensor, other: Any) -> NoReturn:
        raise StructureError("a put does not write into pandas. Give the buffer arrays or lists.")


@register_collection("pandas.Series")
@register_collection("pandas.DataFrame")
class Frames(_ByPosition):
    def concat(self, obj: Any, others: Sequence[Any]) -> Any:
        if any(
            type(each) is not type(obj) or _column_names(each) != _column_names(obj)
            for each in others
        ):
            raise StructureError("the parts differ in their class or their columns. Align them.")
        return _joined([obj, *others])


@register_collection("pandas.api.extensions.ExtensionArray")
class Arrays(_ByPosition):
    """A `Categorical`, or another of the arrays that a column's `.values` or `.array` gives."""

    def concat(self, obj: Any, others: Sequence[Any]) -> Any:
        import pandas as pd

        if not all(isinstance(each, pd.api.extensions.ExtensionArray) for each in others):
            raise StructureError("only some of the parts are pandas' arrays. Call pd.array on all.")
        return _joined_series([obj, *others]).array


@register_collection("pandas.Index")
class Indexes(_ByPosition):
    def concat(self, obj: Any, others: Sequence[Any]) -> Any:
        """Join level by level, since `Index.append` would cast objects to one dtype."""
        import pandas as pd

        if any(getattr(each, "nlevels", None) != obj.nlevels for each in others):
            raise StructureError("the parts differ in their class or their levels. Align them.")
        levels = [
            _joined_series([each.get_level_values(level) for each in (obj, *others)])
            for level in range(obj.nlevels)
        ]
        if isinstance(obj, pd.MultiIndex):
            return pd.MultiIndex.from_arrays(levels)
        return pd.Index(levels[0], dtype=levels[0].dtype)


def _joined_series(columns: Sequence[Any]) -> Any:
    """One series with the values of some arrays or indexes."""
    import pandas as pd

    return _joined([pd.Series(each, dtype=each.dtype, copy=False) for each in columns])


def _joined(parts: Sequence[Any]) -> Any:
    """Series or frames end to end, unless that changes a value."""
    import pandas as pd

    joined, start = pd.concat(parts), 0
    for part in parts:
        if _has_changed_values(part, joined.iloc[start : start + len(part)]):
            raise StructureError(
                "one dtype cannot hold all these values. Call .astype(object) on the parts."
            )
        start += len(part)
    return joined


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
