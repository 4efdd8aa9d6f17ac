"""Lists with one item for each sample, as columns."""

from collections.abc import MutableSequence, Sequence
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor

from transferable._arrays import is_array
from transferable._devices.transfer import transfer
from transferable._dispatch.search import may_hide_tensors
from transferable._messages.errors import StructureError
from transferable._messages.formatting import instance_of
from transferable._rows.index import Cuts, One, Picks
from transferable._rows.padding import row_count
from transferable._rows.rule import (
    JUDGED,
    TEXT,
    Reading,
    items_of,
    marked,
    reading_of,
    with_items,
)
from transferable._rows.table import Column, Counts, Twins
from transferable._rows.writes import Writes, check_detached
from transferable._rules.keep import LIST
from transferable._rules.rules import Rules
from transferable._tree.apply import apply, leaves
from transferable._types.rows import Rows
from transferable._walk.pairing import different_kinds


class Items(Column):
    """A sequence with one item for each sample."""

    __slots__ = ()

    def take(self, picks: Picks) -> Any:
        picked = picks.of_items(_items(self.value))
        return picked if type(picks) is One else self._holding(picked)

    def split(self, cuts: Cuts) -> Sequence[Any]:
        items = _items(self.value)
        return [self._holding(span.of_items(items)) for span in cuts.spans()]

    def unbind(self, total: int) -> Sequence[Any]:
        return _items(self.value)

    def counts(self, twins: Twins) -> Counts:
        counts = []
        for value in twins[self.key]:
            if value is not self.value and not is_blank(value):
                self.check_reading(value, Reading.ITEMS)
            counts.append(len(_items(value)))
        return counts

    def join(self, twins: Twins, counts: Counts) -> Any:
        return self._holding(list(chain.from_iterable(map(_items, twins[self.key]))))

    def put(self, picks: Picks, twins: Twins, writes: Writes) -> None:
        target = self.value
        if not isinstance(target, MutableSequence):
            raise StructureError(
                f"{instance_of(type(target))} cannot be changed in place. Make it a list."
            )
        new = new_items(self, twins[self.key], picks, target)
        if not (isinstance(target, Rows) or self.rules.flags & LIST):
            self._check_still_items(new)
        writes.claim(target, new, picks)
        writes.others.append(partial(_assign, target, picks.positions(), new))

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
            return Rows(items)
        new = with_items(self.value, items)
        return marked(new, Reading.ITEMS, self.rules, is_outermost=self.is_outermost)


class Notes(Column):
    """A form's `row_state`: a list that follows the rows while it can, and is None otherwise."""

    __slots__ = ()

    def take(self, picks: Picks) -> Any:
        is_in_step = self.value and len(self.value) == picks.total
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


def joined_notes(lists: Sequence[Any], siblings: Sequence[Rules]) -> list[Any] | None:
    """Padding on the left shifts the positions that a tokenizer's offsets refer to."""
    is_shifted = any(rules.fill is not None and rules.fill.side == "left" for rules in siblings)
    return None if is_shifted or None in lists else list(chain.from_iterable(lists))


def is_blank(value: Any) -> bool:
    """What a batch with no rows may well have in place of any column."""
    if isinstance(value, Tensor) or is_array(value):
        return value.ndim == 1 and not row_count(value, 0)
    return type(value) in (list, tuple, Rows) and not value


def _items(sequence: Any) -> Sequence[Any]:
    return sequence if type(sequence) is list else items_of(sequence) or ()


def new_items(column: Column, source: Any, picks: Picks, old: Any) -> Sequence[Any]:
    """Copies, since the caller may go on to change the originals."""
    new = [source] if type(picks) is One else source if is_array(source) else items_of(source)
    if new is None:
        raise different_kinds(type(column.value), source)
    if len(new) != picks.count:
        raise StructureError(f"the index picks {picks.count} rows, but this has {len(new)}.")
    if not any(map(may_hide_tensors, set(map(type, new)))):
        return list(new)
    return [_copy_like(item, old[at]) for item, at in zip(new, picks.positions(), strict=True)]


def _copy_like(new: object, old: object) -> object:
    """An item, on the devices and in the floating dtypes of the one that it replaces."""
    if isinstance(new, TEXT):
        return new
    check_detached(new, old)
    mine, theirs = leaves(new), leaves(old)
    if theirs and [(x.device, x.dtype) for x in mine] != [(x.device, x.dtype) for x in theirs]:
        try:
            new = apply(lambda x, y: transfer(x, y) if isinstance(y, Tensor) else x, new, old)
        except StructureError:  # Items need not be alike.
            new = apply(lambda x: transfer(x, theirs[0].device), new)
    return transfer(new, copy=True)


def _assign(target: MutableSequence[Any], positions: Sequence[int], new: Sequence[Any]) -> None:
    for position, item in zip(positions, new, strict=True):
        target[position] = item
