"""The kinds of column that every batch has: tensors, arrays, lists and single values."""

import reprlib
import sys
from collections.abc import MutableSequence, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from transferable._arrays import is_array
from transferable._devices.transfer import transfer
from transferable._dispatch.cache import plan_of
from transferable._dispatch.search import may_hide_tensors, search
from transferable._messages.errors import StructureError
from transferable._messages.formatting import instance_of
from transferable._rows.index import Cuts, One, Picks
from transferable._rows.numbers import (
    array_like,
    from_array,
    is_numeric_array,
    joined_arrays,
    mixed_dtypes,
    survives,
)
from transferable._rows.padding import Padder, check_shapes, row_count
from transferable._rows.rule import (
    JUDGED,
    TEXT,
    Reading,
    has_rows,
    items_of,
    marked,
    reading_of,
    with_items,
)
from transferable._rows.table import Column, Counts, Twins
from transferable._rows.writes import Writes, check_detached, wrong_shape
from transferable._rules.keep import AS_IS, LIST, PRIVATE, WHOLE
from transferable._rules.rules import Rules
from transferable._tree.apply import apply, leaves
from transferable._tree.equality import same_constant
from transferable._types.rows import Rows
from transferable._walk.pairing import different_kinds


def with_rows(values: Sequence[Any], counts: Counts) -> Sequence[Any]:
    """A batch with no rows has no say in a dtype or a shape."""
    if counts is None or all(counts) or not any(counts):
        return values
    return [value for value, count in zip(values, counts, strict=True) if count]


class Dense(Column):
    """A tensor with a dimension."""

    __slots__ = ()

    def take(self, picks: Picks) -> Any:
        axis = self.rules.axis  # `rules.dim` would cost a call.
        return picks.of_tensor(self.value, 0 if axis is None else axis.dim)

    def split(self, cuts: Cuts) -> Sequence[Any]:
        return self.value.split_with_sizes(cuts.sizes, self.rules.dim)  # type: ignore[no-any-return]

    def unbind(self, total: int) -> Sequence[Any]:
        return self.value.unbind(self.rules.dim)  # type: ignore[no-any-return]

    def counts(self, twins: Twins) -> Counts:
        values, dim = twins[self.key], self.rules.dim
        try:
            return [value.shape[dim] for value in values]
        except (AttributeError, IndexError, RuntimeError):
            pass  # The slow way deals with it, or explains it.
        counts = []
        for value in values:
            if is_blank(value):
                counts.append(0)
            elif _check_like(self.value, value).ndim:
                counts.append(row_count(value, dim))
            else:
                return None
        return counts

    def join(self, twins: Twins, counts: Counts) -> Any:
        if counts is None:
            return _stacked_losses(twins[self.key])
        values = twins[self.key]
        if not all(counts):
            values = with_rows(values, counts) if any(counts) else [self.value]
        return self.concatenate(values)

    def concatenate(self, tensors: Sequence[Tensor]) -> Any:
        rules = self.rules
        try:
            if rules.fill is None:
                joined = torch.cat(tuple(tensors), rules.dim)
            else:
                joined = Padder(tensors, rules.fill, rules, rules.dim, self.memo).cat()
        except (RuntimeError, IndexError, TypeError, AttributeError):
            check_shapes([_check_like(self.value, each) for each in tensors], rules.dim, rules)
            raise
        dtype = joined.dtype
        for each in tensors if dtype.is_floating_point else ():
            is_promoted = each.dtype is not dtype and not each.is_floating_point()
            if is_promoted and each.is_cpu and not survives(each, each.to(dtype)):
                raise mixed_dtypes(tensors)
        return joined

    def put(self, picks: Picks, twins: Twins, writes: Writes) -> None:
        axis = self.rules.axis
        writes.add_rows(self.value, 0 if axis is None else axis.dim, picks, twins[self.key])


