"""A walk is one operation under one set of rules: for each class, the step that it takes.

A step is a function `(obj, run, depth)`, or `(obj, other, run, depth)` in a zip. A walk is made
once and shared between calls, so whatever belongs to one call travels in `run`.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache, wraps
from typing import Any, Generic, NamedTuple, ParamSpec, Self, TypeAlias, TypeVar
from weakref import WeakSet

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._dispatch import cache, registry
from transferable._dispatch.cache import holds_tensors, plan_of, refresh
from transferable._dispatch.form import SEQUENCE
from transferable._dispatch.plan import Plan
from transferable._dispatch.storage import Keys, Positions, Slots
from transferable._messages.errors import locate
from transferable._messages.paths import Attr, is_state
from transferable._rules.keep import AS_IS
from transferable._rules.rules import NO_RULES, Rules, length_of
from transferable._walk.depth import Depth

Step: TypeAlias = Callable[..., Any]
Setting = TypeVar("Setting", bound=Hashable)

_alive: WeakSet["Walk[Any]"] = WeakSet()


def leave(obj: object, run: object, depth: object, _: object = None) -> object:
    """The step that changes nothing, in a map or in a zip."""
    return obj


class Lanes(NamedTuple):
    """How a loop finds the step for each child of one class. `find` alone is always right."""

    find: Callable[[Hashable, object], Step]
    # The keys that have rules of their own. `known` is right for any other `str`.
    routes: dict[Hashable, Any]
    # The class of the leaves whose step is just to call `run`, which saves a call for each.
    usual: type | None
    known: Callable[[type], Step | None]
    # The classes that are left alone, for checking a long list in one call.
    skipped: set[type]

    def wrapped(self, wrap: Callable[[Step], Step]) -> "Lanes":
        """The same lanes, with something done around every step."""
        return Lanes(
            lambda key, child: wrap(self.find(key, child)), {}, None, lambda _: None, set()
        )


class Walk(Generic[Setting]):
    """An operation is a subclass that implements `derive`. Get its instances from `of`.

    `setting` holds the arguments that the steps depend on, such as a transfer's target.
    """

    # The Keep flags that the walk obeys; with LIST, an Axis too. Other rules cost it nothing.
    obeys = AS_IS

    def __init__(self, setting: Setting, rules: Rules) -> None:
        self.setting = setting
        self.rules = rules
        self.steps: dict[Any, Step] = {}
        self.skipped: set[type] = set()

    @classmethod
    def of(cls, setting: Setting, rules: Rules = NO_RULES) -> Self:
        if is_dynamo_compiling():  # A cache that changes would make it compile again.
            return cls(setting, rules)
        walk: Self = _shared_walk(cls, setting, rules)  # type: ignore[arg-type]
        return walk

    def under(self, rules: Rules) -> Self:
        rules = rules.limited_to(self.obeys)
        return self if rules == self.rules else self.of(self.setting, rules)

    # What an operation says.

    def derive(self, plan: Plan) -> Step:
        """The step for a class, if the class has no operation of its own for this."""
        raise NotImplementedError

    def choose(self, plan: Plan) -> Step:
        return self.untouched() if self.rules.flags & AS_IS else self.derive(plan)

    def untouched(self) -> Step:
        """The step for what is under Keep.AS_IS."""
        return leave

    def inert(self) -> Step:
        """The step for other instance state that holds no tensors."""
        return self.untouched()

    def usual(self) -> type | None:
        """The class of leaves on which a loop may call `run` directly, if there is one."""
        return None

    def passes_over(self, cls: type, step: Step) -> bool:
        """Whether a long list of `cls` may be copied without taking `step` for each item."""
        return step is leave

    def special_keys(self, plan: Plan) -> list[str | int]:
        return self.rules.special_keys(plan)

    def rules_below(self, plan: Plan, key: Hashable) -> Rules:
        return self.rules.below(plan, key)

    # What the engine does with it.

    def step(self, cls: type) -> Step:
        step = self.steps.get(cls)
        if step is None:
            step = self._learn(cls, type(self).choose, cls)
            if self.passes_over(cls, step) and not is_dynamo_compiling():
                with registry.lock:
                    self.skipped.update([cls] if cls in self.steps else [])
        return step

    def derived_step(self, cls: type) -> Step:
        return self.cached(type(self).derive, cls)

    def cached(self, make: Callable[[Self, Plan], Step], cls: type) -> Step:
        """Any other step for a class, made once."""
        key = (make, cls)
        return self.steps.get(key) or self._learn(key, make, cls)

    def walk(self, obj: object, *arguments: object) -> Any:
        """Start at the top of a batch. `arguments` are those of a step, up to the depth."""
        return (self.steps.get(type(obj)) or self.step(type(obj)))(obj, *arguments, 0)

    def lanes(self, plan: Plan) -> Lanes:
        rest = self.under(self.rules_below(plan, None))
        routes: dict[Hashable, Walk[Setting]] = {}
        for name in self.special_keys(plan):
            below = self.under(self.rules_below(plan, name))
            if below.rules != rest.rules:
                routes[name] = below
        if isinstance(plan.storage, Positions):
            names = plan.storage.names
            routes = {key: walk for key, walk in routes.items() if type(key) is int or key in names}
            routes.update({index: routes[n] for index, n in enumerate(names) if n in routes})

        def find(key: Hashable, child: object) -> Step:
            if type(key) is not str and (type(key) is Attr or is_state(key)):
                return self._step_for_attribute(plan, key, child)
            walk = routes.get(key, rest)
            return walk.steps.get(type(child)) or walk.step(type(child))

        usual = None if routes or is_dynamo_compiling() else rest.usual()
        # In other instance state, only a tensor is what it would be in a field.
        if usual is not Tensor and not isinstance(plan.storage, (Keys, Positions, Slots)):
            usual = None
        return Lanes(find, routes, usual, rest.steps.get, set() if routes else rest.skipped)

    def _step_for_attribute(self, plan: Plan, key: Hashable, child: object) -> Step:
        walk = self.under(self.rules_below(plan, key))
        is_inert = is_state(key) and not (walk.rules.flags & AS_IS or holds_tensors(child))
        return walk.inert() if is_inert else walk.step(type(child))

    def _learn(self, key: Hashable, make: Callable[[Self, Plan], Step], cls: type) -> Step:
        def build(_: object) -> Step:
            plan = plan_of(cls)
            if not (plan.kind & SEQUENCE and self.rules.counts_from_the_end()):
                return make(self, plan)

            def by_length(obj: object, *rest: object) -> object:
                length = length_of(plan.form.open(obj)[0])
                return self.under(self.rules.at_length(length)).cached(make, cls)(obj, *rest)

            return by_length

        return build(key) if is_dynamo_compiling() else cache.remember(self.steps, key, build)


def call(obj: object, run: Callable[[Any], object], depth: Depth) -> object:
    """The step for a leaf of the `usual` class."""
    return run(obj)


@lru_cache(maxsize=512)
def _shared_walk(cls: type[Walk[Any]], setting: Hashable, rules: Rules) -> Any:
    walk = cls(setting, rules)
    with registry.lock:
        _alive.add(walk)
    return walk


def _forget_steps() -> None:
    for walk in _alive:
        walk.steps.clear()
        walk.skipped.clear()


cache.dependents.append(_forget_steps)


P = ParamSpec("P")
R = TypeVar("R")


def entry_point(function: Callable[P, R]) -> Callable[P, R]:
    """Start from fresh plans, and give any error its path.

    `apply`, `transfer` and the drop-in functions do the same inline, to save a call.
    """

    @wraps(function)
    def with_fresh_plans(*args: P.args, **kwargs: P.kwargs) -> R:
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        refresh()
        try:
            return function(*args, **kwargs)
        except Exception as error:
            locate(error)
            raise

    return with_fresh_plans
