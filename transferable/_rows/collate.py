"""`collate`. Samples have no rows yet, so it has no table, and runs on the loops of a zip."""

import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial, reduce
from math import prod
from operator import countOf
from typing import Any, TypeAlias

import torch
from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function
from torch.utils.data import get_worker_info

from transferable._arrays import array_classes, is_data, is_numpy
from transferable._dispatch.cache import plan_of
from transferable._dispatch.derive import check_rebuilt
from transferable._dispatch.form import MAPPING, SEQUENCE, Children
from transferable._dispatch.plan import Plan
from transferable._messages.errors import StructureError
from transferable._messages.formatting import instance_of
from transferable._private_torch import COLLATE_FUNCTIONS, shared_empty
from transferable._rows.columns.column import Top
from transferable._rows.columns.counted import counts_in, join, join_counted, within_counts
from transferable._rows.columns.dense import check_classes, with_attributes
from transferable._rows.columns.items import checked_items, joined_notes, stacked_rows
from transferable._rows.columns.own import Call, enclosing, evened_out, is_batch_of_one
from transferable._rows.columns.whole import agreed, refuse_hidden_tensors
from transferable._rows.joining.numbers import (
    as_tensor,
    from_numbers,
    int_tensors,
    is_number,
    is_numeric_array,
    number_classes,
    stack_like_arrays,
)
from transferable._rows.joining.padding import Padder, check_shapes
from transferable._rows.reader import Reader, RowWalk
from transferable._rows.rule import (
    Reading,
    as_read,
    computes_its_items,
    is_one_value,
    items_of,
    marked,
)
from transferable._rules.arguments import Padding, rules_for
from transferable._rules.keep import (
    AS_IS,
    DECLARED,
    LIST,
    PAD_IS_GIVEN,
    PADDED,
    PRIVATE,
    ROW_STATE,
    WHOLE,
    KeepRules,
)
from transferable._rules.rules import NO_RULES
from transferable._tree.apply import apply, leaves
from transferable._tree.equality import check_frames
from transferable._types.rows import Rows
from transferable._walk.depth import Depth
from transferable._walk.keys import check_keys
from transferable._walk.pairing import columns, different_kinds
from transferable._walk.walk import Step, entry_point, leave
from transferable._walk.zip_loops import zipping

# What the samples have in one place.
Values: TypeAlias = Sequence[Any]

# These are leaves, and lists of numbers all the same.
_LISTS_OF_NUMBERS = (Size, range, array.array)
_STOCK_FUNCTIONS = sum(
    getattr(each, "__module__", "").startswith("torch.") for each in COLLATE_FUNCTIONS.values()
)
# Each shared tensor is a file. In a batch of many, that pays only for large ones, and `pack` is
# about to copy the small ones anyway.
_LARGE = 1 << 18
_MANY = 32


@entry_point
def collate(
    samples: Iterable[Any], *, pad: Padding | None = None, keep: KeepRules | None = None
) -> Any:
    """Stack samples into a batch of the first one's classes. Use it as a ``collate_fn``.

    Numbers, lists of numbers and arrays become tensors. Strings and other plain values are
    gathered into lists. A field that is ``None`` in every sample stays ``None``. A list that would
    be misread later comes back as :class:`Rows` or :class:`Fields`.

    Args:
        samples: One or more samples of the same structure.
        pad: What to fill ragged tensors with: a number or a :class:`Pad`, by key as for `keep`, or
            bare for the fields that have no annotation.
        keep: Rules, as for :func:`transfer`.
    """
    values = samples if type(samples) is list and samples else listed(samples, "collate", "samples")
    first, walk = values[0], _PLAIN
    if keep is not None or pad is not None or is_dynamo_compiling():
        walk = _Collate.of(None, check_keys(first, rules_for(keep, pad), values))
    return walk.walk(first, values, _Gathering(first))


def derived_collate(obj: object, others: Sequence[Any]) -> Any:
    operations, run = plan_of(type(obj)).operations, _Gathering(obj)
    call = enclosing(obj) or Call(obj, operations, NO_RULES, Top())
    walk, run.memo = _Collate.of(None, call.rules), call.top.shared
    if _collates_by_concat(operations):
        return walk.batches_of_one([obj, *others], run, call.top.depth)
    return walk.derived_step(type(obj))(obj, [obj, *others], run, call.top.depth)


def listed(objs: Iterable[Any], function: str, noun: str) -> Sequence[Any]:
    if type(objs) is not list:
        if isinstance(objs, Mapping | Tensor | str):
            raise TypeError(f"{function} takes a list of {noun}, not {instance_of(type(objs))}.")
        objs = list(objs)
    if not objs:
        raise StructureError(
            f"{function} got an empty list, which has no structure to follow. Give it one or more "
            f"{noun}, or skip this batch."
        )
    return objs


