"""Reading a batch into a table: a branch for each container of fields, and columns for the rest."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from torch import Size, Tensor, strided
from torch.compiler import is_dynamo_compiling

from transferable._dispatch.cache import plan_of
from transferable._dispatch.form import SEQUENCE, Close, Open
from transferable._dispatch.plan import Plan
from transferable._messages.errors import passed
from transferable._rows.columns.column import Column
from transferable._rows.columns.counted import Counted, within_counts
from transferable._rows.columns.dense import Dense
from transferable._rows.columns.items import Items
from transferable._rows.columns.own import Own
from transferable._rows.columns.own_calls import batching_without
from transferable._rows.columns.own_dimensions import OwnDimensions
from transferable._rows.columns.row_state import RowState
from transferable._rows.columns.strided import Strided
from transferable._rows.columns.whole import Undeclared, Whole
from transferable._rows.contents import is_computed_mapping, items_of
from transferable._rows.data import is_number
from transferable._rows.joining.shapes import row_count
from transferable._rows.places import Branch, ComputedMapping, Opener, Top
from transferable._rows.row_walk import RowWalk
from transferable._rows.rule import Reading, always_holds_fields, reading_of, refusal
from transferable._rows.table import Table
from transferable._rows.unrolled.cache import Structures
from transferable._rules.keep import (
    AS_IS,
    BESIDE_ITEMS,
    FIELDS,
    LIST,
    LIST_BY_CLASS,
    PRIVATE,
    ROW_STATE,
    UNDECLARED,
    WHOLE,
    Keep,
)
from transferable._rules.rules import Rules
from transferable._types.rows import Rows
from transferable._walk.depth import SHALLOW, Depth, deeper
from transferable._walk.walk import Step

# The classes of the keys of fields and items. Any other key may be that of an attribute.
_PLAIN_KEYS = (str, int)


class Reader(RowWalk):
    """Each step takes `(value, parent, key, table, depth)`, and adds the value to the table."""

    def read(self, batch: object, top: Top) -> Table:
        if top.depth == 0 and not is_dynamo_compiling():
            table: Table = self.cached(Reader._remembering, type(batch))(batch, top)
        else:
            table = _table_by(self.step(type(batch)), batch, top)
        return _with_empty_lists_settled(table) if table.empty_lists else table

    def read_inside(self, batch: object, top: Top) -> Table:
        """`read`, as if the batch's own class had no batching operations."""
        return _with_empty_lists_settled(_table_by(self.derived_step(type(batch)), batch, top))

    def _remembering(self, plan: Plan) -> Step:
        """The function that reads a whole batch, and is quicker at structures that repeat."""
        return Structures(partial(_table_by, self.step(plan.cls))).read

    def choose(self, plan: Plan) -> Step:
        """A rule comes first, then the type's own operations, and then the rule for rows."""
        rules = self.rules
        if rules.flags & (WHOLE | AS_IS):
            return self._adding(Whole)
        if rules.flags & ROW_STATE:
            return self._adding(RowState)
        if rules.axis is not None and rules.axis.counts:
            return self._counted()
        is_listed = rules.flags & LIST and (plan.is_leaf or plan.kind == SEQUENCE)
        step = self._own(plan) if _cuts_itself(plan) and not is_listed else self.derive(plan)
        return self._attribute(plan, step) if rules.flags & (PRIVATE | BESIDE_ITEMS) else step

    def derive(self, plan: Plan) -> Step:
        """The step that follows the rule for rows."""
        rules, enter = self.rules, self._entering(plan)
        whole = Undeclared if rules.flags & UNDECLARED and _may_describe_rows(plan) else Whole

        def step(value: Any, parent: Branch, key: Hashable, table: Table, depth: Depth) -> None:
            reading = reading_of(value, rules, is_outermost=depth == 0)
            if reading is Reading.ITEMS:
                _add_items(Items(value, parent, key, rules, len(items_of(value) or ())), table)
            elif reading is Reading.WHOLE:
                table.columns.append(whole(value, parent, key, rules))
            elif reading is not Reading.FIELDS:
                raise refusal(value, reading)
            elif is_computed_mapping(value, plan):
                # It is read as a dict, whose branch then learns to rebuild the mapping's own class.
                first = len(table.branches)
                self.step(dict)(dict(value), parent, key, table, depth)
                table.branches[first].__class__ = ComputedMapping
            else:
                enter(value, parent, key, table, depth)

        if plan.is_leaf and plan.is_data and not rules.flags & LIST:
            return self._data(plan, step)
        if plan.cls is list and not rules.flags & (LIST | FIELDS):
            return self._following_list_rule(step)
        return enter if always_holds_fields(plan) else step

    def _data(self, plan: Plan, by_rule: Step) -> Step:
        """The step for a tensor or an array. One that has a dimension always has rows."""
        assert plan.leaf_kind is not None
        rules, dim, column_class = self.rules, self.rules.dim, plan.leaf_kind.column_class

        def step(value: Any, parent: Branch, key: Hashable, table: Table, depth: Depth) -> None:
            if value.ndim:
                cls = column_class(value) or Dense
                table.columns.append(cls(value, parent, key, rules, row_count(value, dim)))
            else:
                by_rule(value, parent, key, table, depth)

        return step

    def _following_list_rule(self, by_rule: Step) -> Step:
        """The step for a plain list, which follows its items' `list_rule` if they have one."""

        def step(items: list[Any], *rest: Any) -> None:
            first = next((item for item in items if item is not None), None)
            rule = plan_of(type(first)).form.list_rule
            (by_rule if rule is None else self._step_for_rule(rule(items), by_rule))(items, *rest)

        return step

    def _step_for_rule(self, said: Keep | None, otherwise: Step) -> Step:
        """The step for a plain list of which an adapter has said something, or nothing."""
        if said is None or self.rules.flags & (LIST | FIELDS):
            return otherwise
        flags = self.rules.flags | said.value | (LIST_BY_CLASS if said is Keep.LIST else 0)
        return self.under(self.rules._replace(flags=flags)).step(list)

    def _finder(self, plan: Plan, find: Callable[[Hashable, Any], Step]) -> Any:
        """`find`, with the rules that the plan has for a field only where it is a plain list."""

        def find_with_rules(key: Hashable, child: Any) -> Step:
            step = find(key, child)
            if type(child) is not list or type(key) is not str or key not in plan.list_rules:
                return step
            below = self.under(self.rules_below(plan, key))
            return below._step_for_rule(plan.list_rules[key](child), step)

        return find_with_rules if plan.list_rules else find

    def _adding(self, cls: type[Column]) -> Step:
        rules = self.rules
        return lambda value, parent, key, table, depth: table.columns.append(
            cls(value, parent, key, rules)
        )

    def _counted(self) -> Step:
        rules, read = self.rules, self.under(within_counts(self.rules)).read

        def counted(value: Any, parent: Branch, key: Hashable, table: Table, depth: Depth) -> None:
            table.columns.append(Counted(value, parent, key, rules, read, depth + 1))
            table.may_copy_parts = True

        return counted

    def _own(self, plan: Plan) -> Step:
        """The step for a type with batching operations of its own."""
        rules, derived = self.rules, self.derive(plan)
        operations = batching_without("collate", plan.operations)
        cls = OwnDimensions if {"collate", "uncollate"} <= plan.operations.keys() else Own

        def own(value: Any, parent: Branch, key: Hashable, table: Table, depth: Depth) -> None:
            if plan.is_tensor and not value.ndim:  # A loss has no rows, whatever its class.
                derived(value, parent, key, table, depth)
            else:
                readers = self.read, self.read_inside
                table.columns.append(cls(value, parent, key, rules, operations, readers, depth))
                table.may_copy_parts = True

        return own

    def _attribute(self, plan: Plan, as_field: Step) -> Step:
        """The step for a private or a collection's attribute, which is a field if it has rows."""
        rules = self.rules
        is_public_list = plan.cls is list and not rules.flags & PRIVATE

        def step(value: Any, parent: Branch, key: Hashable, table: Table, depth: Depth) -> None:
            if self.is_carried_along(value):
                cls = Undeclared if is_public_list and value else Whole
                table.columns.append(cls(value, parent, key, rules))
            else:
                as_field(value, parent, key, table, depth)

        return step

    def _entering(self, plan: Plan) -> Step:
        """The step that adds a container as a branch, and then reads its children."""
        find, routes, *_ = self.lanes(plan)
        opener = Opener(*_open_and_close(plan), self._finder(plan, find))
        open_, _, find = opener
        rules, below = self.rules, self.under(self.rules_below(plan, None)).rules
        usual, dim = Tensor if _reads_tensors_plainly(below) else None, below.dim

        def enter(value: Any, parent: Branch, key: Hashable, table: Table, depth: Depth) -> None:
            if depth >= SHALLOW:
                depth = deeper(value, depth)
            children, frame = (value, None) if open_ is None else open_(value)
            branch = Branch(value, parent, key, rules, plan, children, frame, opener)
            table.branches.append(branch)
            branch.index, columns = len(table.branches), table.columns
            for key, child in children.items():
                # An ordinary tensor skips its step, which would be most of a small call's time.
                is_plain = type(child) is usual and child.layout is strided and not child.is_nested
                is_ruled = type(key) not in _PLAIN_KEYS or key in routes
                if is_plain and not is_ruled and len(shape := child.shape) > dim:
                    columns.append(Strided(child, branch, key, below, shape[dim]))
                    continue
                try:
                    find(key, child)(child, branch, key, table, depth + 1)
                except Exception as error:
                    passed(error, value, key, plan.label(key))
                    raise

        return enter


