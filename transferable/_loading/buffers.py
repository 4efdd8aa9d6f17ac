"""Many dense tensors as one flat buffer for each device and dtype.

Tensors that share their trailing shape form a group, which takes one `cat` to join and one
split to part. Stored pickles hold the groups, so all that a release wrote must stay readable.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, TypeAlias

import torch
from torch import Tensor, strided

Dims: TypeAlias = tuple[int, ...]
# (trailing shape, order, each piece's rows, each piece's index). The order is the permutation that
# makes the tensors contiguous: None if they are already, and () for 0-dim tensors. In a stored
# group the tensors may be flattened, and then their shape comes last.
Group: TypeAlias = tuple[Dims, Dims | None, list[int], list[int], *tuple[Dims, ...]]
# The groups of each buffer.
Grouping: TypeAlias = list[list[Group]]
# A group while it is filled: its tensors, and the rows and the index of each.
_Members: TypeAlias = tuple[list[Tensor], list[int], list[int]]

# In a stored group, the index of a piece that is only padding.
_GAP = -1
# torch's stub says that it returns None.
_split_into_copies: Any = torch.split_with_sizes_copy


def is_dense(obj: Any) -> bool:
    return type(obj) is Tensor and obj.layout is strided and not (obj.is_nested or obj.is_quantized)


def fuse(tensors: Sequence[Tensor]) -> tuple[list[Tensor], Grouping]:
    # By device and dtype, and then by trailing shape and order.
    kinds: dict[Any, dict[Any, _Members]] = {}
    # A tensor's group and rows by its whole shape, since slicing each shape would be slow.
    known: dict[Any, tuple[list[Tensor], list[int], list[int], int]] = {}
    for index, tensor in enumerate(tensors):
        shape, order = tensor.shape, None
        if not (shape and tensor.is_contiguous()):
            order = _memory_order(tensor)
            if order is not None:
                tensor = tensor.permute(order) if order else tensor.view(1)
                shape = tensor.shape
        key = (tensor.is_cpu or tensor.device, tensor.dtype, shape, order)
        if (home := known.get(key)) is None:
            groups = kinds.setdefault((tensor.device, tensor.dtype), {})
            members = groups.setdefault((tuple(shape)[1:], order), ([], [], []))
            home = known[key] = (*members, shape[0])
        pieces, rows, indices, count = home
        pieces.append(tensor)
        rows.append(count)
        indices.append(index)

    buffers, grouping = [], []
    for (device, dtype), groups in kinds.items():
        described: list[Group] = [
            (trailing, order, rows, indices)
            for (trailing, order), (_, rows, indices) in groups.items()
        ]
        buffer = torch.empty(element_count(described), device=device, dtype=dtype)
        for block, (pieces, _, _) in zip(_blocks(buffer, described), groups.values(), strict=True):
            torch.cat(pieces, out=block)
        buffers.append(buffer)
        grouping.append(described)
    return buffers, grouping


def unfuse(buffers: Sequence[Tensor], grouping: Grouping) -> list[Tensor]:
    """The tensors again, each with memory of its own."""
    found: dict[int, Tensor] = {}
    for buffer, groups in zip(buffers, grouping, strict=True):
        for block, group in zip(_blocks(buffer, groups), groups, strict=True):
            _, order, rows, indices, *flattened = group
            if order is None and not flattened:
                found.update(zip(indices, _split_into_copies(block, rows), strict=True))
                continue
            undo = sorted(range(len(order)), key=order.__getitem__) if order else None
            for index, piece in zip(indices, block.split_with_sizes(rows), strict=True):
                if index != _GAP:
                    if flattened or not order:
                        piece = piece.view(flattened[0] if flattened else ())
                    found[index] = (piece.permute(undo) if undo else piece).clone()
    found.pop(_GAP, None)
    return [found[index] for index in range(len(found))]


def unfuse_to(
    buffers: list[Tensor], grouping: Grouping, devices: list[torch.device]
) -> list[Tensor]:
    """Each tensor on its device, at the cost of one transfer for each buffer and device."""
    on = {
        device: unfuse([buffer.to(device) for buffer in buffers], grouping)
        for device in set(devices)
    }
    return [on[device][index] for index, device in enumerate(devices)]


def element_count(groups: Sequence[Group]) -> int:
    return sum(sum(rows) * prod(trailing) for trailing, _, rows, *_ in groups)


def _blocks(buffer: Tensor, groups: Sequence[Group]) -> list[Tensor]:
    shapes = [(sum(rows), *trailing) for trailing, _, rows, *_ in groups]
    flat = buffer.split_with_sizes([prod(shape) for shape in shapes])
    return [block.view(shape) for block, shape in zip(flat, shapes, strict=True)]


def _memory_order(tensor: Tensor) -> Dims | None:
    strides = tensor.stride()
    if 0 in strides:
        return None
    return tuple(sorted(range(tensor.ndim), key=lambda dim: -strides[dim]))
