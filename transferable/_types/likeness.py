"""Whether the items of a list are alike, by which the rule for rows tells samples from fields."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from torch import Tensor

from transferable._dispatch.cache import plan_of
from transferable._types.rows import Fields

# A list is judged by this many items, so that a long list takes no longer than a short one.
JUDGED = 16


def judged_items(items: Sequence[Any]) -> Sequence[Any]:
    """The first items that are not None."""
    head = items[:JUDGED]
    if type(None) not in set(map(type, head)):
        return head
    return list(islice((item for item in items if item is not None), JUDGED))


def still_fields(old: list[Any], new: list[Any]) -> list[Any]:
    """`new`, which is the cast of the list `old`, as `Fields` if the cast made its items alike.

    `[float_tensor, half_tensor]` holds fields. Unmarked, its cast would no longer show that.
    """
    if len({item.dtype for item in old[:JUDGED] if isinstance(item, Tensor) and item.ndim}) < 2:
        return new
    is_now_alike = are_alike(judged_items(new)) and not are_alike(judged_items(old))
    return Fields(new) if is_now_alike else new


def are_alike(items: Sequence[Any]) -> bool:
    """Whether the items have one class and, if they are data, one dtype and rank.

    An empty list or tensor is like anything, as an image without boxes is like one with them. If
    all the data are empty, they count again, except for a bare `tensor([])`.
    """
    full, empty, others = set(), set(), set()
    for item in items:
        plan = plan_of(type(item))
        if not plan.is_data:
            others.update([plan.cls] if plan.cls is not list or item else [])
            continue
        kind: Any = plan.leaf_kind
        likeness = plan.cls, kind.element_type(item), item.ndim
        if kind.element_count(item):
            full.add(likeness)
        elif not _is_placeholder(item):
            empty.add(likeness)
    return len(full or empty) + len(others) < 2


def _is_placeholder(empty: Any) -> bool:
    """`tensor([])` and `array([])` say nothing of the dtype or the shape of what is missing."""
    return empty.ndim == 1 and "float" in str(empty.dtype)
