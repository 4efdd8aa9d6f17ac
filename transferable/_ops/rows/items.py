"""Which plain values have one item per sample, and how to take and join their rows."""

import sys
from collections.abc import MutableSequence, Sequence
from typing import Any, TypeVar

from transferable._core.cache import holds_tensors, plan_of
from transferable._core.errors import StructureError
from transferable._core.form import SEQUENCE
from transferable._core.formatting import instance_of
from transferable._core.hidden import may_hide_tensors, search
from transferable._core.paths import is_state
from transferable._core.plan import Plan
from transferable._core.storage import Positions
from transferable._ops.arrays import is_numpy
from transferable._ops.leaves import leaves
from transferable._types.rows import Rows

T = TypeVar("T")

TEXT = (str, bytes)


def items_of(obj: Any, dim: int = 0) -> Sequence[Any] | None:
    """The items of a sequence, or an array's rows along `dim`. A sequence can have no items."""
    plan = plan_of(type(obj))
    if plan.kind != SEQUENCE:
        if not (plan.is_leaf and is_numpy(plan.cls, "ndarray") and -obj.ndim <= dim < obj.ndim):
            return None
        return sys.modules["numpy"].moveaxis(obj, dim, 0) if dim else obj  # type: ignore[no-any-return]
    if isinstance(plan.storage, Positions):
        return obj  # type: ignore[no-any-return]
    children = plan.form.open(obj)[0]
    items = [child for key, child in children.items() if type(key) is int]
    return items if items or all(map(is_state, children)) else None


def sure_items_of(obj: object, dim: int, size: int | None = None) -> Sequence[Any]:
    items = items_of(obj, dim)
    if items is None or size not in (None, len(items)):
        lack = f"has no dimension {dim}" if hasattr(obj, "ndim") else "is no list"
        found = lack if items is None else f"has {len(items)} items in a batch of {size}"
        raise StructureError(
            f"this {type(obj).__qualname__} should have one item per sample, but {found}."
        )
    return items


def plain_items_of(obj: object, dim: int = 0) -> Sequence[Any] | None:
    """Those of a list of plain values, a tuple of strings or an array, which may be samples."""
    items = items_of(obj, dim)
    if items is None or plan_of(type(obj)).is_leaf:
        return items
    if isinstance(obj, MutableSequence):
        return None if holds_tensors(obj) else items
    return items if all(isinstance(item, TEXT) for item in items) else None


def is_text_tuple(obj: object) -> bool:
    """`default_collate` gathers the strings of a list into tuples."""
    return type(obj) is tuple and all(isinstance(item, TEXT) for item in obj)


def looks_collated(items: Sequence[Any], size: int | None = None) -> bool:
    """Whether a list's items are fields that were collated, rather than one row each."""
    if plan_of(type(items)).is_leaf or all(plan_of(cls).is_leaf for cls in set(map(type, items))):
        return False
    if all(is_text_tuple(item) and len(item) == size for item in items):
        return True
    return bool(leaves(list(items), on=Rows))


def may_pass_for_fields(items: Sequence[Any]) -> bool:
    """Whether a plain list of these samples could be misread, in a batch of some size."""
    return holds_tensors(list(items)) or any(map(is_text_tuple, items)) or looks_collated(items)


def with_items(like: Any, items: Sequence[Any], dim: int = 0) -> Any:
    """A sequence of `like`'s class that holds `items`."""
    plan = plan_of(type(like))
    if plan.is_leaf:
        return sys.modules["numpy"].moveaxis(items, 0, dim) if dim else items
    if plan.cls is list and items and type(items[0]) is tuple and looks_collated(items, len(items)):
        return Rows(items)  # At this size, a plain list would read as fields.
    if isinstance(plan.storage, Positions):
        return list(items) if plan.storage.make is None else plan.storage.make(list(items))
    children, frame = plan.form.open(like)
    rest = {key: child for key, child in children.items() if type(key) is not int}
    new = plan.form.close({**dict(enumerate(items)), **rest}, frame)
    if (kept := len(items_of(new) or ())) != len(items):
        raise StructureError(
            f"this {plan.cls.__qualname__} would keep only {kept} of {len(items)} rows. Use a list."
        )
    return new


def chained(like: Any, groups: Sequence[Sequence[Any]], dim: int = 0) -> Any:
    if is_numpy(type(like), "ndarray"):
        return with_items(like, sys.modules["numpy"].concatenate(groups), dim)
    return with_items(like, [item for group in groups for item in group])


def refuse_unknown_tensors(obj: T, plan: Plan) -> T:
    """Repeating or gathering such an object would silently put its rows out of step."""
    if plan.is_users_choice and not plan.moves_itself:
        return obj
    if plan.moves_itself or (may_hide_tensors(plan.cls) and search(obj).tensors):
        raise StructureError(
            f"{instance_of(type(obj))} holds tensors, but has no known structure to split or "
            "join. Describe it with register_attributes or register_collection, or mark its field "
            "Keep.WHOLE or Keep.LIST."
        )
    return obj
