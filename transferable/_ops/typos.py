"""Noticing a key of `keep=` or `pad=` that matches nothing."""

import difflib
from collections import deque
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

from torch.compiler import is_dynamo_compiling

from transferable._core.cache import plan_of
from transferable._core.errors import warn_of_ambiguity
from transferable._core.form import SEQUENCE
from transferable._core.hidden import may_hide_tensors, search
from transferable._core.keep import AS_IS
from transferable._core.paths import Attr, name_of
from transferable._core.plan import Plan
from transferable._core.rules import Entries, Rules, advance, at_length, length_of
from transferable._core.storage import Positions

Keys = tuple[Hashable, ...]

# Where each name last matched. Batches repeat, so looking there first saves the search.
_last_found: dict[Hashable, Keys] = {}
_MAX_REMEMBERED = 1024
_SIMILAR = 0.8


def check_keys(batch: object, rules: Rules, *, strict: bool = False) -> None:
    """Warn of a key that is like a field's name or, with `strict`, of any that is absent."""
    for entry in () if is_dynamo_compiling() else rules.keep + rules.pad:
        if not _exists(batch, _last_found.get(entry.key)):
            _question("keep", batch, rules.keep, strict=strict)
            _question("pad", batch, rules.pad, strict=False)
            return


def _question(argument: str, batch: object, entries: Entries, *, strict: bool) -> None:
    missing, names = _search(batch, entries, look_inside=strict)
    given = {entry.key for entry in entries}
    for key in missing:
        alike = _alike(key, frozenset(names), frozenset(given)) if isinstance(key, str) else None
        if alike is not None or strict:
            guess = "misspelt" if alike is None else f"meant for {alike!r}"
            warn_of_ambiguity(
                f"{argument}= has {key!r}, which matches nothing. It was read as an absent field, "
                f"but could be {guess}. Correct it, or leave it out."
            )


def _exists(obj: object, keys: Keys | None) -> bool:
    for key in keys or ():
        children = obj if type(obj) is dict else plan_of(type(obj)).form.open(obj)[0]
        if key not in children:
            return False
        obj = children[key]
    return keys is not None


def _search(batch: object, keep: Entries, *, look_inside: bool) -> tuple[list[Hashable], set[str]]:
    """The keys that match nothing, and the names that there are."""
    missing: dict[Hashable, None] = dict.fromkeys(entry.key for entry in keep)
    heads = {str(entry.path[0]) for entry in keep}
    has_positions = any(isinstance(key, int) for entry in keep for key in entry.path)
    names, seen = set[str](), {id(batch): batch}
    pending: deque[tuple[object, Plan, Entries, Keys]] = deque(
        [(batch, plan_of(type(batch)), keep, ())]
    )
    while pending and missing:
        obj, plan, entries, keys = pending.popleft()
        if plan.is_leaf:  # A rule can excuse a tensor that an unknown object hides.
            for steps, _ in search(obj).tensors:
                for key, _ in steps:
                    missing.pop(key, None)
            continue
        if not has_positions and isinstance(plan.storage, Positions) and _is_flat(plan, obj):
            continue
        children = plan.form.open(obj)[0]
        if plan.kind & SEQUENCE:
            entries = at_length(entries, length_of(children))
        rest = advance(entries, plan, None)[0]
        is_simple = rest == entries and not any(entry.is_position for entry in entries)
        for key, child in children.items():
            name, below = name_of(key), rest
            if isinstance(name, str):
                names.add(name)
            if not is_simple or name in heads:
                below, matched = advance(entries, plan, key)
                for entry in matched:
                    missing.pop(entry.key, None)
                    _remember(entry.key, (*keys, key))
            inner = plan_of(type(child))
            is_hiding = look_inside and not inner.is_tensor and may_hide_tensors(inner.cls)
            is_closed = name in plan.rules and plan.rules[name].flags & AS_IS
            if (is_hiding or not inner.is_leaf) and not is_closed and id(child) not in seen:
                seen[id(child)] = child
                pending.append((child, inner, below, (*keys, key)))
    return list(missing), names


def _is_flat(plan: Plan, items: Any) -> bool:
    """Whether a list has no names and only plain values, however long it is."""
    return not plan.form.fields and not any(
        may_hide_tensors(cls) or not plan_of(cls).is_leaf for cls in set(map(type, items))
    )


def _remember(key: Hashable, keys: Keys) -> None:
    if len(_last_found) >= _MAX_REMEMBERED:
        _last_found.clear()
    # Where a position matches depends on the kinds of the containers too.
    if isinstance(key, str) and all(type(each) in (str, int, Attr) for each in keys):
        _last_found[key] = keys


@lru_cache(maxsize=256)
def _alike(key: str, names: frozenset[str], given: frozenset[Hashable]) -> str | None:
    candidates = {name.lower(): name for name in sorted(names - given)}
    for word in dict.fromkeys([key, *key.split(".")]):
        close = difflib.get_close_matches(word.lower(), candidates, 1, _SIMILAR)
        if close and word not in names and ("." in word) == ("." in close[0]):
            return candidates[close[0]]
    return None
