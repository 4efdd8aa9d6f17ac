"""The rules in force at one place in a batch, and how they change on the way down to a child.

A key of `keep=` or `pad=` is carried down as a *pattern* until it matches a child. From there on,
its rule holds for that child and all beneath it, as the rule of an annotated field does.
"""

from collections.abc import Hashable
from typing import NamedTuple

from transferable._messages.paths import is_state, name_of
from transferable._rules.keep import (
    AS_IS,
    AS_IS_BY_CLASS,
    LIST,
    LIST_BY_CLASS,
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
from transferable._rules.patterns import Parent, Patterns, advance, at_length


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
        flags |= (LIST_BY_CLASS if flags & LIST else 0) | (AS_IS_BY_CLASS if flags & AS_IS else 0)
        return Mark(flags, axis, fill).over(outer)

    def limited_to(self, flags: int) -> "Rules":
        """These rules with only `flags`. The Axis stays only with LIST, and the Pad with PADDED."""
        axis = self.axis if flags & LIST else None
        fill = self.fill if flags & PADDED else None
        return Rules(self.keep, self.pad, self.flags & flags, axis, fill, self.in_state)

    def has_negative_positions(self) -> bool:
        return any([group.has_negative_heads for group in self.keep + self.pad])  # noqa: C419

    def at_length(self, length: int) -> "Rules":
        """The same rules for a sequence of that length, with no negative positions."""
        return self._replace(keep=at_length(self.keep, length), pad=at_length(self.pad, length))


NO_RULES = Rules()
