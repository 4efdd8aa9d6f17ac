"""What the laws of structure and the laws of rows both do to a sample."""

import inspect
from typing import Any

from torch import Tensor

from transferable._dispatch.cache import plan_of
from transferable._tree.apply import apply
from transferable._tree.equality import same_value
from transferable._types.layout import layout_of


def attributes_to_compare(obj: Any) -> dict[str, Any]:
    """The attributes of `obj` that an operation must keep, methods aside.

    There are none for a transparent form that ships with the library, which may drop or renew the
    attributes that it knows to be bookkeeping.
    """
    plan = plan_of(type(obj))
    is_vouched_for = plan.declared_form is not None and plan.declared_form.is_transparent
    state = {} if is_vouched_for and not plan.has_unknown_frame else layout_of(plan.cls).read(obj)
    return {name: value for name, value in state.items() if not inspect.isroutine(value)}


def marked_copy(sample: Any) -> tuple[Any, list[Tensor]]:
    """A copy of `sample`, and the copy's tensors in order.

    Successive floating tensors are scaled by different factors, so that a mix-up of two shows.
    """
    made: list[Tensor] = []

    def mark(tensor: Tensor) -> Tensor:
        can_scale = tensor.is_floating_point() and tensor.itemsize > 1
        made.append(tensor * (1 - 2 ** -(len(made) % 6 + 2)) if can_scale else tensor.clone())
        return made[-1]

    return apply(mark, sample), made


def changed_attribute(expected: dict[str, Any], result: Any) -> str | None:
    """The name of the first of the `expected` attributes that `result` lacks or has changed."""
    found = attributes_to_compare(result)
    for name, value in expected.items():
        if name not in found or not same_value(value, found[name], loosely=True):
            return name
    return None
