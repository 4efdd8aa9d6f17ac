"""Refusing a key of `keep=` or `pad=` that would have no effect.

A misspelt key would be ignored in silence, so each key must match somewhere in the batch. A key is
parsed into one or more *patterns*, one for each way to read it: "a.b" may be one name, or two. A
key that ends in "?" is *optional*, and need not match. Nor need a dotted key that passes through a
*vacancy*, which is None or an empty list or tuple: "target.boxes" passes if the target is None.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache, reduce
from itertools import chain
from operator import iadd
from typing import Any, NamedTuple, TypeAlias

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
from transferable._rules.patterns import (
    Pattern,
    Patterns,
    advance,
    at_length,
    grouped,
    has_head,
    length_of,
    members_of,
)
from transferable._rules.rules import Rules

# The way down to a value: for each container on it, the container's plan and the child's key.
Way = tuple[tuple[Plan, Hashable], ...]
# Several ways as a tree: a container's class, and for some of its keys the tree beneath, if any.
_Ways: TypeAlias = tuple[type, dict[Hashable, "_Ways | None"]]


class _Match(NamedTuple):
    """A place in a batch where a pattern applies, or could apply in another batch."""

    pattern: Pattern
    way: Way
    # False if the way leads only to a vacancy or the like, beneath which the field could lie.
    is_present: bool = True


class _Check:
    """What `check_keys` keeps from call to call, for one set of rules and one class of batch."""

    __slots__ = ("literal_names", "ways")

    def __init__(self, rules: Rules) -> None:
        patterns = [each for each in members_of(rules.keep + rules.pad) if _is_optional(each)]
        # The last part of each optional key, with its "?".
        self.literal_names = {each.path[-1] for each in patterns if _is_literal(each)}
        # Where the other keys matched in an earlier batch. Batches repeat their structure, so
        # looking there first saves a search.
        self.ways: _Ways | None = None


@lru_cache(maxsize=256)
def _check_for(rules: Rules, batch_class: type) -> _Check:
    return _Check(rules)


def check_keys(batch: object, rules: Rules, others: Sequence[object] = ()) -> Rules:
    """Refuse a key that names no field of the batch.

    In a join, `others` are all the batches that are joined, and a key may match in any of them.
    Returns the rules to go by, which differ from `rules` only if a field's own name ends in "?".
    """
    if is_dynamo_compiling() or not (rules.keep or rules.pad):
        return rules
    check = _check_for(rules, type(batch))  # type: ignore[arg-type]
    if (ways := check.ways) is None or not _has_ways(batch, ways):
        batches = others or [batch]
        places = _require_matches("keep", rules.keep, batches)
        places += _require_matches("pad", rules.pad, batches)
        check.ways = _as_tree(type(batch), places) or ways
    if check.literal_names and _has_any_key(batches := others or [batch], check.literal_names):
        keep, pad = (_prefer_literal(batches, each) for each in (rules.keep, rules.pad))
        return rules._replace(keep=keep, pad=pad)
    return rules


def refuse_keys_inside(
    argument: str,
    obj: object,
    patterns: Patterns,
    is_ignored: Callable[[Any], object] = lambda rule: True,
) -> None:
    """Refuse a key that names a field of `obj`, whose own method or handler ignores its rule."""
    for pattern, way, is_present in _matches(obj, patterns):
        if is_present and way and is_ignored(pattern.value):
            raise StructureError(
                f"{argument}= has {pattern.key!r}, which names a field of "
                f"{instance_of(type(obj))}. Rules do not reach into it, since it does this "
                "work itself. Give the rule to the whole object, or leave the key out."
            )


def _require_matches(
    argument: str, patterns: Patterns, batches: Sequence[object]
) -> list[Way | None]:
    """Raise unless each key that is not optional matches in one of `batches`.

    Returns a way for each of those keys, or None for one whose way is no proof for another batch.
    """
    members = sorted(members_of(patterns), key=lambda each: each.rank)
    missing = {each.key: None for each in members if not _is_optional(each)}
    by_length = {each.key for each in members if _depends_on_a_length(each)}
    places: list[Way | None] = []
    matches = chain.from_iterable(_matches(batch, patterns) for batch in batches)
    while missing and (match := next(matches, None)):
        if (key := match.pattern.key) in missing:
            del missing[key]
            places.append(match.way if match.is_present and key not in by_length else None)
    # A batch that is a vacancy as a whole, such as a skipped one, has nothing to give a rule to.
    if missing and not all(map(_is_vacancy, batches)):
        key = next(iter(missing))
        raise StructureError(
            f"{argument}= has {key!r}, which names no field of the batch. Correct it, or write "
            f"'{key}?' if the field may be absent."
        )
    return places + [None] * len(missing)


def _depends_on_a_length(pattern: Pattern) -> bool:
    """Whether the pattern has a negative position. A final -1 matches any sequence with an item."""
    path = pattern.path[:-1] if pattern.path[-1] == -1 else pattern.path
    return any(isinstance(part, int) and part < 0 for part in path)


def _as_tree(batch_class: type, places: list[Way | None]) -> _Ways | None:
    """The ways as one tree, or None if `_has_ways` could not follow one of them."""
    top: dict[Hashable, Any] = {None: (batch_class, {})}
    for way in places:
        if way is None:
            return None
        trees, key = top, None
        for plan, next_key in way:
            trees[key] = trees[key] or (plan.cls, {})
            cls, below = trees[key]
            # The ways of a join may come from batches that differ in a class.
            if cls is not plan.cls or plan.is_leaf or type(next_key) not in (str, int, Attr):
                return None
            trees, key = below, next_key
            trees.setdefault(key, None)
    ways: _Ways = top[None]
    return ways


def _has_ways(obj: object, ways: _Ways) -> bool:
    """Whether each way is there in `obj`, through containers of the same classes."""
    cls, trees = ways
    if type(obj) is not cls:
        return False
    children: Any = obj if cls is dict or not trees else plan_of(cls).form.open(obj)[0]
    for key, below in trees.items():
        if key not in children or (below and not _has_ways(children[key], below)):
            return False
    return True


def _is_optional(pattern: Pattern) -> bool:
    return isinstance(pattern.key, str) and pattern.key[-1:] == "?"


def _is_literal(pattern: Pattern) -> bool:
    """Whether the pattern takes its key's question mark as part of the name."""
    return str(pattern.path[-1])[-1:] == "?"


