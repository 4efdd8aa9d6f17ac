"""Equality for unselected values, among which there can be tensors and arrays."""

from typing import Any

import torch

from transferable._arrays import components
from transferable._dispatch.cache import plan_of
from transferable._messages.formatting import brief

_DEEPEST = 32


def same_constant(first: Any, second: Any) -> bool:
    """Like `same_value`, but tensors on an accelerator go by shape, so that nothing waits."""
    return same_value(first, second, may_wait=False)


def same_value(
    first: Any, second: Any, *, loosely: bool = False, may_wait: bool = True, depth: int = 0
) -> bool:
    """Whether two values are equal. `loosely`, objects with no `==` match by their class."""
    if first is second:
        return True
    if isinstance(first, torch.Tensor) or isinstance(second, torch.Tensor):
        are_tensors = isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)
        if are_tensors and not (may_wait or (first.is_cpu and second.is_cpu)):
            return brief(first) == brief(second)
        return type(first) is type(second) and _same_tensor(first, second)
    plan = plan_of(type(first))
    if plan.declared is not None and not plan.is_leaf and type(first) is type(second):
        if depth >= _DEEPEST:
            return False
        mine, theirs = plan.declared.open(first)[0], plan.declared.open(second)[0]
        return mine.keys() == theirs.keys() and all(
            same_value(part, theirs[key], loosely=loosely, may_wait=may_wait, depth=depth + 1)
            for key, part in mine.items()
        )
    if loosely and not (defines_equality(plan.cls) or plan.is_sealed or callable(first)):
        return type(first) is type(second) and not _is_named_constant(first)
    return _equal(first, second)


def defines_equality(cls: type) -> bool:
    return any("__eq__" in vars(base) for base in cls.__mro__[:-1])


def _is_named_constant(value: object) -> bool:
    return isinstance(value, torch.dtype | torch.layout | torch.memory_format)


def _same_tensor(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (brief(first), first.layout, first.device) != (brief(second), second.layout, second.device):
        return False
    return first.is_meta or all(
        a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
        for a, b in zip(components(first), components(second), strict=True)
    )


def _equal(first: Any, second: Any) -> bool:
    if getattr(first, "shape", ()) != getattr(second, "shape", ()):
        return False
    try:
        verdict = first == second
        if verdict is False and first != first and second != second:
            return True
        if hasattr(verdict, "all"):
            verdict = verdict | ((first != first) & (second != second))
        return bool(verdict.all(axis=None) if hasattr(verdict, "all") else verdict)
    except (RuntimeError, ValueError):  # An unknown object compared the tensors inside it.
        return False
