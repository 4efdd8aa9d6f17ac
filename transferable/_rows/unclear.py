"""The errors for a batch whose rows are unclear, which a `keep=` line may be able to settle."""

from collections.abc import Sequence
from typing import Any

from transferable._dispatch.cache import plan_of
from transferable._messages.errors import StructureError
from transferable._types.likeness import judged_items

_PROBLEM = "_transferable_problem"
_NOUNS = {str: "string", int: "number", float: "number"}


def unclear(problem: str, cure: str) -> StructureError:
    """An error whose general `cure` gives way to the `keep=` lines that fit, if any are found."""
    error = StructureError(f"{problem} {cure}")
    setattr(error, _PROBLEM, problem)
    return error


def problem_of(error: StructureError) -> str | None:
    """The error's message without its cure, or None if `unclear` did not make it."""
    return getattr(error, _PROBLEM, None)


def noun_for(items: Sequence[Any]) -> str:
    """What each of the items is, such as "tensor", or "item" if they differ."""
    nouns = {_noun(type(item)) for item in judged_items(items)}
    return nouns.pop() if len(nouns) == 1 else "item"


def _noun(cls: type) -> str:
    plan = plan_of(cls)
    if plan.is_data:
        return "tensor" if plan.is_tensor else "array"
    return _NOUNS.get(cls, cls.__name__ if cls in (dict, list, tuple) else "item")
