"""The plan of each class seen so far, kept true as registrations come and go."""

from abc import get_cache_token
from collections.abc import Callable
from itertools import chain
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

from transferable._core import registry
from transferable._core.plan import Plan
from transferable._core.precedence import sources_for
from transferable._core.trail import MAX_DEPTH
from transferable._private_torch import PYTREE_NODES, constant_when_compiled

V = TypeVar("V")

# A full cache starts over, so that classes made on the fly do not pile up.
MAX_CLASSES = 256

_plans: dict[type, Plan] = {}
# Called when the plans are dropped, by the caches that are built on them.
dependents: list[Callable[[], None]] = []
_generation = 0
_outside_state = -1


class _TracedPlans:
    """Plans as attributes. Compiled code guards on the ones that it read and on no others."""


_traced = _TracedPlans()


def plan_of(cls: type) -> Plan:
    if is_dynamo_compiling():
        plan: Plan = getattr(_traced, _publish(cls))
        return plan
    return _plans.get(cls) or remember(_plans, cls, _build)


def remember(cache: dict[type, V], cls: type, build: Callable[[type], V]) -> V:
    """Build a value for `cls`, and cache it unless a registration came in between."""
    registry.load_adapters()
    generation = _generation
    value = build(cls)
    with registry.lock:
        if len(cache) >= MAX_CLASSES:
            _forget()
        elif generation == _generation:
            cache[cls] = value
    return value


def refresh() -> None:
    """Notice what nobody tells us of: new virtual subclasses and new pytree nodes."""
    global _outside_state
    if get_cache_token() + len(PYTREE_NODES) != _outside_state:  # type: ignore[operator]
        with registry.lock:
            _forget()
            _outside_state = get_cache_token() + len(PYTREE_NODES)  # type: ignore[operator]


def holds_tensors(value: object) -> bool:
    """Whether a walk of `value` would find something to move. Cycles are no obstacle."""
    if is_dynamo_compiling():
        plan = plan_of(type(value))
        if plan.is_tensor or plan.moves_itself:
            return True
        parts = plan.children(value) if plan.native is None else plan.native.parts(value)[0]
        return any([holds_tensors(part) for part in parts.values()])  # noqa: C419

    # A level at a time and a class at a time, which keeps the loops over objects in C.
    level, seen = [value], dict[int, object]()
    for depth in range(MAX_DEPTH):
        classes, below = set(map(type, level)), list[Any]()
        for cls in classes:
            plan = plan_of(cls)
            if plan.is_tensor or plan.moves_itself:
                return True
            if plan.is_leaf:
                continue
            members = level if len(classes) == 1 else [obj for obj in level if type(obj) is cls]
            if depth > 1:  # Most searches end sooner, and need not pay for cycle detection.
                fresh = {id(obj): obj for obj in members if id(obj) not in seen}
                seen.update(fresh)
                members = list(fresh.values())
            below.extend(chain.from_iterable(map(plan.contents_getter(), members)))
        if not below:
            return False
        level = below
    return True


def _build(cls: type) -> Plan:
    return Plan(cls, sources_for(cls), holds_tensors)


@constant_when_compiled
def _publish(cls: type) -> str:
    """Runs for real while torch.compile traces, so that resolving a class is never traced."""
    refresh()
    name = f"plan_{id(cls)}"
    if name not in vars(_traced):
        setattr(_traced, name, plan_of(cls))
    return name


def _forget() -> None:
    global _generation
    _generation += 1
    _plans.clear()
    for forget in dependents:
        forget()


def _registry_changed() -> None:
    _forget()
    for name, plan in list(vars(_traced).items()):
        if sources_for(plan.cls) != plan.sources:
            delattr(_traced, name)


registry.listeners.append(_registry_changed)
