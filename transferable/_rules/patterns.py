"""How the keys of `keep=` and `pad=` match the children of a container.

A key is carried down a batch as a *pattern* until it matches a child.
"""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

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

    @property
    def is_position(self) -> bool:
        return isinstance(self.path[0], int)

    @property
    def may_be_absent(self) -> bool:
        """Whether the key ends in a "?" that is no part of the field's own name."""
        return str(self.key).endswith("?") and not str(self.path[-1]).endswith("?")


Patterns: TypeAlias = tuple[Pattern, ...]


def advance(
    patterns: Patterns, plan: Parent | None, key: Hashable
) -> tuple[Patterns, list[Pattern]]:
    """The patterns for what is beneath the child `key`, and those that match the child itself."""
    if not patterns:
        return (), []
    name, position = name_of(key), _position_of(key, plan)
    beneath, matched = [], []
    for pattern in patterns:
        if _may_match_deeper(pattern, plan):
            beneath.append(pattern)
        if not _head_matches(pattern, name, position):
            continue
        if len(pattern.path) == 1:
            matched.append(pattern)
        else:
            beneath.append(Pattern(pattern.key, pattern.value, pattern.path[1:], True))
    return tuple(beneath), matched


def _position_of(key: Hashable, plan: Parent | None) -> Hashable:
    """`key` as a position if the parent is a sequence, else None. In `Point(x, y)`, "y" is 1."""
    if plan is None or not plan.is_sequence:
        return None
    return plan.item_names.index(key) if key in plan.item_names else key


def _may_match_deeper(pattern: Pattern, plan: Parent | None) -> bool:
    """Whether `pattern` is passed down unchanged to the children of this parent.

    A name is looked for at any depth, and a position in the outermost sequence only. The rest of a
    dotted key must match at once, except that a name passes through lists: "target.boxes" matches
    in each of a list of targets.
    """
    if pattern.is_position:
        in_sequence = plan is not None and plan.is_sequence
        return not (pattern.has_begun or in_sequence)
    in_list = plan is not None and plan.is_sequence and not plan.item_names
    return in_list or not pattern.has_begun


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
    resolved = []
    for pattern in patterns:
        if not is_negative(pattern):
            resolved.append(pattern)
        elif (position := int(pattern.path[0]) + length) >= 0:
            resolved.append(pattern._replace(path=(position, *pattern.path[1:])))
    return tuple(resolved)


def is_negative(pattern: Pattern) -> bool:
    return pattern.is_position and int(pattern.path[0]) < 0
