"""A value that belongs to the whole batch, and has no rows, as a column."""

import reprlib
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from transferable._dispatch.cache import plan_of
from transferable._dispatch.search import may_hide_tensors, search
from transferable._messages.errors import StructureError
from transferable._messages.formatting import instance_of
from transferable._rows.columns.column import Column, Memory, with_own_data
from transferable._rows.columns.dense import column_class_of
from transferable._rows.columns.items import Items
from transferable._rows.contents import has_rows
from transferable._rows.data import is_data
from transferable._rows.indexing.grid import Choice
from transferable._rows.indexing.index import Cuts, Picks, Shape
from transferable._rows.joining.padding import check_fits
from transferable._rows.places import Counts, Twins
from transferable._rows.rule import Reading, reading_of
from transferable._rows.writing.refill import Refill
from transferable._rows.writing.writes import Writes
from transferable._rules.keep import AS_IS, AS_IS_BY_CLASS, PRIVATE, WHOLE
from transferable._rules.rules import Rules
from transferable._tree.equality import has_meaningful_equality, same_constant, same_value
from transferable._walk.pairing import different_kinds


class Whole(Column):
    """Every part of a cut gets the value, and the batches of a join must agree on it."""

    __slots__ = ()

    def take(self, picks: Picks) -> Any:
        is_shared = picks.is_basic or self._is_unseen()
        return self.checked() if is_shared else with_own_data(self.checked())

    def split(self, cuts: Cuts) -> Sequence[Any]:
        return [self.checked()] * len(cuts.sizes)

    def unbind(self, total: int) -> Sequence[Any]:
        return [self.checked()] * total

    def join(self, twins: Twins, counts: Counts) -> Any:
        value = self.checked()
        if self._is_unseen():
            return carried_along(twins[self.key], self.rules)
        if (items := self._items_opposite(twins[self.key])) is not None:
            return items.join(twins, items.counts(twins))
        if not self.rules.flags & WHOLE and is_data(value):
            return column_class_of(value).stacked_losses(twins[self.key])
        return agreed(twins[self.key])

    def padding(self, count: int) -> Any:
        """A 0-dim tensor, such as a loss, has a value for each batch, and so is filled too."""
        if self.value is None or self.rules.flags & (WHOLE | AS_IS | PRIVATE):
            return self.value
        if not isinstance(self.value, Tensor) or self.rules.fill is None:
            return super().padding(count)
        check_fits(self.rules.fill.value, self.value.dtype)
        return self.value.new_full((), self.rules.fill.value)

    def put(self, picks: Picks, twins: Twins, writes: Writes) -> None:
        source = twins[self.key]
        refuse_hidden_tensors(self.value, self.rules)
        if not picks.count or source is self.value:
            return
        if self._is_unseen():
            carried_along([self.value, source], self.rules)
        else:
            Refill(writes, may_differ=picks.covers_all()).add(self.value, source)

    def stack(self, twins: Twins, dim: int) -> Any:
        items = self._items_opposite(twins[self.key])
        if items is not None:
            return items.stack(twins, dim)
        if dim and is_data(self.value) and not self.rules.flags & (WHOLE | AS_IS | PRIVATE):
            raise StructureError(
                f"this has no dimension, so it cannot have the new one in place {dim}. Give it a "
                "value for each row, or stack it apart from the rest."
            )
        return self.join(twins, None)

    def where(self, choice: Choice, twins: Twins) -> Any:
        value, other = self.checked(), twins[self.key]
        if self._is_unseen():
            return carried_along([value, other], self.rules)
        items = self._items_opposite([other])
        return agreed([value, other]) if items is None else items.choose(choice, value, other)

    def fill(self, choice: Choice, number: complex) -> Any:
        return self.checked()

    def allocate(self, shape: Shape, memory: Memory) -> Any:
        return memory.constant(self)

    def reshape(self, old: Shape, new: Shape) -> Any:
        return self.checked()

    def checked(self) -> Any:
        """The value, unless it could be out of step with the new rows."""
        return refuse_hidden_tensors(self.value, self.rules)

    def _items_opposite(self, others: Sequence[Any]) -> Items | None:
        """Opposite None, another batch's list of samples. `collate` makes a list of Nones None."""
        if self.value is None and not self.rules.flags & (WHOLE | AS_IS):
            for other in others:
                if reading_of(other, self.rules, is_outermost=self.is_outermost) is Reading.ITEMS:
                    return Items(other, self.parent, self.key, self.rules)
        return None

    def _is_unseen(self) -> bool:
        """Whether the value is private or under Keep.AS_IS, and so is never copied or written."""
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
    """The one value that several samples or batches have, which must be equal in all."""
    first = values[0]
    for other in values:
        if (first is None) != (other is None):
            raise different_kinds(type(first), other)
        if not same_constant(first, other):
            raise _different_values(first, other)
    return with_own_data(first)


def carried_along(values: Sequence[Any], rules: Rules) -> Any:
    """The first value of a private attribute or a Keep.AS_IS field, which stands for the others.

    Only `keep=` in the call itself says that values which differ may be dropped.
    """
    first, is_declared = values[0], rules.flags & AS_IS_BY_CLASS
    if not is_declared and (rules.flags & AS_IS or callable(first)):
        return first
    for other in values:
        # A private object without `==`, such as a lock, is a tool and no sample's data.
        if not same_value(first, other, loosely=not is_declared, may_wait=False):
            raise _different_values(first, other)
    return first


def _different_values(first: object, other: object) -> StructureError:
    message = (
        f"the values differ: {reprlib.repr(first)} against {reprlib.repr(other)}, and the result "
        "could keep only one. Take any rule off the field, and give it one value for each sample: "
        "in collate, mark it Keep.LIST, and in a batch, make it Rows."
    )
    if isinstance(first, float):
        message += " To stack a loss, make it a 0-dim tensor."
    if plan_of(type(first)).is_leaf and not has_meaningful_equality(first):
        name = type(first).__qualname__
        message += f" Each {name} equals only itself, so a constant must be one shared object."
    return StructureError(message)


def refuse_hidden_tensors(value: Any, rules: Rules) -> Any:
    """Return the value, unless it is an unknown object with tensors, which may have rows."""
    if not may_hide_tensors(type(value)) or rules.flags & (WHOLE | AS_IS | PRIVATE):
        return value
    plan = plan_of(type(value))
    is_unknown = plan.is_leaf and not (plan.is_tensor or plan.user_decides_moves)
    if (plan.moves_itself and plan.is_leaf) or (is_unknown and search(value).tensors):
        raise StructureError(
            f"{instance_of(type(value))} holds tensors, but has no known structure to split or "
            "join. If each has a row for each sample, call register_attributes. If not, give it a "
            "Handler with `batch_size`, `take` and `concat`. If it is one sample's, mark it "
            "Keep.LIST, and only if it is a constant, Keep.WHOLE."
        )
    return value
