"""`collate`. Samples have no rows yet, so it needs no table, and walks the samples side by side."""

from __future__ import annotations

import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import countOf
from typing import Any, TypeAlias, overload

import torch
from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling

from transferable._dispatch.cache import plan_of
from transferable._dispatch.derive import check_rebuilt
from transferable._dispatch.form import MAPPING, SEQUENCE, Children
from transferable._dispatch.leaf_kind import LeafKind
from transferable._dispatch.plan import Plan
from transferable._messages.errors import StructureError
from transferable._messages.formatting import instance_of
from transferable._private_torch import COLLATE_FUNCTIONS
from transferable._rows.absent import allows_absence, with_absent_fields
from transferable._rows.columns.counted import (
    counting_fields,
    edges_by_sample,
    join_counted,
    within_counts,
)
from transferable._rows.columns.items import checked_items, stacked_rows
from transferable._rows.columns.own_calls import Call, enclosing, is_batch_of_one
from transferable._rows.columns.row_state import joined_row_state
from transferable._rows.columns.whole import agreed, carried_along, refuse_hidden_tensors
from transferable._rows.contents import as_read, is_computed_mapping, items_of
from transferable._rows.data import is_data, is_numeric, map_data
from transferable._rows.joining.children import evened_out
from transferable._rows.joining.numbers import as_tensor, from_numbers, int_tensors, number_classes
from transferable._rows.joining.pairing import paired_children
from transferable._rows.marks import is_one_value, marked
from transferable._rows.places import Top
from transferable._rows.reader import Reader
from transferable._rows.row_walk import RowWalk
from transferable._rows.rule import Reading
from transferable._rows.stacking import Stacking
from transferable._rows.table import join_batches
from transferable._rules.arguments import Padding, rules_for
from transferable._rules.keep import (
    AS_IS,
    LIST,
    LIST_BY_CLASS,
    PAD_FLAGS,
    PADDED,
    PRIVATE,
    ROW_STATE,
    WHOLE,
    KeepRules,
    Mark,
)
from transferable._rules.patterns import has_value
from transferable._rules.rules import NO_RULES, Rules
from transferable._signatures import Key, PlainDict, Record
from transferable._tree.equality import check_frames
from transferable._types.rows import Rows
from transferable._walk.depth import Depth
from transferable._walk.keys import check_keys
from transferable._walk.pairing import different_kinds
from transferable._walk.walk import Step, entry_point, leave
from transferable._walk.zip_loops import zipping

# What the samples have in one place, the first sample's value included.
Values: TypeAlias = Sequence[Any]

# Walks take these for leaves, but in a sample each is a list of numbers.
_LISTS_OF_NUMBERS = (Size, range, array.array)
# torch's own entries in `default_collate_fn_map`. If it has any others, a user has added them.
_STOCK_FUNCTIONS = [
    each
    for each in COLLATE_FUNCTIONS.values()
    if getattr(each, "__module__", "").startswith("torch.")
]
# As ordinary fields, these are never looked up in that map, which saves a check for each.
_COMMONEST = (Tensor, dict, list, tuple, str, int, float)
_NARROW_INTEGERS = {torch.int8, torch.uint8, torch.int16, torch.int32}


