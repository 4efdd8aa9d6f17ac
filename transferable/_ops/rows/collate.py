"""`collate`."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import countOf
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.data import get_worker_info

from transferable._core.cache import plan_of
from transferable._core.depth import Depth
from transferable._core.derive import check_rebuilt
from transferable._core.form import MAPPING, SEQUENCE
from transferable._core.keep import AS_IS, DECLARED, LIST, PADDED, WHOLE, KeepRules
from transferable._core.pad import Pad
from transferable._core.paths import Attr
from transferable._core.plan import Plan
from transferable._core.rules import Rules
from transferable._core.storage import Keys
from transferable._engine.entry import entry_point
from transferable._engine.walk import Lanes, Step
from transferable._ops.apply import apply
from transferable._ops.arguments import Padding, rules_for
from transferable._ops.arrays import is_numpy
from transferable._ops.rows.concat import by_counts
from transferable._ops.rows.items import (
    TEXT,
    may_pass_for_fields,
    plain_items_of,
    refuse_unknown_tensors,
)
from transferable._ops.rows.join import Column, Join, listed, require_all
from transferable._ops.rows.numbers import (
    from_array,
    from_lists,
    is_numeric_array,
    stack_like_arrays,
    stack_numbers,
)
from transferable._ops.rows.own import enclosing
from transferable._ops.rows.padding import Padder
from transferable._ops.rows.runs import QUIET, Doubts, Run, warning_of_doubts
from transferable._ops.rows.sharing import Sharing
from transferable._ops.typos import check_keys
from transferable._private_torch import COLLATE_FUNCTIONS
from transferable._types.rows import Rows

_NUMBERS = (int, float, complex)
_USUAL = (Tensor, type(None), bool, *_NUMBERS, *TEXT)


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
        pad: What to fill ragged tensors with: a number or a :class:`Pad`, for the whole batch or
            by key, as for `keep`. It wins over an annotation.
        keep: Rules, as for :func:`transfer`.
    """
    column = samples if type(samples) is list and samples else listed(samples, "collate", "samples")
    first, walk = column[0], _PLAIN
    if keep is not None or pad is not None or is_dynamo_compiling():
        walk = _Collate.of(None, rules_for(keep, pad))
        check_keys(first, walk.rules)
    step = walk.steps.get(type(first)) or walk.step(type(first))
    return warning_of_doubts(lambda doubts: step(first, column, _Gathering(first, doubts), 0))


def derived_collate(obj: object, others: Sequence[Any]) -> Any:
    call = enclosing(obj, _Collate)
    step = _Collate.of(None, call.rules).derived_step(type(obj))
    return step(obj, [obj, *others], call.run or _Gathering(obj), 0)


class _Gathering(Run):
    # The class of the lists that it gathers, and how many there have been.
    cls: type[list[Any]] = list
    count = 0

    def __init__(self, sample: object, doubts: Doubts = QUIET) -> None:
        self.doubts = doubts
        self.sharing = None if get_worker_info() is None else Sharing(sample)

    def allocate(self, tensors: Column, shape: Sequence[int]) -> Tensor | None:
        return None if self.sharing is None else self.sharing.allocate(tensors, shape)

    def gather(self, values: Column) -> list[Any]:
        self.count += 1
        return self.cls(values)


