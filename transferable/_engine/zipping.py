"""Mapping a function over several batches in step."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MethodType
from typing import Any

from transferable._core.cache import holds_tensors, plan_of
from transferable._core.derive import as_visitor, check_rebuilt
from transferable._core.plan import Plan
from transferable._core.protocols import Visitor
from transferable._core.table import Step, Table
from transferable._core.trail import MAX_DEPTH, passed, too_deep
from transferable._engine.pairing import different_kinds, opposites
from transferable._engine.selecting import Selecting
from transferable._engine.selector import Selector

Fn = Callable[..., Any]
Pairing = Callable[[Plan, Mapping[Any, Any], Any], Mapping[Any, Any]]


def derived_zip(obj: Any, others: Sequence[Any], visit: Visitor, pair: Pairing = opposites) -> Any:
    """The `zip` operation of a type that registers none."""
    plan = plan_of(type(obj))
    children = plan.children(obj)
    columns = [pair(plan, children, other) for other in others]
    new = {}
    for key, child in children.items():
        new[key] = visit(key, child, *[column[key] for column in columns])
    return plan.rebuild(obj, new)


class Zip(Selecting):
    __slots__ = ()
    pair = staticmethod(opposites)

    def step(self, obj: Any, others: Sequence[Any], depth: int) -> Any:
        selector = self.selector
        if selector.takes(obj):
            for other in others:
                if other is None and not selector.takes(None):
                    raise different_kinds(type(obj), other)
            return self.fn(obj, *others) if self.path is None else self.fn(self.path, obj, *others)
        if selector.tensors_only and not holds_tensors(obj):
            return obj
        plan = plan_of(type(obj))
        if plan.is_leaf:
            self.check_unselected(obj, others)
            return obj
        if depth >= MAX_DEPTH:
            raise too_deep()

        def visit(key: Hashable, child: Any, *twins: Any) -> Any:
            walker = self.below(plan, key)
            try:
                if walker is None:
                    return child
                if walker.table is None:
                    return walker.step(child, twins, depth + 1)
                step = walker.table.steps.get(type(child), walker.table.learn)
                return step(child, twins[0], self.fn, depth + 1)
            except Exception as error:
                passed(error, obj, key, plan.label(key))
                raise

        if plan.zip is None:
            return check_rebuilt(obj, derived_zip(obj, others, as_visitor(visit), self.pair))
        for other in others:
            if not plan.kind & plan_of(type(other)).kind:
                raise different_kinds(plan.cls, other)
        return check_rebuilt(obj, plan.zip(obj, others, as_visitor(visit)))

    def check_unselected(self, obj: Any, others: Sequence[Any]) -> None:
        for other in others:
            is_selected = self.selector.takes(other)
            if obj is None if is_selected else not plan_of(type(other)).is_leaf:
                raise different_kinds(type(obj), other)


def zip_table(selector: Selector, walker: type[Zip] = Zip) -> Table:
    """The table for two batches. More than two take the general way."""

    def general(obj: Any, other: Any, fn: Fn, depth: int) -> Any:
        return walker(fn, selector, None, table).step(obj, (other,), depth)

    def call(obj: Any, other: Any, fn: Fn, depth: int) -> Any:
        return general(obj, other, fn, depth) if other is None or obj is None else fn(obj, other)

    def skip(obj: Any, other: Any, fn: Fn, depth: int) -> Any:
        return obj if type(other) is type(obj) else general(obj, other, fn, depth)

    def choose(table: Table, cls: type) -> Step:
        is_selected = selector.takes_class(cls)
        if is_selected is not False:
            return call if is_selected else general
        plan = plan_of(cls)
        if plan.is_leaf:
            return table.skip
        if plan.zip is not None or plan.is_partly_native or not selector.treats_fields_alike(plan):
            return general
        if plan.native is not None:
            return plan.native.zip_loop(table) or general
        return _through_user_map(plan, table)

    table = Table(choose, general, selector.usual_class, skip)
    return table


def _collect(found: dict[Hashable, Any], key: Hashable, child: Any) -> Any:
    found[key] = child
    return child


_collect.target = None  # type: ignore[attr-defined]


def _through_user_map(plan: Plan, table: Table) -> Step:
    step_for, learn, usual = table.steps.get, table.learn, table.usual()
    cls, user_map, general = plan.cls, plan.map, table.general

    def visit(context: tuple[Any, Any, Any, Fn, int], key: Hashable, child: Any) -> Any:
        obj, other, twins, fn, depth = context
        if key not in twins:
            general(obj, other, fn, depth)  # It raises, and explains the mismatch.
        twin = twins.pop(key)
        try:
            if type(child) is usual and twin is not None:
                return fn(child, twin)
            return step_for(type(child), learn)(child, twin, fn, depth + 1)
        except Exception as error:
            passed(error, obj, key, plan.label(key))
            raise

    visit.target = None  # type: ignore[attr-defined]

    def zip_user_type(obj: Any, other: Any, fn: Fn, depth: int) -> Any:
        if depth >= MAX_DEPTH or type(other) is not cls:
            return general(obj, other, fn, depth)
        twins: dict[Hashable, Any] = {}
        if plan.is_from_map:
            user_map(other, MethodType(_collect, twins))  # type: ignore[arg-type]
        else:
            twins.update(plan.children(other))
        new = user_map(obj, MethodType(visit, (obj, other, twins, fn, depth)))  # type: ignore[arg-type]
        if twins:
            return general(obj, other, fn, depth)
        return new if type(new) is cls else check_rebuilt(obj, new)

    return zip_user_type
