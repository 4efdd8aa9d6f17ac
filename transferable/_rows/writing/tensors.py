"""Whether one tensor can be written into another, and writing the rows that an index picks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, strided

from transferable._messages.errors import StructureError
from transferable._private_torch import is_view
from transferable._rows.indexing.index import INDEXABLE, Picks, indexable
from transferable._rows.joining.dtypes import tensor_like
from transferable._rows.joining.numbers import as_tensor
from transferable._rows.writing.overlap import Region
from transferable._tree.apply import leaves

OVERLAPS_ITSELF = "is expanded or unfolded, so that its elements share their memory. Copy it first"


def is_plain_write(target: Tensor, source: Any) -> bool:
    """Whether both are ordinary host tensors of one dtype, so that only the shape needs a check."""
    return (
        type(source) is type(target) is Tensor
        and source.layout is strided
        and (dtype := target.dtype) is source.dtype
        and dtype in INDEXABLE
        and target.is_cpu
        and source.is_cpu
        and not (target.requires_grad or source.requires_grad or target.is_inference())
        and target.is_contiguous()
        and source.is_contiguous()
    )


def prepared(source: Any, target: Tensor) -> Tensor:
    """`source` as a tensor that can be written into `target`."""
    tensor = as_tensor(source, like=target)
    if tensor.layout is not strided or tensor.is_nested or tensor.is_quantized:
        raise StructureError("a put needs dense tensors that are not quantized.")
    if problem := _why_not_writable(target, tensor):
        raise StructureError(f"this tensor cannot be written in place: it {problem}.")
    return tensor_like(target, tensor)


def _why_not_writable(target: Tensor, source: Tensor) -> str | None:
    if target.layout is not strided or target.is_quantized:
        return "is sparse or quantized"
    if not target.is_contiguous() and Region.of(target).overlaps_itself():
        return OVERLAPS_ITSELF
    if target.is_inference() and not torch.is_inference_mode_enabled():
        return "was made in inference mode"
    if (target.requires_grad or source.requires_grad) and torch.is_grad_enabled():
        check_detached(source, target)
        if target.is_leaf or is_view(target):
            return "requires grad, and is a leaf or a view"
    return None


def check_detached(source: object, target: object) -> None:
    def requires_grad(value: object) -> bool:
        return any(tensor.requires_grad for tensor in leaves(value))

    if torch.is_grad_enabled() and requires_grad(source) and not requires_grad(target):
        raise StructureError(
            "this requires grad, so the buffer would keep its autograd graph alive. Detach it."
        )


def wrong_shape(
    expected: Sequence[int], found: Sequence[int], dim: int, picks: Picks | None
) -> StructureError:
    advice = "collate with Pad(length=...) for a buffer of fixed length"
    if len(found) != len(expected):
        advice = "an int index takes one sample, and any other a batch"
    elif picks and len(picks.shape) == 1 and found[dim] != picks.count:
        advice = "give one sample for each row that the index picks"
    return StructureError(
        f"the picked rows have the shape {list(expected)}, but got {list(found)}. Nothing is "
        f"broadcast or padded: {advice}."
    )


def scatter(target: Tensor, source: Tensor, dim: int, picks: Picks) -> None:
    """Write the rows of `source` at `picks`. If a row is picked twice, the last source wins."""
    if len(picks.shape) > 1:
        source = source.flatten(dim, dim + len(picks.shape) - 1)
    indices = picks.on(target.device)
    if not picks.is_on_host:
        # To drop the repeats would wait for the device. Each gets the last one's values instead.
        ordered, order = indices.sort(stable=True)
        last = order[torch.searchsorted(ordered, indices, right=True) - 1]
        source = indexable(source).index_select(dim, last).view(source.dtype)
    elif (kept := picks.last_of_each()) is not None:
        indices, source = kept.of_tensor(indices, 0), kept.of_tensor(source, dim)
    if target.dtype not in INDEXABLE:
        target, source = indexable(target), indexable(source)
    picks.write(target, dim, indices, source)
