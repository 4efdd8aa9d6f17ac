"""Indices and masks over several batch dimensions, with torch's meaning.

A "cell" is one sample of such a batch. Cells are numbered as if the dimensions were flattened.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._devices.accelerator import HOST
from transferable._dispatch.leaf_kind import LeafKind
from transferable._rows.indexing.index import (
    INDEXABLE,
    Index,
    Picks,
    Shape,
    along,
    as_index,
    checkable,
    indexable,
    picks_for,
    sent,
)

# An index for one dimension. Nothing in it is negative, and a slice has all its three parts.
_Part: TypeAlias = int | slice | Tensor


class Grid(Picks):
    """Picks from the first dimensions of a batch, of `batch_shape`. Its indices number cells."""

    def __init__(self, parts: Sequence[_Part], batch_shape: Shape) -> None:
        self.batch_shape, self.ndim = batch_shape, len(batch_shape)
        self.is_basic = all(type(part) in (int, slice) for part in parts)
        self._parts = tuple(parts)
        cells = _cells(parts, batch_shape)
        super().__init__(cells.reshape(-1), prod(batch_shape))
        self.shape = tuple(cells.shape)
        self._coordinates: dict[torch.device, tuple[Tensor, ...]] = {}

    def of_tensor(self, tensor: Tensor, dim: int) -> Tensor:
        if self.ndim == 1:
            return torch.unflatten(Picks.of_tensor(self, tensor, dim), dim, self.shape)
        if self.is_basic:
            return tensor[along(dim, *self._parts)]
        if (device := tensor.device) not in self._coordinates:
            self._coordinates[device] = self._unravelled(self.on(device).view(self.shape))
        at = along(dim, *self._coordinates[device])
        return tensor[at] if tensor.dtype in INDEXABLE else indexable(tensor)[at].view(tensor.dtype)

    def view_of(self, tensor: Tensor, dim: int) -> Tensor | None:
        return self.of_tensor(tensor, dim) if self.is_basic else None

    def write(self, target: Tensor, dim: int, indices: Tensor, source: Tensor) -> None:
        target[along(dim, *self._unravelled(indices))] = source

    def index_for(self, kind: LeafKind) -> tuple[Any, ...]:
        if self.is_basic:
            return self._parts
        return tuple(map(kind.from_tensor, self._unravelled(self.on(HOST).view(self.shape))))

    def origins(self) -> list[int | None]:
        """For each dimension of `shape`, the batch dimension that it continues, if there is one."""
        sliced = [dim for dim, part in enumerate(self._parts) if isinstance(part, slice)]
        indexed = [dim for dim, part in enumerate(self._parts) if isinstance(part, Tensor)]
        picked: list[int | None] = [None] * (len(self.shape) - len(sliced))
        if len(indexed) == 1:
            picked[-1] = indexed[0]
        at = _place_of_tensors(self._parts)
        return [*sliced[:at], *picked, *sliced[at:]]

    def _unravelled(self, cells: Tensor) -> tuple[Tensor, ...]:
        """The coordinates of some cells, as one tensor for each batch dimension."""
        coordinates = []
        for size in self.batch_shape[:0:-1]:
            coordinates.append(cells % max(size, 1))
            cells = cells // max(size, 1)
        return cells, *coordinates[::-1]


def picks_in(index: Index, shape_of: Callable[[int], Shape]) -> Picks:
    """The picks for any index. `shape_of(ndim)` is the batch's size in that many dimensions."""
    given = index if type(index) is tuple and index else (index,)
    entries = [
        each if isinstance(each, (int, slice, range)) else checkable(as_index(each))
        for each in given
    ]
    ranks = [each.ndim if _is_mask(each) else 1 for each in entries]  # type: ignore[union-attr]
    if len(entries) == 1 and getattr(entries[0], "ndim", 1) <= 1:
        return picks_for(entries[0], shape_of(1)[0])
    shape = shape_of(sum(ranks))
    parts: list[_Part] = []
    for entry, rank in zip(entries, ranks, strict=True):
        parts += _parts_for(entry, shape[len(parts) : len(parts) + rank], prod(shape))
    return Grid(parts, shape)


