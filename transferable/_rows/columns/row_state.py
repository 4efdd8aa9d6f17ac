"""A form's `row_state`, such as a tokenizer's encodings, as a column.

It is a list that follows the rows while it can. Where it cannot, it becomes None.
"""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

from transferable._rows.columns.column import Column
from transferable._rows.columns.items import assign_items
from transferable._rows.indexing.grid import Choice
from transferable._rows.indexing.index import Picks
from transferable._rows.places import Counts, Twins
from transferable._rows.writing.writes import Writes
from transferable._rules.rules import Rules


class RowState(Column):
    __slots__ = ()

    def take(self, picks: Picks) -> Any:
        is_in_step = self.value and len(self.value) == picks.total and len(picks.shape) < 2
        return [self.value[at] for at in picks.positions()] if is_in_step else None

    def join(self, twins: Twins, counts: Counts) -> Any:
        parent = self.parent
        return joined_row_state(
            twins[self.key], [parent.rules.below(parent.plan, x) for x in twins]
        )

    def put(self, picks: Picks, twins: Twins, writes: Writes) -> None:
        old, new = self.value, twins[self.key]
        if old and new and old is not new and (len(old), len(new)) == (picks.total, picks.count):
            writes.others.append(partial(assign_items, old, picks.positions(), list(new)))
        elif old and picks.count:
            name = getattr(self.key, "name", self.key)
            writes.others.append(partial(vars(self.parent.value).__setitem__, name, None))

    def where(self, choice: Choice, twins: Twins) -> Any:
        both, picks = joined_row_state([self.value, twins[self.key]], ()), choice.picks()
        return picks.of_items(both) if both and len(both) == picks.total else None

    def _drop(self, *_: Any, **__: Any) -> Any:
        return None

    fill = allocate = reshape = stack = _drop


def joined_row_state(lists: Sequence[Any], siblings: Sequence[Rules]) -> list[Any] | None:
    """The lists end to end, given the rules of the fields beside them.

    Padding on the left shifts the positions that a tokenizer's offsets refer to, so it drops them.
    """
    is_shifted = any(rules.fill is not None and rules.fill.side == "left" for rules in siblings)
    return None if is_shifted or None in lists else list(chain.from_iterable(lists))