@overload
def collate(
    samples: Iterable[Record], *, pad: Padding | None = None, keep: KeepRules | None = None
) -> Record: ...
@overload
def collate(
    samples: Iterable[PlainDict[Key]], *, pad: Padding | None = None, keep: KeepRules | None = None
) -> dict[Key, Any]: ...
@overload
def collate(
    samples: Iterable[object], *, pad: Padding | None = None, keep: KeepRules | None = None
) -> Any: ...
@entry_point
def collate(
    samples: Iterable[Any], *, pad: Padding | None = None, keep: KeepRules | None = None
) -> Any:
    """Stack samples into one batch, which keeps their classes. Use it as a ``collate_fn``.

    Numbers, lists of numbers and arrays become tensors. Strings and other plain values are
    gathered into lists. A field that is ``None`` in every sample stays ``None``. A list that would
    be misread later comes back as :class:`Rows` or :class:`Fields`.

    A Hugging Face processor, or a tokenizer under ``return_tensors="pt"``, returns a batch of one
    even for a single input. Make that a sample with ``take(output, 0)`` in the dataset.

    Args:
        samples: One or more samples of the same structure.
        pad: What to fill tensors of unequal sizes with. See :class:`transferable.Pad`.
        keep: Rules for single fields. See :class:`transferable.Keep`.

    Example:
        >>> import torch, transferable as tr
        >>> first = {"ids": [5, 6], "label": 1, "name": "a"}
        >>> second = {"ids": [7], "label": 0, "name": "b"}
        >>> batch = tr.collate([first, second], pad=0)
        >>> batch["ids"].tolist(), batch["label"], batch["name"]
        ([[5, 6], [7, 0]], tensor([1, 0]), ['a', 'b'])
        >>> pairs = [(torch.rand(3), label) for label in range(8)]
        >>> x, labels = next(iter(torch.utils.data.DataLoader(pairs, 4, collate_fn=tr.collate)))
        >>> x.shape, labels
        (torch.Size([4, 3]), tensor([0, 1, 2, 3]))
    """
    values = samples if type(samples) is list and samples else listed(samples, "collate", "samples")
    walk = _PLAIN
    if keep is not None or pad is not None or is_dynamo_compiling():
        walk = _Collate.of(None, check_keys(values[0], rules_for(keep, pad), values))
        if allows_absence(walk.rules):
            values = with_absent_fields(values, walk.rules, _sample_of_padding)
    try:
        return walk.walk(values[0], values, Stacking(values[0]))
    except StructureError:
        _refuse_missing_sample(values)
        raise


def _refuse_missing_sample(samples: Values) -> None:
    at = next((at for at, sample in enumerate(samples) if sample is None), None)
    if at is not None:
        raise StructureError(
            f"sample {at} is None, as a dataset may return for one that it cannot read. Leave it "
            "out: collate([sample for sample in samples if sample is not None])."
        ) from None


def _sample_of_padding(present: Values, rules: Rules, number: int) -> object:
    """What a sample that lacks a field gets in its place, given the other samples' values."""
    first, reader = present[0], Reader.of(None, rules)
    batch = _Collate.of(None, rules).step(type(first))(first, present, Stacking(first), 1)
    (sample,) = reader.read(reader.read(batch, Top(1)).padding(1), Top(1)).unbind(1)
    # An empty tensor is padded to fit the others, and has no length to differ from its neighbours'.
    return map_data(lambda data: data[:0] if data.ndim else data, sample)


def derived_collate(obj: object, others: Sequence[Any]) -> Any:
    """What `ops.collate` does for a type that does not override it."""
    operations, run = plan_of(type(obj)).operations, Stacking(obj)
    call = enclosing(obj) or Call(obj, operations, NO_RULES, Top())
    walk, run.memo = _Collate.of(None, call.rules), call.top.shared
    if _collates_by_concat(operations):
        return walk.batches_of_one([obj, *others], run, call.top.depth)
    return walk.derived_step(type(obj))(obj, [obj, *others], run, call.top.depth)


def listed(objs: Iterable[Any], function: str, noun: str) -> Sequence[Any]:
    """The samples or batches that `function` was given, as a list of at least one."""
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


