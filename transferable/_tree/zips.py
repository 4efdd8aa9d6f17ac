"""The walks that map a function over several batches in step, or over a batch and its paths.

Each goes through the first batch, and carries a *companion* beside every value. The walks differ in
what a companion is. It is made of:

- *twins*: the values at the same place in the other batches.
- a *link*: the path to the value, in a cheap form that is spelt out only if someone reads it.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from transferable._dispatch.cache import holds_tensors, plan_of
from transferable._dispatch.form import Children
from transferable._dispatch.plan import Plan
from transferable._messages.paths import Link
from transferable._walk.depth import Depth
from transferable._walk.pairing import columns, different_kinds, opposites, shared_kinds
from transferable._walk.selector import Selecting
from transferable._walk.walk import Step
from transferable._walk.zip_loops import Pair, through_zip, zipping

Fn = Callable[..., Any]


class ZipMany(Selecting):
    """Zips any number of batches. A companion is a tuple of twins."""

    is_two_way = False

    def others_in(self, companion: Any) -> Sequence[Any]:
        """The twins in a companion."""
        return companion  # type: ignore[no-any-return]

    def companion_for(self, above: Any, plan: Plan, key: Hashable, twins: Sequence[Any]) -> object:
        """The companion of the child at `key`. `above` is the companion of its parent."""
        return twins

    def pairing(self) -> Pair:
        """The function that gives each child's companion, from that of its container."""
        return columns

    def at_leaf(self) -> Step:
        return call_with_companion

    def spreading(self, fn: Fn, count: int) -> Fn:
        """Turn `fn(leaf, *twins)` into a function of `(leaf, twins)`, for `count` twins."""

        def run_with_two(leaf: object, twins: Sequence[Any]) -> object:
            first, second = twins
            if first is None or second is None:
                return self._spread(fn, leaf, twins)
            return fn(leaf, first, second)

        return run_with_two if count == 2 else partial(self._spread, fn)

    def _spread(self, fn: Fn, leaf: object, twins: Sequence[Any]) -> object:
        for twin in twins:
            if twin is None and not self.takes(None):
                raise different_kinds(type(leaf), None)
        return fn(leaf, *twins)

    def at_other_leaf(self) -> Step:
        return self._unselected

    def _unselected(self, obj: object, companion: object, fn: Fn, depth: Depth) -> object:
        """Keep an unselected leaf. Refuse a container opposite it, or a selected twin of a None."""
        for other in () if self.rules.in_state else self.others_in(companion):
            if type(other) is not type(obj) and (
                obj is None if self.takes(other) else not plan_of(type(other)).is_leaf
            ):
                raise different_kinds(type(obj), other)
        return obj

    def enter(self, plan: Plan) -> Step:
        if "zip" in plan.operations:
            step = through_zip(plan, self.lanes(plan), self._checked_others, self.companion_for)
        else:
            step = zipping(plan, self.lanes(plan), self.pairing(), is_two_way=self.is_two_way)
        if not self.rules.in_state:
            return step
        # Other instance state without tensors need not match its twins, and stays as it is.
        return lambda obj, *rest: step(obj, *rest) if holds_tensors(obj) else obj

    def _checked_others(self, companion: object, plan: Plan) -> Sequence[Any]:
        others = self.others_in(companion)
        for other in others:
            shared_kinds(plan, other)
        return others


class Zip(ZipMany):
    """Zips two batches. A companion is the one twin itself, which saves a tuple for each value."""

    is_two_way = True

    def others_in(self, companion: object) -> Sequence[Any]:
        return (companion,)

    def companion_for(self, above: Any, plan: Plan, key: Hashable, twins: Sequence[Any]) -> object:
        return twins[0]

    def pairing(self) -> Pair:
        return opposites

    def at_leaf(self) -> Step:
        def step(obj: object, other: object, fn: Fn, depth: Depth) -> object:
            return self._spread(fn, obj, (None,)) if other is None else fn(obj, other)

        return step

    def passes_over(self, cls: type, step: Step) -> bool:
        # A None is never passed over, since its twin may be a selected leaf, which is an error.
        return step == self._unselected and cls is not type(None)


class ZipWithPath(ZipMany):
    """Zips batches, with paths. A companion is `(link, twins)`."""

    def others_in(self, companion: tuple[Link, Sequence[Any]]) -> Sequence[Any]:
        _, others = companion
        return others

    def companion_for(self, above: Any, plan: Plan, key: Hashable, twins: Sequence[Any]) -> object:
        link, _ = above
        return (link, key, plan.label), twins

    def pairing(self) -> Pair:
        def pair(plan: Plan, children: Children, companion: Any) -> Children:
            link, others = companion
            twins = columns(plan, children, others)
            return {key: ((link, key, plan.label), twins[key]) for key in children}

        return pair


class MapWithPath(Selecting):
    """Maps one batch, with paths. A companion is a link."""

    def at_leaf(self) -> Step:
        return call_with_companion

    def enter(self, plan: Plan) -> Step:
        return zipping(plan, self.lanes(plan), _links)


def _links(plan: Plan, children: Children, above: Link) -> Children:
    label, below = plan.label, {}
    for key in children:  # A comprehension would cost a call.
        below[key] = above, key, label
    return below


def call_with_companion(obj: object, companion: object, run: Fn, depth: Depth) -> object:
    return run(obj, companion)
