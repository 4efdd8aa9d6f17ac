"""Which plain values have one item per sample, and how to take and join their rows."""

import sys
from collections.abc import MutableSequence, Sequence
from typing import Any

from transferable._core.anatomy import SEQUENCE
from transferable._core.cache import holds_tensors, plan_of
from transferable._core.errors import StructureError
from transferable._core.hidden import may_hide_tensors, search
from transferable._core.plan import Plan
from transferable._ops.leaves import leaves

TEXT = (str, bytes)


def is_numpy(obj: object, *names: str) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(obj, tuple(getattr(numpy, name) for name in names))


def may_have_rows(obj: Any, plan: Plan) -> bool:
    """A list of plain values, a tuple of strings or an array. Its length decides the rest."""
    if plan.kind == SEQUENCE:
        if isinstance(obj, MutableSequence):
            return not holds_tensors(obj)
        return all(isinstance(item, TEXT) for item in obj)
    return plan.is_leaf and is_numpy(obj, "ndarray") and obj.ndim > 0


class Gathered(list[Any]):
    """A per-sample list that `collate` made inside a list with no tensors.

    The outer list holds fields, which nothing else would show when there are as many fields as
    samples. Stored pickles can name this class.
    """

    __slots__ = ()


def looks_collated(obj: Any, size: int | None = None) -> bool:
    """Whether a list's items are fields that were collated, rather than one row each."""
    if plan_of(type(obj)).is_leaf or all(plan_of(cls).is_leaf for cls in set(map(type, obj))):
        return False
    # `default_collate` gathers the strings of a list into tuples.
    if all(type(x) is tuple and len(x) == size and may_have_rows(x, plan_of(tuple)) for x in obj):
        return True
    return any(leaves(item, on=Gathered) for item in obj) and type(obj) is not Gathered


def is_listed(obj: Any, plan: Plan) -> bool:
    """Whether `obj` is the list that a Keep.LIST rule speaks of, and not something around it."""
    if plan.kind == SEQUENCE:
        return True
    if plan.is_leaf and obj is not None:
        raise StructureError(
            f"a Keep.LIST field holds a list with one item per sample, but this is a "
            f"{type(obj).__qualname__}."
        )
    return False


def with_rows(like: Any, rows: Sequence[Any]) -> Any:
    """A sequence of `like`'s class that holds `rows`."""
    if type(like) is list:
        return list(rows)
    return plan_of(type(like)).rebuild(like, dict(enumerate(rows)))


def rows_between(obj: Any, start: int, stop: int) -> Any:
    if is_numpy(obj, "ndarray") or type(obj) in (list, tuple):
        return obj[start:stop]
    return with_rows(obj, list(obj)[start:stop])


def chain_rows(objs: Sequence[Any]) -> Any:
    if is_numpy(objs[0], "ndarray"):
        return sys.modules["numpy"].concatenate(objs)
    return with_rows(objs[0], [row for obj in objs for row in obj])


def refuse_unknown_tensors(obj: Any, plan: Plan) -> None:
    """Repeating or gathering such an object would silently put its rows out of step."""
    if plan.is_users_choice and not plan.moves_itself:
        return
    if plan.moves_itself or (may_hide_tensors(obj) and search(obj, set()).tensors):
        raise StructureError(
            f"a {type(obj).__qualname__} holds tensors, but has no known structure to split or "
            "join. Describe it with register_attributes or register_collection, or mark its field "
            "Keep.WHOLE or Keep.LIST."
        )


def per_sample_state(plan: Plan) -> tuple[str, ...]:
    return () if plan.anatomy is None else plan.anatomy.per_sample_state
