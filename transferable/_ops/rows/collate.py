"""`collate`."""

from collections.abc import Iterable, Sequence
from numbers import Number
from operator import countOf
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate, get_worker_info

from transferable._core.anatomy import SEQUENCE
from transferable._core.cache import plan_of
from transferable._core.errors import StructureError
from transferable._core.keep import KeepRules
from transferable._core.plan import Plan
from transferable._engine.entry import entry_point
from transferable._engine.scope import Padding, Scope, scope_for
from transferable._ops.rows.join import Join, listed, require_all
from transferable._ops.rows.rows import (
    TEXT,
    Gathered,
    is_numpy,
    may_have_rows,
    refuse_unknown_tensors,
)

_NUMBERS = (int, float, complex)


@entry_point
def collate(
    samples: Iterable[Any], *, pad: Padding | None = None, keep: KeepRules | None = None
) -> Any:
    """Stack samples into a batch of the first one's classes. Use it as a ``collate_fn``.

    Numbers and arrays become tensors, as in ``default_collate``. Strings and other plain values
    are gathered into lists. A field that is ``None`` in every sample stays ``None``.

    Args:
        samples: One or more samples of the same structure.
        pad: What to fill ragged tensors with, at the end of each ragged dimension: a number, or
            a number for each field name.
        keep: :class:`Keep` rules, as for :func:`transfer`.
    """
    return Collate().join(listed(samples, "collate", "samples"), scope_for(keep, pad), 0)


class Collate(Join):
    operation = "collate"
    first_padded = 0

    def __init__(self) -> None:
        self.in_worker = get_worker_info() is not None
        self.gather: type[list[Any]] = list
        self.gathered = 0

    def _gather(self, values: Sequence[Any]) -> list[Any]:
        self.gathered += 1
        return self.gather(values)

    def tensors(self, tensors: Any) -> Tensor:
        if self.in_worker and _fit_shared_memory(tensors):
            # It stacks straight into shared memory, which saves the worker a copy.
            stacked: Tensor = default_collate(tensors)
            return stacked
        return torch.stack(tensors)

    def lists(self, objs: Sequence[Any], plan: Plan, scope: Scope, depth: int) -> Any:
        return self._gather(objs)

    def plain(self, objs: Sequence[Any], plan: Plan, scope: Scope, depth: int) -> Any:
        first = objs[0]
        if isinstance(first, _NUMBERS):
            return _numbers(objs)
        if countOf(map(type, objs), plan.cls) < len(objs):
            require_all(objs, lambda obj: (obj is None) == (first is None))
        if first is None:
            return None
        if isinstance(first, TEXT):
            return self._gather(objs)
        if is_numpy(first, "number", "bool_"):
            return _numbers(objs)
        if is_numpy(first, "ndarray") and first.dtype.kind in "biufc":
            return self.padded_tensors([torch.as_tensor(obj) for obj in objs], scope)
        if isinstance(first, Sequence):  # A torch.Size or a range, to `default_collate` a list.
            return self.join([list(obj) for obj in objs], scope, depth)
        refuse_unknown_tensors(first, plan)
        return self._gather(objs)

    def columns(self, objs: Sequence[Any], plan: Plan) -> dict[Any, Any]:
        lengths = {len(obj) for obj in objs if plan.kind == plan_of(type(obj)).kind == SEQUENCE}
        if len(lengths) > 1:
            raise StructureError(
                f"the lengths differ, from {min(lengths)} to {max(lengths)}. A list is read as "
                "separate fields: mark it Keep.LIST, or make it a tensor and pass pad=."
            )
        return super().columns(objs, plan)

    def containers(self, objs: Sequence[Any], plan: Plan, scope: Scope, depth: int) -> Any:
        gathered_before = self.gathered
        batch = super().containers(objs, plan, scope, depth)
        is_new_text = plan.kind == SEQUENCE and self.gathered > gathered_before
        if is_new_text and self.gather is list and may_have_rows(batch, plan):
            self.gather = Gathered
            batch = super().containers(objs, plan, scope, depth)
            self.gather = list
        return batch


def _numbers(values: Sequence[Any]) -> Tensor:
    dtype = torch.float64 if isinstance(values[0], float) else None
    if countOf(map(type, values), int) == len(values):
        dtype = torch.int64  # torch would find the same, in twice the time.
    try:
        return torch.tensor(values, dtype=dtype)
    except (TypeError, ValueError, RuntimeError):
        require_all(values, lambda value: isinstance(value, Number))
        raise


def _fit_shared_memory(tensors: Sequence[Tensor]) -> bool:
    first = tensors[0]
    if not (type(first) is Tensor and first.is_cpu and first.layout is torch.strided):
        return False
    shape, dtype = first.shape, first.dtype
    return all(t.dtype is dtype and t.shape == shape and not t.requires_grad for t in tensors)