class _Collate(Join):
    """What it is given are samples, so nothing in them has rows yet."""

    operations = ("collate",)
    has_row_dimension = False
    for_uneven_lists = "name it in pad= if it is a list of numbers"

    def role(self, plan: Plan, *, by_own: bool) -> Step:
        is_counted = self.rules.axis is not None and self.rules.axis.counts is not None
        if self.rules.flags & (LIST | WHOLE | AS_IS) == LIST and not is_counted:
            return self.items(plan)
        step = super().role(plan, by_own=by_own)
        if self.rules.flags & (WHOLE | AS_IS) or self.rules.in_state or is_counted:
            return step
        may_be_numbers = plan.cls in (list, Tensor) or is_numpy(plan.cls, "ndarray")
        if may_be_numbers and self.rules.fill is not None and self.rules.flags & PADDED:
            return self._as_one_tensor(self.rules.fill, step)
        is_ours = plan.is_users_choice or "collate" in plan.operations or plan.cls in _USUAL
        if not plan.is_leaf or is_ours or is_numpy(plan.cls, "ndarray", "generic"):
            return step

        def by_torch(first: object, column: Column, run: _Gathering, depth: Depth) -> object:
            function = _torchs_function_for(plan.cls)  # The map can change at any time.
            if function is None:
                return step(first, column, run, depth)
            return function(list(column), collate_fn_map=COLLATE_FUNCTIONS)

        return by_torch

    def _as_one_tensor(self, pad: Pad, otherwise: Step) -> Step:
        stack = self.tensor(plan_of(Tensor))

        def step(first: object, column: Column, run: _Gathering, depth: Depth) -> object:
            tensors = from_lists(column, pad) if list in map(type, column) else None
            if tensors is None:
                return otherwise(first, column, run, depth)
            return stack(first, tensors, run, depth)

        return step

    def has_rows(self, obj: object, *context: object) -> bool:
        return False

    def checked(self, first: object, joined: object) -> object:
        # A batch may well have a class of its own.
        return joined if isinstance(joined, Tensor) else check_rebuilt(first, joined)

    def tensor(self, plan: Plan) -> Step:
        general = super().tensor(plan)

        def usual(first: Tensor, tensors: Any, run: _Gathering, depth: Depth) -> object:
            if run.sharing is None:
                try:
                    return torch.stack(tensors)
                except (RuntimeError, TypeError):
                    pass  # The general way explains it.
            return general(first, tensors, run, depth)

        return general if self.rules.dim or self.rules.fill or plan.cls is not Tensor else usual

    def joining(self) -> Callable[[Any, _Gathering], Tensor]:
        dim = self.rules.dim

        def join(tensors: Any, run: _Gathering) -> Tensor:
            if run.sharing is None or dim or tensors[0].is_nested:
                return torch.stack(tensors, dim)
            return torch.stack(
                tensors, out=run.allocate(tensors, (len(tensors), *tensors[0].shape))
            )

        return join

    def join_padded(self, padder: Padder, run: _Gathering) -> Tensor:
        return padder.stack(self.rules.dim, run.allocate)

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
        cls, stack, rules = plan.cls, self.tensor(plan), self.rules
        is_array = is_numpy(cls, "ndarray")
        if issubclass(cls, _NUMBERS) or is_numpy(cls, "number", "bool_"):
            return lambda first, column, run, depth: stack_numbers(column)

        def arrays(first: Any, column: Column, run: _Gathering, depth: Depth) -> object:
            is_shared = run.sharing is not None and run.sharing.wants(first.nbytes * len(column))
            is_plain = not (is_shared or rules.dim or rules.fill)
            if is_plain and (stacked := stack_like_arrays(column)) is not None:
                return stacked
            require_all(column, lambda obj: obj is not None and not isinstance(obj, TEXT))
            return stack(first, list(map(from_array, column)), run, depth)

        def texts(first: object, column: Column, run: _Gathering, depth: Depth) -> object:
            try:
                may_have_none = not all(column)
            except (RuntimeError, ValueError):  # An array among them has no truth value.
                may_have_none = True
            if may_have_none:
                require_all(column, lambda obj: obj is not None)
            return run.gather(column)

        def step(first: Any, column: Column, run: _Gathering, depth: Depth) -> object:
            if is_array and first.dtype.kind in "biufc":
                return arrays(first, column, run, depth)
            if countOf(map(type, column), cls) < len(column):
                require_all(column, lambda obj: (obj is None) == (first is None))
            if first is None:
                return None
            if isinstance(first, Sequence):  # A torch.Size or a range, to `default_collate` a list.
                return self._as(list, column, run, depth)
            refuse_unknown_tensors(first, plan)
            return run.gather(column)

        return texts if issubclass(cls, TEXT) else step

    def fields(self, plan: Plan, lanes: Lanes) -> Step:
        if issubclass(plan.cls, Rows):  # The rows of a sample are not those of the batch.
            return lambda first, column, run, depth: self._as(list, column, run, depth)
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


_PLAIN = _Collate.of(None)


def _would_be_misread(items: list[Any]) -> bool:
    """Whether a plain list could be taken for fields: at any size, or once a gap is filled."""
    if any(item is None or (type(item) in (list, tuple, dict) and not item) for item in items):
        return True
    return may_pass_for_fields(items)


def _arrays_as_tensors(sample: object) -> object:
    numpy = sys.modules.get("numpy")
    if numpy is None:
        return sample
    return apply(lambda x: from_array(x) if is_numeric_array(x) else x, sample, on=numpy.ndarray)


def _computes_its_items(obj: object, plan: Plan) -> bool:
    """Such a mapping, a row of a table for one, has only attributes for children."""
    if not isinstance(obj, Mapping) or isinstance(obj, dict) or not obj:
        return False
    return all(type(key) is Attr for key in plan.form.open(obj)[0])


def _torchs_function_for(cls: type) -> Callable[..., Any] | None:
    """What a user has added to `default_collate_fn_map` for a class."""
    for base in (cls, *COLLATE_FUNCTIONS):
        function = COLLATE_FUNCTIONS.get(base)
        is_added = not str(getattr(function, "__module__", "")).startswith("torch.utils.")
        if function is not None and is_added and issubclass(cls, base):
            return function
    return None
