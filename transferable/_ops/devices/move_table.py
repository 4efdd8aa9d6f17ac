"""The table of a transfer. Its `fn` is always a method of a `Move`, and so leads back to it."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from transferable._core.cache import plan_of
from transferable._core.derive import check_rebuilt
from transferable._core.plan import Plan
from transferable._core.table import Step, Table
from transferable._core.trail import MAX_DEPTH, passed, too_deep


def _move_tensor(obj: Any, fn: Any, depth: int) -> Any:
    return fn.__self__.tensor(obj)


def _descend(obj: Any, fn: Any, depth: int) -> Any:
    move, plan = fn.__self__, plan_of(type(obj))
    return move.under_rules_of(obj, plan).descend(obj, plan, depth, move.target)


def _delegate(obj: Any, fn: Any, depth: int) -> Any:
    return fn.__self__.delegate(obj, plan_of(type(obj)), depth)


def _through_user_map(plan: Plan, table: Table) -> Step:
    step_for, learn, usual = table.steps.get, table.learn, table.usual()
    cls, user_map = plan.cls, plan.map

    def move_user_type(obj: Any, fn: Any, depth: int) -> Any:
        if depth >= MAX_DEPTH:
            raise too_deep()
        move = fn.__self__

        def visit(key: Hashable, child: Any) -> Any:
            try:
                if type(child) is usual:
                    new = fn(child)
                else:
                    new = step_for(type(child), learn)(child, fn, depth + 1)
            except Exception as error:
                passed(error, obj, key, plan.label(key))
                raise
            if move.in_flight:
                move.settle()
            return new

        visit.target = move.target  # type: ignore[attr-defined]
        new = user_map(obj, visit)  # type: ignore[arg-type]
        return new if type(new) is cls else check_rebuilt(obj, new)

    return move_user_type


def _choose(table: Table, cls: type) -> Step:
    plan = plan_of(cls)
    if plan.moves_itself:
        return _delegate
    if plan.is_leaf:
        return _move_tensor if plan.is_tensor else table.skip
    if plan.rules:
        return _descend
    if plan.native is not None:
        return plan.native.map_loop(table) or _descend
    return _through_user_map(plan, table)


TABLE = Table(_choose, _descend, lambda: Tensor if plan_of(Tensor).is_tensor else None)