class _Collate(RowWalk):
    """Each step takes `(first, values, run, depth)`, and returns what the batch has there.

    `first` is the value whose class chose the step, and `run` is the call's `Stacking`.
    """

    def choose(self, plan: Plan) -> Step:
        """A rule comes first, then the type's own operations, and then its kind or structure."""
        rules = self.rules
        if rules.flags & AS_IS:
            return lambda first, values, *_: carried_along(values, rules)
        # Row state is a form's hidden list with an item for each row, such as a tokenizer's
        # offsets. Its container joins it, knowing how the fields beside it are padded.
        if rules.flags & ROW_STATE and not rules.flags & WHOLE:
            return leave
        if rules.flags & WHOLE:
            return lambda first, values, *_: agreed(values)
        if rules.axis is not None and rules.axis.counts:
            return partial(self._counted, rules.axis.counts)
        if rules.flags & LIST:
            return self._under_keep_list
        is_own = "collate" in plan.operations or _collates_by_concat(plan.operations)
        step = self._own(plan) if is_own else self.derive(plan)
        has_only_pads = not rules.flags & ~PAD_FLAGS
        return step if plan.cls in _COMMONEST and has_only_pads else self._unless_exempt(plan, step)

    def _unless_exempt(self, plan: Plan, step: Step) -> Step:
        """`step`, except for an attribute without rows, or a class that torch has been taught."""

        def checked(first: object, values: Values, run: Stacking, depth: Depth) -> object:
            if self.is_carried_along(first):
                is_private = self.rules.flags & PRIVATE
                return carried_along(values, self.rules) if is_private else agreed(values)
            is_stock = [*COLLATE_FUNCTIONS.values()] == _STOCK_FUNCTIONS
            if not is_stock and (function := _added_to_torch(plan)):
                return function(list(values), collate_fn_map=COLLATE_FUNCTIONS)
            return step(first, values, run, depth)

        return checked

    def derive(self, plan: Plan) -> Step:
        if plan.leaf_kind is not None:
            return self._by_kind(plan.leaf_kind)
        if not plan.is_leaf:
            return self._container(plan)
        if issubclass(plan.cls, _LISTS_OF_NUMBERS):
            return lambda first, values, *rest: self._from_lists(first, [*map(list, values)], *rest)
        return self._plain

    def _by_kind(self, kind: LeafKind) -> Step:
        """The step for a tensor, an array or a number."""
        rules = self.rules
        # A number has no dimension for a Pad to fill, or for an Axis to name.
        has_shortcut = not (kind.has_shape and (rules.dim or rules.fill))

        def step(first: Any, values: Values, run: Stacking, depth: Depth) -> object:
            if not kind.is_numeric(first):
                return self._plain(first, values, run, depth)
            if has_shortcut and not (run.is_in_worker and run.shares_stack_of(values, kind)):
                stacked = kind.stack_at_once(values)
                if stacked is not None:
                    return stacked
            return run.stack(values, rules)

        return step

    def _plain(self, first: object, values: Values, run: Stacking, depth: Depth) -> object:
        """Strings and other values that no tensor can hold become a list."""
        if countOf(map(type, values), str) == len(values):
            return list(values)
        for value in {type(value): value for value in values}.values():
            plan = plan_of(type(refuse_hidden_tensors(value, self.rules)))
            if (is_numeric(value) or not plan.is_leaf) and any(each is None for each in values):
                raise different_kinds(plan.cls, None)
        return None if all(value is None for value in values) else self._gathered(values, depth)

    def _under_keep_list(
        self, first: object, values: Values, run: Stacking, depth: Depth
    ) -> object:
        # A list with None or `[]` may be read as samples, where the same field of a fuller batch
        # would be refused. `Rows` gives both batches one class.
        has_gaps = any(x is None or (type(x) in (list, tuple, dict) and not x) for x in values)
        is_declared = self.rules.flags & LIST_BY_CLASS
        return Rows(values) if has_gaps and not is_declared else self._gathered(values, depth)

    def _gathered(self, values: Values, depth: Depth) -> object:
        return marked(list(values), Reading.ITEMS, self.rules, is_outermost=depth == 0)

    def _from_lists(self, first: object, lists: Values, run: Stacking, depth: Depth) -> object:
        """Lists that hold no data become one tensor if they are all numbers, and else a list."""
        found = list(map(number_classes, lists))
        if None in found or not (any(map(len, lists)) or self.rules.flags & PADDED):
            return self._gathered(lists, depth)
        classes = set[type]().union(*filter(None, found))
        if not classes and self.rules.fill and self.rules.fill.value.real % 1:
            classes = {float}  # The lists are all empty, and their padding has a fraction.
        tensors = [from_numbers(each, classes) for each in lists]
        if {tensor.dtype for tensor in tensors} & _NARROW_INTEGERS:  # They may be token ids.
            tensors = [tensor.long() for tensor in tensors]
        return run.stack(tensors, self.rules)

    def _container(self, plan: Plan) -> Step:
        fields = self._fields(plan)
        if issubclass(plan.cls, Rows):
            return self._rows
        if plan.kind == SEQUENCE:
            return partial(self._sequence, plan, fields)
        if plan.kind == MAPPING and plan.cls is not dict:
            return partial(self._mapping, plan, fields)
        return fields

    def _fields(self, plan: Plan) -> Step:
        """The step that collates each child of a container, and builds one around the results."""
        lanes = self.lanes(plan)
        pair = _columns_of_lists if plan.kind == SEQUENCE else partial(paired_children, "sample")
        loop = zipping(plan, lanes, pair)
        if plan.has_unknown_frame:
            loop = partial(_with_like_frames, plan, loop)
        may_count = (
            _is_counted(self.rules)
            or any(map(_is_counted, plan.rules.values()))
            or has_value(self.rules.keep, _is_counted)
        )
        needs_siblings = plan.form.row_state or (lanes.routes and may_count)
        return partial(self._with_siblings, plan, loop) if needs_siblings else loop

    def _with_siblings(
        self, plan: Plan, loop: Step, first: object, values: Values, run: Stacking, depth: Depth
    ) -> object:
        """For a container with a counted field or row state, which depend on the fields beside."""
        outer, run.parents = run.parents, (values, plan, self.rules)
        batch: object = loop(first, values, run, depth)
        run.parents = outer
        for name in plan.form.row_state:
            if name in vars(first):
                siblings = [self.rules.below(plan, key) for key in plan.form.open(first)[0]]
                vars(batch)[name] = joined_row_state([vars(x).get(name) for x in values], siblings)
        return batch

    def _mapping(
        self, plan: Plan, fields: Step, first: object, values: Values, run: Stacking, depth: Depth
    ) -> object:
        if not is_computed_mapping(first, plan):
            return fields(first, values, run, depth)
        dicts = list(map(as_read, values))
        return self.step(dict)(dicts[0], dicts, run, depth)

    def _rows(self, first: object, values: Values, run: Stacking, depth: Depth) -> object:
        """The items of a sample's `Rows` become a second batch dimension."""
        lists = [checked_items(value, like=first) for value in values]
        return stacked_rows(lists, max(self.rules.dim, 0))

    def _sequence(
        self, plan: Plan, fields: Step, first: Any, values: Values, run: Stacking, depth: Depth
    ) -> object:
        """A sample's sequence is one value, such as its tokens, or else it holds fields."""
        starts_with_tensor = plan.cls in (list, tuple) and first and type(first[0]) is Tensor
        if not starts_with_tensor:  # If it does, neither search below could succeed.
            if plan.cls is list and (tokens := int_tensors(values)) is not None:
                return run.stack(tokens, self.rules)
            if is_one_value(values, is_outermost=depth == 0):
                return self._from_sequences(plan, values, run, depth)
        if countOf(map(type, values), plan.cls) < len(values) and any(map(is_data, values)):
            return run.stack(values, self.rules)  # Some samples have a list, and others a tensor.
        batch = fields(first, values, run, depth)
        return marked(batch, Reading.FIELDS, self.rules, is_outermost=depth == 0)

    def _from_sequences(self, plan: Plan, values: Values, run: Stacking, depth: Depth) -> object:
        """`_from_lists`, for sequences of any class."""
        if countOf(map(type, values), list) == len(values):
            return self._from_lists(values[0], values, run, depth)
        lists = list(map(items_of, values))
        if None in lists or plan.cls.__dictoffset__:  # A tensor would lose its attributes.
            return self._plain(values[0], values, run, depth)
        is_numbers = all(number_classes(each or ()) is not None for each in lists)
        return self._from_lists(values[0], lists if is_numbers else values, run, depth)

    def _own(self, plan: Plan) -> Step:
        """The step for a type with its own `collate`, or whose samples its own `concat` joins."""

        def step(first: object, values: Values, run: Stacking, depth: Depth) -> object:
            if any(value is None for value in values):
                raise different_kinds(plan.cls, None)
            if "collate" not in plan.operations:
                return self.batches_of_one(values, run, depth)
            first, *others = evened_out(values, self.rules, None, run.memo)
            batch = Call(first, plan.operations, self.rules, run.top(depth)).run("collate", others)
            # The batch of a tensor subclass may be a plain tensor.
            return batch if isinstance(batch, Tensor) else check_rebuilt(first, batch)

        return step

    def batches_of_one(self, values: Values, run: Stacking, depth: Depth) -> object:
        batch, sizes = join_batches(values, Reader.of(None, self.rules).read, run.top(depth))
        if set(sizes or ()) - {1}:
            raise StructureError(
                f"a sample of {type(batch).__qualname__} is a batch of one, but these have "
                f"{sorted(set(sizes or ()))} rows. Use concat, or register a `collate` for it."
            )
        return batch

    def _counted(
        self, name: str, first: object, values: Values, run: Stacking, depth: Depth
    ) -> Any:
        """A field that the sibling `name` counts is joined end to end, and not stacked."""
        if all(value is None for value in values):
            return None
        parents, plan, rules = run.parents or ([{}], plan_of(dict), NO_RULES)
        names = counting_fields(name, plan, rules)
        siblings = [plan_of(type(parent)).form.open(parent)[0] for parent in parents]
        totals = [int(edges_by_sample(each, names, is_sample=True)[-1]) for each in siblings]
        if not self.rules.flags & LIST:
            values = list(map(_with_tensors, values))
        read = Reader.of(None, within_counts(self.rules)).read
        return join_counted(values, totals, read, run.top(depth + 1))


