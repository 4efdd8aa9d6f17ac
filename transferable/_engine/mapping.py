"""Mapping a function over one batch."""

from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any

from transferable._core.cache import plan_of
from transferable._core.derive import check_rebuilt
from transferable._core.plan import Plan
from transferable._core.table import Step, Table, call
from transferable._core.trail import MAX_DEPTH, passed, too_deep
from transferable._engine.selecting import Selecting
from transferable._engine.selector import Selector
from transferable._engine.walker import Walker

Fn = Callable[..., Any]


class Map(Selecting, Walker):
    __slots__ = ()

    def step(self, obj: Any, depth: int) -> Any:
        if self.table is not None:
            return self.table.steps.get(type(obj), self.table.learn)(obj, self.fn, depth)
        if self.selector.takes(obj):
            return self.fn(obj) if self.path is None else self.fn(self.path, obj)
        plan = plan_of(type(obj))
        return obj if plan.is_leaf else self.descend(obj, plan, depth)


def map_table(selector: Selector) -> Table:
    def general(obj: Any, fn: Fn, depth: int) -> Any:
        return Map(fn, selector, None, table).descend(obj, plan_of(type(obj)), depth)

    def choose(table: Table, cls: type) -> Step:
        is_selected = selector.takes_class(cls)
        if is_selected:
            return call
        otherwise = _step_into(plan_of(cls), table, selector)
        if is_selected is False:
            return otherwise
        return lambda obj, fn, depth: fn(obj) if selector.takes(obj) else otherwise(obj, fn, depth)

    table = Table(choose, general, selector.usual_class)
    return table


def _step_into(plan: Plan, table: Table, selector: Selector) -> Step:
    if plan.is_leaf:
        return table.skip
    if not selector.treats_fields_alike(plan) or plan.is_partly_native:
        return table.general
    if plan.native is not None:
        return plan.native.map_loop(table) or table.general
    return _through_user_map(plan, table)


def _through_user_map(plan: Plan, table: Table) -> Step:
    step_for, learn, usual = table.steps.get, table.learn, table.usual()
    cls, user_map = plan.cls, plan.map

    def visit(context: tuple[Any, Fn, int], key: Hashable, child: Any) -> Any:
        obj, fn, depth = context
        try:
            if type(child) is usual:
                return fn(child)
            return step_for(type(child), learn)(child, fn, depth)
        except Exception as error:
            passed(error, obj, key, plan.label(key))
            raise

    # A bound method is the cheapest callable that carries a context, and it shows its
    # function's attributes as its own.
    visit.target = None  # type: ignore[attr-defined]

    def map_user_type(obj: Any, fn: Fn, depth: int) -> Any:
        if depth >= MAX_DEPTH:
            raise too_deep()
        new = user_map(obj, MethodType(visit, (obj, fn, depth + 1)))  # type: ignore[arg-type]
        return new if type(new) is cls else check_rebuilt(obj, new)

    return map_user_type
