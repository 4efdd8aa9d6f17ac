"""A type with its own batching and several batch dimensions, such as a TensorDict.

The type's `uncollate` drops a dimension and its `collate` adds one. So each method flattens the
dimensions into one, does its work there, and nests the result again.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from transferable._dispatch.cache import plan_of
from transferable._messages.errors import StructureError
from transferable._rows.columns.column import Column, Memory
from transferable._rows.columns.dimension_names import with_names
from transferable._rows.columns.own import Own
from transferable._rows.columns.own_calls import Call
from transferable._rows.indexing.grid import Choice, Grid
from transferable._rows.indexing.index import Cuts, One, Picks, Shape, Span
from transferable._rows.places import Twins
from transferable._rows.table import Table
from transferable._rows.writing.writes import Writes
from transferable._walk.pairing import different_kinds


class OwnDimensions(Own):
    __slots__ = ()

    def check_dimensions(self) -> None:
        # The sample of a batch of graphs is a graph, which has no dimension to drop in turn.
        if self.count and "uncollate" not in plan_of(type(self._first())).operations:
            Column.check_dimensions(self)

    def shape(self, ndim: int) -> Shape | None:
        if self.count is None:
            return None
        first = self._first()
        try:
            table = self._table(first)
        except StructureError:
            raise StructureError(
                f"this {type(self.value).__qualname__} has fewer batch dimensions than the call "
                "uses. Give it them: in its batch_size if it has one, or by stacking it."
            ) from None
        return self.count, *table.shape(ndim - 1)

    def take(self, picks: Picks) -> Any:
        if not isinstance(picks, Grid):
            return super().take(picks)
        return with_names(self._cells(picks), self.value, picks.ndim, picks.origins())

    def put(self, picks: Picks, twins: Twins, writes: Writes) -> None:
        if not isinstance(picks, Grid):
            super().put(picks, twins, writes)
            return
        source = twins[self.key]
        if picks.shape[:1] == (0,) == (self._table(source).count(),):
            return
        if len(picks.shape) > 1:
            if (found := self._table(source).shape(len(picks.shape))) != picks.shape:
                raise StructureError(f"the index picks {list(picks.shape)}, but got {list(found)}.")
            source = self._table(source).reshape(picks.shape, (picks.count,))
        rows, flat, cells = self._touched(picks)
        into_the_copy = Writes(writes.collate)
        cells = cells if picks.shape else One(cells.positions()[0], cells.total)
        self._table(flat).put(cells, source, into_the_copy)
        into_the_copy.commit(cells)
        if picks.count:
            written = self._nested(flat, (rows.count, *picks.batch_shape[1:]))
            written = with_names(written, self.value, picks.ndim, range(picks.ndim))
            super().put(rows, {self.key: written}, writes)

    def reshape(self, old: Shape, new: Shape) -> Any:
        reshaped = self._nested(self._flat(self.value, len(old)), new)
        origins = range(len(old)) if old == new else [None] * len(new)
        return with_names(reshaped, self.value, len(old), origins)

    def stack(self, twins: Twins, dim: int) -> Any:
        values = twins[self.key]
        stacked = self._collated(values)
        if dim == 0:
            return stacked
        shape = self._table(stacked).shape(dim + 1)
        order = torch.arange(prod(shape), device="cpu").view(shape).movedim(0, dim)
        flat = self._table(self._flat(stacked, dim + 1))
        moved = self._nested(flat.take(Picks(order.reshape(-1), prod(shape))), order.shape)
        return with_names(moved, stacked, dim + 1, [*range(1, dim + 1), None])

    def where(self, choice: Choice, twins: Twins) -> Any:
        ndim, other = len(choice.shape), twins[self.key]
        if (found := self._table(other).shape(ndim)) != choice.shape:
            raise StructureError(f"the mask is {list(choice.shape)}, but this is {list(found)}.")
        picked = self._picked(choice, self._flat(self.value, ndim), self._flat(other, ndim))
        return with_names(self._nested(picked, choice.shape), self.value, ndim, range(ndim))

    def allocate(self, shape: Shape, memory: Memory) -> Any:
        if len(shape) == 1 or self._has_rows_in_children():
            return super().allocate(shape, memory)
        cell = self._table(self._flat(self.value, len(shape)))
        flat = cell.allocate((prod(shape) or 1,), memory)
        return self._nested(flat, shape) if all(shape) else self._empty(self._table(flat), shape)

    def _table(self, value: object) -> Table:
        return self.read(value, self._top())

    def _first(self) -> Any:
        """The first sample, which shows the later batch dimensions."""
        if not self.count:
            raise StructureError("this has no rows, which would show its other dimensions.")
        return super().take(One(0, self.count))

    def _cells(self, picks: Grid) -> Any:
        """The cells that `picks` takes, in its shape."""
        if self.count and not picks.count:
            row = super().take(Span(0, 1, 1, self.count))
            return self._empty(self._table(self._flat(row, picks.ndim)), picks.shape)
        if picks.ndim == 1:
            return self._nested(super().take(Picks(picks.indices(), picks.total)), picks.shape)
        _, flat, cells = self._touched(picks)
        return self._nested(self._table(flat).take(cells), picks.shape)

    def _touched(self, picks: Grid) -> tuple[Picks, Any, Picks]:
        """The rows that `picks` touches, a flat copy of them, and the picked cells in that."""
        cells, width = picks.on(torch.device("cpu")), prod(picks.batch_shape[1:])
        found, places = torch.unique(cells // width, return_inverse=True)
        rows = Picks(found if picks.count else found.new_zeros(1), picks.batch_shape[0])
        flat = self._flat(super().take(rows), picks.ndim)
        return rows, flat, Picks(places * width + cells % width, rows.count * width)

    def _flat(self, value: Any, ndim: int) -> Any:
        """The value with its first `ndim` batch dimensions made one."""
        for _ in range(ndim - 1):
            table = self._table(value)
            value = self._concatenated(table.unbind(table.size()), None)
        return value

    def _nested(self, flat: Any, shape: Sequence[int]) -> Any:
        """The reverse of `_flat`."""
        if not shape:
            return self._table(flat).take(One(0, 1))
        for dim in range(len(shape) - 1, 0, -1):
            if not (count := prod(shape[:dim])):
                raise StructureError(f"{type(flat).__qualname__} cannot take the shape {shape}.")
            flat = self._collated(self._table(flat).split(Cuts([shape[dim]] * count)))
        return flat

    def _empty(self, cells: Table, shape: Shape) -> Any:
        """A value of a shape with a 0 in it. `collate` needs a row, so one is made and cut away."""
        if not shape:
            return cells.take(One(0, cells.size()))
        made = max(shape[0], 1)
        rows = self._collated([self._empty(cells, shape[1:])] * made)
        return self._table(rows).take(Span(0, shape[0], 1, made))

    def _collated(self, values: Sequence[Any]) -> Any:
        first, *others = values
        if any(value is None for value in others):
            raise different_kinds(type(first), None)
        operations = plan_of(type(first)).operations
        return Call(first, operations, self.rules, self._top()).run("collate", others)
