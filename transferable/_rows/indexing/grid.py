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
from transferable._rows.data import kind_of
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
# Up to this many cells, one call of `Tensor.take` is quicker than the three around `index_select`.
_FEW_CELLS = 1024


class Grid(Picks):
    """Picks from the first dimensions of a batch, of `batch_shape`. Its indices number cells."""

    def __init__(self, parts: Sequence[_Part], batch_shape: Shape) -> None:
        self.batch_shape, self.ndim = batch_shape, len(batch_shape)
        self._parts = tuple(parts)
        self._coordinates: dict[torch.device, tuple[Tensor, ...]] = {}
        self._arrays: dict[LeafKind, tuple[Any, ...]] = {}
        self._tensors = [part for part in parts if isinstance(part, Tensor)]
        self.is_basic = not self._tensors
        if self.is_basic:  # Views need no cells, of which slices may span very many.
            self.shape = tuple([_length(part) for part in parts if isinstance(part, slice)])
            self.total, self.count, self.is_on_host = prod(batch_shape), prod(self.shape), True
            self._on, self._positions = {}, None
        else:
            self._cells_in_shape = cells = _cells(parts, batch_shape)
            super().__init__(cells.flatten(), prod(batch_shape))
            self.shape = tuple(cells.shape)

    def indices(self) -> Tensor:
        if self.is_basic and not hasattr(self, "_indices"):
            self._indices = _cells(self._parts, self.batch_shape).flatten()
        return self._indices

    def covers_all(self) -> bool:
        return self.count == self.total if self.is_basic else super().covers_all()

    def of_tensor(self, tensor: Tensor, dim: int) -> Tensor:
        if self.is_basic:
            return tensor[along(dim, *self._parts)]
        if self.ndim == 1:
            return self._of_cells(tensor, dim)
        # Picking from one dimension is much quicker, and a contiguous tensor flattens for free.
        if type(tensor) is Tensor and tensor.is_contiguous() and self.is_on_host:
            has_scalar_cells = tensor.ndim == self.ndim and tensor.dtype in INDEXABLE
            if has_scalar_cells and self.count <= _FEW_CELLS and tensor.is_cpu:
                return tensor.take(self._cells_in_shape)
            return self._of_cells(tensor.flatten(dim, dim + self.ndim - 1), dim)
        at = along(dim, *self._coordinates_on(tensor.device))
        return tensor[at] if tensor.dtype in INDEXABLE else indexable(tensor)[at].view(tensor.dtype)

    def of_array(self, array: Any, dim: int) -> Any:
        if (kind := kind_of(array)) not in self._arrays:
            is_given = self.is_on_host and len(self._tensors) == self.ndim
            self._arrays[kind] = (
                tuple(map(kind.from_tensor, self._tensors)) if is_given else self.index_for(kind)
            )
        return array[along(dim, *self._arrays[kind])]

    def view_of(self, tensor: Tensor, dim: int) -> Tensor | None:
        return self.of_tensor(tensor, dim) if self.is_basic else None

    def write(self, target: Tensor, dim: int, indices: Tensor, source: Tensor) -> None:
        target[along(dim, *self._unravelled(indices))] = source

    def index_for(self, kind: LeafKind) -> tuple[Any, ...]:
        if self.is_basic:
            return self._parts
        return tuple(map(kind.from_tensor, self._coordinates_on(HOST)))

    def origins(self) -> list[int | None]:
        """For each dimension of `shape`, the batch dimension that it continues, if there is one."""
        sliced = [dim for dim, part in enumerate(self._parts) if isinstance(part, slice)]
        indexed = [dim for dim, part in enumerate(self._parts) if isinstance(part, Tensor)]
        picked: list[int | None] = [None] * (len(self.shape) - len(sliced))
        if len(indexed) == 1:
            picked[-1] = indexed[0]
        at = _place_of_tensors(self._parts)
        return [*sliced[:at], *picked, *sliced[at:]]

    def _of_cells(self, flat: Tensor, dim: int) -> Tensor:
        """The picked cells of a tensor that has them all in the one dimension `dim`."""
        return torch.unflatten(Picks.of_tensor(self, flat, dim), dim, self.shape)

    def _coordinates_on(self, device: torch.device) -> tuple[Tensor, ...]:
        if device not in self._coordinates:
            self._coordinates[device] = self._unravelled(self.on(device).view(self.shape))
        return self._coordinates[device]

    def _unravelled(self, cells: Tensor) -> tuple[Tensor, ...]:
        """The coordinates of some cells, as one tensor for each batch dimension."""
        coordinates = []
        for size in self.batch_shape[:0:-1]:
            coordinates.append(cells % max(size, 1))
            cells = cells // max(size, 1)
        return cells, *coordinates[::-1]


