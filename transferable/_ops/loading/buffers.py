"""Many dense tensors as one flat buffer for each device and dtype.

Tensors that share their trailing shape form a group, which takes one `cat` to join and one
split to part. Stored pickles hold the layout, so its format cannot change.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, TypeAlias

import torch
from torch import Tensor

# (trailing shape, order, each tensor's rows, each tensor's index). The order is the permutation
# that makes the tensors contiguous: None if they are already, and () for 0-dim tensors.
Group: TypeAlias = tuple[tuple[int, ...], tuple[int, ...] | None, list[int], list[int]]
Layout: TypeAlias = list[list[Group]]


def is_dense(obj: Any) -> bool:
    return (
        type(obj) is Tensor
        and obj.layout is torch.strided
        and not (obj.is_nested or obj.is_quantized)
    )


def fuse(tensors: Sequence[Tensor]) -> tuple[list[Tensor], Layout]:
    kinds: dict[Any, dict[Any, tuple[list[Tensor], list[int], list[int]]]] = {}
    for index, tensor in enumerate(tensors):
        order = _memory_order(tensor)
        ordered = tensor if order is None else tensor.permute(order) if order else tensor.view(1)
        rows, *trailing = ordered.shape
        groups = kinds.setdefault((tensor.device, tensor.dtype), {})
        members, all_rows, indices = groups.setdefault((tuple(trailing), order), ([], [], []))
        members.append(ordered)
        all_rows.append(rows)
        indices.append(index)

    buffers, layout = [], []
    for (device, dtype), groups in kinds.items():
        described: list[Group] = [
            (shape, order, rows, at) for (shape, order), (_, rows, at) in groups.items()
        ]
        buffer = torch.empty(element_count(described), device=device, dtype=dtype)
        for block, (members, _, _) in zip(_blocks(buffer, described), groups.values(), strict=True):
            torch.cat(members, out=block)
        buffers.append(buffer)
        layout.append(described)
    return buffers, layout


def unfuse(buffers: Sequence[Tensor], layout: Layout) -> list[Tensor]:
    found: dict[int, Tensor] = {}
    for buffer, groups in zip(buffers, layout, strict=True):
        for block, (_, order, rows, indices) in zip(_blocks(buffer, groups), groups, strict=True):
            # Unlike ordinary views, each of these gets a version counter of its own, so that
            # changing one in place does not break backward through the others.
            pieces: Sequence[Tensor] = block.unsafe_split_with_sizes(rows)
            if order:
                undo = sorted(range(len(order)), key=order.__getitem__)
                pieces = [piece.permute(undo) for piece in pieces]
            elif order is not None:
                pieces = [piece.view(()) for piece in pieces]
            found.update(zip(indices, pieces, strict=True))
    return [found[index] for index in range(len(found))]


def element_count(groups: Sequence[Group]) -> int:
    return sum(sum(rows) * prod(trailing) for trailing, _, rows, _ in groups)


def _blocks(buffer: Tensor, groups: Sequence[Group]) -> list[Tensor]:
    shapes = [(sum(rows), *trailing) for trailing, _, rows, _ in groups]
    flat = buffer.unsafe_split_with_sizes([prod(shape) for shape in shapes])
    return [block.view(shape) for block, shape in zip(flat, shapes, strict=True)]


def _memory_order(tensor: Tensor) -> tuple[int, ...] | None:
    if tensor.is_contiguous():
        return None if tensor.ndim else ()
    strides = tensor.stride()
    if 0 in strides:
        return None
    return tuple(sorted(range(tensor.ndim), key=lambda dim: -strides[dim]))
