"""Indices into one batch dimension.

`picks_for` turns what the caller gave into `Picks`, checked once for all columns. `Cuts` are the
like for `split`.
"""

import operator
import reprlib
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._arrays import has_own_kernels
from transferable._devices.accelerator import DEVICES_THAT_CHECK_INDICES, HOST, has_streams
from transferable._dispatch.leaf_kind import LeafKind
from transferable._messages.errors import StructureError
from transferable._messages.formatting import instance_of
from transferable._rows.data import kind_of

Index: TypeAlias = int | slice | Sequence[int] | Sequence[bool] | Tensor | Any
Shape: TypeAlias = tuple[int, ...]

# The dtypes that all of torch's indexing kernels take.
INDEXABLE = {
    *(torch.half, torch.bfloat16, torch.float, torch.double, torch.cfloat, torch.cdouble),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}
INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# From this many rows in a run, copying runs is quicker than listing their rows.
_LONG_RUN = 64
# `split(parts=)` may ask for more parts than there are rows, up to this many.
_MOST_EMPTY_PARTS = 1 << 16


def indexable(tensor: Tensor) -> Tensor:
    """torch cannot index every dtype, but can index the same bits as another."""
    return tensor if tensor.dtype in INDEXABLE else tensor.view(INTEGER_OF_SIZE[tensor.itemsize])


def along(dim: int, *index: Any) -> tuple[Any, ...]:
    """An index that starts at the dimension `dim`."""
    return (*[slice(None)] * dim, *index)


def sent(index: Tensor, device: torch.device) -> Tensor:
    """An index on `device`. Pageable memory is read at once, so that copy need not wait."""
    if index.device == device:
        return index
    overlaps = index.is_cpu and has_streams(device) and not index.is_pinned()
    return index.to(device, non_blocking=overlaps)


def checkable(index: Tensor) -> Tensor:
    """The index, brought to the host unless its device is known to check its range."""
    is_checked = index.is_cpu or index.device.type in DEVICES_THAT_CHECK_INDICES
    return index if is_checked else index.cpu()


class Picks:
    """`count` rows of a batch of `total`, in any order. No index is negative.

    Attributes:
        ndim: How many batch dimensions it picks from.
        shape: What takes the place of those dimensions in the result. It is `()` for one sample.
        is_basic: Whether it is made of ints and slices, and so gives views.
        is_on_host: Whether its indices are, in which case their range has been checked.
    """

    ndim = 1
    shape: Shape
    is_basic = False

    def __init__(self, indices: Tensor, total: int) -> None:
        self.total = total
        self.count = indices.shape[0]
        self.shape = (self.count,)
        self.is_on_host = indices.is_cpu
        self._indices = indices
        self._on: dict[torch.device, Tensor] = {}
        self._positions: Sequence[int] | None = None

    def indices(self) -> Tensor:
        return self._indices

    def positions(self) -> Sequence[int]:
        """The indices as Python's ints. That waits for an accelerator, so it checks them too."""
        if self._positions is None:
            found: list[int] = self.indices().tolist()
            if found and not self.is_on_host:
                # An index that is still negative has had the total added once already.
                _check_range(min(min(found), 0) - self.total, max(found), self.total)
            self._positions = found
        return self._positions

    def on(self, device: torch.device) -> Tensor:
        """The indices on a device, to which they are sent only once."""
        indices = self.indices()
        if device == indices.device:
            return indices
        if device not in self._on:
            if device == HOST:
                self._on[device] = torch.tensor(self.positions(), dtype=torch.long, device=HOST)
            else:
                self._on[device] = sent(indices, device)
        return self._on[device]

    def copy_indices(self) -> None:
        """Go on with a copy of the indices, since they may lie in what is about to be written."""
        if not self.is_basic:
            self._indices = self.indices().clone()

    def last_of_each(self) -> "Picks | None":
        """The place among the indices at which each row comes last, or None if none repeats."""
        if not hasattr(self, "_lasts"):
            lasts = dict(zip(self.positions(), range(self.count), strict=True))
            is_repeated = len(lasts) < self.count
            places = torch.tensor([*lasts.values()], device=HOST) if is_repeated else None
            self._lasts = None if places is None else Picks(places, self.count)
        return self._lasts

    def covers_all(self) -> bool:
        """Whether every row of the batch is picked."""
        return self.count >= self.total and len(set(self.positions())) == self.total

    def of_tensor(self, tensor: Tensor, dim: int) -> Tensor:
        indices = self._indices if self.is_on_host and tensor.is_cpu else self.on(tensor.device)
        try:
            return tensor.index_select(dim, indices)
        except RuntimeError:
            if tensor.dtype in INDEXABLE:
                raise
        return indexable(tensor).index_select(dim, indices).view(tensor.dtype)

    def view_of(self, tensor: Tensor, dim: int) -> Tensor | None:
        """The picked rows, if a write to them is a write to `tensor`."""
        return None

    def write(self, target: Tensor, dim: int, indices: Tensor, source: Tensor) -> None:
        """Write one row of `source` for each of `indices`, which are some of the picked rows."""
        if target.is_cpu or target.device.type in DEVICES_THAT_CHECK_INDICES:
            target.index_copy_(dim, indices, source)
        else:  # The host has checked them. MPS has no `index_copy_` in torch 2.6.
            target[along(dim, indices)] = source

    def index_for(self, kind: LeafKind) -> tuple[Any, ...]:
        """An index that picks these rows from an array of that kind."""
        return (kind.from_tensor(self.on(HOST)),)

    def of_array(self, array: Any, dim: int) -> Any:
        index = self.index_for(kind_of(array))
        return array[along(dim, *index) if dim else index]

    def of_items(self, items: Sequence[Any]) -> Any:
        return [items[position] for position in self.positions()]

    def within(self, edges: Tensor) -> "Picks":
        """The rows that the picked samples own, if sample `i` owns those from `edges[i]` on."""
        picked = self.on(HOST)
        starts = edges[picked]
        return Runs(starts, edges[picked + 1] - starts, int(edges[-1]))


