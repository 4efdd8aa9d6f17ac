"""Asking whether a value holds tensors, which is much quicker than walking it."""

from collections.abc import Callable
from itertools import chain

from torch.compiler import is_dynamo_compiling

from transferable._dispatch.plan import Plan
from transferable._dispatch.search import search
from transferable._walk.depth import MAX_DEPTH


def finds_tensors(value: object, plan_of: Callable[[type], Plan]) -> bool:
    if is_dynamo_compiling():
        plan = plan_of(type(value))
        if plan.is_tensor or plan.moves_itself:
            return True
        return any([finds_tensors(x, plan_of) for x in plan.form.open(value)[0].values()])  # noqa: C419

    # A level at a time and a class at a time, which keeps the loops over objects in C.
    level, seen = [value], dict[int, object]()
    for depth in range(MAX_DEPTH):
        classes, below = set(map(type, level)), list[object]()
        for cls in classes:
            plan = plan_of(cls)
            if plan.is_tensor or plan.own_to or (plan.moves_itself and plan.is_leaf):
                return True
            if plan.is_leaf:
                continue
            members = level if len(classes) == 1 else [obj for obj in level if type(obj) is cls]
            # A registered `transfer` may move tensors that are not among the children.
            if plan.moves_itself and any(search(obj).tensors for obj in members):
                return True
            if depth > 1:  # Most searches end sooner, and need not pay for cycle detection.
                fresh = {id(obj): obj for obj in members if id(obj) not in seen}
                seen.update(fresh)
                members = list(fresh.values())
            below.extend(chain.from_iterable(map(plan.contents(), members)))
        if not below:
            return False
        level = below
    return True
