"""The rows that an index picks."""

import operator
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._core.formatting import instance_of
from transferable._ops.arrays import is_numpy
from transferable._ops.devices.accelerator import HOST, has_streams
from transferable._ops.rows.runs import Run

Index: TypeAlias = int | slice | Sequence[int] | Sequence[bool] | Tensor | Any

# torch cannot index every dtype, but can index the same bits as another.
INDEXED_AS = {
    torch.uint16: torch.int16,
    torch.uint32: torch.int32,
    torch.uint64: torch.int64,
    **dict.fromkeys([torch.float8_e4m3fn, torch.float8_e5m2], torch.int8),
}


class Picks(Run):
    """Any rows of a batch of `total`, in any order. None of `indices` is negative."""

    def __init__(self, indices: Tensor, total: int) -> None:
        self.indices = indices
        self.total = total
        self.is_on_host = indices.is_cpu
        self._on: dict[torch.device, Tensor] = {}

    @cached_property
    def positions(self) -> Sequence[int]:
        """On an accelerator, this waits, and so may as well check them."""
        positions: list[int] = self.indices.tolist()
        if positions and not self.is_on_host:
            # A negative one has had the total added once already.
            _check_range(min(min(positions), 0) - self.total, max(positions), self.total)
        return positions

    @cached_property
    def last_of_each(self) -> Tensor | None:
        """If a row is picked twice, where each row is picked last. An accelerator is not asked."""
        if not self.is_on_host or len(set(self.positions)) == len(self.positions):
            return None
        last = {row: at for at, row in enumerate(self.positions)}
        return torch.tensor(list(last.values()), device=HOST)

    def beside(self, tensor: Tensor) -> Tensor:
        if self.is_on_host and tensor.is_cpu:
            return self.indices
        if (device := tensor.device) not in self._on:
            if not self.is_on_host and tensor.is_cpu:
                self._on[device] = torch.tensor(self.positions, dtype=torch.long, device=HOST)
            else:  # Pageable memory is read at once, so the copy need not wait for the stream.
                overlaps = self.is_on_host and has_streams(device) and not self.indices.is_pinned()
                self._on[device] = self.indices.to(device, non_blocking=overlaps)
        return self._on[device]

    def of_tensor(self, tensor: Tensor, dim: int) -> Tensor:
        indices = self.beside(tensor)
        try:
            return tensor.index_select(dim, indices)
        except RuntimeError:
            if tensor.dtype not in INDEXED_AS:
                raise
        return tensor.view(INDEXED_AS[tensor.dtype]).index_select(dim, indices).view(tensor.dtype)

    def of_items(self, items: Any) -> Any:
        if is_numpy(type(items), "ndarray"):
            return items[self.indices.numpy() if self.is_on_host else list(self.positions)]
        return [items[position] for position in self.positions]

    def within(self, counts: list[int]) -> "Picks":
        """The rows that the picked samples own."""
        starts = [0, *accumulate(counts)]
        rows = [row for at in self.positions for row in range(starts[at], starts[at + 1])]
        return Picks(torch.tensor(rows, dtype=torch.long, device=HOST), starts[-1])


