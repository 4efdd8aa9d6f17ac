"""Filling in a field that some samples or batches lack, where a key such as "score?" allows it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from transferable._dispatch.cache import plan_of
from transferable._dispatch.form import Children
from transferable._dispatch.plan import Plan
from transferable._messages.errors import StructureError, passed
from transferable._messages.paths import name_of
from transferable._rows.rule import Reading, reading_of
from transferable._rules.keep import AS_IS, LIST, WHOLE
from transferable._rules.patterns import advance, members_of
from transferable._rules.rules import Rules
from transferable._walk.depth import SHALLOW, Depth, deeper

# Given the values that are present, their rules, and the number of a sample or a batch that lacks
# the field, it returns a value for that one which is all padding.
MakePadding: TypeAlias = Callable[[Sequence[Any], Rules, int], Any]


def allows_absence(rules: Rules) -> bool:
    groups = rules.keep + rules.pad
    return bool(groups) and any(pattern.may_be_absent for pattern in members_of(groups))


def with_absent_fields(values: Sequence[Any], rules: Rules, padding: MakePadding) -> Sequence[Any]:
    """The samples or batches, each with the optional fields that any other has.

    A field that has a `Pad` is filled with that. Any other is None.
    """
    return _completed(dict(enumerate(values)), rules, padding, 0) if len(values) > 1 else values


def _completed(values: dict[int, Any], rules: Rules, padding: MakePadding, depth: Depth) -> Any:
    """`values` has what some of the samples hold in one place, by their numbers."""
    first = next(iter(values.values()))
    plan = plan_of(type(first))
    if not _holds_fields(plan, first, rules) or any(
        type(x) is not plan.cls for x in values.values()
    ):
        return list(values.values())
    depth = (deeper(first, depth) if depth >= SHALLOW else depth) + 1
    opened = {at: plan.form.open(value) for at, value in values.items()}
    old = {at: children for at, (children, _) in opened.items()}
    new = {at: dict(children) for at, children in old.items()}
    for key in dict.fromkeys(key for children in old.values() for key in children):
        try:
            _complete_field(plan, key, new, rules, padding, depth)
        except Exception as error:
            passed(error, first, key, plan.label(key))
            raise
    return [
        value if _is_unchanged(old[at], new[at]) else plan.form.close(new[at], opened[at][1])
        for at, value in values.items()
    ]


def _complete_field(
    plan: Plan,
    key: Hashable,
    parents: dict[int, Children],
    rules: Rules,
    padding: MakePadding,
    depth: Depth,
) -> None:
    """Change the field `key` in place, in the children of each of the `parents`."""
    below = rules.below(plan, key)
    present = {at: each[key] for at, each in parents.items() if each.get(key) is not None}
    values = _completed(present, below, padding, depth) if present else []
    for at, value in zip(present, values, strict=True):
        parents[at][key] = value
    if len(present) == len(parents) or not _is_optional(plan, key, rules):
        return
    is_padded = bool(values) and _is_padded(below)
    for at, children in parents.items():
        # A model's output has an attribute that is None in place of an item, and cannot have both.
        is_hidden = key not in children and name_of(key) in map(name_of, children)
        if at not in present and not is_hidden:
            children[key] = padding(values, below, at) if is_padded else None


def _is_padded(rules: Rules) -> bool:
    """Whether an absent field under these rules gets padding, and not None."""
    if rules.axis is not None and rules.axis.counts:
        raise StructureError(
            "a counted field cannot be absent. Give it with no rows, and with a count of 0."
        )
    return rules.fill is not None and not rules.flags & (LIST | WHOLE | AS_IS)


def _holds_fields(plan: Plan, value: object, rules: Rules) -> bool:
    is_closed = plan.is_leaf or rules.flags & (LIST | WHOLE | AS_IS)
    if is_closed or plan.batches_itself:
        return False
    return reading_of(value, rules) is Reading.FIELDS or isinstance(value, tuple)


def _is_optional(plan: Plan, key: Hashable, rules: Rules) -> bool:
    _, matched = advance(rules.keep + rules.pad, plan, key)
    return any(pattern.may_be_absent for pattern in matched)


def _is_unchanged(old: Children, new: Children) -> bool:
    return len(old) == len(new) and all(new[key] is child for key, child in old.items())
