"""A list with one item for each sample, as a column.

With several batch dimensions it is `Rows` of `Rows`, whose inner lists belong to the outer one.
"""

import sys
from collections.abc import MutableSequence, Sequence
from functools import partial
from itertools import chain, repeat
from math import prod
from typing import Any

from torch import Tensor

from transferable._devices.transfer import transfer
from transferable._dispatch.search import may_hide_tensors
from transferable._messages.errors import StructureError
from transferable._messages.formatting import instance_of
from transferable._rows.columns.column import Column, Memory, is_blank
from transferable._rows.contents import items_of, with_items
from transferable._rows.data import is_array
from transferable._rows.indexing.grid import Choice, Grid
from transferable._rows.indexing.index import Cuts, Picks, Shape
from transferable._rows.marks import marked
from transferable._rows.places import Counts, Twins
from transferable._rows.rule import Reading, reading_of
from transferable._rows.writing.tensors import check_detached
from transferable._rows.writing.writes import Writes
from transferable._rules.keep import LIST
from transferable._tree.apply import apply, leaves
from transferable._types.likeness import JUDGED
from transferable._types.rows import Rows
from transferable._walk.pairing import different_kinds

# More items than this, or more inner lists, would take minutes and tens of gigabytes to make.
_MOST_ITEMS, _MOST_LISTS = 1 << 31, 1 << 27


