"""A value that belongs to the whole batch, and has no rows, as a column."""

import reprlib
from collections.abc import Sequence
from typing import Any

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
from transferable._rows.places import Counts, Twins
from transferable._rows.rule import Reading, reading_of
from transferable._rows.writing.refill import Refill
from transferable._rows.writing.writes import Writes
from transferable._rules.keep import AS_IS, PRIVATE, WHOLE
from transferable._rules.rules import Rules
from transferable._tree.equality import same_constant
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
            return value
        if (items := self._items_opposite(twins)) is not None:
            return items.join(twins, items.counts(twins))
        if not self.rules.flags & WHOLE and is_data(value):
            return column_class_of(value).stacked_losses(twins[self.key])
        return agreed(twins[self.key])

    def put(self, picks: Picks, twins: Twins, writes: Writes) -> None:
        source = twins[self.key]
        if not self._is_unseen():
            refuse_hidden_tensors(self.value, self.rules)
            if picks.count and source is not self.value:
                Refill(writes, may_differ=picks.covers_all()).add(self.value, source)

    def stack(self, twins: Twins, dim: int) -> Any:
        items = None if self._is_unseen() else self._items_opposite(twins)
        return self.join(twins, None) if items is None else items.stack(twins, dim)

    def where(self, choice: Choice, twins: Twins) -> Any:
        return self.checked() if self._is_unseen() else agreed([self.checked(), twins[self.key]])

    def fill(self, choice: Choice, number: complex) -> Any:
        return self.checked()

    def allocate(self, shape: Shape, memory: Memory) -> Any:
        return memory.constant(self)

    def reshape(self, old: Shape, new: Shape) -> Any:
        return self.checked()

    def checked(self) -> Any:
        """The value, unless it could be out of step with the new rows."""
        return refuse_hidden_tensors(self.value, self.rules)

    def _items_opposite(self, twins: Twins) -> Items | None:
        """Opposite None, another batch's list of samples. `collate` makes a list of Nones None."""
        if self.value is None and not self.rules.flags & WHOLE:
            for other in twins[self.key]:
                if reading_of(other, self.rules, is_outermost=self.is_outermost) is Reading.ITEMS:
                    return Items(other, self.parent, self.key, self.rules)
        return None

    def _is_unseen(self) -> bool:
        """Whether the value is passed on with no copy and no comparison, as under Keep.AS_IS."""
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
            for_a_loss = " To stack a loss, make it a 0-dim tensor." * isinstance(first, float)
            raise StructureError(
                f"the values differ: {reprlib.repr(first)} against {reprlib.repr(other)}. Give "
                "the field one value for each sample, or mark it Keep.AS_IS to take the first."
                f"{for_a_loss}"
            )
    return with_own_data(first)


def refuse_hidden_tensors(value: Any, rules: Rules) -> Any:
    """Return the value, unless it is an unknown object with tensors, which may have rows."""
    if not may_hide_tensors(type(value)) or rules.flags & (WHOLE | AS_IS | PRIVATE):
        return value
    plan = plan_of(type(value))
    is_unknown = plan.is_leaf and not (plan.is_tensor or plan.is_users_choice)
    if (plan.moves_itself and plan.is_leaf) or (is_unknown and search(value).tensors):
        raise StructureError(
            f"{instance_of(type(value))} holds tensors, but has no known structure to split or "
            "join. If each has a row for each sample, call register_attributes. If not, give it a "
            "Handler with `batch_size`, `take` and `concat`, or mark it Keep.WHOLE or Keep.LIST."
        )
    return value