def picks_in(index: Index, shape_of: Callable[[int], Shape]) -> Picks:
    """The picks for any index. `shape_of(ndim)` is the batch's size in that many dimensions."""
    entries, ndim = [], 0
    for each in index if type(index) is tuple and index else (index,):
        entry = each if isinstance(each, (int, slice, range)) else checkable(as_index(each))
        entries.append(entry)
        ndim += entry.ndim if _is_mask(entry) else 1  # type: ignore[union-attr]
    if len(entries) == 1 and getattr(entry, "ndim", 1) <= 1:
        return picks_for(entry, shape_of(1)[0])
    shape = shape_of(ndim)
    parts: list[_Part] = []
    for entry in entries:
        parts += _parts_for(entry, shape, len(parts))
    return Grid(parts, shape)


class Choice:
    """A mask over the first dimensions of two batches. Where it is true, the first is picked."""

    def __init__(self, mask: Tensor) -> None:
        self.mask, self.shape = mask, tuple(mask.shape)
        self._views: dict[tuple[torch.device, int], Tensor] = {}
        self._opposite: Choice | None = None
        self._picks: Picks | None = None

    def opposite(self) -> "Choice":
        if self._opposite is None:
            self._opposite = Choice(self.mask.logical_not())
        return self._opposite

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


def _are_checked_positions(entry: Any, size: int) -> bool:
    """Whether the entry is int64 positions on the host, all in range and none negative."""
    is_plain = type(entry) is Tensor and entry.dtype is torch.long and entry.is_cpu
    if not (is_plain and entry.ndim and entry.numel()) or is_dynamo_compiling():
        return False
    lowest, highest = entry.aminmax()
    return bool(lowest.item() >= 0 and highest.item() < size)


def _length(part: slice) -> int:
    length: int = (part.stop - part.start + part.step - 1) // part.step
    return length


def _parts_for(entry: Any, shape: Shape, dim: int) -> Sequence[_Part]:
    """One entry of a tuple index, checked against the batch's `shape` from `dim` on."""
    size = shape[dim]
    if _are_checked_positions(entry, size):
        return [entry]
    if _is_mask(entry):
        if entry.shape != (sizes := shape[dim : dim + entry.ndim]):
            raise IndexError(
                f"a mask of {list(entry.shape)} does not fit a batch of {list(sizes)}."
            )
        return entry.nonzero().unbind(1)  # type: ignore[no-any-return]
    if isinstance(entry, slice):
        start, stop, step = entry.indices(size)
        if step < 0:
            raise IndexError("in a tuple, the step of a slice must be positive, as in torch.")
        return [slice(start, max(start, stop), step)]
    is_deep = getattr(entry, "ndim", 0) > 1
    picks = picks_for(entry.reshape(-1) if is_deep else entry, size)
    if not picks.shape:
        return [picks.positions()[0]]
    indices = picks.indices()
    # An index that is not checked yet must not spill over into the next row. This makes its cell
    # out of range too, for the device to refuse.
    if not picks.is_on_host or is_dynamo_compiling():
        indices = indices.masked_fill((indices < 0) | (indices >= size), prod(shape))
    return [indices.view(entry.shape) if is_deep else indices]


def _cells(parts: Sequence[_Part], shape: Shape) -> Tensor:
    """The numbers of the picked cells, in the shape that torch's indexing would give them."""
    device = HOST
    for part in parts[::-1]:
        if isinstance(part, Tensor) and not part.is_cpu:
            device = part.device
    spans: list[Tensor] = []
    picked, offset, stride = None, 0, 1
    for part, size in zip(parts[::-1], shape[::-1]):  # noqa: B905 - The keyword is slow.
        if isinstance(part, slice):
            spans.insert(0, torch.arange(part.start, part.stop, part.step, device=device) * stride)
        elif isinstance(part, Tensor):
            picked = _plus(picked, part if device is HOST else sent(part, device), stride)
        else:
            offset += part * stride
        stride *= size
    if picked is None:
        picked = torch.zeros((), dtype=torch.long, device=device)
    if offset:
        picked = picked + offset
    if not spans:
        return picked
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


def _plus(cells: Tensor | None, index: Tensor, stride: int) -> Tensor:
    """`cells + index * stride`, where `cells` are from the index tensors of later dimensions."""
    if cells is None:
        return index if stride == 1 else index * stride
    try:
        return torch.add(cells, index, alpha=stride)
    except RuntimeError:
        raise IndexError(
            f"indices of the shapes {list(index.shape)} and {list(cells.shape)} do not broadcast."
        ) from None
