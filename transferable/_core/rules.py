"""The rules in force at one place in a batch."""

from collections.abc import Hashable, Mapping
from numbers import Number
from typing import Any, NamedTuple, TypeAlias

from torch.compiler import is_dynamo_compiling

from transferable._core.form import SEQUENCE
from transferable._core.keep import (
    DECLARED,
    LIST,
    PAD_IS_GIVEN,
    PADDED,
    Axis,
    KeepRules,
    Mark,
    mark_of,
)
from transferable._core.pad import Pad
from transferable._core.paths import is_state, name_of
from transferable._core.plan import Plan

Padding: TypeAlias = float | Pad | Mapping[Any, float | Pad]


class Entry(NamedTuple):
    """One item of `keep=` or `pad=`, or what is left of a dotted one that has begun to match."""

    key: str | int
    value: Any
    # The keys that it has yet to meet, in a row.
    path: tuple[str | int, ...]
    has_begun: bool = False

    @property
    def is_position(self) -> bool:
        return isinstance(self.path[0], int)


Entries: TypeAlias = tuple[Entry, ...]


class Rules(NamedTuple):
    """It is hashable, since a walk is made once for each."""

    keep: Entries = ()
    pad: Entries = ()
    # What the fields above this place have said.
    flags: int = 0
    axis: Axis | None = None
    fill: Pad | None = None
    in_state: bool = False

    @property
    def dim(self) -> int:
        return 0 if self.axis is None else self.axis.dim

    def special_keys(self, plan: Plan) -> list[str | int]:
        """The names and positions at which a child of `plan` can have rules of its own."""
        heads = [entry.path[0] for entry in (*self.keep, *self.pad)]
        as_text = [str(head) for head in heads if isinstance(head, int)]
        return [*plan.rules, *heads, *as_text, *plan.form.fields]

    def below(self, plan: Plan | None, key: Hashable) -> "Rules":
        """The rules for a child. There is no plan for the inside of an unknown object."""
        mark, name = Mark(self.flags, self.axis, self.fill), name_of(key)
        if plan is not None and isinstance(name, str) and name in plan.rules:
            flags, axis, fill = plan.rules[name]
            fill = None if self.flags & PAD_IS_GIVEN else fill
            mark = Mark(flags | DECLARED if flags & LIST else flags, axis, fill).over(mark)
        keep, matched = advance(self.keep, plan, key)
        for entry in matched:
            mark = entry.value.over(mark)
        pad, matched = advance(self.pad, plan, key)
        for entry in matched:
            mark = Mark(PADDED | PAD_IS_GIVEN, pad=entry.value).over(mark)
        return Rules(keep, pad, mark.flags, mark.axis, mark.pad, self.in_state or is_state(key))

    def limited_to(self, flags: int) -> "Rules":
        axis = self.axis if flags & LIST else None
        fill = self.fill if flags & PADDED else None
        return Rules(self.keep, self.pad, self.flags & flags, axis, fill, self.in_state)

    def without_arguments(self) -> "Rules":
        """What is left where `keep=` and `pad=` do not reach."""
        rules = self._replace(keep=(), pad=())
        if self.flags & PAD_IS_GIVEN:
            return rules._replace(fill=None, flags=self.flags & ~(PADDED | PAD_IS_GIVEN))
        return rules

    def keeping(self, keep: KeepRules) -> "Rules":
        """The same rules, under another `keep=`."""
        return self._replace(keep=rules_for(keep).keep)

    def counts_from_the_end(self) -> bool:
        return any([_is_negative(entry) for entry in (*self.keep, *self.pad)])  # noqa: C419

    def at_length(self, length: int) -> "Rules":
        """The same rules for a sequence of that length, with no negative positions."""
        return self._replace(keep=at_length(self.keep, length), pad=at_length(self.pad, length))