class Items(Column):
    """A sequence with one item for each sample."""

    __slots__ = ()

    def take(self, picks: Picks) -> Any:
        if isinstance(picks, Grid):
            return self._nested(self._at(picks), picks.shape)
        picked = picks.of_items(_items(self.value))
        return self._holding(picked) if picks.shape else picked

    def split(self, cuts: Cuts) -> Sequence[Any]:
        items = _items(self.value)
        return [self._holding(span.of_items(items)) for span in cuts.spans()]

    def unbind(self, total: int) -> Sequence[Any]:
        return _items(self.value)

    def is_viewed_by(self, part: Any) -> bool:
        return False

    def counts(self, twins: Twins) -> Counts:
        values = twins[self.key]
        for value in values:
            if not (value is self.value or value is None or is_blank(value)):
                self.check_reading(value, Reading.ITEMS)
        return None if any(x is None for x in values) else [len(_items(x)) for x in values]

    def join(self, twins: Twins, counts: Counts) -> Any:
        return self._holding(list(chain.from_iterable(self._lists_in(twins))))

    def put(self, picks: Picks, twins: Twins, writes: Writes) -> None:
        target = self.value
        if not isinstance(target, MutableSequence):
            raise StructureError(
                f"{instance_of(type(target))} cannot be changed in place. Make it a list."
            )
        given = flat_items(twins[self.key], picks.shape, like=target)
        new, olds = list(given), self._at(picks)
        if Rows in map(type, olds) or any(map(may_hide_tensors, set(map(type, new)))):
            new = list(map(copy_like, new, olds))
        if picks.ndim == 1 and not (isinstance(target, Rows) or self.rules.flags & LIST):
            self._check_still_items(new)
        writes.claim(target, new, picks)
        sizes = picks.batch_shape if isinstance(picks, Grid) else (picks.total,)
        writes.others.append(partial(assign_items, target, picks.positions(), new, sizes[1:]))

    def where(self, choice: Choice, twins: Twins) -> Any:
        return self.choose(choice, self.value, twins[self.key])

    def choose(self, choice: Choice, first: Any, second: Any) -> Any:
        """`where` between two lists like this one, of which either may be None."""
        both = [flat_items(each, choice.shape, like=self.value) for each in (first, second)]
        return self._nested(choice.picks().of_items([*both[0], *both[1]]), choice.shape)

    def padding(self, count: int) -> Any:
        return self._holding([None] * count)

    def allocate(self, shape: Shape, memory: Memory) -> Any:
        memory.require_ram(self)
        _refuse_absurd(shape)
        return nested_rows([None] * prod(shape), shape)

    def check_dimensions(self) -> None:
        if self.rules.dim:
            raise StructureError(
                f"a second dimension of this list would be read as Axis({self.rules.dim}). Give "
                "its field Axis(0)."
            )

    def shape(self, ndim: int) -> Shape | None:
        row, sizes = self.value, [len(self.value)]
        for _ in range(ndim - 1):
            if not row:
                return None
            row = _inner(row[0], None)
            sizes.append(len(row))
        return tuple(sizes)

    def reshape(self, old: Shape, new: Shape) -> Any:
        items = _items(self.value)
        for size in old[1:]:
            items = list(chain.from_iterable(_inner(row, size) for row in items))
        return self._nested(items, new)

    def stack(self, twins: Twins, dim: int) -> Any:
        return stacked_rows(self._lists_in(twins), dim)

    def _lists_in(self, twins: Twins) -> list[Sequence[Any]]:
        """The items of each batch. None stands for a None in each row, as from `collate`."""
        values, sizes = twins[self.key], self.top.sizes
        if sizes is None:
            raise different_kinds(type(self.value), None)
        pairs = zip(values, sizes, strict=True)
        lists = [[None] * size if value is None else _items(value) for value, size in pairs]
        if list(map(len, lists)) != sizes:
            raise StructureError(f"this list lacks some rows of batches of the sizes {sizes}.")
        return lists

    def _at(self, picks: Picks) -> Sequence[Any]:
        """The picked items, end to end."""
        if not isinstance(picks, Grid):
            return [self.value[position] for position in picks.positions()]
        found, sizes = [], picks.batch_shape[1:]
        for position in picks.positions():
            first, *rest = _coordinates(position, sizes)
            item = self.value[first]
            for at, size in zip(rest, sizes, strict=True):
                item = _inner(item, size)[at]
            found.append(item)
        return found

    def _nested(self, items: Sequence[Any], shape: Shape) -> Any:
        return self._holding(items) if len(shape) == 1 else nested_rows(_unshared(items), shape)

    def _check_still_items(self, new: Sequence[Any]) -> None:
        """Refuse items with which the buffer's plain list would no longer be read as samples."""
        old = next(([item] for item in self.value if item is not None), [])
        for start in range(0, len(new), JUDGED - 1):
            mixed = [*old, *new[start : start + JUDGED - 1], None, None]
            if reading_of(mixed, is_outermost=self.is_outermost) is not Reading.ITEMS:
                raise StructureError(
                    "with these items, this list could be taken for fields. Make it Rows, or mark "
                    "it Keep.LIST."
                )

    def _holding(self, items: Sequence[Any]) -> Any:
        """A sequence like this one with those items, which the next call reads as samples too."""
        if type(self.value) is Rows:
            return _unshared(items)
        new = with_items(self.value, items)
        return marked(new, Reading.ITEMS, self.rules, is_outermost=self.is_outermost)


def _items(sequence: Any) -> Sequence[Any]:
    return sequence if type(sequence) is list else items_of(sequence) or ()


def copy_like(new: object, old: object) -> object:
    """A copy of an item that replaces `old`, since the caller may go on to change the original."""
    if type(old) is Rows:  # The item is the inner list of a second batch dimension.
        return Rows(map(copy_like, checked_items(new, like=old), chain(old, repeat(None))))
    if not may_hide_tensors(type(new)):
        return new
    check_detached(new, old)
    return transfer(placed_like(new, old), copy=True)


def placed_like(new: object, old: object, *, casts: bool = True) -> object:
    """`new` on the devices of `old` and, with `casts`, in its floating dtypes.

    An old `tensor([])` has no say in a dtype.
    """

    def place(tensor: Tensor, like: object) -> Tensor:
        if not isinstance(like, Tensor):
            return tensor
        return transfer(tensor, like if casts and not is_blank(like) else like.device)

    mine, theirs = leaves(new), leaves(old)
    if theirs and [(x.device, x.dtype) for x in mine] != [(x.device, x.dtype) for x in theirs]:
        try:
            new = apply(place, new, old)
        except StructureError:
            # Items need not have one structure. Then only the device carries over.
            new = apply(lambda x: transfer(x, theirs[0].device), new)
    return new