class Span(Picks):
    """Rows at even steps, which can be views."""

    def __init__(self, rows: range, total: int) -> None:
        self.positions: range = rows
        self.total = total
        self.slice = slice(rows.start, rows.stop, rows.step)
        self.is_on_host = True
        self._on = {}

    @cached_property
    def indices(self) -> Tensor:  # type: ignore[override]
        return torch.arange(len(self.positions), device=HOST) * self.slice.step + self.slice.start

    def of_tensor(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor[(*[slice(None)] * (dim % tensor.ndim), self.slice)]

    def of_items(self, items: Any) -> Any:
        return items[self.slice]

    def within(self, counts: list[int]) -> Picks:
        rows = self.positions
        if rows.step > 1:
            return super().within(counts)
        start = sum(counts[: rows.start])
        return Span(range(start, start + sum(counts[self.slice])), sum(counts))


class One(Span):
    """One sample, without the dimension of the rows."""

    def of_tensor(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor.select(dim, self.slice.start)

    def of_items(self, items: Any) -> Any:
        return items[self.slice.start]


def picks_for(index: Index, total: int) -> Picks:
    if isinstance(index, slice):
        rows = range(total)[index]
        if rows.step > 0:
            return Span(rows, total)
        index = rows
    if type(index) is tuple and len(index) == 1 and getattr(index[0], "ndim", 0) == 1:
        index = index[0]  # As from `where(mask)`.
    indices = index if isinstance(index, Tensor) else _as_tensor(index)
    if type(indices) is not Tensor and not _dispatches(type(indices)):
        indices = indices.as_subclass(Tensor)  # Its class would spread to all that it indexes.
    dtype = indices.dtype
    if dtype is not torch.long or indices.ndim != 1:
        is_mask = dtype is torch.bool
        if dtype is torch.uint8:
            raise TypeError("a uint8 index could be a mask or positions. Call .bool() or .long().")
        if (
            indices.ndim > 1
            or (dtype.is_floating_point and indices.numel())  # As in torch.tensor([]).
            or dtype.is_complex
            or (is_mask and not indices.ndim)
        ):
            raise _bad_index(index)
        if not indices.ndim:
            _check_range(position := int(indices), position, total)
            return One(range(position % total, position % total + 1), total)
        if is_mask and len(indices) != total:
            raise IndexError(f"a mask of {len(indices)} does not fit a batch of {total}.")
        if is_mask:
            return Picks(indices.nonzero().view(-1), total)
        indices = indices.long()
    if not indices.is_cpu:  # Checking would wait for the device, which checks for itself.
        return Picks(torch.where(indices < 0, indices + total, indices), total)
    if not _are_positions(indices, total) and indices.numel():
        ends: Any = indices.aminmax()
        _check_range(low := ends[0].tolist(), ends[1].tolist(), total)
        indices = indices % total if low < 0 else indices
    return Picks(indices, total)


def _dispatches(cls: type[Tensor]) -> bool:
    """Such a subclass may have no memory of its own."""
    return cls.__torch_dispatch__ is not Tensor.__torch_dispatch__


def _are_positions(indices: Tensor, total: int) -> bool:
    """Whether all lie in `range(total)`. torch checks that faster than it finds their extremes."""
    if type(indices) is not Tensor or is_dynamo_compiling():
        return False
    try:
        _blank_rows(total).index_select(0, indices)
    except (IndexError, RuntimeError):
        return False
    return True


@lru_cache(maxsize=16)
def _blank_rows(total: int) -> Tensor:
    return torch.zeros(1, dtype=torch.bool, device=HOST).expand(total)


def _as_tensor(index: Any) -> Tensor:
    if is_numpy(type(index), "ndarray") and (index.dtype.kind in "biu" or index.shape == (0,)):
        return torch.from_numpy(index.astype(bool if index.dtype.kind == "b" else "int64"))
    try:
        if isinstance(index, Sequence) and not isinstance(index, str | bytes):
            return torch.tensor(index, dtype=None if len(index) else torch.long, device=HOST)
        if not isinstance(index, bool):
            return torch.tensor(operator.index(index), device=HOST)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise _bad_index(index)


def _bad_index(index: object) -> TypeError:
    shape = f" of {index.dtype} and shape {tuple(index.shape)}" if hasattr(index, "shape") else ""  # type: ignore[attr-defined]
    return TypeError(
        "an index is an int, a slice, a row of ints or a boolean mask, but got "
        f"{instance_of(type(index))}{shape}."
    )


def _check_range(lowest: int, highest: int, total: int) -> None:
    if lowest < -total or highest >= total:
        outside = highest if highest >= total else lowest
        raise IndexError(f"the index {outside} is out of range for a batch of {total}.")
