"""Which plain values have one item per sample, and how to take and join their rows."""

import sys
from collections.abc import MutableSequence, Sequence
from typing import Any

from transferable._core.cache import holds_tensors, plan_of
from transferable._core.errors import StructureError
from transferable._core.form import SEQUENCE
from transferable._core.hidden import may_hide_tensors, search
from transferable._core.paths import is_state
from transferable._core.plan import Plan
from transferable._core.storage import Positions
from transferable._ops.leaves import leaves

TEXT = (str, bytes)


def is_numpy(cls: type, *names: str) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and issubclass(cls, tuple(getattr(numpy, name) for name in names))


class Gathered(list[Any]):
    """A per-sample list that `collate` made inside a list with no tensors.

    The outer list holds fields, which nothing else would show when there are as many fields as
    samples. Stored pickles can name this class.
    """

    __slots__ = ()


def items_of(obj: Any) -> Sequence[Any] | None:
    """The items of a sequence or the rows of an array. A sequence can be described otherwise."""
    plan = plan_of(type(obj))
    if plan.kind != SEQUENCE:
        return obj if plan.is_leaf and is_numpy(plan.cls, "ndarray") and obj.ndim else None
    if isinstance(plan.storage, Positions):
        return obj  # type: ignore[no-any-return]
    children = plan.form.open(obj)[0]
    items = [child for key, child in children.items() if type(key) is int]
    return items if items or all(map(is_state, children)) else None


def plain_items_of(obj: object) -> Sequence[Any] | None:
    """Those of a list of plain values, a tuple of strings or an array, which may be samples."""
    items = items_of(obj)
    if items is None or plan_of(type(obj)).is_leaf:
        return items
    if isinstance(obj, MutableSequence):
        return None if holds_tensors(obj) else items
    return items if all(isinstance(item, TEXT) for item in items) else None


def looks_collated(items: Sequence[Any], size: int | None = None) -> bool:
    """Whether a list's items are fields that were collated, rather than one row each."""
    if plan_of(type(items)).is_leaf or all(plan_of(cls).is_leaf for cls in set(map(type, items))):
        return False
    # `default_collate` gathers the strings of a list into tuples.
    if all(type(x) is tuple and len(x) == size and plain_items_of(x) is not None for x in items):
        return True
    return type(items) is not Gathered and bool(leaves(list(items), on=Gathered))


def with_items(like: Any, items: Sequence[Any]) -> Any:
    """A sequence of `like`'s class that holds `items`."""
    plan = plan_of(type(like))
    if plan.is_leaf:
        return items
    if isinstance(plan.storage, Positions):
        return list(items) if plan.storage.make is None else plan.storage.make(list(items))
    children, frame = plan.form.open(like)
    rest = {key: child for key, child in children.items() if type(key) is not int}
    return plan.form.close({**dict(enumerate(items)), **rest}, frame)


def chained(like: Any, groups: Sequence[Sequence[Any]]) -> Any:
    if is_numpy(type(like), "ndarray"):
        return sys.modules["numpy"].concatenate(groups)
    return with_items(like, [item for group in groups for item in group])


def refuse_unknown_tensors(obj: object, plan: Plan) -> None:
    """Repeating or gathering such an object would silently put its rows out of step."""
    if plan.is_users_choice and not plan.moves_itself:
        return
    if plan.moves_itself or (may_hide_tensors(plan.cls) and search(obj).tensors):
        raise StructureError(
            f"a {type(obj).__qualname__} holds tensors, but has no known structure to split or "
            "join. Describe it with register_attributes or register_collection, or mark its field "
            "Keep.WHOLE or Keep.LIST."
        )
