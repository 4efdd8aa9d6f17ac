"""`Walk`, the base of every operation that goes through a batch.

- A *walk* is one operation, such as a transfer to one device, under one set of *rules*, which come
  from `keep=`, `pad=` and annotations. A child with other rules is served by another walk.
- A *plan* is all that is known about one class. From it, a walk makes that class's step, once.
- A *step* is a function `(obj, run, depth)`, or `(obj, companion, run, depth)` in a zip. A
  container's step is a *loop*, which calls the steps of the children.
- `run` holds whatever belongs to one call, such as the function given to `apply`. Walks and steps
  are shared between calls, so they hold nothing of the kind. A finished call therefore keeps no
  tensor alive, and it must leave no reference cycle either.
- *Lanes* are a loop's ways to find the step of each child, from the quickest to the most general.
- *Other instance state* is an object's attributes that are no fields, such as one set in
  `__post_init__`. Most walks enter such an attribute only if it holds tensors.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache, wraps
from typing import Any, Generic, NamedTuple, ParamSpec, Protocol, Self, TypeAlias, TypeVar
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
from transferable._rules.patterns import Patterns, has_head, heads_of, length_of
from transferable._rules.rules import NO_RULES, Rules
from transferable._walk.depth import Depth

Step: TypeAlias = Callable[..., Any]
Setting = TypeVar("Setting", bound=Hashable)

# With more patterns than this, a class's routes are made on demand.
_MANY_PATTERNS = 32
# The shared walks, whose steps must be forgotten when the plans are.
_shared_walks: WeakSet["Walk[Any]"] = WeakSet()


def leave(obj: object, run: object, depth: object, _: object = None) -> object:
    """The step that returns its object as it is. A zip passes one argument more than a map."""
    return obj


class Routes(Protocol):
    """The keys that have rules of their own, each with the walk for those rules."""

    def __contains__(self, key: Hashable, /) -> bool: ...

    def get(self, key: Hashable, rest: Any, /) -> Any: ...


class Lanes(NamedTuple):
    """How the loop for one class of containers finds the step for each child.

    `find_step` is always right. The other fields are shortcuts that save a loop from calling it.
    """

    # `(key, child)` -> the child's step.
    find_step: Callable[[Hashable, object], Step]
    # False if no key has a route.
    routes: Routes
    # The class of the leaves whose step is just to call `run`, which a loop then does itself.
    usual: type | None
    # The step for a class, if it has been made. Right for a field or item that is not in `routes`.
    known_step: Callable[[type], Step | None]
    # The classes that are left alone, for checking a long list in one call.
    skipped: set[type]

    def wrapped(self, wrap: Callable[[Step], Step]) -> "Lanes":
        """Lanes that give `wrap(step)` for each step. Shortcuts would bypass `wrap`, so are off."""
        return Lanes(
            lambda key, child: wrap(self.find_step(key, child)), {}, None, lambda _: None, set()
        )


class Walk(Generic[Setting]):
    """An operation is a subclass that implements `derive`. Get its instances from `of`.

    `setting` holds the arguments that the steps depend on, such as a transfer's target.
    """

    # The flags of `_rules/keep.py` that matter to the operation. With LIST an Axis matters too, and
    # with PADDED a Pad. `under` drops all other rules, so that they cause no second walk.
    obeys = AS_IS

    def __init__(self, setting: Setting, rules: Rules) -> None:
        self.setting = setting
        self.rules = rules
        # By class for `step`, and by `(make, class)` for `cached`.
        self.steps: dict[Any, Step] = {}
        # The classes in `steps` for which `passes_over` is true.
        self.skipped: set[type] = set()

    @classmethod
    def of(cls, setting: Setting, rules: Rules = NO_RULES) -> Self:
        """The walk for this setting and these rules, which is shared between calls."""
        if is_dynamo_compiling():  # Code that read a changing cache would be compiled again.
            return cls(setting, rules)
        walk: Self = _shared_walk(cls, setting, rules)  # type: ignore[arg-type]
        return walk

    def under(self, rules: Rules) -> Self:
        """The same operation, under other rules."""
        rules = rules.limited_to(self.obeys)
        return self if rules == self.rules else self.of(self.setting, rules)

    # What a subclass may override.

    def derive(self, plan: Plan) -> Step:
        """The step that follows from a class's structure, ignoring a method such as `.to`."""
        raise NotImplementedError

    def choose(self, plan: Plan) -> Step:
        """The step that a class takes. Override this to prefer a class's own method to `derive`."""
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
        """The keys, besides those that patterns name, for which `rules_below` may be unusual."""
        return [*plan.rules, *plan.item_names]

    def rules_below(self, plan: Plan, key: Hashable) -> Rules:
        """The rules for the child `key`. None stands for any key that is not special."""
        return self.rules.below(plan, key)

    # Making, caching and finding steps.

    def step(self, cls: type) -> Step:
        """What `choose` gives for a class, made once."""
        step = self.steps.get(cls)
        if step is None:
            step = self._make_step(cls, type(self).choose, cls)
            if self.passes_over(cls, step) and not is_dynamo_compiling():
                with registry.lock:  # A registration may have emptied `steps` in the meantime.
                    self.skipped.update([cls] if cls in self.steps else [])
        return step

    def derived_step(self, cls: type) -> Step:
        """What `derive` gives for a class, made once."""
        return self.cached(type(self).derive, cls)

    def cached(self, make: Callable[[Self, Plan], Step], cls: type) -> Step:
        """What `make(walk, plan)` gives for a class, made once."""
        key = (make, cls)
        return self.steps.get(key) or self._make_step(key, make, cls)

    def walk(self, obj: object, *arguments: object) -> Any:
        """Start at the top of a batch. `arguments` are those of a step, up to the depth."""
        return (self.steps.get(type(obj)) or self.step(type(obj)))(obj, *arguments, 0)

    def lanes(self, plan: Plan) -> Lanes:
        """The lanes for the children of the class that has `plan`."""
        rest = self.under(self.rules_below(plan, None))  # The walk for children with no route.
        routes = self._routes(plan, rest)

        def find_step(key: Hashable, child: object) -> Step:
            if type(key) is not str and (type(key) is Attr or is_state(key)):
                return self._step_for_attribute(plan, key, child)
            walk: Self = routes.get(key, rest)
            return walk.steps.get(type(child)) or walk.step(type(child))

        usual = None if routes or is_dynamo_compiling() else rest.usual()
        # The shortcut ignores keys. In other instance state only tensors are leaves, so any other
        # usual class needs a storage that has no such state.
        if usual is not Tensor and not isinstance(plan.storage, (Keys, Positions, Slots)):
            usual = None
        return Lanes(find_step, routes, usual, rest.steps.get, set() if routes else rest.skipped)

    def _routes(self, plan: Plan, rest: Self) -> Routes:
        """The walk for each key whose rules differ from those of `rest`."""
        patterns = self.rules.keep + self.rules.pad
        if isinstance(plan.storage, Positions) and not plan.storage.names:
            patterns = tuple([group for group in patterns if group.is_position])
        count = sum([len(group.members) for group in patterns])
        if count > _MANY_PATTERNS and not is_dynamo_compiling():
            return _RoutesOnDemand(self, plan, rest, patterns)
        return self._all_routes(plan, rest, [*self.special_keys(plan), *heads_of(patterns)])

    def _all_routes(self, plan: Plan, rest: Self, keys: list[str | int]) -> Routes:
        routes: dict[Hashable, Walk[Setting]] = {}
        for name in keys:
            below = self.under(self.rules_below(plan, name))
            if below.rules != rest.rules:
                routes[name] = below
        if isinstance(plan.storage, Positions):
            # A sequence has no names but those of its items, and its loop asks by position.
            names = plan.storage.names
            routes = {key: walk for key, walk in routes.items() if type(key) is int or key in names}
            routes.update({index: routes[n] for index, n in enumerate(names) if n in routes})
        return routes

    def _step_for_attribute(self, plan: Plan, key: Hashable, child: object) -> Step:
        """The step for an attribute, whose name no plan can foresee, so that it has no route."""
        walk = self.under(self.rules_below(plan, key))
        is_inert = is_state(key) and not (walk.rules.flags & AS_IS or holds_tensors(child))
        return walk.inert() if is_inert else walk.step(type(child))

    def _make_step(self, key: Hashable, make: Callable[[Self, Plan], Step], cls: type) -> Step:
        """Make the step for `cls`, and cache it under `key`.

        A position such as -1 depends on a sequence's length. Under such a rule, the step measures
        each instance, and hands it to a walk whose rules count that position from the start.
        """

        def build(_: object) -> Step:
            plan = plan_of(cls)
            if not (plan.kind & SEQUENCE and self.rules.has_negative_positions()):
                return make(self, plan)

            def by_length(obj: object, *rest: object) -> object:
                length = length_of(plan.form.open(obj)[0])
                return self.under(self.rules.at_length(length)).cached(make, cls)(obj, *rest)

            return by_length

        return (
            build(key) if is_dynamo_compiling() else cache.build_and_cache(self.steps, key, build)
        )


