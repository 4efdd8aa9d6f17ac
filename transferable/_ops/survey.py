"""A tree of everything in a batch, tensors that no walk reaches included."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from transferable._core.cache import plan_of
from transferable._core.hidden import may_hide_tensors, search
from transferable._core.keep import AS_IS
from transferable._core.paths import ROOT, Path, extend
from transferable._core.plan import Plan
from transferable._core.trail import MAX_DEPTH, passed, too_deep
from transferable._engine.scope import EVERYTHING, Scope


@dataclass(slots=True)
class Place:
    value: Any
    path: Path
    plan: Plan
    flags: int
    # Whether it was found by searching its parent, rather than among the parent's children.
    is_hidden: bool = False
    is_fully_searched: bool = True
    inside: list["Place"] = field(default_factory=list)

    @property
    def is_tensor(self) -> bool:
        return self.plan.is_leaf and issubclass(self.plan.cls, Tensor)

    def everything(self) -> Iterator["Place"]:
        pending = [self]
        while pending:
            place = pending.pop()
            yield place
            pending += reversed(place.inside)


def survey(obj: Any, scope: Scope = EVERYTHING, path: Path = ROOT) -> Place:
    plan = plan_of(type(obj))
    place = Place(obj, path, plan, scope.flags)
    if place.is_tensor or scope.flags & AS_IS:
        return place
    if not plan.is_leaf and len(path) >= MAX_DEPTH:
        raise too_deep()
    if plan.anatomy is not None and plan.anatomy.rules_within is not None:
        scope = scope._replace(keep=plan.anatomy.rules_within(obj, {}))
    for key, child in plan.children(obj).items():
        label = plan.label(key)
        try:
            place.inside.append(survey(child, scope.below(plan, key), extend(path, key, label)))
        except Exception as error:
            passed(error, obj, key, label)
            raise
    if plan.is_native and not plan.moves_itself:
        _search_other_state(place, scope)
    elif may_hide_tensors(obj):
        _search(place, obj, scope, path, plan)
    return place


def _search_other_state(place: Place, scope: Scope) -> None:
    """State in which a walk finds no tensor is no child, yet can hold an unknown object."""
    plan = place.plan
    assert plan.anatomy is not None
    parts = plan.anatomy.parts(place.value)[0]
    if len(parts) == len(place.inside):
        return
    children = plan.children(place.value)
    for key, part in parts.items():
        if key not in children and may_hide_tensors(part):
            path = extend(place.path, key, plan.label(key))
            _search(place, part, scope.below(plan, key), path, None)


def _search(place: Place, obj: Any, scope: Scope, start: Path, plan: Plan | None) -> None:
    known = {id(each.value) for each in place.everything()} if plan is not None else set()
    finds = search(obj, known | {id(place.value)})
    place.is_fully_searched &= finds.is_complete
    for steps, tensor in finds.tensors:
        path, below = start, scope
        for index, (key, label) in enumerate(steps):
            path = extend(path, key, label)
            below = below.below(plan if index == 0 else None, key)
        place.inside.append(Place(tensor, path, plan_of(type(tensor)), below.flags, is_hidden=True))
