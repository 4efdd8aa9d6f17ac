"""Pairing the children of the samples or batches that are joined."""

from collections.abc import Sequence
from typing import Any

from transferable._dispatch.cache import plan_of
from transferable._dispatch.form import MAPPING, RECORD, Children
from transferable._dispatch.plan import Plan
from transferable._messages.errors import StructureError
from transferable._walk.pairing import columns, opposites


def paired_children(noun: str, plan: Plan, children: Children, values: Sequence[Any]) -> Children:
    """For each key, a tuple of what the `values` have. An error names the first that differs."""
    try:
        return columns(plan, children, values, by_attribute=True)
    except StructureError as error:
        at = next(at for at, value in enumerate(values) if not _pairs(plan, children, value))
        where = f"The first {noun} that differs is number {at}, counted from 0."
        if plan.kind & plan_of(type(values[at])).kind & (MAPPING | RECORD):  # So the keys differ.
            where += (
                ' If a field may be absent, use collate or concat, and end its key with "?", as in '
                'pad={"score?": 0}.'
            )
        error.args = (f"{error.args[0]} {where}",)
        raise


def _pairs(plan: Plan, children: Children, other: object) -> bool:
    try:
        opposites(plan, children, other, by_attribute=True)
    except StructureError:
        return False
    return True
