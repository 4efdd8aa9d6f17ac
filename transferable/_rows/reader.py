"""Reading a batch into a table."""

import dataclasses
from collections.abc import Hashable
from typing import Any

from attrs import NOTHING
from torch import Size, Tensor, jagged, strided

from transferable._dispatch.cache import plan_of
from transferable._dispatch.form import RECORD, SEQUENCE
from transferable._dispatch.plan import Plan
from transferable._messages.errors import passed
from transferable._messages.paths import is_state, name_of
from transferable._rows.columns import arrays as arrays
from transferable._rows.columns.column import Branch, Column, Computed, Top
from transferable._rows.columns.counted import Counted, within_counts
from transferable._rows.columns.dense import Array, Dense, Subclass
from transferable._rows.columns.items import Items, Notes
from transferable._rows.columns.own import Own, without
from transferable._rows.columns.own_dimensions import OwnDimensions
from transferable._rows.columns.sparse import Jagged, Nested, Sparse
from transferable._rows.columns.whole import Undeclared, Whole
from transferable._rows.joining.numbers import is_number
from transferable._rows.joining.padding import row_count
from transferable._rows.rule import (
    Reading,
    computes_its_items,
    holds_data,
    items_of,
    reading_of,
    refusal,
)
from transferable._rows.table import Table
from transferable._rules.keep import (
    AS_IS,
    BESIDE_ITEMS,
    DECLARED,
    LIST,
    PAD_IS_GIVEN,
    PADDED,
    PRIVATE,
    ROW_STATE,
    UNDECLARED,
    WHOLE,
    Axis,
)
from transferable._rules.rules import Rules
from transferable._types.rows import Rows
from transferable._walk.depth import SHALLOW, Depth, deeper
from transferable._walk.walk import Step, Walk


class RowWalk(Walk[None]):
    """What reading a batch and collating samples share: the flags on attributes."""

    obeys = AS_IS | WHOLE | LIST | DECLARED | PADDED | PAD_IS_GIVEN
    obeys |= PRIVATE | UNDECLARED | BESIDE_ITEMS | ROW_STATE

    def special_keys(self, plan: Plan) -> list[str | int]:
        return [*super().special_keys(plan), *_fields_not_passed_in(plan.cls)]

    def rules_below(self, plan: Plan, key: Hashable) -> Rules:
        rules, name = super().rules_below(plan, key), name_of(key)
        flags = rules.flags & ~UNDECLARED
        if issubclass(plan.cls, Rows) and rules.axis is not None and rules.dim > 0:
            rules = rules._replace(axis=Axis(rules.dim - 1, counts=rules.axis.counts))
        if not is_state(key):
            flags |= UNDECLARED if name in _fields_not_passed_in(plan.cls) else 0
        elif name in plan.form.row_state:
            flags |= ROW_STATE
        elif str(name).startswith("_"):
            flags |= PRIVATE
        else:
            flags |= UNDECLARED if plan.kind & RECORD else BESIDE_ITEMS
        return rules._replace(flags=flags, in_state=False)

    def inert(self) -> Step:
        return lambda obj, *rest: self.step(type(obj))(obj, *rest)

    def is_mere_state(self, value: object) -> bool:
        """Whether it is an attribute that is no field, and is carried along as it is."""
        flags = self.rules.flags
        is_state = flags & (PRIVATE | BESIDE_ITEMS) and not flags & LIST
        return bool(is_state) and not (isinstance(value, Rows) or holds_data([value]))


