"""MONAI's `MetaTensor`. A batch holds its samples' metadata as MONAI's own loader leaves it."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from transferable import Handler, StructureError, leaves, ops, register_collection

from .releases import rows_since

# What a sample knows of itself: its attributes.
Notes = dict[str, Any]


@register_collection("monai.data.meta_tensor.MetaTensor")
@rows_since("monai", "1.4")
class MetaTensors(Handler[Any]):
    """One that is no batch has the same metadata for all its rows, such as a scan's channels."""

    def batch_size(self, obj: Any) -> int:
        return ops.batch_size(_plain(obj))

    def collate(self, obj: Any, others: Sequence[Any]) -> Any:
        rows = [_notes_of(each) for each in (obj, *others)]
        if any(notes["_is_batch"] for notes in rows):
            raise StructureError(
                "a MetaTensor has metadata for one batch dimension, and these are batches already. "
                "Use concat, or call .as_tensor() to drop the metadata."
            )
        data = ops.collate(_plain(obj), list(map(_plain, others)))
        return _batch(obj, data, rows)

    def concat(self, obj: Any, others: Sequence[Any]) -> Any:
        data, scans = ops.concat(_plain(obj), list(map(_plain, others))), [obj, *others]
        if not all(each.ndim for each in scans):  # A loss belongs to no one scan.
            return data
        if all(_is_same_scan(obj, each) for each in scans):
            return _with_notes(obj, data, vars(obj))
        return _batch(obj, data, [notes for each in scans for notes in _rows_of(each)])

    def split(self, obj: Any, sizes: Sequence[int]) -> list[Any]:
        parts = ops.split(_plain(obj), sizes)
        if not obj.is_batch:
            return [_with_notes(obj, data, vars(obj)) for data in parts]
        rows = iter(_rows_of(obj))
        return [_batch(obj, data, [next(rows) for _ in range(len(data))]) for data in parts]

    def uncollate(self, obj: Any) -> list[Any]:
        samples = ops.uncollate(_plain(obj))
        rows = _rows_of(obj) if obj.is_batch else [vars(obj)] * len(samples)
        return [_with_notes(obj, *pair) for pair in zip(samples, rows, strict=True)]

    def take(self, obj: Any, indices: Tensor) -> Any:
        data = ops.take(_plain(obj), indices)
        if not obj.is_batch:
            return _with_notes(obj, data, vars(obj))
        rows = _rows_of(obj)
        return _batch(obj, data, [rows[at] for at in indices.tolist()])

    def put(self, obj: Any, indices: Tensor, other: Any) -> None:
        notes = vars(obj)
        if obj.is_batch or not _is_same_scan(obj, other):
            rows = _rows_of(obj)
            for index, each in zip(indices.tolist(), _rows_of(other), strict=True):
                rows[index] = each
            notes = vars(_batch(obj, _plain(obj), rows))
            odd = obj.meta.keys() ^ other.meta.keys()
            if odd and len(set(indices.tolist())) < len(obj):
                raise StructureError(
                    f"only the buffer or only the new rows have the metadata {sorted(odd)}. Give "
                    "them the same keys, or hold the scans in a Keep.LIST field."
                )
        ops.put(_plain(obj), indices, _plain(other))
        vars(obj).update(notes)


def _plain(obj: Any) -> Any:
    return obj.as_subclass(Tensor) if isinstance(obj, Tensor) else obj


def _notes_of(obj: Any) -> Notes:
    if not hasattr(obj, "applied_operations"):
        raise StructureError(
            f"a MetaTensor cannot be joined with a {type(obj).__qualname__}, which has no metadata."
        )
    return dict(vars(obj))


class _Gap:
    """What MONAI is told to put where a value of the metadata is too short."""


def _check_axis(data: Tensor) -> None:
    if ops.batch_size(torch.empty((1, *[0] * (data.ndim - 1)), device="meta")) != 1:
        raise StructureError("MONAI's metadata follows the first dimension. Give it Axis(0).")


def _rows_of(obj: Any) -> list[Notes]:
    from monai.data import decollate_batch
    from monai.utils import TraceKeys

    if not _notes_of(obj)["_is_batch"] or not len(obj):
        return [vars(obj)] * len(obj)
    _check_axis(obj)
    empty = {key: x for key, x in obj.meta.items() if isinstance(x, dict | list) and not x}
    filled = {key: x for key, x in obj.meta.items() if key not in empty}
    metas = [
        {**each, **copy.deepcopy(empty)} for each in decollate_batch(filled, fill_value=_Gap())
    ]
    # A reshape or a `torch.cat` does that, and so does a key that was set on the whole batch.
    if {len(metas), len(obj.applied_operations)} != {len(obj)} or leaves(metas, on=_Gap):
        raise StructureError(
            f"this MetaTensor has {len(obj)} rows, and metadata of another length. Give each key "
            "one value for each row, or call .as_tensor() to drop the metadata."
        )
    histories: list[Any] = [
        [] if each == TraceKeys.NONE else each for each in obj.applied_operations
    ]
    return [
        {**vars(obj), "_meta": meta, "_applied_operations": history, "_is_batch": False}
        for meta, history in zip(metas, histories, strict=True)
    ]


def _is_same_scan(first: Any, second: Any) -> bool:
    if any(_notes_of(each)["_is_batch"] for each in (first, second)):
        return False
    names = [each.meta.get("filename_or_obj") for each in (first, second)]
    return bool(names[0] == names[1] and first.affine.equal(second.affine))


def _with_notes(like: Any, data: Tensor, notes: Notes) -> Any:
    """Transforms change the metadata in place, so each object has its own."""
    new = data.as_subclass(type(like))
    vars(new).update({name: copy.copy(value) for name, value in notes.items()})
    return new


def _batch(like: Any, data: Tensor, rows: list[Notes]) -> Any:
    from monai.data.utils import collate_meta_tensor

    _check_axis(data)
    if not rows:
        nothing = {"_meta": {}, "_applied_operations": [], "_is_batch": True}
        return _with_notes(like, data, {**vars(like), **nothing})
    # MONAI collates the metadata, on stand-ins that have the samples' dimensions and no data.
    blank = data.new_empty((0,) * (data.ndim - 1), device="cpu")
    try:
        notes = vars(collate_meta_tensor([_with_notes(like, blank, each) for each in rows]))
    except (KeyError, RuntimeError, TypeError) as problem:
        raise StructureError(f"the samples' metadata cannot be collated: {problem}") from None
    new = data.as_subclass(type(like))
    vars(new).update(notes)
    return new
