"""The rules in force at one place in a batch."""

from collections.abc import Hashable, Mapping
from numbers import Number
from typing import Any, NamedTuple, TypeAlias

from transferable._core.form import SEQUENCE
from transferable._core.keep import Keep, KeepRules
from transferable._core.paths import is_state, name_of
from transferable._core.plan import Plan

Padding: TypeAlias = float | Mapping[Any, float]


class Rules(NamedTuple):
    """It is hashable, since a walk is made once for each."""

    # The items of `keep=` and `pad=`. Int keys go once the outermost sequence has been entered.
    keep: tuple[tuple[str | int, int], ...] = ()
    pad: tuple[tuple[str | int, float], ...] = ()
    # The Keep flags and the padding value of the fields above this place.
    flags: int = 0
    fill: float | None = None
    in_state: bool = False

    def special_keys(self, plan: Plan) -> list[str | int]:
        """The names and positions at which a child of `plan` can have rules of its own."""
        named = [*plan.rules, *[key for key, _ in (*self.keep, *self.pad)]]
        if not plan.kind & SEQUENCE:
            return [key for key in named if isinstance(key, str)]
        return [*named, *plan.form.fields]

    def below(self, plan: Plan | None, key: Hashable) -> "Rules":
        """The rules for a child. There is no plan for the inside of an unknown object."""
        keep, pad, flags, fill, in_state = self
        name = name_of(key)
        matches: list[object] = [name] if isinstance(name, str) else []
        if plan is not None:
            flags |= plan.rules.get(name, 0) if isinstance(name, str) else 0
            if plan.kind & SEQUENCE:
                fields = plan.form.fields
                matches.append(fields.index(key) if key in fields else key)
                keep, pad = _without_positions(keep), _without_positions(pad)
        for match in matches:
            flags |= dict(self.keep).get(match, 0)  # type: ignore[call-overload]
            fill = dict(self.pad).get(match, fill)  # type: ignore[call-overload]
        return Rules(keep, pad, flags, fill, in_state or is_state(key))

    def keeping(self, keep: KeepRules) -> "Rules":
        """The same rules, under another `keep=`."""
        return self._replace(keep=rules_for(keep).keep)


NO_RULES = Rules()


def _without_positions(items: tuple[tuple[str | int, Any], ...]) -> tuple[tuple[str, Any], ...]:
    return tuple([(key, value) for key, value in items if isinstance(key, str)])


def rules_for(keep: KeepRules | None, pad: Padding | None = None) -> Rules:
    if keep is None and pad is None:
        return NO_RULES
    rules = _checked("keep", {} if keep is None else keep, Keep, "{'lengths': Keep.DEVICE}")
    fill: Any = pad if isinstance(pad, Number) else None
    fills = _checked("pad", {} if pad is None or pad is fill else pad, Number, "{'labels': -100}")
    return Rules(tuple([(key, rule.value) for key, rule in rules]), fills, 0, fill)


def _checked(argument: str, given: Any, value_class: type, example: str) -> tuple[Any, ...]:
    if isinstance(given, Mapping) and all(
        isinstance(key, (str, int)) and isinstance(value, value_class)
        for key, value in given.items()
    ):
        return tuple(given.items())
    raise TypeError(
        f"{argument}= maps field names or positions to {value_class.__name__} values, as in "
        f"{example}, but got {given!r}."
    )
