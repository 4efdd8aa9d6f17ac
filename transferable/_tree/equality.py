"""Comparing values that an operation does not map, but must find equal.

Such are the unselected values of two structures, a constant that the batches of a join share, and
*frames*: what a form keeps of an object besides its children.
"""

import reprlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from transferable._arrays import components
from transferable._dispatch.cache import holds_tensors, plan_of
from transferable._dispatch.plan import Plan
from transferable._messages.errors import StructureError
from transferable._messages.formatting import brief
from transferable._types.layout import layout_of

_MAX_DEPTH = 32


def same_constant(first: Any, second: Any) -> bool:
    """Like `same_value`, but a tensor off the CPU goes by its dtype and shape, so nothing waits."""
    return same_value(first, second, may_wait=False)


def same_value(
    first: Any, second: Any, *, loosely: bool = False, may_wait: bool = True, depth: int = 0
) -> bool:
    """Whether two values are equal, through any containers. NaN equals NaN.

    With `loosely`, two unknown objects that have no `__eq__`, such as two locks, match if their
    class does. Without `may_wait`, the elements of a tensor on an accelerator are not read.
    """
    if first is second:
        return True
    if isinstance(first, torch.Tensor) or isinstance(second, torch.Tensor):
        return _same_tensor(first, second, may_wait)
    plan = plan_of(type(first))
    if plan.declared_form is not None and not plan.is_leaf and type(first) is type(second):
        if depth >= _MAX_DEPTH:
            return False
        mine, theirs = plan.declared_form.open(first)[0], plan.declared_form.open(second)[0]
        return mine.keys() == theirs.keys() and all(
            same_value(part, theirs[key], loosely=loosely, may_wait=may_wait, depth=depth + 1)
            for key, part in mine.items()
        )
    if loosely and not has_meaningful_equality(first):
        return type(first) is type(second) and not _is_torch_constant(first)
    return _equal_by_operator(first, second)


def has_meaningful_equality(obj: object) -> bool:
    """Whether `==` tells what `obj` is, as it does not for an unknown object without `__eq__`.

    A function, and an instance of a class that is registered as a leaf, rightly equal only
    themselves.
    """
    plan = plan_of(type(obj))
    return defines_equality(plan.cls) or plan.is_registered_leaf or callable(obj)


def defines_equality(cls: type) -> bool:
    """Whether `cls` or a base other than `object` has an `__eq__`."""
    return any("__eq__" in vars(base) for base in cls.__mro__[:-1])


def _is_torch_constant(value: object) -> bool:
    """Such constants as `torch.half` have no `__eq__`, yet differ from others of their class."""
    return isinstance(value, torch.dtype | torch.layout | torch.memory_format)


def _same_tensor(first: object, second: object, may_wait: bool) -> bool:
    """`same_value` for two values of which at least one is a tensor."""
    if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
        return False
    if not (may_wait or (first.is_cpu and second.is_cpu)):
        return brief(first) == brief(second)
    return type(first) is type(second) and _same_elements(first, second)


def _same_elements(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors agree in dtype, shape, layout, device and values. NaN equals NaN."""
    if (brief(first), first.layout, first.device) != (brief(second), second.layout, second.device):
        return False
    return first.is_meta or all(
        a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
        for a, b in zip(components(first), components(second), strict=True)
    )


def _equal_by_operator(first: Any, second: Any) -> bool:
    """`first == second` as one bool, also where `==` works by element. NaN equals NaN."""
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


def check_frames(plan: Plan, first: object, others: Sequence[Any]) -> None:
    """Raise if joining `first` with `others` would lose an attribute in which they differ.

    A join closes the joined children with the frame of `first`. If a user has described the class
    (`plan.has_unknown_frame`), that frame may hold anything, such as a `name` that is no child.
    """
    if is_dynamo_compiling():
        return
    read, form = layout_of(plan.cls).read, plan.form
    mine = {name: value for name, value in read(first).items() if not holds_tensors(value)}
    for other in others:
        theirs = read(other) if type(other) is plan.cls else {}
        differing = [
            name
            for name in mine
            if name in theirs and not _same_attribute(mine[name], theirs[name])
        ]
        if not differing:
            continue
        # Close the other's children with the first's frame. An attribute that still has the first's
        # value came from the frame: it is no child, and `close` does not work it out from one.
        rebuilt = read(form.close(dict(form.open(other)[0]), form.open(first)[1]))
        for name in differing:
            if name in rebuilt and _same_attribute(mine[name], rebuilt[name]):
                raise StructureError(
                    f"the .{name} of this {plan.cls.__qualname__} differs, "
                    f"{reprlib.repr(mine[name])} against {reprlib.repr(theirs[name])}, and the "
                    "result could keep only one. Make it a child in the description of the class, "
                    "or hold the samples in a Keep.LIST field."
                )


def _same_attribute(first: object, second: object) -> bool:
    return same_value(first, second, loosely=True, may_wait=False)
