"""Finding what stands opposite each child in other batches.

Sequences pair by position, mappings by key and records by field name. *State* is short for other
instance state: the attributes that are no fields, such as one set in `__post_init__`. State pairs
by name, and may be missing from the other batch as long as it holds no tensors.
"""

from collections.abc import Iterable, Mapping, Sequence
from operator import countOf, itemgetter
from typing import Any

from torch.compiler import is_dynamo_compiling

from transferable._dispatch.cache import holds_tensors, plan_of
from transferable._dispatch.form import RECORD, SEQUENCE, Children
from transferable._dispatch.plan import Plan
from transferable._dispatch.storage import Keys, Positions
from transferable._messages.errors import StructureError
from transferable._messages.formatting import instance_of
from transferable._messages.paths import is_state, name_of

_SAME_STRUCTURE = "The batches must have the same structure."
# By the names of two classes that do not pair.
_CURES = {
    frozenset(["Tensor", "ndarray"]): "Call to_torch on the batch that has arrays.",
    frozenset(["Tensor", "list"]): (
        f"{_SAME_STRUCTURE} If collate made the list of samples that were all empty, name the "
        "field in its pad=."
    ),
}


def opposites(
    plan: Plan, children: Children, other: object, by_attribute: bool = False
) -> Mapping[Any, Any]:
    """`other`'s children, under the keys of `children`, which are those of an object with `plan`.

    With `by_attribute`, the public state of both objects must have the same names too.
    """
    other_plan = plan_of(type(other))
    kinds = shared_kinds(plan, other)
    theirs = other_plan.form.open(other)[0]
    if theirs.keys() == children.keys() and (kinds != SEQUENCE or plan.cls is other_plan.cls):
        return theirs

    my_fields, their_fields = fields_of(children), fields_of(theirs)
    if kinds == SEQUENCE:
        if len(my_fields) != len(their_fields):
            raise StructureError(
                f"the lengths differ: {len(my_fields)} against {len(their_fields)}. "
                f"{_SAME_STRUCTURE}"
            )
        paired = dict(zip(my_fields, their_fields.values(), strict=True))
    elif my_fields.keys() == their_fields.keys():
        paired = their_fields
    else:
        raise _different_keys_error(my_fields, their_fields)
    if by_attribute and (mine := _public_state(children)) != (others := _public_state(theirs)):
        raise _different_keys_error(mine, others)
    if len(my_fields) < len(children):
        paired.update(_state_opposite(children, other_plan, other))
    return paired


def columns(
    plan: Plan, children: Children, others: Sequence[Any], by_attribute: bool = False
) -> Children:
    """For each key of `children`, a tuple of what stands opposite it in each of `others`."""
    try:
        if plan.cls is dict and len(others) == 2:  # The commonest case needs no transposing.
            first, second = others
            if type(first) is dict is type(second) and len(first) == len(second) == len(children):
                paired = {}
                for key in children:  # A comprehension would cost a call.
                    paired[key] = first[key], second[key]
                return paired
        elif (rows := _children_if_alike(plan, children, others)) is not None:
            return dict(zip(children, zip(*rows)))  # noqa: B905 - The keyword is slow.
    except KeyError:  # The shortcuts compare only sizes. `opposites` explains the difference.
        pass
    tables = [opposites(plan, children, other, by_attribute) for other in others]
    return {key: tuple([table[key] for table in tables]) for key in children}


def _children_if_alike(
    plan: Plan, children: Children, others: Sequence[Any]
) -> Iterable[Any] | None:
    """The children of each of `others`, in the order of `children`, or None if that is not quick.

    It is quick if all have the plan's class, and as many children as `children`. The keys are not
    compared, so iterating the result may raise KeyError.
    """
    count, size, storage = len(others), len(children), plan.storage
    if storage is None or size < 2 or is_dynamo_compiling():
        return None
    cls: Any = plan.cls
    if type(storage) is Keys or type(storage) is Positions:
        rows = others
        for row in rows:
            if type(row) is not cls or len(row) != size:
                return None
    else:
        rows = list(map(storage.peek(), others)) if countOf(map(type, others), cls) == count else ()
        if countOf(map(len, rows), size) < count:
            return None
    return rows if type(storage) is Positions else map(itemgetter(*children), rows)


def shared_kinds(plan: Plan, other: object) -> int:
    """The `Kind` bits by which an object with `plan` pairs with `other`. With none, it raises."""
    other_plan = plan_of(type(other))
    kinds = plan.kind & other_plan.kind
    # A class that is described by `map` or `children` got its kind from its base classes. That is a
    # guess, so such a class may pair as a record too.
    if not kinds and all(
        each.kind & RECORD or each.is_its_own_frame for each in (plan, other_plan)
    ):
        return RECORD
    if not kinds:
        raise different_kinds(plan.cls, other)
    return kinds


def fields_of(children: Children) -> Children:
    """`children`, without the state."""
    return {key: child for key, child in children.items() if not is_state(key)}


def _public_state(children: Children) -> Children:
    """The names of the state that has no leading underscore, as the keys of a dict.

    An attribute that is None counts as absent, as it does in a `ModelOutput`.
    """
    names = [name_of(key) for key, child in children.items() if is_state(key) and child is not None]
    return dict.fromkeys(name for name in names if not str(name).startswith("_"))


def different_kinds(cls: type, other: object) -> StructureError:
    """The error for an instance of `cls` that stands opposite `other` and cannot pair with it."""
    if other is None or cls is type(None):
        present = type(other) if other is not None else cls
        return StructureError(
            f"one batch has {instance_of(present)} where another has None. Fill the field in "
            "all of them or in none. In collate and concat, a key such as pad={'score?': 0} fills "
            "it, and in collate Keep.LIST keeps each None."
        )
    cure = _CURES.get(frozenset([cls.__name__, type(other).__name__]), _SAME_STRUCTURE)
    return StructureError(
        f"{instance_of(cls)} cannot be paired with {instance_of(type(other))}. {cure}"
    )


def _state_opposite(children: Children, other_plan: Plan, other: object) -> Children:
    """What stands opposite the state among `children`: the attributes of `other` with those names.

    State that `other` lacks is an error if it holds tensors, and otherwise pairs with itself.
    """
    parts = (other_plan.declared_form or other_plan.form).open(other)[0]
    theirs = {name_of(key): part for key, part in parts.items() if is_state(key)}
    mine = {name_of(key): key for key in children if is_state(key)}
    lacking = {
        n: key for n, key in mine.items() if n not in theirs and holds_tensors(children[key])
    }
    if lacking:
        raise _different_keys_error(lacking, {})
    return {key: theirs.get(name, children[key]) for name, key in mine.items()}


def _different_keys_error(mine: Mapping[Any, Any], theirs: Mapping[Any, Any]) -> StructureError:
    sides = (("the first batch", mine, theirs), ("another", theirs, mine))
    complaints = [
        f"only {side} has {surplus}"
        for side, has, lacks in sides
        if (surplus := [name_of(key) for key in has if key not in lacks])
    ]
    return StructureError(f"the keys differ: {', and '.join(complaints)}. {_SAME_STRUCTURE}")