class Reader(RowWalk):
    """A step is `(value, parent, key, table, depth)`, and adds to the table."""

    def read(self, batch: object, top: Top) -> Table:
        table = Table(top)
        step = self.steps.get(type(batch)) or self.step(type(batch))
        step(batch, top, None, table, top.depth)
        return table

    def read_inside(self, batch: object, top: Top) -> Table:
        """As if the batch's own class had no batching operations."""
        table = Table(top)
        self.derived_step(type(batch))(batch, top, None, table, top.depth)
        return table

    def choose(self, plan: Plan) -> Step:
        rules, operations = self.rules, without("collate", plan.operations)
        if rules.flags & (WHOLE | AS_IS | ROW_STATE):
            return self._adding(Whole if rules.flags & (WHOLE | AS_IS) else Notes)
        if rules.axis is not None and rules.axis.counts:
            return self._counted()
        derived = self.derive(plan)
        kind = OwnDimensions if {"collate", "uncollate"} <= plan.operations.keys() else Own
        is_listed = rules.flags & LIST and (plan.is_leaf or plan.kind == SEQUENCE)

        def own(value: Any, parent: Branch, key: Hashable, table: Table, depth: Depth) -> None:
            if plan.is_tensor and not value.ndim:
                derived(value, parent, key, table, depth)
            else:
                readers = self.read, self.read_inside
                table.columns.append(kind(value, parent, key, rules, operations, readers, depth))

        step = own if operations and not is_listed else derived

        def state(value: Any, parent: Branch, key: Hashable, table: Table, depth: Depth) -> None:
            if self.is_mere_state(value):
                is_doubtful = not rules.flags & PRIVATE and plan.cls is list and value
                table.columns.append(
                    (Undeclared if is_doubtful else Whole)(value, parent, key, rules)
                )
            else:
                step(value, parent, key, table, depth)

        return state if rules.flags & (PRIVATE | BESIDE_ITEMS) else step

    def derive(self, plan: Plan) -> Step:
        rules, enter = self.rules, self._entering(plan)
        is_number_like = issubclass(plan.cls, Size) or (
            is_number(plan.cls) and plan.cls is not bool
        )

        def step(value: Any, parent: Branch, key: Hashable, table: Table, depth: Depth) -> None:
            reading = reading_of(value, rules, is_outermost=depth == 0)
            if reading is Reading.FIELDS:
                if computes_its_items(value, plan):
                    first = len(table.branches)
                    self.step(dict)(dict(value), parent, key, table, depth)
                    table.branches[first].__class__ = Computed
                else:
                    enter(value, parent, key, table, depth)
                return
            kind: type[Column]
            if reading is Reading.ROWS:
                kind, count = _kind_of_rows(value, plan), row_count(value, rules.dim)
            elif reading is Reading.ITEMS:
                kind, count = Items, len(items_of(value) or ())
            elif reading is Reading.WHOLE:
                is_doubtful = rules.flags & UNDECLARED and (is_number_like or plan.is_tensor)
                kind, count = Undeclared if is_doubtful else Whole, None
            else:
                raise refusal(value, reading)
            table.columns.append(kind(value, parent, key, rules, count))

        return enter if plan.cls is dict else step

    def _adding(self, kind: type[Column]) -> Step:
        rules = self.rules
        return lambda value, parent, key, table, depth: table.columns.append(
            kind(value, parent, key, rules)
        )

    def _counted(self) -> Step:
        rules, read = self.rules, self.under(within_counts(self.rules)).read
        return lambda value, parent, key, table, depth: table.columns.append(
            Counted(value, parent, key, rules, read, depth + 1)
        )

    def _entering(self, plan: Plan) -> Step:
        find, routes, *_ = self.lanes(plan)
        rules, below = self.rules, self.under(self.rules_below(plan, None)).rules
        open_ = None if plan.cls is dict else plan.form.open
        is_usual = not (below.flags & (WHOLE | AS_IS | LIST) or below.dim)
        is_usual = is_usual and not (below.axis and below.axis.counts)
        usual = Tensor if is_usual and not self._has_operations(Tensor) else None

        def enter(value: Any, parent: Branch, key: Hashable, table: Table, depth: Depth) -> None:
            if depth >= SHALLOW:
                depth = deeper(value, depth)
            children, frame = (value, None) if open_ is None else open_(value)
            branch = Branch(value, parent, key, rules, plan, children, frame)
            table.branches.append(branch)
            branch.index, columns = len(table.branches), table.columns
            for key, child in children.items():
                # The commonest child, which would otherwise cost most of a small call's time.
                is_dense = type(child) is usual and child.layout is strided and not child.is_nested
                if is_dense and type(key) is str and key not in routes and (shape := child.shape):
                    columns.append(Dense(child, branch, key, below, shape[0]))
                    continue
                try:
                    find(key, child)(child, branch, key, table, depth + 1)
                except Exception as error:
                    passed(error, value, key, plan.label(key))
                    raise

        return enter

    @staticmethod
    def _has_operations(cls: type) -> bool:
        return bool(without("collate", plan_of(cls).operations))


def _kind_of_rows(value: Any, plan: Plan) -> type[Column]:
    if not plan.is_tensor:
        return Array
    if value.is_nested:
        return Jagged if value.layout is jagged else Nested
    if value.layout is not strided:
        return Sparse
    return Dense if plan.cls is Tensor else Subclass


def _fields_not_passed_in(cls: type) -> list[str]:
    """Those with `init=False` and no default, which a constructor works out."""
    missing = dataclasses.MISSING
    names = [
        name
        for name, field in getattr(cls, "__dataclass_fields__", {}).items()
        if not field.init and field.default is missing and field.default_factory is missing
    ]
    fields = getattr(cls, "__attrs_attrs__", ())
    return names + [field.name for field in fields if not field.init and field.default is NOTHING]
