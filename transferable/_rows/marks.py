"""Marking a list in a result as `Rows` or `Fields`, where the next call would misread it."""

from collections.abc import Sequence
from typing import Any

from transferable._dispatch.cache import plan_of
from transferable._dispatch.storage import Positions
from transferable._rows.contents import holds_data, items_of
from transferable._rows.rule import Reading, reading_of
from transferable._rules.keep import BESIDE_ITEMS, LIST_BY_CLASS, PRIVATE
from transferable._rules.rules import NO_RULES, Rules
from transferable._types.rows import Fields, Rows


def marked(value: Any, meant: Reading, rules: Rules, *, is_outermost: bool) -> Any:
    """A result, as `Rows` or `Fields` if it would not be read as `meant` without `keep=`."""
    if meant is Reading.ITEMS and rules.flags & LIST_BY_CLASS:
        return value  # The next call sees an annotation too.
    if meant is Reading.ITEMS and rules.flags & (PRIVATE | BESIDE_ITEMS):
        return _converted(value, Rows)  # In such an attribute, a plain list is a constant.
    if rules.flags or rules.keep:
        rules = NO_RULES if rules.axis is None else Rules(axis=rules.axis)
    if reading_of(value, rules, is_outermost=is_outermost) is meant:
        return value
    return _converted(value, Rows if meant is Reading.ITEMS else Fields)


def marked_in_sample(fields: Any, *, is_outermost: bool) -> Any:
    """A sample's list of fields, as `Fields` if `collate` would take it for one value."""
    is_misread = is_one_value([fields], is_outermost=is_outermost)
    return _converted(fields, Fields) if is_misread else fields


def is_one_value(lists: Sequence[Any], *, is_outermost: bool) -> bool:
    """Whether `collate` takes each sample's list for one value, as it does a list of tokens.

    Otherwise the items of the lists are fields, as in `[image, label]`.
    """
    if isinstance(lists[0], tuple | Fields) or items_of(lists[0]) is None:
        return False
    if is_outermost:
        return all(_are_numbers(items_of(each) or ()) for each in lists)
    return not holds_data(lists)


def _are_numbers(items: Sequence[Any]) -> bool:
    return all(
        hasattr(cls, "real") and not hasattr(cls, "__len__") for cls in set(map(type, items))
    )


def _converted(sequence: Any, cls: type) -> Any:
    """A sequence that has attributes stays as it is, since it would lose them."""
    plan, items = plan_of(type(sequence)), items_of(sequence)
    if items is None or plan.is_its_own_frame:
        return sequence
    is_bare = isinstance(plan.storage, Positions) or len(plan.form.open(sequence)[0]) == len(items)
    return cls(items) if is_bare else sequence
