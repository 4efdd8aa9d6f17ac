"""Lists with one item for each sample, as columns."""

from collections.abc import MutableSequence, Sequence
from functools import partial
from itertools import chain, repeat
from math import prod
from typing import Any

from torch import Tensor

from transferable._arrays import is_array, is_data
from transferable._devices.transfer import transfer
from transferable._dispatch.search import may_hide_tensors
from transferable._messages.errors import StructureError
from transferable._messages.formatting import instance_of
from transferable._rows.columns.column import Column, Counts, Memory, Twins
from transferable._rows.indexing.grid import Choice, Grid
from transferable._rows.indexing.index import Cuts, Picks, Shape
from transferable._rows.joining.padding import row_count
from transferable._rows.rule import (
    JUDGED,
    Reading,
    items_of,
    marked,
    reading_of,
    with_items,
)
from transferable._rows.writing.writes import Writes, check_detached
from transferable._rules.keep import LIST
from transferable._rules.rules import Rules
from transferable._tree.apply import apply, leaves
from transferable._types.rows import Rows
from transferable._walk.pairing import different_kinds

_MOST_ITEMS = 1 << 31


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
        writes.others.append(partial(_assign, target, picks.positions(), new, sizes[1:]))

    def where(self, choice: Choice, twins: Twins) -> Any:
        both = [flat_items(x, choice.shape, like=self.value) for x in (self.value, twins[self.key])]
        return self._nested(choice.picks().of_items([*both[0], *both[1]]), choice.shape)

    def allocate(self, shape: Shape, memory: Memory) -> Any:
        memory.require_ram(self)
        if prod(filter(None, shape)) > _MOST_ITEMS:
            raise StructureError(f"a list cannot have the shape {list(shape)}.")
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
        """None stands for a None in each row, as it does in what `collate` returns."""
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
        old = next(([item] for item in self.value if item is not None), [])
        for start in range(0, len(new), JUDGED - 1):
            mixed = [*old, *new[start : start + JUDGED - 1], None, None]
            if reading_of(mixed, is_outermost=self.is_outermost) is not Reading.ITEMS:
                raise StructureError(
                    "with these items, this list could be taken for fields. Make it Rows, or mark "
                    "it Keep.LIST."
                )

    def _holding(self, items: Sequence[Any]) -> Any:
        if type(self.value) is Rows:
            return _unshared(items)
        new = with_items(self.value, items)
        return marked(new, Reading.ITEMS, self.rules, is_outermost=self.is_outermost)


class Notes(Column):
    """A form's `row_state`: a list that follows the rows while it can, and is None otherwise."""

    __slots__ = ()

    def take(self, picks: Picks) -> Any:
        is_in_step = self.value and len(self.value) == picks.total and len(picks.shape) < 2
        return [self.value[at] for at in picks.positions()] if is_in_step else None

    def join(self, twins: Twins, counts: Counts) -> Any:
        parent = self.parent
        return joined_notes(twins[self.key], [parent.rules.below(parent.plan, x) for x in twins])

    def put(self, picks: Picks, twins: Twins, writes: Writes) -> None:
        old, new = self.value, twins[self.key]
        if old and new and old is not new and (len(old), len(new)) == (picks.total, picks.count):
            writes.others.append(partial(_assign, old, picks.positions(), list(new)))
        elif old and picks.count:
            name = getattr(self.key, "name", self.key)
            writes.others.append(partial(vars(self.parent.value).__setitem__, name, None))

    def where(self, choice: Choice, twins: Twins) -> Any:
        both, picks = joined_notes([self.value, twins[self.key]], ()), choice.picks()
        return picks.of_items(both) if both and len(both) == picks.total else None

    def _drop(self, *_: Any, **__: Any) -> Any:
        return None

    fill = allocate = reshape = stack = _drop


