"""Finding what stands opposite each child in another batch."""

from collections.abc import Mapping
from typing import Any

from transferable._core.anatomy import SEQUENCE
from transferable._core.cache import plan_of
from transferable._core.errors import StructureError
from transferable._core.paths import name_of
from transferable._core.plan import Plan

_SAME = "The batches must have the same structure."


def opposites(plan: Plan, children: Mapping[Any, Any], other: Any) -> Mapping[Any, Any]:
    """`other`'s children, under the keys of `children`."""
    other_plan = plan_of(type(other))
    shared_kinds = plan.kind & other_plan.kind
    if not shared_kinds:
        raise different_kinds(plan.cls, other)
    theirs = other_plan.children(other)
    if shared_kinds != SEQUENCE and theirs.keys() == children.keys():
        return theirs

    my_fields, their_fields = fields_of(plan, children), fields_of(other_plan, theirs)
    if shared_kinds == SEQUENCE:
        if len(my_fields) != len(their_fields):
            raise StructureError(
                f"the lengths differ: {len(my_fields)} against {len(their_fields)}. {_SAME}"
            )
        paired = dict(zip(my_fields, their_fields.values(), strict=True))
    elif my_fields.keys() == their_fields.keys():
        paired = their_fields
    else:
        raise _different_keys(my_fields, their_fields)
    if len(my_fields) < len(children):
        paired.update(_state_opposite(plan, children, other_plan, other))
    return paired


def fields_of(plan: Plan, children: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: child for key, child in children.items() if not plan.is_state(key)}


def different_kinds(cls: type, other: object) -> StructureError:
    if other is None or cls is type(None):
        present = type(other) if other is not None else cls
        return StructureError(
            f"one batch has a {present.__qualname__} where another has None. Fill the field in "
            "all of them or in none."
        )
    return StructureError(
        f"a {cls.__qualname__} cannot be paired with a {type(other).__qualname__}. {_SAME}"
    )


def _state_opposite(
    plan: Plan, children: Mapping[Any, Any], other_plan: Plan, other: Any
) -> dict[Any, Any]:
    """State that holds tensors pairs with the attribute of its name, whatever that holds."""
    anatomy = other_plan.anatomy
    parts = anatomy.parts(other)[0] if anatomy is not None else other_plan.children(other)
    theirs = {name_of(key): part for key, part in parts.items() if other_plan.is_state(key)}
    mine = {name_of(key): key for key in children if plan.is_state(key)}
    if not mine.keys() <= theirs.keys():
        raise _different_keys(mine, {name: None for name in mine if name in theirs})
    return {key: theirs[name] for name, key in mine.items()}


def _different_keys(mine: Mapping[Any, Any], theirs: Mapping[Any, Any]) -> StructureError:
    sides = (("the first batch", mine, theirs), ("another", theirs, mine))
    complaints = [
        f"only {side} has {surplus}"
        for side, has, lacks in sides
        if (surplus := [name_of(key) for key in has if key not in lacks])
    ]
    return StructureError(f"the keys differ: {', and '.join(complaints)}. {_SAME}")
