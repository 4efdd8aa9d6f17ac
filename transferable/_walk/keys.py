"""Refusing a key of `keep=` or `pad=` that would have no effect."""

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

# The way to a value: each owner's plan, and the key in it.
Way = tuple[tuple[Plan, Hashable], ...]


class _Match(NamedTuple):
    pattern: Pattern
    way: Way
    # False if the way leads only to a `None` or the like, beneath which the field could lie.
    is_present: bool = True


def check_keys(batch: object, rules: Rules, others: Sequence[object] = ()) -> Rules:
    """Refuse a key that names no field of the batch. In a join, `others` are all that are joined.

    Returns the rules to go by, which differ from `rules` only if a field's own name ends in "?".
    """
    if is_dynamo_compiling():
        return rules
    has_optional = False
    for argument, patterns in (("keep", rules.keep), ("pad", rules.pad)):
        for pattern in patterns:
            if _is_optional(pattern):
                has_optional = True
            elif not (keys := _last_found(pattern.key).copy()) or not _exists(batch, keys):
                _require(argument, pattern.key, patterns, others or [batch])
    if has_optional and (names := _names_with_a_question_mark(batch)):
        keep, pad = (_as_named(batch, patterns, names) for patterns in (rules.keep, rules.pad))
        return rules._replace(keep=keep, pad=pad)
    return rules


def refuse_keys_inside(argument: str, obj: object, patterns: Patterns) -> None:
    """Refuse a key that names a field of `obj`, which does the work itself."""
    for pattern, way, is_present in _matches(obj, patterns):
        if is_present and way:
            raise StructureError(
                f"{argument}= has {pattern.key!r}, which names a field of "
                f"{instance_of(type(obj))}. Rules do not reach into it, since it does this "
                "work itself. Give the rule to the whole object, or leave the key out."
            )


def _require(argument: str, key: Hashable, patterns: Patterns, batches: Sequence[object]) -> None:
    readings = tuple(pattern for pattern in patterns if pattern.key == key)
    for batch in batches:
        for _, way, is_present in _matches(batch, readings):
            keys = [each for _, each in way]
            # Where a position matches depends on the kinds of the containers too.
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


def _as_named(batch: object, patterns: Patterns, names: set[Hashable]) -> Patterns:
    """Where a field has the very name, question mark and all, the key means nothing else."""
    literal = tuple(e for e in patterns if e.path[-1] in names and _is_literal(e))
    found = {match.pattern.key for match in _matches(batch, literal) if match.is_present}
    return tuple(pattern for pattern in patterns if pattern.key not in found or pattern in literal)


def _children(obj: Any) -> Children:
    return obj if type(obj) is dict else plan_of(type(obj)).form.open(obj)[0]


@lru_cache(maxsize=1024)
def _last_found(name: Hashable) -> list[Hashable]:
    """The keys that led to `name` last time. Batches repeat, so looking there saves a search."""
    return []


def _exists(obj: object, keys: list[Hashable]) -> bool:
    for key in keys:
        children = _children(obj)
        if key not in children:
            return False
        obj = children[key]
    return True


def _names_with_a_question_mark(batch: object) -> set[Hashable]:
    """The keys of a batch that end in "?". Unlike `_matches`, this is quick enough to repeat."""
    names, seen, pending = set[Hashable](), dict[int, object](), [batch]
    for obj in pending:
        if (plan := plan_of(type(obj))).is_leaf or id(obj) in seen:
            continue
        seen[id(obj)] = obj
        if isinstance(obj, list | tuple):  # The items of a long one are alike.
            pending += obj[:2]
            continue
        children = _children(obj)
        names.update([key for key in children if type(key) is str and key[-1:] == "?"])
        pending += [child for key, child in children.items() if not _is_as_is(plan, key)]
    return names


def _is_as_is(plan: Plan, key: Any) -> bool:
    return key in plan.rules and bool(plan.rules[key].flags & AS_IS)


def _matches(batch: object, patterns: Patterns) -> Iterator[_Match]:
    """Each place where one of the patterns applies, nearest first."""
    seen = {(id(batch), patterns): batch}
    pending: deque[tuple[Any, Patterns, Way]] = deque([(batch, patterns, ())] if patterns else [])
    while pending:
        obj, patterns, way = pending.popleft()
        plan = plan_of(type(obj))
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
    if not has_positions and isinstance(plan.storage, Positions) and _is_flat(plan, obj):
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
    """Whether another batch may have fields here. A type's private state has none."""
    is_empty = obj is None or (isinstance(obj, list | tuple) and not obj)
    return is_empty and not any(type(key) is Attr and key.name[:1] == "_" for _, key in way)


def _hidden_matches(obj: object, patterns: Patterns, way: Way) -> Iterator[_Match]:
    """A rule can excuse a tensor that an unknown object hides."""
    for steps, _ in search(obj).tensors if _is_hiding(type(obj)) else ():
        below = patterns
        for key, _ in steps:
            below, matched = advance(below, None, key)
            yield from (_Match(pattern, (*way, (plan_of(type(obj)), key))) for pattern in matched)


def _is_hiding(cls: type) -> bool:
    return is_searchable(cls) and not issubclass(cls, Tensor)


def _is_flat(plan: Plan, items: Any) -> bool:
    """Whether a list has no names and only plain values, however long it is."""
    return not plan.form.fields and all(
        plan_of(cls).is_leaf and not (cls is type(None) or _is_hiding(cls))
        for cls in set(map(type, items))
    )
