"""A tree of everything in a batch, tensors that no walk reaches included."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from transferable._dispatch.cache import plan_of
from transferable._dispatch.plan import Plan
from transferable._dispatch.search import UNLIMITED, Steps, may_hide_tensors, search
from transferable._inspect.unreached import flags_at
from transferable._messages.paths import ROOT, Path, extend
from transferable._rules.arguments import keeping
from transferable._rules.keep import AS_IS, DEVICE, DTYPE, LIST, WHOLE
from transferable._walk.depth import Depth
from transferable._walk.map_loops import folding
from transferable._walk.walk import Setting, Step, Walk, leave


@dataclass(slots=True)
class Place:
    value: Any
    plan: Plan
    flags: int
    inside: list["Place"] = field(default_factory=list)
    # The keys and labels that lead here from the parent. `survey` turns them into the path.
    steps: Steps = ()
    path: Path = ROOT
    # Whether it was found by searching its parent, rather than among the parent's children.
    is_hidden: bool = False

    @property
    def is_tensor(self) -> bool:
        return _is_tensor(self.plan)

    def everything(self) -> Iterator["Place"]:
        pending = [self]
        while pending:
            place = pending.pop()
            yield place
            pending += reversed(place.inside)


def _is_tensor(plan: Plan) -> bool:
    return plan.is_leaf and issubclass(plan.cls, Tensor)


class _Notes:
    """What the searches of one survey share."""

    __slots__ = ("barren", "places", "reached")

    def __init__(self) -> None:
        self.barren: dict[int, object] = {}
        # How many places there have been, by which a container tells whether it holds any.
        self.places = 0
        self.reached: list[object] = []


class Survey(Walk[Setting]):
    """Each step returns a `Place`, or anything else for what is of no interest."""

    obeys = DEVICE | DTYPE | AS_IS | WHOLE | LIST

    def filter_for(self, flags: int) -> Callable[[Tensor], bool] | None:
        """A test for the tensors to leave out, with all that holds no others. None keeps all."""
        return None

    def survey(self, batch: object) -> Place | None:
        root = self.walk(batch, _Notes())
        if type(root) is not Place:
            return None
        for place in root.everything():
            for child in place.inside:
                child.path = place.path
                for key, label in child.steps:
                    child.path = extend(child.path, key, label)
        return root

    def untouched(self) -> Step:
        def step(obj: object, notes: _Notes, depth: Depth) -> Place | None:
            notes.reached.append(obj)
            return self._place(obj, notes) if keeps_all else None

        keeps_all = self.filter_for(0) is None
        return step

    def inert(self) -> Step:
        """State in which a walk finds no tensor is no child, yet can hold an unknown object."""

        def step(obj: object, notes: _Notes, depth: Depth) -> Place | None:
            if not may_hide_tensors(type(obj)):
                return None
            place = Place(obj, plan_of(type(obj)), self.rules.flags, is_hidden=True)
            return place if self._search(place, None, [], notes) else None

        return step

    def derive(self, plan: Plan) -> Step:
        is_left_out = self.filter_for(self.rules.flags)
        if _is_tensor(plan):

            def at_tensor(obj: Tensor, notes: _Notes, depth: Depth) -> Place | None:
                notes.reached.append(obj)
                return None if is_left_out and is_left_out(obj) else self._place(obj, notes)

            return at_tensor
        if plan.is_leaf and is_left_out and not may_hide_tensors(plan.cls):
            return leave
        own_keep = plan.form.own_keep
        if own_keep is None:
            return self._enter(plan)

        def under_own_keep(obj: object, notes: _Notes, depth: Depth) -> object:
            walk = self.under(keeping(self.rules, own_keep(obj, {})))
            return walk.cached(Survey._enter, plan.cls)(obj, notes, depth)

        return under_own_keep

    def _enter(self, plan: Plan) -> Step:
        keeps_all = self.filter_for(0) is None
        loop = folding(plan, self.lanes(plan))
        is_searched = may_hide_tensors(plan.cls) and (
            plan.own_to is not None or not plan.form.is_transparent
        )

        def step(obj: object, notes: _Notes, depth: Depth) -> Place | None:
            places, first = notes.places, len(notes.reached)
            results = () if plan.is_leaf else loop(obj, notes, depth)
            if notes.places == places and not (keeps_all or is_searched):
                return None
            place = Place(obj, plan, self.rules.flags)
            if notes.places > places:
                _adopt(place, results)
            if is_searched:
                self._search(place, plan, notes.reached[first:], notes)
                notes.reached.append(obj)
            if not (keeps_all or place.inside):
                return None
            notes.places += 1
            return place

        return step

    def _place(self, obj: object, notes: _Notes) -> Place:
        notes.places += 1
        return Place(obj, plan_of(type(obj)), self.rules.flags)

    def _search(
        self, place: Place, plan: Plan | None, reached: list[object], notes: _Notes
    ) -> bool:
        """Add the tensors that `place` hides, and tell whether it has any to report."""
        obj, known = place.value, list(reached)
        if plan is not None and not plan.is_leaf:
            known += plan.form.open(obj)[0].values()
            if plan.declared is not None and plan.declared.is_transparent and not plan.own_to:
                obj = plan.declared.open(obj)[0]  # The rest of it is meant to stay.
        finds = search(obj, map(id, known), notes.barren, budget=UNLIMITED)
        for steps, tensor in finds.tensors:
            if plan is not None and obj is not place.value:
                steps = ((steps[0][0], plan.label(steps[0][0])), *steps[1:])
            flags = flags_at(steps, plan, self.rules)
            is_left_out = self.filter_for(flags)
            if not (is_left_out and is_left_out(tensor)):
                found = Place(tensor, plan_of(type(tensor)), flags, steps=steps, is_hidden=True)
                place.inside.append(found)
        notes.places += bool(place.inside)
        return bool(place.inside)


def _adopt(parent: Place, results: Any) -> None:
    plan = parent.plan
    keyed: dict[Hashable, object] = results if type(results) is dict else plan.form.open(results)[0]
    for key, child in keyed.items():
        if type(child) is not Place:
            continue
        # What inert state hides belongs to the state's owner.
        for each in child.inside if child.is_hidden else [child]:
            each.steps = ((key, plan.label(key)), *each.steps)
            parent.inside.append(each)