class Subclass(Dense):
    """A tensor whose class has no batching operations. torch would drop its attributes."""

    __slots__ = ()

    def take(self, picks: Picks) -> Any:
        return with_attributes(super().take(picks), [self.value])

    def split(self, cuts: Cuts) -> Sequence[Any]:
        return [with_attributes(part, [self.value]) for part in super().split(cuts)]

    def unbind(self, total: int) -> Sequence[Any]:
        return [with_attributes(row, [self.value]) for row in super().unbind(total)]

    def concatenate(self, tensors: Sequence[Tensor]) -> Any:
        return with_attributes(super().concatenate(tensors), tensors)

    def put(self, picks: Picks, twins: Twins, writes: Writes) -> None:
        if isinstance(source := twins[self.key], type(self.value)):
            _shared_attributes([self.value, source])
        super().put(picks, twins, writes)


def with_attributes(result: Tensor, sources: Sequence[Any]) -> Tensor:
    if attributes := _shared_attributes(sources):
        vars(result).update(attributes)
    return result


def _shared_attributes(tensors: Sequence[Any]) -> dict[str, Any]:
    cls = type(tensors[0])
    if cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:  # It sees to them itself.
        return {}
    first, *others = (
        {name: value for name, value in getattr(each, "__dict__", {}).items() if name[0] != "_"}
        for each in tensors
    )
    listed = [name for name, value in first.items() if has_rows(value)]
    if listed or not all(same_constant(first, other) for other in others):
        problem = f"attribute {listed[0]!r} could have rows" if listed else "attributes differ"
        raise StructureError(
            f"this {cls.__qualname__}'s {problem}. Register its batching operations, or hold "
            "the samples in a Keep.LIST field."
        )
    return first


class Array(Dense):
    """A NumPy array with a dimension."""

    __slots__ = ()

    split, unbind = Column.split, Column.unbind

    def take(self, picks: Picks) -> Any:
        return self.value[self._at(picks)]

    def concatenate(self, tensors: Sequence[Any]) -> Any:
        rules, tensors = self.rules, [_check_like(self.value, each) for each in tensors]
        if rules.fill is not None and all(map(is_numeric_array, tensors)):
            padder = Padder(list(map(from_array, tensors)), rules.fill, rules, rules.dim, self.memo)
            return padder.cat().numpy()
        check_shapes(tensors, rules.dim, rules._replace(fill=None))
        return joined_arrays(tensors, rules.dim)

    def put(self, picks: Picks, twins: Twins, writes: Writes) -> None:
        target, source, dim = self.value, twins[self.key], self.rules.dim
        if source is None and target.dtype.kind != "O":
            raise different_kinds(type(target), source)
        shape = list(target.shape)
        if type(picks) is One:
            del shape[dim]
        else:
            shape[dim] = picks.count
        if target.dtype.kind == "O" and target.ndim == 1:
            new = self._objects(_new_items(self, source, picks, target))
            new = new.reshape(shape) if len(new) == picks.count else new
        else:
            new = array_like(target, source)
        if list(new.shape) != shape and (picks.count or new.size):
            raise wrong_shape(shape, new.shape, dim, picks)
        writes.claim(target, new, picks)
        if picks.count:
            at = self._at(picks) if new.ndim else (picks.for_numpy(), ...)
            writes.others.append(partial(target.__setitem__, at, new))

    def _at(self, picks: Picks) -> tuple[Any, ...]:
        return (*[slice(None)] * (self.rules.dim % self.value.ndim), picks.for_numpy())

    def _objects(self, items: Sequence[Any]) -> Any:
        return array_like(self.value, sys.modules["numpy"].fromiter(items, object, len(items)))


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
        new = _new_items(self, twins[self.key], picks, target)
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


