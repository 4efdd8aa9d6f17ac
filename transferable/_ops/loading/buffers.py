"""Many dense tensors as one flat buffer for each device and dtype.

Tensors that share their trailing shape form a group, which takes one `cat` to join and one
split to part. Gaps of zeros between them keep each one aligned, as CUDA's kernels demand.
Stored pickles hold the layout, so every layout that a release wrote must stay readable.
"""

from collections.abc import Sequence
from math import gcd, prod
from typing import Any, TypeAlias

import torch
from torch import Tensor

Shape: TypeAlias = tuple[int, ...]
# (trailing shape, order, each piece's rows, each piece's index), and last, if its tensors are
# flattened, their shape. The order is the permutation that makes the tensors contiguous: None if
# they are already, and () for 0-dim tensors.
Group: TypeAlias = tuple[Shape, Shape | None, list[int], list[int], *tuple[Shape, ...]]
Layout: TypeAlias = list[list[Group]]

_ALIGNMENT = 16
# The index of every gap.
_GAP = -1
# A gap is whole rows. Where it would have more elements than this, the tensor is flattened.
_WIDEST_GAP = 64


def is_dense(obj: Any) -> bool:
    return (
        type(obj) is Tensor
        and obj.layout is torch.strided
        and not (obj.is_nested or obj.is_quantized)
    )


class _Members:
    """One group, while it is filled."""

    def __init__(self, like: Tensor, trailing: Shape) -> None:
        self.pieces, self.rows, self.indices = list[Tensor](), list[int](), list[int]()
        self.trailing, self.width = trailing, prod(trailing)
        # In elements. A cast can narrow an inexact one to a single byte.
        is_inexact = like.is_floating_point() or like.is_complex()
        multiple = _ALIGNMENT if is_inexact else _ALIGNMENT // like.element_size()
        self.row_multiple = multiple // gcd(multiple, self.width)
        self._gaps: dict[int, Tensor] = {}

    def add(self, piece: Tensor, rows: int, index: int) -> None:
        self.pieces.append(piece)
        self.rows.append(rows)
        self.indices.append(index)
        if gap := -rows % self.row_multiple:
            if gap not in self._gaps:
                self._gaps[gap] = piece.new_zeros((gap, *self.trailing))
            self.pieces.append(self._gaps[gap])
            self.rows.append(gap)
            self.indices.append(_GAP)

    def trim(self) -> None:
        if self.indices[-1] == _GAP:
            del self.pieces[-1], self.rows[-1], self.indices[-1]


def fuse(tensors: Sequence[Tensor]) -> tuple[list[Tensor], Layout]:
    # By device and dtype, and then by trailing shape, order and the shape of what is flattened.
    kinds: dict[Any, dict[Any, _Members]] = {}
    # By device, dtype, shape and order: a tensor's group, its rows, and whether it is flattened.
    homes: dict[Any, tuple[_Members, int, bool]] = {}
    for index, tensor in enumerate(tensors):
        order = _memory_order(tensor)
        ordered = tensor.permute(order) if order else tensor
        key = (tensor.device, tensor.dtype, ordered.shape, order)
        if key not in homes:
            homes[key] = _home(kinds.setdefault(key[:2], {}), ordered, order)
        members, rows, is_flattened = homes[key]
        members.add(ordered.reshape(-1) if is_flattened else ordered, rows, index)

    buffers, layout = [], []
    for (device, dtype), groups in kinds.items():
        next(reversed(groups.values())).trim()
        described: list[Any] = [
            (members.trailing, key[1], members.rows, members.indices, *key[2:])
            for key, members in groups.items()
        ]
        buffer = torch.empty(element_count(described), device=device, dtype=dtype)
        for block, members in zip(_blocks(buffer, described), groups.values(), strict=True):
            torch.cat(members.pieces, out=block)
        buffers.append(buffer)
        layout.append(described)
    return buffers, layout


def _home(
    groups: dict[Any, _Members], tensor: Tensor, order: Shape | None
) -> tuple[_Members, int, bool]:
    shape = tuple(tensor.shape)
    members = _Members(tensor, shape[1:])
    if shape and -shape[0] % members.row_multiple * members.width <= _WIDEST_GAP:
        return groups.setdefault((shape[1:], order), members), shape[0], False
    return groups.setdefault(((), order, shape), _Members(tensor, ())), prod(shape), True


def unfuse(buffers: Sequence[Tensor], layout: Layout) -> list[Tensor]:
    found: dict[int, Tensor] = {}
    for buffer, groups in zip(buffers, layout, strict=True):
        for block, group in zip(_blocks(buffer, groups), groups, strict=True):
            _, order, rows, indices, *flattened = group
            # Unlike ordinary views, each of these gets a version counter of its own, so that
            # changing one in place does not break backward through the others.
            pieces = dict(zip(indices, block.unsafe_split_with_sizes(rows), strict=True))
            pieces.pop(_GAP, None)
            if flattened or order == ():
                shape = flattened[0] if flattened else ()
                pieces = {index: piece.view(shape) for index, piece in pieces.items()}
            if order:
                undo = sorted(range(len(order)), key=order.__getitem__)
                pieces = {index: piece.permute(undo) for index, piece in pieces.items()}
            found.update(pieces)
    return [found[index] for index in range(len(found))]


def unfuse_to(buffers: list[Tensor], layout: Layout, devices: list[torch.device]) -> list[Tensor]:
    """Each tensor on its device, at the cost of one copy for each buffer and device."""
    on = {
        device: unfuse([buffer.to(device) for buffer in buffers], layout) for device in set(devices)
    }
    return [on[device][index] for index, device in enumerate(devices)]


def element_count(groups: Sequence[Group]) -> int:
    return sum(sum(group[2]) * prod(group[0]) for group in groups)


def _blocks(buffer: Tensor, groups: Sequence[Group]) -> list[Tensor]:
    shapes = [(sum(group[2]), *group[0]) for group in groups]
    flat = buffer.unsafe_split_with_sizes([prod(shape) for shape in shapes])
    return [block.view(shape) for block, shape in zip(flat, shapes, strict=True)]


def _memory_order(tensor: Tensor) -> Shape | None:
    if tensor.is_contiguous():
        return None if tensor.ndim else ()
    strides = tensor.stride()
    if 0 in strides:
        return None
    return tuple(sorted(range(tensor.ndim), key=lambda dim: -strides[dim]))
