"""`collate`."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from operator import countOf
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate, get_worker_info

from transferable._core.cache import plan_of
from transferable._core.depth import Depth
from transferable._core.derive import check_rebuilt
from transferable._core.errors import StructureError
from transferable._core.form import MAPPING, SEQUENCE, Children
from transferable._core.keep import AS_IS, LIST, WHOLE, KeepRules
from transferable._core.paths import Attr
from transferable._core.plan import Plan
from transferable._core.rules import Padding, rules_for
from transferable._core.storage import Keys
from transferable._engine.entry import entry_point
from transferable._engine.walk import Step
from transferable._ops.rows.items import (
    TEXT,
    Gathered,
    is_numpy,
    items_of,
    plain_items_of,
    refuse_unknown_tensors,
)
from transferable._ops.rows.join import Column, Join, listed, require_all
from transferable._ops.rows.own import enclosing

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
    column = listed(samples, "collate", "samples")
    return _Collate.of(None, rules_for(keep, pad)).walk(column[0], column, _Gathering())


def derived_collate(obj: object, others: Sequence[Any]) -> Any:
    call = enclosing(obj, _Collate)
    step = _Collate.of(None, call.rules).derived_step(type(obj))
    return step(obj, [obj, *others], call.run or _Gathering(), 0)


class _Gathering:
    __slots__ = ("cls", "count", "in_worker")

    def __init__(self) -> None:
        self.in_worker = get_worker_info() is not None
        self.cls: type[list[Any]] = list
        self.count = 0

    def gather(self, values: Column) -> list[Any]:
        self.count += 1
        return self.cls(values)


class _Collate(Join):
    """What it is given are samples, so nothing in them has rows yet."""

    operations = ("collate",)
    first_padded = 0

    def role(self, plan: Plan, *, by_own: bool) -> Step:
        if self.rules.flags & (LIST | WHOLE | AS_IS) == LIST:
            return self.items(plan)
        return super().role(plan, by_own=by_own)

    def has_rows(self, obj: object, *context: object) -> bool:
        return False

    def checked(self, first: object, joined: object) -> object:
        return check_rebuilt(first, joined)  # A batch may well have a class of its own.

    def join_tensors(self, tensors: Any, run: _Gathering) -> Tensor:
        if run.in_worker and _fit_shared_memory(tensors):
            # It stacks straight into shared memory, which saves the worker a copy.
            stacked: Tensor = default_collate(tensors)
            return stacked
        return torch.stack(tensors)

    def items(self, plan: Plan) -> Step:
        return lambda first, column, run, depth: run.gather(column)

    def plain(self, plan: Plan) -> Step:
        cls, stack = plan.cls, self.tensor(plan)
        if issubclass(cls, _NUMBERS) or is_numpy(cls, "number", "bool_"):
            return lambda first, column, run, depth: _numbers(column)

        def step(first: Any, column: Column, run: _Gathering, depth: Depth) -> object:
            if countOf(map(type, column), cls) < len(column):
                require_all(column, lambda obj: (obj is None) == (first is None))
            if first is None or isinstance(first, TEXT):
                return None if first is None else run.gather(column)
            if is_numpy(cls, "ndarray") and first.dtype.kind in "biufc":
                return stack(first, [torch.as_tensor(obj) for obj in column], run, depth)
            if isinstance(first, Sequence):  # A torch.Size or a range, to `default_collate` a list.
                return self._as(list, column, run, depth)
            refuse_unknown_tensors(first, plan)
            return run.gather(column)

        return step

    def pair(self, plan: Plan, children: Children, column: Column) -> Mapping[Any, Column]:
        try:
            return super().pair(plan, children, column)
        except StructureError:
            lists = [items_of(obj) for obj in column if plan_of(type(obj)).kind == SEQUENCE]
            lengths = {len(items) for items in lists if items is not None}
            if plan.kind != SEQUENCE or len(lengths) < 2:
                raise
        raise StructureError(
            f"the lengths differ, from {min(lengths)} to {max(lengths)}. A list is read as "
            "separate fields: mark it Keep.LIST, or make it a tensor and pass pad=."
        )

    def fields(self, plan: Plan) -> Step:
        loop = super().fields(plan)

        def sequence(first: object, column: Column, run: _Gathering, depth: Depth) -> object:
            before = run.count
            batch = loop(first, column, run, depth)
            if run.count > before and run.cls is list and plain_items_of(batch) is not None:
                run.cls = Gathered
                batch = loop(first, column, run, depth)
                run.cls = list
            return batch

        def mapping(first: Any, column: Column, run: _Gathering, depth: Depth) -> object:
            if _computes_its_items(first, plan):
                require_all(column, lambda obj: isinstance(obj, Mapping))
                return self._as(dict, column, run, depth)
            return loop(first, column, run, depth)

        if plan.kind == MAPPING and not isinstance(plan.storage, Keys):
            return mapping
        return sequence if plan.kind == SEQUENCE else loop

    def _as(self, cls: type, column: Column, run: _Gathering, depth: Depth) -> object:
        converted = list(map(cls, column))
        return self.step(cls)(converted[0], converted, run, depth)


def _computes_its_items(obj: object, plan: Plan) -> bool:
    """Such a mapping, a row of a table for one, has only attributes for children."""
    if not isinstance(obj, Mapping) or isinstance(obj, dict) or not obj:
        return False
    return all(type(key) is Attr for key in plan.form.open(obj)[0])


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