class Whole(Column):
    """A value of the whole batch."""

    __slots__ = ()

    def take(self, picks: Picks) -> Any:
        return self.checked()

    def split(self, cuts: Cuts) -> Sequence[Any]:
        return [self.checked()] * len(cuts.sizes)

    def unbind(self, total: int) -> Sequence[Any]:
        return [self.checked()] * total

    def join(self, twins: Twins, counts: Counts) -> Any:
        value = self.checked()
        if self._is_unseen():
            return value
        if not self.rules.flags & WHOLE and (isinstance(value, Tensor) or is_array(value)):
            return _stacked_losses(twins[self.key])
        return agreed(twins[self.key])

    def put(self, picks: Picks, twins: Twins, writes: Writes) -> None:
        source = twins[self.key]
        if not self._is_unseen():
            refuse_hidden_tensors(self.value, self.rules)
            if picks.count and source is not self.value:
                writes.add_whole(self.value, source, may_differ=picks.covers_all())

    def checked(self) -> Any:
        return refuse_hidden_tensors(self.value, self.rules)

    def _is_unseen(self) -> bool:
        return bool(self.rules.flags & (AS_IS | PRIVATE)) and not self.rules.flags & WHOLE


class Undeclared(Whole):
    """An attribute that nobody passed in, and so may have been worked out from the rows."""

    __slots__ = ()

    def checked(self) -> Any:
        if not has_rows(self.parent.value):
            return self.value
        cure = "Rows" if type(self.value) is list else "a property"
        raise StructureError(
            f"this {type(self.value).__qualname__} is no field that the constructor takes, and may "
            f"describe the old rows. If it does, make it {cure}. If not, mark it Keep.WHOLE."
        )


def agreed(values: Sequence[Any]) -> Any:
    """The value of the whole batch that several samples or batches have."""
    first = values[0]
    for other in values:
        if (first is None) != (other is None):
            raise different_kinds(type(first), other)
        if not same_constant(first, other):
            raise StructureError(
                f"the values differ: {reprlib.repr(first)} against {reprlib.repr(other)}. Give "
                "the field one value for each sample, or mark it Keep.AS_IS to take the first."
            )
    return first


def refuse_hidden_tensors(value: Any, rules: Rules) -> Any:
    """Repeating or gathering such an object would put its rows out of step."""
    if not may_hide_tensors(type(value)) or rules.flags & (WHOLE | AS_IS | PRIVATE):
        return value
    plan = plan_of(type(value))
    is_unknown = plan.is_leaf and not (plan.is_tensor or plan.is_users_choice)
    if (plan.moves_itself and plan.is_leaf) or (is_unknown and search(value).tensors):
        raise StructureError(
            f"{instance_of(type(value))} holds tensors, but has no known structure to split or "
            "join. Describe it with register_attributes or register_collection, or mark its field "
            "Keep.WHOLE or Keep.LIST."
        )
    return value


def _stacked_losses(values: Sequence[Any]) -> Any:
    """Each 0-dim tensor is one item, beside those that an earlier join has stacked."""
    first = values[0]
    for value in values:
        if _check_like(first, value).ndim > 1:
            raise StructureError(
                f"this has no dimension in one batch and {value.ndim} in another. Reshape it."
            )
    present = [value.reshape(-1) for value in values if value.shape != (0,)]
    return torch.cat(present) if isinstance(first, Tensor) else joined_arrays(present, 0)


def _check_like(first: object, other: Any) -> Any:
    """A tensor is joined with tensors, and an array with arrays."""
    if not (isinstance(other, Tensor) if isinstance(first, Tensor) else is_array(other)):
        raise different_kinds(type(first), other) from None
    return other


def is_blank(value: Any) -> bool:
    """What a batch with no rows may well have in place of any column."""
    if isinstance(value, Tensor) or is_array(value):
        return value.ndim == 1 and not row_count(value, 0)
    return type(value) in (list, tuple, Rows) and not value


def _items(sequence: Any) -> Sequence[Any]:
    return sequence if type(sequence) is list else items_of(sequence) or ()


def _new_items(column: Column, source: Any, picks: Picks, old: Any) -> Sequence[Any]:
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
