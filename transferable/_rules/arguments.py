"""Parsing the arguments `keep=` and `pad=` into the `Rules` for the top of a batch.

Either argument is one rule for the whole batch, or a mapping from keys to rules. Each key becomes
one *pattern* for each way to read it.
"""

from collections.abc import Mapping
from functools import lru_cache
from numbers import Number
from typing import Any, TypeAlias

from torch.compiler import is_dynamo_compiling

from transferable._rules.keep import (
    FILLS_ALL,
    SIZED_FOR_ALL,
    KeepRules,
    Mark,
    Pad,
    PadValue,
    mark_of,
)
from transferable._rules.patterns import Pattern, Patterns, grouped
from transferable._rules.rules import NO_RULES, Rules

# mypy takes the values of a dict that mixes a number and a Pad for objects, so any value passes.
Padding: TypeAlias = float | Pad | Mapping[Any, Any]


def keeping(rules: Rules, keep: KeepRules) -> Rules:
    """`rules`, with the patterns of `keep` in place of those of the earlier `keep=`."""
    return rules._replace(keep=rules_for(keep).keep)


def rules_for(keep: KeepRules | None, pad: Padding | None = None) -> Rules:
    """The rules at the top of a batch, for a call's `keep=` and `pad=`."""
    if keep is None and pad is None:
        return NO_RULES
    if is_dynamo_compiling():
        return _parsed(keep, pad)
    try:
        return _parsed_once(_as_cache_key(keep), _as_cache_key(pad), repr(pad))
    except TypeError:  # An argument is not hashable, or is wrong and raises again below.
        pass
    return _parsed(keep, pad)


class _Items(tuple[Any, ...]):
    """A dict's items, which can be a key of the cache."""


def _as_cache_key(argument: object) -> Any:
    return _Items(argument.items()) if type(argument) is dict else argument


@lru_cache(maxsize=256, typed=True)
def _parsed_once(keep: Any, pad: Any, pad_text: str) -> Rules:
    """`_parsed` with a cache, since parsing costs more than walking a small batch.

    `pad_text` is only part of the cache's key, in which -0.0 would otherwise equal 0.
    """
    return _parsed(*[dict(each) if type(each) is _Items else each for each in (keep, pad)])


def _parsed(keep: KeepRules | None, pad: Padding | None) -> Rules:
    mark = Mark() if keep is None else mark_of(keep)
    marks = _patterns(keep, mark_of) if mark is None else ()
    if marks is None:
        raise TypeError(
            "keep= maps field names or positions to Keep or Axis rules, as in "
            f"{{'lengths': Keep.DEVICE}}, or is one rule for the whole batch, but got {keep!r}."
        )
    flags, axis, _ = Mark() if mark is None else mark
    fills, general = _parsed_pad(pad)
    return Rules(marks, fills, flags | general.flags, axis, general.pad)


def _parsed_pad(pad: Padding | None) -> tuple[Patterns, Mark]:
    """The patterns for the fields that `pad=` names, and the mark for all the others."""
    general: Any = pad
    named: Any = {}
    if isinstance(pad, Mapping):
        general, named = pad.get(...), {key: pad[key] for key in pad if key is not ...}
    fill, fills = _fill_of(general), _patterns(named, _fill_of)
    if fills is None or (fill is None and general is not None):
        raise TypeError(
            "pad= maps field names or positions to numbers or Pads, as in {'labels': -100}, or is "
            f"one of those for the whole batch, but got {pad!r}."
        )
    if fill is None:
        return fills, Mark()
    is_sized = fill.length is not None or fill.multiple_of > 1
    flags = (SIZED_FOR_ALL if is_sized else 0) | (0 if general is pad else FILLS_ALL)
    return fills, Mark(flags, pad=fill)


def _fill_of(value: Any) -> Pad | None:
    """The `Pad` that a value of `pad=` stands for, or None if it is neither a Pad nor a number."""
    if isinstance(value, Pad):
        return value
    return PadValue(value) if isinstance(value, Number) else None  # type: ignore[arg-type]


def _patterns(given: object, parse: Any) -> Patterns | None:
    """The patterns of a mapping, or None if `given` is no valid mapping of rules.

    `parse` turns a value into a rule, or into None. The key "a.0" gives a pattern for the one name
    "a.0", and another for position 0 inside "a". Patterns of the second sort come last, and so win.
    """
    if not isinstance(given, Mapping):
        return None
    plain, dotted = [], []
    for key, rule in given.items():
        if not isinstance(key, (str, int)) or (value := parse(rule)) is None:
            return None
        # Only a batch can tell whether a trailing "?" is part of a name. See `check_keys`.
        for name in (key, key[:-1]) if isinstance(key, str) and key.endswith("?") else (key,):
            plain.append(Pattern(key, value, (name,)))
            if isinstance(name, str) and ("." in name or name != key):
                path = [int(k) if k.removeprefix("-").isdecimal() else k for k in name.split(".")]
                dotted += [] if path == [name] else [Pattern(key, value, tuple(path))]
    ranked = enumerate([*plain, *dotted])
    return grouped([Pattern(each.key, each.value, each.path, False, rank) for rank, each in ranked])
