"""Refusing a key of `keep=` or `pad=` that would have no effect.

A misspelt key would be ignored in silence, so each key must match somewhere in the batch. A key is
parsed into one or more *patterns*, one for each way to read it: "a.b" may be one name, or two. A
key that ends in "?" is *optional*, and need not match.
"""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._dispatch.cache import plan_of
from transferable._dispatch.form import SEQUENCE, Children
from transferable._dispatch.plan import Plan
from transferable._dispatch.search import is_searchable, search
from transferable._dispatch.storage import Positions
from transferable._messages.errors import StructureError
from transferable._messages.formatting import instance_of
from transferable._messages.paths import Attr, name_of
from transferable._rules.keep import AS_IS
from transferable._rules.rules import Pattern, Patterns, Rules, advance, at_length, length_of

# The way down to a value: for each container on it, the container's plan and the child's key.
Way = tuple[tuple[Plan, Hashable], ...]


class _Match(NamedTuple):
    """A place in a batch where a pattern applies, or could apply in another batch."""

    pattern: Pattern
    way: Way
    # False if the way leads only to a `None` or the like, beneath which the field could lie.
    is_present: bool = True


def check_keys(batch: object, rules: Rules, others: Sequence[object] = ()) -> Rules:
    """Refuse a key that names no field of the batch.

    In a join, `others` are all the batches that are joined, and a key may match in any of them.
    Returns the rules to go by, which differ from `rules` only if a field's own name ends in "?".
    """
    if is_dynamo_compiling():
        return rules
    has_optional = False
    for argument, patterns in (("keep", rules.keep), ("pad", rules.pad)):
        for pattern in patterns:
            if _is_optional(pattern):
                has_optional = True
            elif not _is_where_last_found(pattern.key, batch):
                _require_match(argument, pattern.key, patterns, others or [batch])
    if has_optional and (names := _names_with_a_question_mark(batch)):
        keep, pad = (_prefer_literal(batch, each, names) for each in (rules.keep, rules.pad))
        return rules._replace(keep=keep, pad=pad)
    return rules


def refuse_keys_inside(argument: str, obj: object, patterns: Patterns) -> None:
    """Refuse a key that names a field of `obj`, whose own method or handler ignores rules."""
    for pattern, way, is_present in _matches(obj, patterns):
        if is_present and way:
            raise StructureError(
                f"{argument}= has {pattern.key!r}, which names a field of "
                f"{instance_of(type(obj))}. Rules do not reach into it, since it does this "
                "work itself. Give the rule to the whole object, or leave the key out."
            )


def _require_match(
    argument: str, key: Hashable, patterns: Patterns, batches: Sequence[object]
) -> None:
    """Raise unless `key` matches in one of `batches`. Note the place in `_last_found`."""
    readings = tuple(pattern for pattern in patterns if pattern.key == key)
    for batch in batches:
        for _, way, is_present in _matches(batch, readings):
            keys = [each for _, each in way]
            # Only a name's place is noted. Whether a position matches depends on the kinds of the
            # containers too, which the keys do not show.
            if is_present and isinstance(key, str) and {*map(type, keys)} <= {str, int, Attr}:
                _last_found(key)[:] = keys
            return
    raise StructureError(
        f"{argument}= has {key!r}, which names no field of the batch. Correct it, or write "
        f"'{key}?' if the field may be absent."
    )


def _is_optional(pattern: Pattern) -> bool:
    return isinstance(pattern.key, str) and pattern.key[-1:] == "?"


def _is_literal(pattern: Pattern) -> bool:
    """Whether the pattern takes its key's question mark as part of the name."""
    return str(pattern.path[-1])[-1:] == "?"


def _prefer_literal(batch: object, patterns: Patterns, names: set[Hashable]) -> Patterns:
    """`patterns`, less the other readings of a key that is a field's very name, "?" and all.

    If the batch has a field "ok?", the key "ok?" means that field, and not an optional "ok".
    """
    literal = tuple(each for each in patterns if each.path[-1] in names and _is_literal(each))
    found = {match.pattern.key for match in _matches(batch, literal) if match.is_present}
    return tuple(pattern for pattern in patterns if pattern.key not in found or pattern in literal)


def _children(obj: Any) -> Children:
    return obj if type(obj) is dict else plan_of(type(obj)).form.open(obj)[0]


@lru_cache(maxsize=1024)
def _last_found(name: Hashable) -> list[Hashable]:
    """The keys that led to `name` last time, in a list that the caller updates.

    Batches repeat their structure, so looking there first saves a search.
    """
    return []


