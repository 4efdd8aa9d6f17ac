"""MONAI's `MetaTensor`. A batch holds its samples' metadata as MONAI's own loader leaves it.

The *attributes* of a MetaTensor are its `__dict__`: the metadata, the transforms that were applied,
and `_is_batch`. A *scan* is a MetaTensor that is no batch. All its rows, such as its channels, have
the same attributes.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from transferable import Handler, StructureError, leaves, ops, register_collection

from .releases import rows_since

Attributes = dict[str, Any]


@register_collection("monai.data.meta_tensor.MetaTensor")
@rows_since("monai", "1.4")
class MetaTensors(Handler[Any]):
    """Each operation works on the plain tensor, and then gives the result its rows' attributes."""

    def batch_size(self, obj: Any) -> int:
        return ops.batch_size(_plain(obj))

    def collate(self, obj: Any, others: Sequence[Any]) -> Any:
        rows = [_attributes_of(each) for each in (obj, *others)]
        if any(attributes["_is_batch"] for attributes in rows):
            raise StructureError(
                "a MetaTensor has metadata for one batch dimension, and cannot get a second. Join "
                "batches with concat, hold the scans in a Keep.LIST field, or call .as_tensor() "
                "to drop the metadata."
            )
        data = ops.collate(_plain(obj), list(map(_plain, others)))
        return _batch_with(obj, data, rows)

    def concat(self, obj: Any, others: Sequence[Any]) -> Any:
        data, scans = ops.concat(_plain(obj), list(map(_plain, others))), [obj, *others]
        if not all(each.ndim for each in scans):  # Scalars, such as losses, lose their metadata.
            return data
        if all(_is_same_scan(obj, each) for each in scans):
            return _with_attributes(obj, data, vars(obj))
        return _batch_with(
            obj, data, [attributes for each in scans for attributes in _attributes_by_row(each)]
        )

    def split(self, obj: Any, sizes: Sequence[int]) -> list[Any]:
        parts = ops.split(_plain(obj), sizes)
        if not obj.is_batch:
            return [_with_attributes(obj, data, vars(obj)) for data in parts]
        rows = iter(_attributes_by_row(obj))
        return [_batch_with(obj, data, [next(rows) for _ in range(len(data))]) for data in parts]

    def uncollate(self, obj: Any) -> list[Any]:
        samples = ops.uncollate(_plain(obj))
        rows = _attributes_by_row(obj) if obj.is_batch else [vars(obj)] * len(samples)
        return [_with_attributes(obj, *pair) for pair in zip(samples, rows, strict=True)]

    def take(self, obj: Any, indices: Tensor) -> Any:
        data = ops.take(_plain(obj), indices)
        if not obj.is_batch:
            return _with_attributes(obj, data, vars(obj))
        rows = _attributes_by_row(obj)
        return _batch_with(obj, data, [rows[at] for at in indices.tolist()])

    def put(self, obj: Any, indices: Tensor, other: Any) -> None:
        attributes = vars(obj)
        if obj.is_batch or not _is_same_scan(obj, other):
            rows = _attributes_by_row(obj)
            for index, each in zip(indices.tolist(), _attributes_by_row(other), strict=True):
                rows[index] = each
            attributes = vars(_batch_with(obj, _plain(obj), rows))
            odd = obj.meta.keys() ^ other.meta.keys()
            if odd and len(set(indices.tolist())) < len(obj):
                raise StructureError(
                    f"only the buffer or only the new rows have the metadata {sorted(odd)}. Give "
                    "them the same keys, or hold the scans in a Keep.LIST field."
                )
        ops.put(_plain(obj), indices, _plain(other))
        vars(obj).update(attributes)


def _plain(obj: Any) -> Any:
    return obj.as_subclass(Tensor) if isinstance(obj, Tensor) else obj


def _attributes_of(obj: Any) -> Attributes:
    if not hasattr(obj, "applied_operations"):
        raise StructureError(
            f"a MetaTensor cannot be joined with a {type(obj).__qualname__}, which has no metadata."
        )
    return dict(vars(obj))


class _Gap:
    """The filler that MONAI puts in a row for which a value of the metadata has no entry."""


def _check_rows_come_first(data: Tensor) -> None:
    """Raise if an `Axis` rule puts the rows of `data` along any dimension but the first.

    A handler is not told the axis. So this asks for the batch size of a probe whose first dimension
    alone is 1.
    """
    if ops.batch_size(torch.empty((1, *[0] * (data.ndim - 1)), device="meta")) != 1:
        raise StructureError("MONAI's metadata follows the first dimension. Give it Axis(0).")


def _attributes_by_row(obj: Any) -> list[Attributes]:
    """For each row of `obj`, the attributes that it would have as a scan."""
    from monai.data import decollate_batch
    from monai.utils import TraceKeys

    if not _attributes_of(obj)["_is_batch"] or not len(obj):
        return [vars(obj)] * len(obj)
    _check_rows_come_first(obj)
    empty = {key: x for key, x in obj.meta.items() if isinstance(x, dict | list) and not x}
    filled = {key: x for key, x in obj.meta.items() if key not in empty}
    metas = [
        {**each, **copy.deepcopy(empty)} for each in decollate_batch(filled, fill_value=_Gap())
    ]
    # The lengths differ after a reshape or a `torch.cat`, or if a key was set on the whole batch.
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
    """Whether neither is a batch, and both have the same file name and affine."""
    if any(_attributes_of(each)["_is_batch"] for each in (first, second)):
        return False
    names = [each.meta.get("filename_or_obj") for each in (first, second)]
    return bool(names[0] == names[1] and first.affine.equal(second.affine))


def _with_attributes(like: Any, data: Tensor, attributes: Attributes) -> Any:
    """`data` in the class of `like`. `attributes` are copied, since transforms change them."""
    new = data.as_subclass(type(like))
    vars(new).update({name: copy.copy(value) for name, value in attributes.items()})
    return new


def _batch_with(like: Any, data: Tensor, rows: list[Attributes]) -> Any:
    """`data` as a batch in the class of `like`, whose metadata is collated from that of `rows`."""
    from monai.data.utils import collate_meta_tensor

    _check_rows_come_first(data)
    if not rows:
        nothing = {"_meta": {}, "_applied_operations": [], "_is_batch": True}
        return _with_attributes(like, data, {**vars(like), **nothing})
    # MONAI collates the metadata, on stand-ins that have the samples' dimensions and no data.
    blank = data.new_empty((0,) * (data.ndim - 1), device="cpu")
    try:
        attributes = vars(
            collate_meta_tensor([_with_attributes(like, blank, each) for each in rows])
        )
    except (KeyError, RuntimeError, TypeError) as problem:
        raise StructureError(f"the samples' metadata cannot be collated: {problem}") from None
    new = data.as_subclass(type(like))
    vars(new).update(attributes)
    return new
