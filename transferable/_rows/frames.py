"""A join rebuilds from the first batch's frame, so the frames of the others must add nothing."""

import reprlib
from collections.abc import Sequence
from typing import Any

from torch.compiler import is_dynamo_compiling

from transferable._dispatch.cache import holds_tensors
from transferable._dispatch.plan import Plan
from transferable._messages.errors import StructureError
from transferable._tree.equality import same_value
from transferable._types.layout import Layout


def check_frames(plan: Plan, first: object, others: Sequence[Any]) -> None:
    """For a class whose `plan.has_unknown_frame`."""
    if is_dynamo_compiling():
        return
    read, form = Layout(plan.cls).read, plan.form
    mine = {name: value for name, value in read(first).items() if not holds_tensors(value)}
    for other in others:
        theirs = read(other) if type(other) is plan.cls else {}
        differing = [
            name for name in mine if name in theirs and not _same(mine[name], theirs[name])
        ]
        if not differing:
            continue
        # An attribute that is a child, or that `close` works out, follows the other's children.
        rebuilt = read(form.close(dict(form.open(other)[0]), form.open(first)[1]))
        for name in differing:
            if name in rebuilt and _same(mine[name], rebuilt[name]):
                raise StructureError(
                    f"the .{name} of this {plan.cls.__qualname__} differs, "
                    f"{reprlib.repr(mine[name])} against {reprlib.repr(theirs[name])}, and the "
                    "result could keep only one. Make it a child in the description of the class, "
                    "or hold the samples in a Keep.LIST field."
                )


def _same(first: object, second: object) -> bool:
    return same_value(first, second, loosely=True, may_wait=False)
