"""The rules in force at one place in a batch."""

from collections.abc import Hashable, Mapping
from numbers import Number
from typing import Any, NamedTuple, TypeAlias

from transferable._core.anatomy import SEQUENCE
from transferable._core.keep import Keep, KeepRules
from transferable._core.paths import name_of
from transferable._core.plan import Plan

Padding: TypeAlias = float | Mapping[Any, float]


class Scope(NamedTuple):
    keep: Mapping[Any, int]
    pad: Mapping[Any, float]
    # The Keep flags and the padding value of the fields above this place.
    flags: int = 0
    fill: float | None = None
    # Whether int keys still apply: they do until the outermost sequence has been entered.
    matches_positions: bool = False
    in_state: bool = False

    def below(self, plan: Plan | None, key: Hashable) -> "Scope":
        """The scope of a child. There is no plan for the inside of an unknown object."""
        if not (self.keep or self.pad or (plan is not None and (plan.rules or plan.is_state(key)))):
            return self
        before = (self.flags, self.fill, self.matches_positions, self.in_state)
        flags, fill, positions, in_state = before
        if plan is not None:
            in_state = in_state or plan.is_state(key)
            if plan.rules:
                flags |= plan.rules.get(name_of(key), 0)
        if self.keep or self.pad:
            name = name_of(key)
            matches: list[object] = [name] if isinstance(name, str) else []
            if positions and plan is not None and plan.kind & SEQUENCE:
                positions = False
                matches.append(plan.position(key))
            for match in matches:
                flags |= self.keep.get(match, 0)
                fill = self.pad.get(match, fill)
        if (flags, fill, positions, in_state) == before:
            return self
        return Scope(self.keep, self.pad, flags, fill, positions, in_state)


EVERYTHING = Scope({}, {})


def scope_for(keep: KeepRules | None, pad: Padding | None = None) -> Scope:
    if keep is None and pad is None:
        return EVERYTHING
    rules = _checked("keep", {} if keep is None else keep, Keep, "{'lengths': Keep.DEVICE}")
    fill: Any = pad if isinstance(pad, Number) else None
    fills = _checked("pad", {} if pad is None or pad is fill else pad, Number, "{'labels': -100}")
    has_positions = any(isinstance(key, int) for key in [*rules, *fills])
    return Scope({key: rule.value for key, rule in rules.items()}, fills, 0, fill, has_positions)


def _checked(argument: str, given: Any, value_class: type, example: str) -> dict[Any, Any]:
    if isinstance(given, Mapping) and all(
        isinstance(key, (str, int)) and isinstance(value, value_class)
        for key, value in given.items()
    ):
        return dict(given)
    raise TypeError(
        f"{argument}= maps field names or positions to {value_class.__name__} values, as in "
        f"{example}, but got {given!r}."
    )