class _RoutesOnDemand:
    """Routes that are each made when a child first has that key.

    Each of a thousand keys may lead to a walk of its own, as "a.x" and "b.x" do. If every walk made
    a route for every key, that would be a million routes.
    """

    def __init__(self, walk: Walk[Any], plan: Plan, rest: Walk[Any], patterns: Patterns) -> None:
        self._walk, self._plan, self._patterns = walk, plan, patterns
        self._special_keys = set(walk.special_keys(plan))
        # The loop of a named tuple asks by position.
        self._names = dict[Hashable, str](enumerate(plan.item_names))
        self._by_key: dict[Hashable, Walk[Any]] = {}
        # Not the cache of shared walks, from which so many would push out the walk above them.
        self._by_rules = {walk.rules: walk, rest.rules: rest}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._by_key or key in self._special_keys or has_head(self._patterns, key)

    def get(self, key: Hashable, rest: Walk[Any]) -> Walk[Any]:
        if (known := self._by_key.get(key)) is not None:
            return known
        if (name := self._names.get(key, key)) not in self:
            return rest
        walk = self._walk
        rules = walk.rules_below(self._plan, name).limited_to(walk.obeys)
        if rules not in self._by_rules:
            self._by_rules[rules] = _new_walk(type(walk), walk.setting, rules)
        return self._by_key.setdefault(key, self._by_rules[rules])


def call(obj: object, run: Callable[[Any], object], depth: Depth) -> object:
    """The step for a leaf of the `usual` class."""
    return run(obj)


def _new_walk(cls: type[Walk[Any]], setting: Hashable, rules: Rules) -> Any:
    walk = cls(setting, rules)
    with registry.lock:
        _shared_walks.add(walk)
    return walk


_shared_walk = lru_cache(maxsize=512)(_new_walk)


def _forget_steps() -> None:
    for walk in _shared_walks:
        walk.steps.clear()
        walk.skipped.clear()


cache.forget_callbacks.append(_forget_steps)


P = ParamSpec("P")
R = TypeVar("R")


def entry_point(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a public function, so that it forgets stale plans and gives any error its path.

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
