"""The rules in force at one place in a batch, and how they change on the way down to a child.

A key of `keep=` or `pad=` is carried down as a *pattern* until it matches a child. From there on,
its rule holds for that child and all beneath it, as the rule of an annotated field does.
"""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

from transferable._messages.paths import Attr, is_state, name_of
from transferable._rules.keep import (
    AS_IS,
    AS_IS_BY_CLASS,
    DECLARED,
    LIST,
    PAD_IS_GIVEN,
    PADDED,
    SIZED_FOR_ALL,
    Axis,
    Mark,
    Pad,
    PadValue,
    override_pad,
    takes_size_of,
    with_layout_of,
)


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


class Rules(NamedTuple):
    """The rules at one place. They are hashable, since a walk is made once for each."""

    # The patterns that may still match beneath this place.
    keep: Patterns = ()
    pad: Patterns = ()
    # The rules that hold here, from this field and from those above it.
    flags: int = 0
    axis: Axis | None = None
    fill: Pad | None = None
    # Whether the place lies in an attribute that is no field, where only tensors are leaves.
    in_state: bool = False

    @property
    def dim(self) -> int:
        return 0 if self.axis is None else self.axis.dim

    def special_keys(self, plan: Parent) -> list[str | int]:
        """The names and positions at which a child of `plan` can have rules of its own."""
        heads = [pattern.path[0] for pattern in (*self.keep, *self.pad)]
        as_text = [str(head) for head in heads if isinstance(head, int)]
        return [*plan.rules, *heads, *as_text, *plan.item_names]

    def below(self, plan: Parent | None, key: Hashable) -> "Rules":
        """The rules for the child `key`. `plan` is None inside an object that no walk enters.

        The child's annotation is laid over the rules from above, and matching patterns over that.
        """
        mark, name = Mark(self.flags, self.axis, self.fill), name_of(key)
        if plan is not None and isinstance(name, str) and name in plan.rules:
            mark = self._annotation_over(mark, plan.rules[name])
        keep, matched = advance(self.keep, plan, key)
        for pattern in matched:
            mark = pattern.value.over(mark)
        pad, matched = advance(self.pad, plan, key)
        for pattern in matched:
            flags = mark.flags if type(pattern.value) is PadValue else mark.flags & ~SIZED_FOR_ALL
            fill = override_pad(pattern.value, mark.pad)
            mark = Mark(flags | PADDED | PAD_IS_GIVEN, mark.axis, fill)
        return Rules(keep, pad, mark.flags, mark.axis, mark.pad, self.in_state or is_state(key))

    def _annotation_over(self, outer: Mark, annotated: Mark) -> Mark:
        """A field's annotated rules over those from above, with its Pad adjusted to `pad=`."""
        flags, axis, fill = annotated
        if self.flags & PAD_IS_GIVEN and self.fill is not None:
            fill = override_pad(self.fill, fill)
        elif fill is not None:
            general = None if self.flags & PADDED else self.fill
            if general is None or not takes_size_of(general, fill):
                outer = outer._replace(flags=outer.flags & ~SIZED_FOR_ALL)
            fill = fill if general is None else with_layout_of(general, fill)
        flags |= (DECLARED if flags & LIST else 0) | (AS_IS_BY_CLASS if flags & AS_IS else 0)
        return Mark(flags, axis, fill).over(outer)

    def limited_to(self, flags: int) -> "Rules":
        """These rules with only `flags`. The Axis stays only with LIST, and the Pad with PADDED."""
        axis = self.axis if flags & LIST else None
        fill = self.fill if flags & PADDED else None
        return Rules(self.keep, self.pad, self.flags & flags, axis, fill, self.in_state)

    def has_negative_positions(self) -> bool:
        return any([_is_negative(pattern) for pattern in (*self.keep, *self.pad)])  # noqa: C419

    def at_length(self, length: int) -> "Rules":
        """The same rules for a sequence of that length, with no negative positions."""
        return self._replace(keep=at_length(self.keep, length), pad=at_length(self.pad, length))


NO_RULES = Rules()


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
        if not _is_negative(pattern):
            resolved.append(pattern)
        elif (position := int(pattern.path[0]) + length) >= 0:
            resolved.append(pattern._replace(path=(position, *pattern.path[1:])))
    return tuple(resolved)


def _is_negative(pattern: Pattern) -> bool:
    return pattern.is_position and int(pattern.path[0]) < 0