class Runs(Picks):
    """Stretches of rows, each with a start and a length, as the samples of a counted field own."""

    def __init__(self, starts: Tensor, lengths: Tensor, total: int) -> None:
        self.starts, self.lengths = starts, lengths
        self.total, self.count, self.is_on_host = total, int(lengths.sum()), True
        self.shape, self._on, self._positions = (self.count,), {}, None

    def indices(self) -> Tensor:
        if not hasattr(self, "_indices"):
            shifts = self.starts - (self.lengths.cumsum(0) - self.lengths)
            self._indices = shifts.repeat_interleave(self.lengths, output_size=self.count)
            self._indices += torch.arange(self.count, device=HOST)
        return self._indices

    def of_tensor(self, tensor: Tensor, dim: int) -> Tensor:
        if self.count > _LONG_RUN * len(self.starts):
            runs = zip(self.starts.tolist(), self.lengths.tolist(), strict=True)
            return torch.cat([tensor.narrow(dim, start, length) for start, length in runs], dim)
        self.indices()  # The base class reads the attribute that this sets.
        return super().of_tensor(tensor, dim)


class Span(Picks):
    """Rows at even steps, which can be views."""

    is_on_host = is_basic = True

    def __init__(self, start: int, stop: int, step: int, total: int) -> None:
        self.start, self.stop, self.step = start, max(start, stop), step
        self.total, self.count = total, (self.stop - start + step - 1) // step
        self.shape, self._on = (self.count,), {}

    def indices(self) -> Tensor:
        return torch.arange(self.start, self.stop, self.step, device=HOST)

    def positions(self) -> Sequence[int]:
        return range(self.start, self.stop, self.step)

    def covers_all(self) -> bool:
        return self.count == self.total

    def of_tensor(self, tensor: Tensor, dim: int) -> Tensor:
        rows = slice(self.start, self.stop, self.step)
        return tensor[rows] if dim == 0 else tensor[along(dim, rows)]

    def view_of(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor if self.count == self.total else self.of_tensor(tensor, dim)

    def index_for(self, kind: LeafKind) -> tuple[Any, ...]:
        return (slice(self.start, self.stop, self.step),)

    def of_items(self, items: Sequence[Any]) -> Any:
        return items[self.start : self.stop : self.step]

    def within(self, edges: Tensor) -> Picks:
        if self.step > 1:
            return super().within(edges)
        return Span(int(edges[self.start]), int(edges[self.stop]), 1, int(edges[-1]))


class One(Span):
    """One sample, without the dimension of the rows."""

    step = count = 1
    shape = ()

    def __init__(self, row: int, total: int) -> None:
        self.start, self.stop, self.total = row, row + 1, total
        self._on = {}

    def of_tensor(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor[self.start] if dim == 0 else tensor.select(dim, self.start)

    view_of = of_tensor

    def index_for(self, kind: LeafKind) -> tuple[Any, ...]:
        return (self.start,)

    def of_items(self, items: Sequence[Any]) -> Any:
        return items[self.start]


class Cuts:
    """Consecutive parts of the given sizes, which add up to the batch size."""

    def __init__(self, sizes: list[int]) -> None:
        self.sizes = sizes
        self._spans: list[Span] | None = None

    def spans(self) -> list[Span]:
        if self._spans is None:
            edges = [0, *accumulate(self.sizes)]
            self._spans = [
                Span(edges[at], edges[at + 1], 1, edges[-1]) for at in range(len(self.sizes))
            ]
        return self._spans


def picks_for(index: Index, total: int) -> Picks:
    """The rows that an int, a slice, some ints or a mask picks from a batch of `total`."""
    if type(index) is int:
        _check_range(index, index, total)
        return One(index % total, total)
    if isinstance(index, slice):
        start, stop, step = index.indices(total)
        if step > 0:
            return Span(start, stop, step, total)
        index = range(start, stop, step)
    if isinstance(index, range) and index:
        _check_range(min(index[0], index[-1]), max(index[0], index[-1]), total)
        index = torch.arange(index.start, index.stop, index.step, device=HOST)
    indices = checkable(as_index(index))
    if indices.dtype is not torch.long or indices.ndim != 1:
        indices = _as_positions(indices, total, index)
        if not indices.ndim:
            return picks_for(int(indices), total)
    return _checked_picks(indices, total)


def _checked_picks(indices: Tensor, total: int) -> Picks:
    # To check the range would wait for the device, whose kernels check it themselves.
    if not indices.is_cpu or is_dynamo_compiling():
        return Picks(torch.where(indices < 0, indices + total, indices), total)
    if indices.shape[0]:
        ends: Any = indices.aminmax()
        _check_range(lowest := ends[0].tolist(), ends[1].tolist(), total)
        indices = indices % total if lowest < 0 else indices
    return Picks(indices, total)


def cuts_for(sizes: Any, total: int) -> Cuts:
    """`sizes` is as for `torch.split`."""
    if type(sizes) is int:
        return _cuts_of_size(sizes, total)
    given = sizes.tolist() if getattr(sizes, "ndim", 0) == 1 else sizes
    if isinstance(given, range):  # A huge range is refused below, without being listed.
        given = given[: total + 2]
    try:
        listed = list(map(operator.index, given if isinstance(given, Sequence) else [given]))
    except TypeError:
        raise TypeError(
            "sizes, the second argument of split, must be an int or a list of ints, but got "
            f"{reprlib.repr(sizes)}."
        ) from None
    if isinstance(given, Sequence):
        if sum(listed) != total or min(listed, default=0) < 0:
            raise StructureError(
                f"the sizes {reprlib.repr(sizes)} must not be negative and must add up to the "
                f"batch size, {total}."
            )
        return Cuts(listed)
    return _cuts_of_size(listed[0], total)


def _cuts_of_size(size: int, total: int) -> Cuts:
    if size < 1:
        raise StructureError(f"the size of each part must be at least 1, not {size}.")
    full, rest = divmod(total, size)
    return Cuts([size] * full + ([rest] if rest or not full else []))


def even_cuts(parts: int, total: int) -> Cuts:
    if not 0 < operator.index(parts) <= max(total, _MOST_EMPTY_PARTS):
        raise StructureError(f"a batch of {total} cannot be split into {parts} parts.")
    size, larger = divmod(total, parts)
    return Cuts([size + 1] * larger + [size] * (parts - larger))


def as_index(index: Any) -> Tensor:
    """A tensor, an array, a list or an int as a plain tensor, of whatever dtype it has."""
    if type(index) is Tensor:
        return index
    if isinstance(index, Tensor):
        # A subclass would spread to all that it indexes. A wrapper has no memory to view plainly.
        return index if has_own_kernels(type(index)) else index.as_subclass(Tensor)
    try:
        if getattr(index, "ndim", 0) and hasattr(index, "__array__"):
            array = index.__array__()  # A pandas series, for one, is no array itself.
            return kind_of(array).as_tensor(array).clone()
        if isinstance(index, Sequence) and not isinstance(index, str | bytes | tuple):
            return torch.tensor(index, dtype=None if len(index) else torch.long, device=HOST)
        if not isinstance(index, bool):
            return torch.tensor(operator.index(index), device=HOST)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise _bad_index(index)


def _as_positions(indices: Tensor, total: int, index: object) -> Tensor:
    """A mask, or integers of any dtype, as int64. `index` is what the caller gave."""
    dtype, is_mask = indices.dtype, indices.dtype is torch.bool
    if dtype is torch.uint8:
        raise TypeError("a uint8 index could be a mask or positions. Make it bool or int64.")
    # An empty index may well be floating, as `torch.tensor([])` is.
    is_inexact = (dtype.is_floating_point or dtype.is_complex) and indices.numel()
    if indices.ndim > 1 or is_inexact or (is_mask and not indices.ndim):
        raise _bad_index(index)
    if is_mask:
        if len(indices) != total:
            raise IndexError(f"a mask of {len(indices)} does not fit a batch of {total}.")
        return indices.nonzero().view(-1)
    positions = indices.long()
    if dtype is torch.uint64 and positions.numel() and (lowest := int(positions.min())) < 0:
        _check_range(0, lowest + 2**64, total)  # The cast has wrapped a huge index around.
    return positions


def _bad_index(index: Any) -> TypeError:
    shape = f" of {index.dtype} and shape {tuple(index.shape)}" if hasattr(index, "dtype") else ""
    return TypeError(
        "an index is an int, a slice, ints, a boolean mask or a tuple of those, but got "
        f"{instance_of(type(index))}{shape}."
    )


def _check_range(lowest: int, highest: int, total: int) -> None:
    if lowest < -total or highest >= total:
        outside = highest if highest >= total else lowest
        raise IndexError(f"the index {outside} is out of range for a batch of {total}.")