NO_RULES = Rules()
# Parsing the arguments costs more than walking a small batch.
_known: dict[object, Rules] = {}
_MAX_KNOWN = 256


def advance(entries: Entries, plan: Plan | None, key: Hashable) -> tuple[Entries, list[Entry]]:
    """The entries for what is beneath a child, and those that match the child itself."""
    name, position = name_of(key), None
    in_sequence = plan is not None and bool(plan.kind & SEQUENCE)
    if plan is not None and in_sequence:
        position = plan.form.fields.index(key) if key in plan.form.fields else key
    beneath, matched = [], []
    for entry in entries:
        head = entry.path[0]
        # A position holds in the outermost sequence, and a name at any depth.
        if not (entry.has_begun or (entry.is_position and in_sequence)):
            beneath.append(entry)
        is_match = isinstance(name, str) and isinstance(head, str) and name == head
        if isinstance(head, int):
            is_match = isinstance(position, int) and position == head
            if isinstance(entry.key, str) and isinstance(name, (str, int)):
                is_match = is_match or str(name) == str(head)
        if is_match and len(entry.path) == 1:
            matched.append(entry)
        elif is_match:
            beneath.append(Entry(entry.key, entry.value, entry.path[1:], True))
    return tuple(beneath), matched


def at_length(entries: Entries, length: int) -> Entries:
    resolved = []
    for entry in entries:
        if not _is_negative(entry):
            resolved.append(entry)
        elif (position := int(entry.path[0]) + length) >= 0:
            resolved.append(entry._replace(path=(position, *entry.path[1:])))
    return tuple(resolved)


def _is_negative(entry: Entry) -> bool:
    return entry.is_position and int(entry.path[0]) < 0


def rules_for(keep: KeepRules | None, pad: Padding | None = None) -> Rules:
    if keep is None and pad is None:
        return NO_RULES
    if is_dynamo_compiling():
        return _parsed(keep, pad)
    key = tuple(tuple(each.items()) if type(each) is dict else each for each in (keep, pad))
    try:
        return _known[key]
    except TypeError:  # It is not hashable.
        return _parsed(keep, pad)
    except KeyError:
        if len(_known) >= _MAX_KNOWN:
            _known.clear()
    return _known.setdefault(key, _parsed(keep, pad))


def _parsed(keep: KeepRules | None, pad: Padding | None) -> Rules:
    mark = Mark() if keep is None else mark_of(keep)
    marks = _entries(keep, mark_of) if mark is None else ()
    if marks is None:
        raise TypeError(
            "keep= maps field names or positions to Keep or Axis rules, as in "
            f"{{'lengths': Keep.DEVICE}}, or is one rule for the whole batch, but got {keep!r}."
        )
    fill = _fill_of(pad)
    fills = _entries(pad, _fill_of) if fill is None and pad is not None else ()
    if fills is None:
        raise TypeError(
            "pad= maps field names or positions to numbers or Pads, as in {'labels': -100}, or is "
            f"one of those for the whole batch, but got {pad!r}."
        )
    flags, axis, _ = Mark() if mark is None else mark
    return Rules(marks, fills, flags if fill is None else flags | PAD_IS_GIVEN, axis, fill)


def _fill_of(value: Any) -> Pad | None:
    if isinstance(value, Pad):
        return value
    return Pad(value) if isinstance(value, Number) else None  # type: ignore[arg-type]


def _entries(given: object, parse: Any) -> Entries | None:
    """The more specific come last, where they win."""
    if not isinstance(given, Mapping):
        return None
    plain, dotted = [], []
    for key, rule in given.items():
        if not isinstance(key, (str, int)) or (value := parse(rule)) is None:
            return None
        plain.append(Entry(key, value, (key,)))
        if isinstance(key, str) and "." in key:
            path = [int(k) if k.removeprefix("-").isdecimal() else k for k in key.split(".")]
            dotted.append(Entry(key, value, tuple(path)))
    return (*plain, *dotted)