def _prefer_literal(batches: Sequence[object], patterns: Patterns) -> Patterns:
    """`patterns`, less the other readings of a key that is a field's very name, "?" and all.

    If a batch has a field "ok?", the key "ok?" means that field, and not an optional "ok".
    """
    members = members_of(patterns)
    literal = grouped([each for each in members if _is_literal(each)])
    matches = chain.from_iterable(_matches(batch, literal) for batch in batches)
    found = {match.pattern.key for match in matches if match.is_present}
    return grouped([each for each in members if each.key not in found or _is_literal(each)])


def _has_any_key(batches: Sequence[object], names: set[str | int]) -> bool:
    """Whether any container in `batches` has one of `names` as a key.

    Unlike `_matches`, this is quick enough for every call: it takes a level and a class at a time,
    which keeps the loops in C.
    """
    level, seen = batches, dict[int, object]()
    while level:
        classes, below = set(map(type, level)), list[object]()
        for cls in classes:
            if cls is Tensor or (plan := plan_of(cls)).is_leaf:
                continue
            members: list[Any] = [
                seen.setdefault(id(obj), obj)
                for obj in level
                if type(obj) is cls and id(obj) not in seen
            ]
            if cls is not list and cls is not tuple:
                opened = members if cls is dict else [_named(plan, obj) for obj in members]
                if not names.isdisjoint(chain.from_iterable(opened)):
                    return True
                members = [*map(dict.values, opened)]
            reduce(iadd, members, below)
        level = below
    return False


def _named(plan: Plan, obj: object) -> dict[Hashable, object]:
    """The children of `obj` by name, with None in place of each that no rule reaches into."""
    children = plan.form.open(obj)[0].items()
    return {name_of(key): None if _is_as_is(plan, name_of(key)) else x for key, x in children}


def _children(obj: Any) -> Children:
    return obj if type(obj) is dict else plan_of(type(obj)).form.open(obj)[0]


def _is_as_is(plan: Plan, key: Any) -> bool:
    """Whether the class declares its field `key` as Keep.AS_IS, so that no rule reaches inside."""
    return key in plan.rules and bool(plan.rules[key].flags & AS_IS)


def _matches(batch: object, patterns: Patterns) -> Iterator[_Match]:
    """Each place where one of the patterns applies, nearest first."""
    seen, barren = {(id(batch), patterns): batch}, dict[Any, object]()
    pending: deque[tuple[Any, Patterns, Way]] = deque([(batch, patterns, ())] if patterns else [])
    while pending:
        obj, patterns, way = pending.popleft()
        plan = plan_of(type(obj))
        for pattern in members_of(_excused_at(plan, obj, patterns)):
            yield _Match(pattern, way, is_present=False)
        if plan.is_leaf:
            yield from _hidden_matches(obj, patterns, way, barren)
            continue
        for key, child, below, matched in _advance_to_children(plan, obj, patterns):
            to_child = (*way, (plan, key))
            for pattern in matched:
                yield _Match(pattern, to_child)
            if not below or type(child) is Tensor or _is_as_is(plan, name_of(key)):
                continue
            if (id(child), below) not in seen:
                seen[id(child), below] = child
                pending.append((child, below, to_child))


def _advance_to_children(
    plan: Plan, obj: object, patterns: Patterns
) -> Iterator[tuple[Hashable, object, Patterns, Sequence[Pattern]]]:
    """Each key and child of `obj`, the patterns for beneath that child, and those that match it."""
    has_positions = any(group.is_position for group in patterns)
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
    for key, child in children.items():
        if has_positions or has_head(patterns, name_of(key)):
            yield key, child, *advance(patterns, plan, key)
        else:
            yield key, child, below_unnamed, ()


def _excused_at(plan: Plan, obj: object, patterns: Patterns) -> Patterns:
    """The patterns that may be meant for `obj`, though it shows no such field."""
    if plan.form.own_keep is not None:  # Such an object interprets the keys itself.
        return patterns
    return tuple(group for group in patterns if group.has_begun) if _is_vacancy(obj) else ()


def _is_vacancy(obj: object) -> bool:
    return obj is None or (isinstance(obj, list | tuple) and not obj)


def _hidden_matches(
    obj: object, patterns: Patterns, way: Way, barren: dict[Any, object]
) -> Iterator[_Match]:
    """The matches on the way to each tensor inside `obj`, which is a leaf.

    Such a key has an effect: its rule can excuse a tensor that a transfer cannot reach.
    """
    for steps, _ in search(obj, (), barren).tensors if _can_hide_fields(type(obj)) else ():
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