def _table_by(step: Step, batch: object, top: Top) -> Table:
    table = Table(top)
    step(batch, top, None, table, top.depth)
    return table


def _open_and_close(plan: Plan) -> tuple[Open | None, Close]:
    """How to take a container apart, which is None for a dict, and how to make one like it."""
    form, storage = plan.form, plan.storage
    if plan.cls is dict:
        return None, form.close
    if storage is None or is_dynamo_compiling():  # torch.compile cannot trace the quicker pair.
        return form.open, form.close
    open_, close = storage.for_rebuilding()  # A table stores no frame, so this pair serves.
    return open_ or form.open, close or form.close


def _add_items(column: Items, table: Table) -> None:
    table.columns.append(column)
    table.may_copy_parts = True
    is_counted = column.rules.axis is not None and column.rules.axis.counts is not None
    if not (column.count or isinstance(column.value, Rows) or is_counted):
        table.empty_lists += (column,)


def _with_empty_lists_settled(table: Table) -> Table:
    """Under Keep.LIST, an empty list beside rows is an absent value, as None would be."""
    if table.empty_lists and any(column.count for column in table.columns):
        table.columns[:] = [
            Whole(x.value, x.parent, x.key, x.rules) if x in table.empty_lists else x
            for x in table.columns
        ]
    return table


def _cuts_itself(plan: Plan) -> bool:
    """Whether a class has a batching operation besides `collate`, which the reader never needs."""
    return bool(batching_without("collate", plan.operations))


def _reads_tensors_plainly(rules: Rules) -> bool:
    """Whether a tensor under these rules simply has its rows in the dimension `rules.dim`."""
    is_counted = rules.axis is not None and rules.axis.counts
    is_ruled = rules.flags & (WHOLE | AS_IS | LIST) or rules.dim < 0 or is_counted
    return not (is_ruled or _cuts_itself(plan_of(Tensor)))


def _may_describe_rows(plan: Plan) -> bool:
    """Whether a value of this class could be worked out from the rows, as a length or a mean is."""
    is_count = is_number(plan.cls) and plan.cls is not bool
    return is_count or plan.is_tensor or issubclass(plan.cls, Size)