def joined_notes(lists: Sequence[Any], siblings: Sequence[Rules]) -> list[Any] | None:
    """Padding on the left shifts the positions that a tokenizer's offsets refer to."""
    is_shifted = any(rules.fill is not None and rules.fill.side == "left" for rules in siblings)
    return None if is_shifted or None in lists else list(chain.from_iterable(lists))


def is_blank(value: Any) -> bool:
    """What a batch with no rows may well have in place of any column."""
    if is_data(value):
        return value.ndim == 1 and not row_count(value, 0)
    return type(value) in (list, tuple, Rows) and not value


def _items(sequence: Any) -> Sequence[Any]:
    return sequence if type(sequence) is list else items_of(sequence) or ()


def copy_like(new: object, old: object) -> object:
    """A copy of an item, since the caller may go on to change the original."""
    if type(old) is Rows:  # It is a row of a second dimension.
        return Rows(map(copy_like, checked_items(new, like=old), chain(old, repeat(None))))
    if not may_hide_tensors(type(new)):
        return new
    check_detached(new, old)
    return transfer(placed_like(new, old), copy=True)


def placed_like(new: object, old: object, *, casts: bool = True) -> object:
    """`new`, on the devices and in the floating dtypes of what it replaces, if not `tensor([])`."""

    def place(tensor: Tensor, like: object) -> Tensor:
        if not isinstance(like, Tensor):
            return tensor
        return transfer(tensor, like if casts and not is_blank(like) else like.device)

    mine, theirs = leaves(new), leaves(old)
    if theirs and [(x.device, x.dtype) for x in mine] != [(x.device, x.dtype) for x in theirs]:
        try:
            new = apply(place, new, old)
        except StructureError:  # Items need not be alike.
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
    for dim in reversed(range(len(shape))):
        size = shape[dim]
        items = [Rows(items[at * size : (at + 1) * size]) for at in range(prod(shape[:dim]))]
    return items[0]


def stacked_rows(lists: Sequence[Sequence[Any]], dim: int) -> Rows[Any]:
    if dim == 0:
        return Rows(map(_unshared, lists))
    if len(set(map(len, lists))) > 1:
        raise StructureError("the lists differ in length, so they have no place for a dimension.")
    columns = zip(*lists, strict=True)
    if dim == 1:
        return Rows(map(_unshared, columns))
    return Rows(stacked_rows([_inner(row, None) for row in each], dim - 1) for each in columns)


def _unshared(items: Sequence[Any]) -> Rows[Any]:
    """The rows of a second dimension belong to the list, as those of the first do."""
    if Rows not in map(type, items):
        return Rows(items)
    return Rows([_unshared(item) if type(item) is Rows else item for item in items])


def _inner(row: Any, size: int | None) -> Rows[Any]:
    if not isinstance(row, Rows):
        raise StructureError(
            f"this list has one batch dimension, since an item is {instance_of(type(row))}. For "
            "more, make it Rows of Rows, as stack does. To pick several rows, index with a list."
        )
    if size not in (None, len(row)):
        raise StructureError(f"a row of this list has {len(row)} items, where others have {size}.")
    return row


def checked_items(value: Any, like: object) -> Sequence[Any]:
    items = value if is_array(value) and value.ndim else items_of(value)
    if items is None:
        raise different_kinds(type(like), value)
    return items


def _coordinates(position: int, inner_sizes: Shape) -> list[int]:
    coordinates = [position]
    for size in reversed(inner_sizes):
        coordinates[:1] = divmod(coordinates[0], size)
    return coordinates


def _assign(
    target: Any, positions: Sequence[int], new: Sequence[Any], inner_sizes: Shape = ()
) -> None:
    copied: set[int] = set()
    for position, item in zip(positions, new, strict=True):
        if not inner_sizes:
            target[position] = item
            continue
        row, (*outer, last) = target, _coordinates(position, inner_sizes)
        for at in outer:
            if id(row[at]) not in copied:  # As from `[row] * n`, it may stand in other rows too.
                row[at] = row[at].copy()
                copied.add(id(row[at]))
            row = row[at]
        row[last] = item