def flat_items(value: Any, shape: Shape, like: object) -> Sequence[Any]:
    """The items of nested lists of that shape, end to end. None stands for a None in each."""
    if value is None:
        return [None] * prod(shape)
    items = [value]
    for size in shape:
        rows = [checked_items(row, like) for row in items]
        for row in rows:
            if len(row) != size:
                raise StructureError(f"the index picks {size} rows, but this has {len(row)}.")
        items = list(chain.from_iterable(rows))
    return items


def nested_rows(items: Sequence[Any], shape: Shape) -> Any:
    """The reverse of `flat_items`: `Rows` of `Rows` of that shape."""
    _refuse_absurd(shape)
    for dim in reversed(range(len(shape))):
        size = shape[dim]
        items = [Rows(items[at * size : (at + 1) * size]) for at in range(prod(shape[:dim]))]
    return items[0]


def _refuse_absurd(shape: Shape) -> None:
    if prod(shape) > _MOST_ITEMS or prod(filter(None, shape[:-1])) > _MOST_LISTS:
        raise StructureError(f"a list cannot have the shape {list(shape)}.")


def stacked_rows(lists: Sequence[Sequence[Any]], dim: int) -> Rows[Any]:
    """The lists along a new batch dimension, at the place `dim`."""
    if dim == 0:
        return Rows(map(_unshared, lists))
    if len(set(map(len, lists))) > 1:
        raise StructureError("the lists differ in length, so they have no place for a dimension.")
    columns = zip(*lists, strict=True)
    if dim == 1:
        return Rows(map(_unshared, columns))
    return Rows(stacked_rows([_inner(row, None) for row in each], dim - 1) for each in columns)


def _unshared(items: Sequence[Any]) -> Rows[Any]:
    """The items as `Rows`, with copies of any inner `Rows`, so that a `put` changes one batch."""
    if Rows not in map(type, items):
        return Rows(items)
    return Rows([_unshared(item) if type(item) is Rows else item for item in items])


def _inner(row: Any, size: int | None) -> Rows[Any]:
    """An item as the inner list of a second batch dimension, which must be of `size` if given."""
    if not isinstance(row, Rows):
        raise StructureError(
            f"this list has one batch dimension, since an item is {instance_of(type(row))}. For "
            "more, make it Rows of Rows, as stack does. To pick several rows, index with a list."
        )
    if size not in (None, len(row)):
        raise StructureError(f"a row of this list has {len(row)} items, where others have {size}.")
    return row


def checked_items(value: Any, like: object) -> Sequence[Any]:
    """The items of a sequence or an array that stands opposite the list `like`."""
    items = value if is_array(value) and value.ndim else items_of(value)
    if items is None:
        raise different_kinds(type(like), value)
    return items


def _coordinates(position: int, inner_sizes: Shape) -> list[int]:
    coordinates = [position]
    for size in reversed(inner_sizes):
        coordinates[:1] = divmod(coordinates[0], size)
    return coordinates


def _references(outer: Sequence[Any], at: int) -> int:
    return sys.getrefcount(outer[at])


# What `_references` gives for an item that only its outer list holds, which varies with Python.
_ONE_HOLDER = _references([Rows()], 0)


def assign_items(
    target: Any, positions: Sequence[int], new: Sequence[Any], inner_sizes: Shape = ()
) -> None:
    """Write the items at their cells. `inner_sizes` are the batch dimensions after the first."""
    for position, item in zip(positions, new, strict=True):
        if not inner_sizes:
            target[position] = item
            continue
        row, (*outer, last) = target, _coordinates(position, inner_sizes)
        for at in outer:
            # After `[row] * n`, one inner list stands in many rows. Another batch may hold it too.
            if _references(row, at) != _ONE_HOLDER:
                row[at] = row[at].copy()
            row = row[at]
        row[last] = item
