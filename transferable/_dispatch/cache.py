"""The plan of each class seen so far, kept true as registrations come and go."""

from abc import get_cache_token
from collections.abc import Callable
from itertools import chain
from typing import TypeVar
from weakref import WeakSet

from torch.compiler import is_dynamo_compiling

from transferable._dispatch import registry
from transferable._dispatch.adapters import load_adapters
from transferable._dispatch.plan import Plan
from transferable._dispatch.precedence import sources_for
from transferable._dispatch.search import search
from transferable._messages.errors import MAX_DEPTH
from transferable._private_torch import PYTREE_NODES, constant_when_compiled

K = TypeVar("K")
V = TypeVar("V")

# So that classes made on the fly do not pile up, a full cache starts over. A class that is seen
# again after that is no such class, and the cache grows by one for it.
_SPARE_ROOM = 256
_evicted: WeakSet[type] = WeakSet()
_regulars: WeakSet[type] = WeakSet()

_plans: dict[type, Plan] = {}
# Called when the plans are dropped, by the caches that are built on them.
dependents: list[Callable[[], None]] = []
_generation = 0
# What `refresh` saw last.
outside_state = -1


class _TracedPlans:
    """Plans as attributes. Compiled code guards on the ones that it read and on no others."""


_traced = _TracedPlans()


def plan_of(cls: type) -> Plan:
    if is_dynamo_compiling():
        plan: Plan = getattr(_traced, _publish(cls))
        return plan
    return _plans.get(cls) or remember(_plans, cls, _build)


def remember(cache: dict[K, V], key: K, build: Callable[[K], V]) -> V:
    """Build a value for `key`, and cache it unless a registration came in between."""
    load_adapters()
    generation = _generation
    value = build(key)
    with registry.lock:
        if generation == _generation:
            cache[key] = value
    return value


def refresh() -> None:
    """Notice what nobody tells us of: new virtual subclasses and new pytree nodes."""
    global outside_state
    if get_cache_token() + len(PYTREE_NODES) != outside_state:  # type: ignore[operator]
        with registry.lock:
            _forget()
            outside_state = get_cache_token() + len(PYTREE_NODES)  # type: ignore[operator]


def _build(cls: type) -> Plan:
    with registry.lock:
        if cls in _evicted:
            _regulars.add(cls)
        if len(_plans) >= _SPARE_ROOM + len(_regulars):
            _evicted.update(_plans)
            _forget()
    return Plan(cls, sources_for(cls), holds_tensors)


@constant_when_compiled
def _publish(cls: type) -> str:
    """Put the plan of `cls` on `_traced`. torch.compile runs this rather than tracing it."""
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


def holds_tensors(value: object) -> bool:
    """Whether a transfer of `value` would find something to move. `value` may have cycles."""
    if is_dynamo_compiling():
        return _holds_tensors_when_traced(value)

    # A level at a time and a class at a time, which keeps the loops over objects in C.
    level, seen = [value], dict[int, object]()
    for depth in range(MAX_DEPTH):
        classes, below = set(map(type, level)), list[object]()
        for cls in classes:
            plan = plan_of(cls)
            if plan.is_always_moved:
                return True
            if plan.is_leaf:
                continue
            members = level if len(classes) == 1 else [obj for obj in level if type(obj) is cls]
            # A registered `transfer` may move tensors that are not among the children.
            if plan.moves_itself and any(search(obj).tensors for obj in members):
                return True
            if depth > 1:  # Most searches end sooner, and need not pay for cycle detection.
                members = _first_visits(members, seen)
            below.extend(chain.from_iterable(map(plan.contents(), members)))
        if not below:
            return False
        level = below
    return True  # So that a walk enters the value, and reports that it is too deep.


def _first_visits(objects: list[object], seen: dict[int, object]) -> list[object]:
    """Those of `objects` that are not yet in `seen`, once each. They are added to `seen`."""
    unseen = {id(obj): obj for obj in objects if id(obj) not in seen}
    seen.update(unseen)
    return list(unseen.values())


def _holds_tensors_when_traced(value: object) -> bool:
    """`holds_tensors` by plain recursion, with no ids for compiled code to guard on."""
    plan = plan_of(type(value))
    if plan.is_tensor or plan.moves_itself:
        return True
    children = plan.form.open(value)[0].values()
    return any([_holds_tensors_when_traced(child) for child in children])  # noqa: C419
