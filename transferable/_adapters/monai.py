"""MONAI's `MetaTensor`. A batch holds its samples' metadata as MONAI's own loader leaves it."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from transferable import Handler, StructureError, ops, register_collection

# What a sample knows of itself: its attributes.
Notes = dict[str, Any]


@register_collection("monai.data.meta_tensor.MetaTensor")
class MetaTensors(Handler[Any]):
    """One that is no batch has the same metadata for all its rows, such as a scan's channels."""

    def collate(self, obj: Any, others: Sequence[Any]) -> Any:
        data = ops.collate(_plain(obj), list(map(_plain, others)))
        return _batch(obj, data, [_notes_of(each) for each in (obj, *others)])

    def concat(self, obj: Any, others: Sequence[Any]) -> Any:
        data = ops.concat(_plain(obj), list(map(_plain, others)))
        rows = [notes for each in (obj, *others) for notes in _rows_of(each)]
        is_one_scan = all(not each.is_batch and _are_one_scan(obj, each) for each in (obj, *others))
        return _sample(obj, data, vars(obj)) if is_one_scan else _batch(obj, data, rows)

    def split(self, obj: Any, sizes: Sequence[int]) -> list[Any]:
        rows = iter(_rows_of(obj))
        return [
            _part(obj, data, [next(rows) for _ in range(size)])
            for data, size in zip(ops.split(_plain(obj), sizes), sizes, strict=True)
        ]

    def uncollate(self, obj: Any) -> list[Any]:
        pairs = zip(ops.uncollate(_plain(obj)), _rows_of(obj), strict=False)
        return [_sample(obj, data, notes) for data, notes in pairs]

    def take(self, obj: Any, indices: Tensor) -> Any:
        rows = _rows_of(obj)
        return _part(obj, ops.take(_plain(obj), indices), [rows[at] for at in indices.tolist()])

    def put(self, obj: Any, indices: Tensor, other: Any) -> None:
        rows = _rows_of(obj)
        for index, notes in zip(indices.tolist(), _rows_of(other), strict=True):
            rows[index] = notes
        new = _batch(obj, _plain(obj), rows)
        ops.put(_plain(obj), indices, _plain(other))
        vars(obj).update(vars(new))


def _plain(obj: Any) -> Any:
    return obj.as_subclass(Tensor) if isinstance(obj, Tensor) else obj


def _notes_of(obj: Any) -> Notes:
    if not hasattr(obj, "applied_operations"):
        raise StructureError(
            f"a MetaTensor cannot be joined with a {type(obj).__qualname__}, which has no metadata."
        )
    return dict(vars(obj))


def _rows_of(obj: Any) -> list[Notes]:
    from monai.data import decollate_batch
    from monai.utils import TraceKeys

    notes = _notes_of(obj)
    if not obj.is_batch or not len(obj):
        return [notes] * len(obj)
    metas, histories = decollate_batch(obj.meta, detach=True), obj.applied_operations
    if not len(metas) == len(histories) == len(obj):
        raise StructureError(
            f"this MetaTensor has {len(obj)} rows, but metadata for {len(metas)} and histories for "
            f"{len(histories)}. Call .as_tensor() to drop them."
        )
    return [
        {
            **notes,
            "_meta": meta,
            "_applied_operations": [] if history == TraceKeys.NONE else history,
        }
        for meta, history in zip(metas, histories, strict=True)
    ]


def _are_one_scan(first: Any, second: Any) -> bool:
    names = [each.meta.get("filename_or_obj") for each in (first, second)]
    return bool(names[0] == names[1] and first.affine.equal(second.affine))


def _sample(like: Any, data: Tensor, notes: Notes) -> Any:
    """Transforms change the metadata in place, so each object has its own."""
    new = data.as_subclass(type(like))
    vars(new).update({name: copy.copy(value) for name, value in notes.items()}, _is_batch=False)
    return new


def _part(obj: Any, data: Tensor, rows: list[Notes]) -> Any:
    return _batch(obj, data, rows) if obj.is_batch else _sample(obj, data, vars(obj))


def _batch(like: Any, data: Tensor, rows: list[Notes]) -> Any:
    from monai.data import list_data_collate

    if not rows:
        new = _sample(like, data, {**vars(like), "_meta": {}, "_applied_operations": []})
        new.is_batch = True
        return new
    # MONAI collates the metadata, on stand-ins that have the samples' dimensions and no data.
    blank = data.new_empty((0,) * (data.ndim - 1), device="cpu")
    try:
        notes = vars(list_data_collate([_sample(like, blank, each) for each in rows]))
    except (RuntimeError, TypeError) as problem:
        raise StructureError(f"the samples' metadata cannot be collated: {problem}") from None
    new = data.as_subclass(type(like))
    vars(new).update(notes)
    return new