_PLAIN = _Collate.of(None)


def _collates_by_concat(operations: Mapping[str, object]) -> bool:
    return "concat" in operations and is_batch_of_one(operations)


def _is_counted(rules: Rules | Mark) -> bool:
    return rules.axis is not None and rules.axis.counts is not None


def _with_like_frames(plan: Plan, loop: Step, first: object, values: Values, *rest: Any) -> object:
    check_frames(plan, first, values)
    return loop(first, values, *rest)


def _columns_of_lists(plan: Plan, children: Children, values: Values) -> Mapping[Any, Values]:
    try:
        return paired_children("sample", plan, children, values)
    except StructureError:
        lengths = {len(items) for items in map(items_of, values) if items is not None}
        if len(lengths) < 2:
            raise
    raise StructureError(
        f"the lengths differ, from {min(lengths)} to {max(lengths)}. Its items are read as "
        "separate fields: to keep each sample's whole, mark it Keep.LIST."
    )


def _with_tensors(sample: object) -> object:
    """The sample with a tensor in place of each list of numbers and each array of them."""

    def convert(value: Any) -> object:
        is_numbers = number_classes(value) if type(value) is list else is_numeric(value)
        return as_tensor(value, like=value) if is_numbers else value

    return map_data(convert, sample, besides=list)


def _added_to_torch(plan: Plan) -> Callable[..., Any] | None:
    """The function that a user has added to `default_collate_fn_map` for a class."""
    for base in () if "collate" in plan.operations else (plan.cls, *COLLATE_FUNCTIONS):
        function = COLLATE_FUNCTIONS.get(base)
        is_added = not str(getattr(function, "__module__", "")).startswith("torch.")
        if function is not None and is_added and issubclass(plan.cls, base):
            return function
    return None
