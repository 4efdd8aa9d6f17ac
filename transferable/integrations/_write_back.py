"""Giving an argument the attributes that `forward` set on its cast copy.

A cast makes a new record, such as a dataclass. If `forward` then runs `state.step += 1`, only the
copy changes, and the caller would lose the update.
"""

from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from transferable._dispatch.cache import plan_of
from transferable._dispatch.form import RECORD
from transferable._dispatch.inlining import inline_only
from transferable._messages.paths import name_of

_ABSENT = object()


def watch_copies(given: object, cast: object) -> Callable[[], None]:
    """Start to watch the records in `cast`, which is the cast copy of the arguments `given`.

    Returns a function that repeats on the originals each change to the copies' attributes since.
    """
    watched = [
        (original, copy, _attributes(copy)) for original, copy in _copied_records(given, cast)
    ]

    def write_back() -> None:
        for original, copy, before in watched:
            _repeat_changes(original, before, _attributes(copy))

    return write_back


def _copied_records(given: object, cast: object) -> list[tuple[object, object]]:
    """`(original, copy)` for each record in `given`, at any depth, that `cast` has a copy of."""
    records, pending, seen = [], [(given, cast)], {}
    while pending:
        original, copy = pending.pop()
        plan = plan_of(type(copy))
        if plan.is_leaf or type(copy) is not type(original) or _is_same(copy, original):
            continue
        if not is_dynamo_compiling():  # An object's own `.to` can copy a cycle.
            if id(copy) in seen:
                continue
            seen[id(copy)] = copy
        old, new = plan.form.open(original)[0], plan.form.open(copy)[0]
        pending += [(old[key], new[key]) for key in new if key in old]
        if plan.kind & RECORD:
            records.append((original, copy))
    return records


def _repeat_changes(original: object, before: dict[str, Any], after: dict[str, Any]) -> None:
    """Delete and set in `original` what differs between two views of its copy's attributes."""
    for name in before:
        if name not in after and hasattr(original, name):
            delattr(original, name)
    for name, value in after.items():
        if not _is_same(before.get(name, _ABSENT), value):
            _set(original, name, value)


def _set(obj: object, name: str, value: object) -> None:
    try:
        setattr(obj, name, value)
    except AttributeError:  # The record is frozen, so `forward` has set the copy by force too.
        object.__setattr__(obj, name, value)


def _attributes(obj: object) -> dict[str, Any]:
    """The attributes of a record by name, without the values that a `cached_property` holds.

    The record's children count too, since slots and a graph's fields are not in `__dict__`.
    """
    cls = type(obj)
    # An entry under a descriptor's name is a cached value. It was computed from the cast tensors,
    # and would be wrong for the original.
    found = {
        name: value
        for name, value in getattr(obj, "__dict__", {}).items()
        if not hasattr(type(getattr(cls, name, None)), "__get__")
    }
    for key, child in plan_of(cls).form.open(obj)[0].items():
        if isinstance(name := name_of(key), str) and _is_same(getattr(obj, name, _ABSENT), child):
            found[name] = child
    return found


def _is_same(first: Any, second: Any) -> bool:
    """`first is second`, which torch.compile cannot trace on sequences or on numbers that vary."""
    if not is_dynamo_compiling():
        return first is second
    if type(first) is not type(second):
        return False
    if isinstance(first, (tuple, list)):
        return len(first) == len(second) and all(map(_is_same, first, second))
    return first == second if isinstance(first, (int, float, set)) else first is second


inline_only(__name__)
