"""Many dense tensors as one flat buffer for each device and dtype.

To *fuse* tensors is to copy them into such buffers. A tensor's *trailing shape* is its shape
without the first dimension. Tensors that share it, such as `[3, 4]` and `[5, 4]`, form a *group*,
which takes one `cat` to join and one split to part. Each tensor is a *piece* of its group, and each
group fills one *block* of a buffer.

Stored pickles hold the groups, so all that a release wrote must stay readable.
"""

from collections import defaultdict
from collections.abc import Sequence
from math import prod
from typing import Any, TypeAlias

import torch
from torch import Tensor, strided

Dims: TypeAlias = tuple[int, ...]
# (trailing shape, permutation, each piece's rows, each piece's index among all the tensors).
# The permutation makes the tensors contiguous: it is None if they are so already, and () for 0-dim
# tensors. In a group that an older release stored, the tensors may be flattened, and then their
# shape is a fifth item.
Group: TypeAlias = tuple[Dims, Dims | None, list[int], list[int], *tuple[Dims, ...]]
# The groups of each buffer.
Grouping: TypeAlias = list[list[Group]]

# In a group that an older release stored, the index of a piece that is only padding.
_GAP = -1
# Typed as Any, since torch's stub wrongly says that this function returns None.
_split_into_copies: Any = torch.split_with_sizes_copy


def is_dense(obj: Any) -> bool:
    """Whether `obj` can be fused: a plain `Tensor`, and not sparse, nested or quantized."""
    return type(obj) is Tensor and obj.layout is strided and not (obj.is_nested or obj.is_quantized)


def fuse(tensors: Sequence[Tensor]) -> tuple[list[Tensor], Grouping]:
    """The buffers with copies of `tensors`, and the grouping that `unfuse` needs to part them."""
    # Tensors are sorted by their whole shape first, since slicing each one's shape would be slow.
    pieces, alike = list(tensors), defaultdict[Any, list[int]](list)
    for index, tensor in enumerate(tensors):
        shape, permutation = tensor.shape, None
        if not (shape and tensor.is_contiguous()):
            permutation = _contiguous_permutation(tensor)
            if permutation is not None:
                # A 0-dim tensor has the permutation (), and becomes one row.
                pieces[index] = tensor.permute(permutation) if permutation else tensor.view(1)
                shape = pieces[index].shape
        alike[tensor.is_cpu or tensor.device, tensor.dtype, shape, permutation].append(index)

    # {(device, dtype): {(trailing shape, permutation): (rows, indices)}}
    by_buffer: dict[Any, dict[Any, tuple[list[int], list[int]]]] = {}
    for (_, dtype, shape, permutation), members in alike.items():
        by_group = by_buffer.setdefault((pieces[members[0]].device, dtype), {})
        rows, indices = by_group.setdefault((tuple(shape)[1:], permutation), ([], []))
        rows += [shape[0]] * len(members)
        indices += members

    buffers, grouping = [], []
    for (device, dtype), by_group in by_buffer.items():
        groups: list[Group] = [
            (trailing, permutation, rows, indices)
            for (trailing, permutation), (rows, indices) in by_group.items()
        ]
        buffer = torch.empty(element_count(groups), device=device, dtype=dtype)
        for block, (_, indices) in zip(_blocks(buffer, groups), by_group.values(), strict=True):
            torch.cat([pieces[index] for index in indices], out=block)
        buffers.append(buffer)
        grouping.append(groups)
    return buffers, grouping


def unfuse(buffers: Sequence[Tensor], grouping: Grouping) -> list[Tensor]:
    """The tensors that `fuse` was given, in their order, each with memory of its own."""
    found: dict[int, Tensor] = {}
    for buffer, groups in zip(buffers, grouping, strict=True):
        for block, group in zip(_blocks(buffer, groups), groups, strict=True):
            _, permutation, rows, indices, *flattened = group
            if permutation is None and not flattened:
                found.update(zip(indices, _split_into_copies(block, rows), strict=True))
            else:
                found.update(_reshaped_pieces(block, group))
    found.pop(_GAP, None)
    return list(map(found.__getitem__, range(len(found))))


def _reshaped_pieces(block: Tensor, group: Group) -> dict[int, Tensor]:
    """The tensors, by index, of a group whose pieces were permuted, flattened or 0-dim."""
    _, permutation, rows, indices, *flattened = group
    inverse = sorted(range(len(permutation)), key=permutation.__getitem__) if permutation else None
    tensors = {}
    for index, piece in zip(indices, block.split_with_sizes(rows), strict=True):
        if index == _GAP:
            continue
        if flattened:
            piece = piece.view(flattened[0])
        elif not permutation:
            piece = piece.view(())
        tensors[index] = (piece.permute(inverse) if inverse else piece).clone()
    return tensors


def unfuse_to(
    buffers: list[Tensor], grouping: Grouping, devices: list[torch.device]
) -> list[Tensor]:
    """Like `unfuse`, with tensor `i` on `devices[i]`.

    A device is sent only its own tensors, in one transfer for each dtype.
    """
    tensors = unfuse(buffers, grouping)
    bound_for = defaultdict[torch.device, list[int]](list)
    for index, (tensor, device) in enumerate(zip(tensors, devices, strict=True)):
        if tensor.device != device:
            bound_for[device].append(index)
    for device, indices in bound_for.items():
        outgoing, their_grouping = fuse([tensors[index] for index in indices])
        arrived = unfuse([buffer.to(device) for buffer in outgoing], their_grouping)
        for index, tensor in zip(indices, arrived, strict=True):
            tensors[index] = tensor
    return tensors


def element_count(groups: Sequence[Group]) -> int:
    return sum(sum(rows) * prod(trailing) for trailing, _, rows, *_ in groups)


def _blocks(buffer: Tensor, groups: Sequence[Group]) -> list[Tensor]:
    """A view of `buffer` for each group, of shape `(all the group's rows, *trailing shape)`."""
    shapes = [(sum(rows), *trailing) for trailing, _, rows, *_ in groups]
    flat = buffer.split_with_sizes([prod(shape) for shape in shapes])
    return [block.view(shape) for block, shape in zip(flat, shapes, strict=True)]


def _contiguous_permutation(tensor: Tensor) -> Dims | None:
    """The dimensions from the greatest stride to the least: (0, 2, 3, 1) for channels-last.

    An expanded tensor has no such order, and gives None.
    """
    strides = tensor.stride()
    if 0 in strides:
        return None
    return tuple(sorted(range(tensor.ndim), key=lambda dim: -strides[dim]))