class _Gathering:
    """What one call carries."""

    # The nearest containers that have a field which is counted by a sibling.
    parents: Values = ()

    def __init__(self, sample: object) -> None:
        self.memo: dict[Any, Any] = {}
        self.is_in_worker = get_worker_info() is not None
        self._sample = sample

    @cached_property
    def _has_few_fields(self) -> bool:
        return len(leaves(self._sample, on=(Tensor, *array_classes()))) <= _MANY

    def shares(self, byte_count: int) -> bool:
        return self.is_in_worker and (byte_count >= _LARGE or self._has_few_fields)

    def allocate(self, tensors: Values, shape: Sequence[int]) -> Tensor | None:
        first = tensors[0]
        if not self.shares(prod(shape) * first.itemsize) or first.is_quantized:
            return None
        is_plain = all(
            type(each) is Tensor and each.dtype is first.dtype and not each.requires_grad
            for each in tensors
        )
        is_dense = first.is_cpu and first.layout is torch.strided
        return shared_empty(shape, first.dtype) if is_plain and is_dense else None

    def top(self, depth: Depth) -> Top:
        top = Top(depth)
        top.shared = self.memo
        return top


class _Collate(RowWalk):
    """A step is `(first, values, run, depth)`."""

    def choose(self, plan: Plan) -> Step:
        rules = self.rules
        if rules.flags & (AS_IS | WHOLE):
            return leave if rules.flags & AS_IS else lambda first, values, *_: agreed(values)
        if rules.flags & ROW_STATE:  # Its container joins it, which knows how the rest is padded.
            return leave
        if rules.axis is not None and rules.axis.counts:
            return partial(self._counted, rules.axis.counts)
        if rules.flags & LIST:
            return self._listed
        is_own = _collates_by_concat(plan.operations)
        step = self._own(plan) if is_own or "collate" in plan.operations else self.derive(plan)

        def general(first: object, values: Values, run: _Gathering, depth: Depth) -> object:
            if self.is_mere_state(first):
                return first if rules.flags & PRIVATE else agreed(values)
            if len(COLLATE_FUNCTIONS) > _STOCK_FUNCTIONS and (function := _torchs_for(plan)):
                return function(list(values), collate_fn_map=COLLATE_FUNCTIONS)
            return step(first, values, run, depth)

        is_usual = plan.cls in (Tensor, dict, list, tuple, str, int, float)
        return step if is_usual and not rules.flags & ~(PADDED | PAD_IS_GIVEN) else general

    def derive(self, plan: Plan) -> Step:
        if plan.is_tensor:
            is_usual = plan.cls is Tensor and not (self.rules.dim or self.rules.fill)
            return self._like_tensors if is_usual else self._stacked
        if not plan.is_leaf:
            return self._container(plan)
        if is_number(plan.cls):
            return self._numbers
        if issubclass(plan.cls, _LISTS_OF_NUMBERS):
            return lambda first, values, *rest: self._one_value(first, [*map(list, values)], *rest)
        return self._arrays if is_numpy(plan.cls, "ndarray") else self._plain

    def _like_tensors(self, first: Tensor, values: Any, run: _Gathering, depth: Depth) -> object:
        if not run.is_in_worker and not has_torch_function(values):
            try:
                return torch.stack(values)
            except (RuntimeError, TypeError):
                pass  # The general way deals with it, or explains it.
        return self._stacked(first, values, run, depth)

    def _stacked(self, first: object, values: Any, run: _Gathering, depth: Depth) -> object:
        rules, tensors = self.rules, values
        if countOf(map(type, values), Tensor) < len(values):
            tensors = _in_one_dtype([as_tensor(value, like=first) for value in values])
            check_classes(tensors)
        try:
            stacked = self._stack(tensors, run)
        except (RuntimeError, IndexError):
            # Looking for the reason only after a failure keeps good batches fast.
            if not tensors[0].is_nested:
                check_shapes(tensors, None, rules)
            if tensors[0].layout not in (torch.strided, torch.sparse_coo, torch.jagged):
                raise StructureError(
                    f"torch cannot stack tensors of {tensors[0].layout}. Call .to_sparse_coo() on "
                    "them, or mark the field Keep.LIST."
                ) from None
            raise
        return stacked if type(stacked) is Tensor else with_attributes(stacked, tensors)

    def _stack(self, tensors: Any, run: _Gathering) -> Tensor:
        rules = self.rules
        if rules.fill is not None:
            padder = Padder(tensors, rules.fill, rules, None, run.memo)
            if padder.is_needed:
                return padder.stack(rules.dim, run.allocate)
            tensors = padder.tensors
        if not run.is_in_worker or rules.dim or tensors[0].is_nested:
            return torch.stack(tensors, rules.dim)
        return torch.stack(tensors, out=run.allocate(tensors, (len(tensors), *tensors[0].shape)))

    def _numbers(self, first: object, values: Values, run: _Gathering, depth: Depth) -> object:
        classes = set(map(type, values))
        if len(classes) == 1 or all(map(is_number, classes)):
            return from_numbers(values, classes)
        return self._stacked(first, values, run, depth)

    def _arrays(self, first: Any, values: Values, run: _Gathering, depth: Depth) -> object:
        if not is_numeric_array(first):
            return self._plain(first, values, run, depth)
        is_shared = run.shares(first.nbytes * len(values))
        is_plain = not (is_shared or self.rules.dim or self.rules.fill)
        stacked = stack_like_arrays(values) if is_plain else None
        return self._stacked(first, values, run, depth) if stacked is None else stacked

    def _plain(self, first: object, values: Values, run: _Gathering, depth: Depth) -> object:
        if countOf(map(type, values), str) == len(values):
            return list(values)
        for value in {type(value): value for value in values}.values():
            plan = plan_of(type(refuse_hidden_tensors(value, self.rules)))
            is_stacked = plan.is_tensor or is_number(plan.cls) or is_numeric_array(value)
            if (is_stacked or not plan.is_leaf) and any(each is None for each in values):
                raise different_kinds(plan.cls, None)
        return None if all(value is None for value in values) else self._gathered(values, depth)

    def _listed(self, first: object, values: Values, run: _Gathering, depth: Depth) -> object:
        # A gap says nothing of what other batches have there.
        has_gaps = any(x is None or (type(x) in (list, tuple, dict) and not x) for x in values)
        is_declared = self.rules.flags & DECLARED
        return Rows(values) if has_gaps and not is_declared else self._gathered(values, depth)

    def _gathered(self, values: Values, depth: Depth) -> object:
        return marked(list(values), Reading.ITEMS, self.rules, is_outermost=depth == 0)

    def _one_value(self, first: object, lists: Values, run: _Gathering, depth: Depth) -> object:
        """For lists that hold no tensor or array."""
        found = list(map(number_classes, lists))
        if None in found or not (any(map(len, lists)) or self.rules.flags & PADDED):
            return self._gathered(lists, depth)
        classes = set[type]().union(*filter(None, found))
        if not classes and self.rules.fill and self.rules.fill.value.real % 1:
            classes = {float}
        tensors = [from_numbers(each, classes) for each in lists]
        is_narrow = {x.dtype for x in tensors} & {torch.int8, torch.uint8, torch.int16, torch.int32}
        return self._stacked(
            first, [x.long() for x in tensors] if is_narrow else tensors, run, depth
        )

    def _container(self, plan: Plan) -> Step:
        lanes = self.lanes(plan)
        pair = _columns_of_lists if plan.kind == SEQUENCE else partial(columns, by_attribute=True)
        loop = zipping(plan, lanes, pair)
        if plan.has_unknown_frame:
            loop = partial(_with_like_frames, plan, loop)

        def with_siblings(first: object, values: Values, run: _Gathering, depth: Depth) -> object:
            outer, run.parents = run.parents, values
            batch: object = loop(first, values, run, depth)
            run.parents = outer
            for name in plan.form.row_state:
                if name in vars(first):
                    siblings = [self.rules.below(plan, key) for key in plan.form.open(first)[0]]
                    vars(batch)[name] = joined_notes([vars(x).get(name) for x in values], siblings)
            return batch

        axes = [walk.rules.axis for walk in lanes.routes.values()]
        has_counts = any(axis is not None and axis.counts for axis in axes)
        fields = with_siblings if has_counts or plan.form.row_state else loop

        def mapping(first: Any, values: Values, run: _Gathering, depth: Depth) -> object:
            if not computes_its_items(first, plan):
                return fields(first, values, run, depth)
            dicts = list(map(as_read, values))
            return self.step(dict)(dicts[0], dicts, run, depth)

        is_rows = issubclass(plan.cls, Rows)

        def sequence(first: Any, values: Values, run: _Gathering, depth: Depth) -> object:
            if is_rows:  # Its own rows become a second dimension.
                lists = [checked_items(value, like=first) for value in values]
                return stacked_rows(lists, max(self.rules.dim, 0))
            if not (plan.cls in (list, tuple) and first and type(first[0]) is Tensor):
                if plan.cls is list and (tokens := int_tensors(values)) is not None:
                    return self._stacked(first, tokens, run, depth)
                if is_one_value(values, is_outermost=depth == 0):
                    return self._lists(plan, values, run, depth)
            is_mixed = countOf(map(type, values), plan.cls) < len(values)
            if is_mixed and any(map(is_data, values)):
                return self._stacked(first, values, run, depth)
            batch = fields(first, values, run, depth)
            return marked(batch, Reading.FIELDS, self.rules, is_outermost=depth == 0)

        if plan.kind == SEQUENCE:
            return sequence
        return mapping if plan.kind == MAPPING and plan.cls is not dict else fields

    def _lists(self, plan: Plan, values: Values, run: _Gathering, depth: Depth) -> object:
        if countOf(map(type, values), list) == len(values):
            return self._one_value(values[0], values, run, depth)
        lists = list(map(items_of, values))
        if None in lists or plan.cls.__dictoffset__:  # A tensor would lose its attributes.
            return self._plain(values[0], values, run, depth)
        is_numbers = all(number_classes(each or ()) is not None for each in lists)
        return self._one_value(values[0], lists if is_numbers else values, run, depth)

    def _own(self, plan: Plan) -> Step:
        def step(first: object, values: Values, run: _Gathering, depth: Depth) -> object:
            if any(value is None for value in values):
                raise different_kinds(plan.cls, None)
            if "collate" not in plan.operations:
                return self.batches_of_one(values, run, depth)
            first, *others = evened_out(values, self.rules, None, run.memo)
            batch = Call(first, plan.operations, self.rules, run.top(depth)).run("collate", others)
            # A batch may well have a class of its own.
            return batch if isinstance(batch, Tensor) else check_rebuilt(first, batch)

        return step

    def batches_of_one(self, values: Values, run: _Gathering, depth: Depth) -> object:
        batch, sizes = join(values, Reader.of(None, self.rules).read, run.top(depth))
        if set(sizes or ()) - {1}:
            raise StructureError(
                f"a sample of {type(batch).__qualname__} is a batch of one, but these have "
                f"{sorted(set(sizes or ()))} rows. Use concat, or register a `collate` for it."
            )
        return batch

    def _counted(
        self, name: str, first: object, values: Values, run: _Gathering, depth: Depth
    ) -> Any:
        """Such a field is joined, and not stacked."""
        if all(value is None for value in values):
            return None
        siblings = [plan_of(type(parent)).form.open(parent)[0] for parent in run.parents]
        totals = [int(counts_in(each, name).sum()) for each in siblings or [{}]]
        if not self.rules.flags & LIST:
            values = list(map(_with_tensors, values))
        read = Reader.of(None, within_counts(self.rules)).read
        return join_counted(values, totals, read, run.top(depth + 1))


