"""The plan of each class seen so far, kept true as registrations come and go.

A *plan* is all that the library knows about one class: see `plan.py`. Any registration may change
any plan, so each registration empties the cache.
"""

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

# A full cache is emptied, so that classes made on the fly do not pile up. A class that comes back
# after its eviction is in real use: it joins `_recurring`, and the cache gets one more place.
_SPARE_ROOM = 256
_evicted: WeakSet[type] = WeakSet()
_recurring: WeakSet[type] = WeakSet()

_plans: dict[type, Plan] = {}
# Each cache that is built on plans adds a function here, to be emptied when the plans are.
forget_callbacks: list[Callable[[], None]] = []
# How often the plans have been forgotten.
_generation = 0
# The ABC cache token plus the number of torch's pytree nodes, when `refresh` last looked.
outside_state = -1


class _TracedPlans:
    """Holds one attribute for each plan that compiled code has read.

    Compiled code guards on single attributes, so a new plan for another class causes no recompile.
    """


_traced = _TracedPlans()


def plan_of(cls: type) -> Plan:
    if is_dynamo_compiling():
        plan: Plan = getattr(_traced, _expose_to_compiler(cls))
        return plan
    return _plans.get(cls) or build_and_cache(_plans, cls, _build)


def build_and_cache(cache: dict[K, V], key: K, build: Callable[[K], V]) -> V:
    """Build a value for `key`, and cache it unless a registration came in between."""
    load_adapters()
    generation = _generation
    value = build(key)
    with registry.lock:
        if generation == _generation:
            cache[key] = value
    return value


def refresh() -> None:
    """Forget the plans after a new virtual subclass of an ABC, or a new pytree node.

    Neither change passes through the registry, so each public function calls this first.
    """
    global outside_state
    if get_cache_token() + len(PYTREE_NODES) != outside_state:  # type: ignore[operator]
        with registry.lock:
            _forget_plans()
            outside_state = get_cache_token() + len(PYTREE_NODES)  # type: ignore[operator]


def _build(cls: type) -> Plan:
    """A new plan for `cls`. If the cache is full, it is emptied first."""
    with registry.lock:
        if cls in _evicted:
            _recurring.add(cls)
        if len(_plans) >= _SPARE_ROOM + len(_recurring):
            _evicted.update(_plans)
            _forget_plans()
    return Plan(cls, sources_for(cls), holds_tensors)


@constant_when_compiled
def _expose_to_compiler(cls: type) -> str:
    """Put the plan of `cls` on `_traced`, and return the attribute's name.

    torch.compile runs this function rather than tracing it.
    """
    refresh()
    name = f"plan_{id(cls)}"
    if name not in vars(_traced):
        setattr(_traced, name, plan_of(cls))
    return name


def _forget_plans() -> None:
    global _generation
    _generation += 1
    _plans.clear()
    for forget in forget_callbacks:
        forget()


def _registry_changed() -> None:
    """Forget the plans. Compiled code loses only those whose sources have changed."""
    _forget_plans()
    for name, plan in list(vars(_traced).items()):
        if sources_for(plan.cls) != plan.sources:
            delattr(_traced, name)


registry.change_callbacks.append(_registry_changed)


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
