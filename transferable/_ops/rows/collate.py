"""`collate`."""

import sys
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
from transferable._core.keep import AS_IS, DECLARED, LIST, WHOLE, KeepRules
from transferable._core.paths import Attr
from transferable._core.plan import Plan
from transferable._core.rules import Padding, Rules, rules_for
from transferable._core.storage import Keys
from transferable._engine.entry import entry_point
from transferable._engine.walk import Lanes, Step
from transferable._ops.apply import apply
from transferable._ops.rows.concat import by_counts
from transferable._ops.rows.items import (
    TEXT,
    is_numpy,
    items_of,
    may_pass_for_fields,
    plain_items_of,
    refuse_unknown_tensors,
)
from transferable._ops.rows.join import Column, Join, listed, require_all
from transferable._ops.rows.own import enclosing
from transferable._ops.rows.runs import QUIET, Doubts, Run, warning_of_doubts
from transferable._ops.typos import check_keys
from transferable._types.rows import Rows

_NUMBERS = (int, float, complex)


@entry_point
def collate(
    samples: Iterable[Any], *, pad: Padding | None = None, keep: KeepRules | None = None
) -> Any:
    """Stack samples into a batch of the first one's classes. Use it as a ``collate_fn``.

    Numbers and arrays become tensors, as in ``default_collate``. Strings and other plain values
    are gathered into lists, which are :class:`Rows` where a plain list would be misread later. A
    field that is ``None`` in every sample stays ``None``.

    Args:
        samples: One or more samples of the same structure.
        pad: What to fill ragged tensors with, at the end of each ragged dimension: a number, or
            a number for each field name.
        keep: :class:`Keep` rules, as for :func:`transfer`.
    """
    column, rules = listed(samples, "collate", "samples"), rules_for(keep, pad)
    if keep is not None:
        check_keys(column[0], rules)
    walk = _Collate.of(None, rules)
    return warning_of_doubts(lambda doubts: walk.walk(column[0], column, _Gathering(doubts)))


def derived_collate(obj: object, others: Sequence[Any]) -> Any:
    call = enclosing(obj, _Collate)
    step = _Collate.of(None, call.rules).derived_step(type(obj))
    return step(obj, [obj, *others], call.run or _Gathering(), 0)


class _Gathering(Run):
    def __init__(self, doubts: Doubts = QUIET) -> None:
        self.doubts = doubts
        self.in_worker = get_worker_info() is not None
        self.cls: type[list[Any]] = list
        self.count = 0

    def gather(self, values: Column) -> list[Any]:
        self.count += 1
        return self.cls(values)


class _Collate(Join):
    """What it is given are samples, so nothing in them has rows yet."""

    operations = ("collate",)
    has_row_dimension = False

    def role(self, plan: Plan, *, by_own: bool) -> Step:
        is_counted = self.rules.axis is not None and self.rules.axis.counts is not None
        if self.rules.flags & (LIST | WHOLE | AS_IS) == LIST and not is_counted:
            return self.items(plan)
        return super().role(plan, by_own=by_own)

    def has_rows(self, obj: object, *context: object) -> bool:
        return False

    def checked(self, first: object, joined: object) -> object:
        return check_rebuilt(first, joined)  # A batch may well have a class of its own.

    def join_tensors(self, tensors: Any, run: _Gathering) -> Tensor:
        if run.in_worker and not self.rules.dim and _fit_shared_memory(tensors):
            # It stacks straight into shared memory, which saves the worker a copy.
            stacked: Tensor = default_collate(tensors)
            return stacked
        return torch.stack(tensors, self.rules.dim)

    def items(self, plan: Plan) -> Step:
        is_declared = self.rules.flags & DECLARED

        def step(first: object, column: Column, run: _Gathering, depth: Depth) -> object:
            items = run.gather(column)
            return items if is_declared or not _would_be_misread(items) else Rows(items)

        return step

    def counted(self, plan: Plan, name: str, rules: Rules) -> Step:
        def step(first: object, column: Column, run: _Gathering, depth: Depth) -> object:
            column = column if rules.flags & LIST else list(map(_arrays_as_tensors, column))
            joined = by_counts(name, rules)(column[0], column, run, depth)
            is_listed = rules.flags & (LIST | DECLARED) == LIST and type(joined) is list
            return Rows(joined) if is_listed and _would_be_misread(joined) else joined

        return step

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

    def fields(self, plan: Plan, lanes: Lanes) -> Step:
        loop = super().fields(plan, lanes)

        def sequence(first: object, column: Column, run: _Gathering, depth: Depth) -> object:
            before = run.count
            batch = loop(first, column, run, depth)
            if run.count > before and run.cls is list and plain_items_of(batch) is not None:
                run.cls = Rows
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


def _would_be_misread(items: list[Any]) -> bool:
    """Whether a plain list could be taken for fields: at any size, or once a gap is filled."""
    if any(item is None or (type(item) in (list, tuple, dict) and not item) for item in items):
        return True
    return may_pass_for_fields(items)


def _arrays_as_tensors(sample: object) -> object:
    numpy = sys.modules.get("numpy")
    if numpy is None:
        return sample
    return apply(
        lambda x: torch.as_tensor(x) if x.dtype.kind in "biufc" else x, sample, on=numpy.ndarray
    )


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
