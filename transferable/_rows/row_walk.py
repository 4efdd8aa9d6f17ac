"""What reading a batch and collating samples share: how a record's attributes are told apart."""

import dataclasses
from collections.abc import Hashable

from attrs import NOTHING

from transferable._dispatch.form import RECORD
from transferable._dispatch.plan import Plan
from transferable._messages.paths import is_state, name_of
from transferable._rows.contents import holds_data
from transferable._rules.keep import (
    AS_IS,
    AS_IS_BY_CLASS,
    BESIDE_ITEMS,
    FIELDS,
    FILLS_A_MASK,
    LIST,
    LIST_BY_CLASS,
    PAD_FLAGS,
    PRIVATE,
    ROW_STATE,
    UNDECLARED,
    WHOLE,
    Axis,
)
from transferable._rules.rules import Rules
from transferable._types.rows import Rows
from transferable._walk.walk import Step, Walk

# Hugging Face's names for the masks that lie beside token ids, and must not get their padding.
_ATTENTION_MASKS = ("attention_mask", "decoder_attention_mask")


class RowWalk(Walk[None]):
    """A walk that sets a flag on each attribute that is no declared field, to say what it is."""

    obeys = AS_IS | AS_IS_BY_CLASS | WHOLE | LIST | LIST_BY_CLASS | FIELDS | PAD_FLAGS
    obeys |= PRIVATE | UNDECLARED | BESIDE_ITEMS | ROW_STATE

    def special_keys(self, plan: Plan) -> list[str | int]:
        derived = _fields_not_passed_in(plan.cls)
        return [*super().special_keys(plan), *derived, *self._masks_at_risk()]

    def _masks_at_risk(self) -> tuple[str, ...]:
        """The names of the masks that this walk's Pad would spoil, if its value is not 0."""
        fill = self.rules.fill
        return _ATTENTION_MASKS if fill is not None and fill.value else ()

    def rules_below(self, plan: Plan, key: Hashable) -> Rules:
        rules = super().rules_below(plan, key)
        if issubclass(plan.cls, Rows) and rules.axis is not None and rules.dim > 0:
            # The outer list of `Rows` of `Rows` is one of the dimensions before the rows.
            rules = rules._replace(axis=Axis(rules.dim - 1, counts=rules.axis.counts))
        flags = rules.flags & ~UNDECLARED | _flag_for(plan, key)
        inherits_its_pad = rules.fill is self.rules.fill
        if inherits_its_pad and key in self._masks_at_risk():
            flags |= FILLS_A_MASK
        return rules._replace(flags=flags, in_state=False)

    def inert(self) -> Step:
        """An attribute without tensors may still have rows, so it takes its class's step."""
        return lambda obj, *rest: self.step(type(obj))(obj, *rest)

    def is_carried_along(self, value: object) -> bool:
        """Whether the value is a private or a collection's attribute that has no rows."""
        flags = self.rules.flags
        is_no_field = flags & (PRIVATE | BESIDE_ITEMS) and not flags & LIST
        return bool(is_no_field) and not (isinstance(value, Rows) or holds_data([value]))


def _flag_for(plan: Plan, key: Hashable) -> int:
    name = name_of(key)
    if not is_state(key):
        return UNDECLARED if name in _fields_not_passed_in(plan.cls) else 0
    if name in plan.form.row_state:
        return ROW_STATE
    if str(name).startswith("_"):
        return PRIVATE
    return UNDECLARED if plan.kind & RECORD else BESIDE_ITEMS


def _fields_not_passed_in(cls: type) -> list[str]:
    """The fields with `init=False` and no default, which the constructor works out."""
    missing = dataclasses.MISSING
    names = [
        name
        for name, field in getattr(cls, "__dataclass_fields__", {}).items()
        if not field.init and field.default is missing and field.default_factory is missing
    ]
    fields = getattr(cls, "__attrs_attrs__", ())
    return names + [field.name for field in fields if not field.init and field.default is NOTHING]