class Choice:
    """A mask over the first dimensions of two batches. Where it is true, the first is picked."""

    def __init__(self, mask: Tensor) -> None:
        self.mask, self.shape = mask, tuple(mask.shape)
        self._views: dict[tuple[torch.device, int], Tensor] = {}
        self._picks: Picks | None = None

    def mask_for(self, device: torch.device, dims: int) -> Tensor:
        """The mask, shaped for a tensor that has `dims` dimensions from that of its rows on."""
        if (view := self._views.get((device, dims))) is None:
            if dims > self.mask.ndim:
                view = self.mask_for(device, dims - 1).unsqueeze(-1)
            else:
                view = sent(self.mask, device)
            self._views[device, dims] = view
        return view

    def picks(self) -> Picks:
        """The picked rows among those of both batches, flattened and joined."""
        if self._picks is None:
            flat, size = self.mask.reshape(-1), self.mask.numel()
            self._picks = Picks(torch.arange(size, device=flat.device) + ~flat * size, 2 * size)
        return self._picks


def _is_mask(entry: object) -> bool:
    return isinstance(entry, Tensor) and entry.dtype is torch.bool and entry.ndim > 0


def _parts_for(entry: Any, sizes: Shape, total: int) -> Sequence[_Part]:
    """One entry of a tuple index, checked against the `sizes` of the dimensions that it spans."""
    if _is_mask(entry):
        if entry.shape != sizes:
            raise IndexError(
                f"a mask of {list(entry.shape)} does not fit a batch of {list(sizes)}."
            )
        return entry.nonzero().unbind(1)  # type: ignore[no-any-return]
    if isinstance(entry, slice):
        start, stop, step = entry.indices(sizes[0])
        if step < 0:
            raise IndexError("in a tuple, the step of a slice must be positive, as in torch.")
        return [slice(start, max(start, stop), step)]
    is_deep = getattr(entry, "ndim", 0) > 1
    picks = picks_for(entry.reshape(-1) if is_deep else entry, sizes[0])
    if not picks.shape:
        return [picks.positions()[0]]
    indices = picks.indices()
    # An index that is not checked yet must not spill over into the next row. This makes its cell
    # out of range too, for the device to refuse.
    if not picks.is_on_host or is_dynamo_compiling():
        indices = indices.masked_fill((indices < 0) | (indices >= sizes[0]), total)
    return [indices.view(entry.shape) if is_deep else indices]


def _cells(parts: Sequence[_Part], shape: Shape) -> Tensor:
    """The numbers of the picked cells, in the shape that torch's indexing would give them."""
    tensors = [part for part in parts if isinstance(part, Tensor)]
    if len(parts) == 1:
        return tensors[0]
    device = next((each.device for each in tensors if not each.is_cpu), HOST)
    picked = torch.zeros((), dtype=torch.long, device=device)
    spans: list[Tensor] = []
    for dim, part in enumerate(parts):
        stride = prod(shape[dim + 1 :])
        if isinstance(part, slice):
            spans.append(torch.arange(part.start, part.stop, part.step, device=device) * stride)
        elif isinstance(part, Tensor):
            picked = _broadcast_sum(picked, sent(part, device) * stride)
        else:
            picked = picked + part * stride
    spans.insert(_place_of_tensors(parts), picked)
    cells = spans[0]
    for each in spans[1:]:
        cells = cells.view((*cells.shape, *[1] * each.ndim)) + each
    return cells


def _place_of_tensors(parts: Sequence[_Part]) -> int:
    """Where the index tensors' dimensions go among those of the slices.

    As in torch, they stay in place if no slice parts the tensors. Otherwise they come first.
    """
    is_tensor = [isinstance(part, Tensor) for part in parts if not isinstance(part, int)]
    first = is_tensor.index(True) if any(is_tensor) else 0
    return first if all(is_tensor[first : first + sum(is_tensor)]) else 0


def _broadcast_sum(first: Tensor, second: Tensor) -> Tensor:
    try:
        return first + second
    except RuntimeError:
        raise IndexError(
            f"indices of the shapes {list(first.shape)} and {list(second.shape)} do not broadcast."
        ) from None
