"""Writing rules as the `keep=` argument for a user to paste, and saying in words what they mean."""

import json
from collections.abc import Mapping
from typing import Any

from transferable._messages.formatting import plural
from transferable._messages.paths import name_of
from transferable._rows.advice.search import Setting, Settlement, Site, is_grid
from transferable._rows.unclear import noun_for
from transferable._rules.keep import Axis, Keep, KeepRules

# The words say this many rules of a line at the most.
_MOST_EXPLAINED = 6


def as_argument(settlement: Settlement, given: KeepRules | None) -> Any:
    """The `keep=` with these rules beside those that were `given`, or None if there is none."""
    first = settlement[0]
    if first.place.parent is None:  # Only a bare rule covers the batch itself.
        if isinstance(given, Mapping):
            return {0: Keep.FIELDS, **given} if first.rule is Keep.FIELDS else None
        return _together(given, first.rule)
    if given is not None and not isinstance(given, Mapping):
        return None
    keep = dict(given or {})
    for place, rule in settlement:
        if (key := _key_for(place)) is None:
            return None
        keep[key] = _together(keep.get(key), rule)
    return keep


def _together(old: Any, new: Keep | Axis) -> Any:
    if old is None:
        return new
    return (*old, new) if isinstance(old, tuple) else (old, new)


def _key_for(place: Site) -> str | int | None:
    """The dotted key of a place, or else its own name, or None if neither can be written."""
    steps = _steps_to(place)
    if None not in steps and not any("." in str(step) for step in steps):
        return steps[0] if len(steps) == 1 else ".".join(map(str, steps))
    return steps[-1] if isinstance(steps[-1], str) else None


def _steps_to(place: Site) -> list[str | int | None]:
    """The names and positions on the way to a place. None stands for a key of any other sort."""
    if place.parent is None:
        return []
    name = name_of(place.key)
    is_position = type(name) is int and place.parent.items is not None
    step: Any = name if isinstance(name, str) or is_position else None
    return [*_steps_to(place.parent), step]


def as_code(argument: Any) -> str:
    if isinstance(argument, Mapping):
        items = (f"{_literal(key)}: {as_code(rule)}" for key, rule in argument.items())
        return f"{{{', '.join(items)}}}"
    if isinstance(argument, tuple):
        return f"({', '.join(map(as_code, argument))}{',' * (len(argument) == 1)})"
    if isinstance(argument, Keep):
        return " | ".join(f"Keep.{flag.name}" for flag in argument) or "Keep(0)"
    dim = [str(argument.dim)] if argument.dim or argument.counts is None else []
    counts = [] if argument.counts is None else [f"counts={_literal(argument.counts)}"]
    return f"Axis({', '.join(dim + counts)})"


def _literal(key: str | int) -> str:
    """In double quotes where that needs no escapes, which Python and JSON spell differently."""
    return json.dumps(key, ensure_ascii=False) if str(key).isprintable() else repr(key)


def in_words(size: int, settlement: Settlement) -> str:
    clauses = [_clause(setting, settlement) for setting in settlement[:_MOST_EXPLAINED]]
    if more := len(settlement) - len(clauses):
        clauses.append(f"so on for {more} more")
    if len(clauses) > 1:
        clauses[-1] = f"and {clauses[-1]}"
    return f"{plural(size, 'row')}: {', '.join(clauses)}."


def _clause(setting: Setting, settlement: Settlement) -> str:
    place, rule = setting
    key = _key_for(place) if place.parent is not None else None
    subject = "the batch" if key is None else f"item {key}" if type(key) is int else repr(key)
    items = place.items or ()
    if rule is Keep.LIST:
        return f"{subject} has one {noun_for(items)} for each sample"
    if rule is Keep.FIELDS:
        return f"{subject} is {plural(len(items), 'field')}"
    if rule is Keep.WHOLE and place.may_be_stacked_losses:
        return f"{subject} has no rows, but one loss for each batch that concat has joined"
    if isinstance(rule, Keep):
        return f"{subject} is one constant for all samples"
    if rule.counts is None:
        return f"{subject} has its rows in dimension {rule.dim}"
    return _counts_clause(subject, place.sibling(rule.counts), settlement)


def _counts_clause(subject: str, counts: Site, settlement: Settlement) -> str:
    """The words for `Axis(counts=)`. A grid that nothing counts means one image for each sample."""
    if counts.reader.rules.axis is not None or any(place is counts for place, _ in settlement):
        return f"each row of {counts.key!r} counts its rows of {subject}"
    if is_grid(counts.value):
        return f"every sample has exactly one row of {counts.key!r}, counting its rows of {subject}"
    return f"each sample owns as many rows of {subject} as {counts.key!r} says"