_PLAIN = _Collate.of(None)


def _collates_by_concat(operations: Mapping[str, object]) -> bool:
    return "concat" in operations and is_batch_of_one(operations)


def _with_like_frames(plan: Plan, loop: Step, first: object, values: Values, *rest: Any) -> object:
    check_frames(plan, first, values)
    return loop(first, values, *rest)


def _columns_of_lists(plan: Plan, children: Children, values: Values) -> Mapping[Any, Values]:
    try:
        return columns(plan, children, values, by_attribute=True)
    except StructureError:
        lengths = {len(items) for items in map(items_of, values) if items is not None}
        if len(lengths) < 2:
            raise
    raise StructureError(
        f"the lengths differ, from {min(lengths)} to {max(lengths)}. Its items are read as "
        "separate fields: to keep each sample's whole, mark it Keep.LIST."
    )


def _in_one_dtype(tensors: list[Tensor]) -> list[Tensor]:
    """torch cannot promote its wider unsigned dtypes, but they are arrays' and NumPy can."""
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) < 2 or not dtypes & {torch.uint16, torch.uint32}:
        return tensors
    widest = reduce(torch.promote_types, dtypes - {torch.uint16, torch.uint32}, torch.int64)
    return [tensor.to(widest) for tensor in tensors]


def _with_tensors(sample: object) -> object:
    """The arrays and the lists of numbers in it become tensors."""

    def convert(value: Any) -> object:
        is_numbers = number_classes(value) if type(value) is list else is_numeric_array(value)
        return as_tensor(value, like=value) if is_numbers else value

    return apply(convert, sample, on=(list, *array_classes()))


def _torchs_for(plan: Plan) -> Callable[..., Any] | None:
    """What a user has added to `default_collate_fn_map` for a class."""
    for base in () if "collate" in plan.operations else (plan.cls, *COLLATE_FUNCTIONS):
        function = COLLATE_FUNCTIONS.get(base)
        is_added = not str(getattr(function, "__module__", "")).startswith("torch.")
        if function is not None and is_added and issubclass(plan.cls, base):
            return function
    return None
