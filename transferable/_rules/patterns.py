"""How the keys of `keep=` and `pad=` match the children of a container.

A key is carried down a batch as a *pattern* until it matches a child. Patterns that travel alike
form a *group*, which is passed down as one object and has an index. So the step to a child costs as
much for thousands of keys as for one.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from torch.compiler import is_dynamo_compiling

from transferable._messages.paths import Attr, name_of
from transferable._rules.keep import Mark


class Parent(Protocol):
    """What rules need to know of the class that holds a child. A `Plan` is one."""

    rules: dict[str, Mark]
    is_sequence: bool
    item_names: tuple[str, ...]


class Pattern(NamedTuple):
    """One item of `keep=` or `pad=`, or what is left of a dotted one that has begun to match."""

    # The key as the user wrote it.
    key: str | int
    # A Mark for `keep=`, and a Pad for `pad=`.
    value: Any
    # The keys that the pattern has yet to meet, each inside the last. The first is the *head*.
    path: tuple[str | int, ...]
    # Whether an earlier part has matched, as "a" of "a.b".
    has_begun: bool = False
    # Of several patterns that match one child, that of the highest rank wins.
    rank: int = 0

    @property
    def is_position(self) -> bool:
        return isinstance(self.path[0], int)

    @property
    def may_be_absent(self) -> bool:
        """Whether the key ends in a "?" that is no part of the field's own name."""
        return str(self.key).endswith("?") and not str(self.path[-1]).endswith("?")


class Group(NamedTuple):
    """Patterns that agree in `is_position` and in `has_begun`. `grouped` makes them."""

    members: tuple[Pattern, ...]
    is_position: bool
    has_begun: bool
    has_negative_heads: bool
    # The members' values, mostly without repeats.
    values: tuple[Any, ...]
    # The members by their head. A position is also listed as text. None under torch.compile.
    by_head: dict[Hashable, list[Pattern]] | None = None
    members_hash: int = 0

    def __hash__(self) -> int:
        return self.members_hash


Patterns: TypeAlias = tuple[Group, ...]


def grouped(patterns: Sequence[Pattern]) -> Patterns:
    """The groups of `patterns`, which agree in `has_begun`."""
    names = tuple([each for each in patterns if not each.is_position])
    positions = tuple([each for each in patterns if each.is_position])
    return tuple([_group_of(members) for members in (names, positions) if members])


def _group_of(members: tuple[Pattern, ...]) -> Group:
    is_position, has_begun = members[0].is_position, members[0].has_begun
    has_negatives = is_position and min([int(each.path[0]) for each in members]) < 0
    values = tuple([each.value for each in members])
    if is_dynamo_compiling():  # Traced code runs once, and cannot hash every value.
        return Group(members, is_position, has_begun, has_negatives, values)
    by_head: dict[Hashable, list[Pattern]] = {}
    for pattern in members:
        for head in {pattern.path[0], str(pattern.path[0])}:
            by_head.setdefault(head, []).append(pattern)
    values = tuple(dict.fromkeys(values))
    return Group(members, is_position, has_begun, has_negatives, values, by_head, hash(members))


def members_of(patterns: Patterns) -> list[Pattern]:
    return [pattern for group in patterns for pattern in group.members]


def has_value(patterns: Patterns, test: Callable[[Any], object]) -> bool:
    """Whether the value of any pattern, such as its Mark, passes `test`."""
    return any([test(value) for group in patterns for value in group.values])  # noqa: C419


def heads_of(patterns: Patterns) -> list[str | int]:
    """The keys at which a pattern may match or begin. A position is also listed as text."""
    heads = [pattern.path[0] for pattern in members_of(patterns)]
    return heads + [str(head) for head in heads if isinstance(head, int)]


def has_head(patterns: Patterns, key: Hashable) -> bool:
    """False if no pattern has `key`, which is a name or a position, as its head."""
    return any(group.by_head is None or key in group.by_head for group in patterns)


def advance(
    patterns: Patterns, plan: Parent | None, key: Hashable
) -> tuple[Patterns, list[Pattern]]:
    """The patterns for what is beneath the child `key`, and those that match the child itself."""
    if not patterns:
        return (), []
    name, position = name_of(key), _position_of(key, plan)
    beneath, met = [], []
    for group in patterns:
        if _may_match_deeper(group, plan):
            beneath.append(group)
        for pattern in _candidates(group, name, position):
            if _head_matches(pattern, name, position):
                met.append(pattern)
    if not met:
        return tuple(beneath), met
    matched = [pattern for pattern in met if len(pattern.path) == 1]
    if len(matched) < len(met):
        beneath += grouped([_past_its_head(each) for each in met if len(each.path) > 1])
    return tuple(beneath), sorted(matched, key=_rank) if len(matched) > 1 else matched


def _past_its_head(pattern: Pattern) -> Pattern:
    return Pattern(pattern.key, pattern.value, pattern.path[1:], True, pattern.rank)


def _rank(pattern: Pattern) -> int:
    return pattern.rank


def _candidates(group: Group, name: Hashable, position: Hashable) -> Sequence[Pattern]:
    """The members of `group` whose head could be this name or this position."""
    if group.by_head is None:
        return group.members
    return group.by_head.get(
        position if group.is_position and isinstance(position, int) else name, ()
    )


def _position_of(key: Hashable, plan: Parent | None) -> Hashable:
    """`key` as a position if the parent is a sequence, else None. In `Point(x, y)`, "y" is 1."""
    if plan is None or not plan.is_sequence:
        return None
    return plan.item_names.index(key) if key in plan.item_names else key


def _may_match_deeper(group: Group, plan: Parent | None) -> bool:
    """Whether `group` is passed down unchanged to the children of this parent.

    A name is looked for at any depth, and a position in the outermost sequence only. The rest of a
    dotted key must match at once, except that a name passes through lists: "target.boxes" matches
    in each of a list of targets.
    """
    if group.is_position:
        in_sequence = plan is not None and plan.is_sequence
        return not (group.has_begun or in_sequence)
    in_list = plan is not None and plan.is_sequence and not plan.item_names
    return in_list or not group.has_begun


def _head_matches(pattern: Pattern, name: Hashable, position: Hashable) -> bool:
    """Whether the next key of `pattern` is the child's name or position.

    A number that was written in a string, as in "layers.0", also matches a mapping's key 0 or "0".
    """
    head = pattern.path[0]
    if isinstance(head, str):
        return isinstance(name, str) and name == head
    if isinstance(position, int) and position == head:
        return True
    return isinstance(pattern.key, str) and isinstance(name, (str, int)) and str(name) == str(head)


def length_of(children: Mapping[Any, Any]) -> int:
    """What a negative position counts back from. A sequence's attributes are not its items."""
    return sum([type(key) is not Attr for key in children])


def at_length(patterns: Patterns, length: int) -> Patterns:
    """`patterns` with no negative heads. At a length of 3, -1 becomes 2, and -4 is dropped."""
    resolved: list[Group] = []
    for group in patterns:
        resolved += _from_the_start(group, length) if group.has_negative_heads else (group,)
    return tuple(resolved)


def _from_the_start(group: Group, length: int) -> Patterns:
    members = []
    for pattern in group.members:
        if (head := int(pattern.path[0])) >= 0:
            members.append(pattern)
        elif head + length >= 0:
            members.append(pattern._replace(path=(head + length, *pattern.path[1:])))
    return grouped(members)