def _is_where_last_found(name: Hashable, obj: object) -> bool:
    """Whether the keys that led to `name` in an earlier batch lead somewhere in `obj` too."""
    keys = _last_found(name).copy()  # Another thread may change the list.
    for key in keys:
        children = _children(obj)
        if key not in children:
            return False
        obj = children[key]
    return bool(keys)


def _names_with_a_question_mark(batch: object) -> set[Hashable]:
    """The keys of a batch that end in "?". Unlike `_matches`, this is quick enough to repeat."""
    names, seen, pending = set[Hashable](), dict[int, object](), [batch]
    for obj in pending:
        if (plan := plan_of(type(obj))).is_leaf or id(obj) in seen:
            continue
        seen[id(obj)] = obj
        if isinstance(obj, list | tuple):  # A long list's items are alike, so two will do.
            pending += obj[:2]
            continue
        children = _children(obj)
        names.update([key for key in children if type(key) is str and key[-1:] == "?"])
        pending += [child for key, child in children.items() if not _is_as_is(plan, key)]
    return names


def _is_as_is(plan: Plan, key: Any) -> bool:
    """Whether the class declares its field `key` as Keep.AS_IS, so that no rule reaches inside."""
    return key in plan.rules and bool(plan.rules[key].flags & AS_IS)


def _matches(batch: object, patterns: Patterns) -> Iterator[_Match]:
    """Each place where one of the patterns applies, nearest first."""
    seen = {(id(batch), patterns): batch}
    pending: deque[tuple[Any, Patterns, Way]] = deque([(batch, patterns, ())] if patterns else [])
    while pending:
        obj, patterns, way = pending.popleft()
        plan = plan_of(type(obj))
        # An object with `own_keep` interprets the keys itself, so any key may be meant for it.
        if plan.form.own_keep is not None or _is_vacant(obj, way):
            yield from (_Match(pattern, way, is_present=False) for pattern in patterns)
        if plan.is_leaf:
            yield from _hidden_matches(obj, patterns, way)
            continue
        for key, child, below, matched in _advance_to_children(plan, obj, patterns):
            to_child = (*way, (plan, key))
            for pattern in matched:
                yield _Match(pattern, to_child)
            if not below or type(child) is Tensor or _is_as_is(plan, name_of(key)):
                continue
            if child is None or (id(child), below) not in seen:
                seen[id(child), below] = child
                pending.append((child, below, to_child))


def _advance_to_children(
    plan: Plan, obj: object, patterns: Patterns
) -> Iterator[tuple[Hashable, object, Patterns, Sequence[Pattern]]]:
    """Each key and child of `obj`, the patterns for beneath that child, and those that match it."""
    has_positions = any(pattern.is_position for pattern in patterns)
    if (
        not has_positions
        and isinstance(plan.storage, Positions)
        and _has_no_names_beneath(plan, obj)
    ):
        return
    children = _children(obj)
    if plan.kind & SEQUENCE:
        patterns = at_length(patterns, length_of(children))
    below_unnamed = advance(patterns, plan, None)[0]
    heads = {pattern.path[0] for pattern in patterns}
    for key, child in children.items():
        if has_positions or name_of(key) in heads:
            yield key, child, *advance(patterns, plan, key)
        else:
            yield key, child, below_unnamed, ()


def _is_vacant(obj: object, way: Way) -> bool:
    """Whether `obj` is None or an empty list or tuple, where another batch may have fields.

    That does not count beneath a private attribute, such as `_cache`.
    """
    is_empty = obj is None or (isinstance(obj, list | tuple) and not obj)
    return is_empty and not any(type(key) is Attr and key.name[:1] == "_" for _, key in way)


def _hidden_matches(obj: object, patterns: Patterns, way: Way) -> Iterator[_Match]:
    """The matches on the way to each tensor inside `obj`, which is a leaf.

    Such a key has an effect: its rule can excuse a tensor that a transfer cannot reach.
    """
    for steps, _ in search(obj).tensors if _can_hide_fields(type(obj)) else ():
        below = patterns
        for key, _ in steps:
            below, matched = advance(below, None, key)
            yield from (_Match(pattern, (*way, (plan_of(type(obj)), key))) for pattern in matched)


def _can_hide_fields(cls: type) -> bool:
    """Whether a leaf of `cls` has attributes or items for `_hidden_matches` to look at."""
    return is_searchable(cls) and not issubclass(cls, Tensor)


def _has_no_names_beneath(plan: Plan, items: Any) -> bool:
    """Whether a sequence holds only unnamed plain values, such as a long list of token ids."""
    return not plan.form.fields and all(
        plan_of(cls).is_leaf and not (cls is type(None) or _can_hide_fields(cls))
        for cls in set(map(type, items))
    )
