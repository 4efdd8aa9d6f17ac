"""What `collate` and `concat` share: walking many objects in step to make one."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from transferable._core.cache import plan_of
from transferable._core.depth import Depth
from transferable._core.errors import StructureError
from transferable._core.form import SEQUENCE, Children
from transferable._core.formatting import brief, instance_of
from transferable._core.keep import BOOKKEEPING, DECLARED, PAD_IS_GIVEN, PADDED
from transferable._core.paths import is_state, name_of
from transferable._core.plan import Plan
from transferable._core.rules import Rules
from transferable._engine.pairing import columns, different_kinds
from transferable._engine.walk import Lanes, Step, Walk
from transferable._engine.zip_loops import zip_folding, zipping
from transferable._ops.equality import same_value
from transferable._ops.rows.items import items_of
from transferable._ops.rows.own import OwnCall
from transferable._ops.rows.padding import Padder
from transferable._ops.rows.roles import RowWalk, public_attributes, row_count
from transferable._ops.rows.runs import Run

Column = Sequence[Any]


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


class Join(RowWalk[None]):
    """A step gets the first object, and as its companion the column of all of them."""

    obeys = RowWalk.obeys | DECLARED | BOOKKEEPING | PADDED | PAD_IS_GIVEN
    # What to do about lists of several lengths.
    for_uneven_lists: str

    def joining(self) -> Callable[[Any, Any], Tensor]:
        """`(tensors, run) -> tensor`, for tensors that need no padding."""
        raise NotImplementedError

    def join_padded(self, padder: Padder, run: Any) -> Tensor:
        raise NotImplementedError

    def checked(self, first: object, joined: object) -> object:
        """The result of a type's own operation."""
        raise NotImplementedError

    def row_dimension(self) -> int | None:
        return self.rules.dim if self.has_row_dimension else None

    def state(self) -> Step:
        def step(first: object, column: Column, run: Run, depth: Depth) -> object:
            if not all(same_value(first, other, loosely=True) for other in column):
                run.doubts.meet(
                    "this attribute is no declared field, so it was read as a constant and taken "
                    "from the first, but it differs. For one value per sample, declare it as a "
                    "field. For a constant, mark it Keep.WHOLE."
                )
            return first

        return self.untouched() if self.rules.flags & BOOKKEEPING else step

    def rules_below(self, plan: Plan, key: Hashable) -> Rules:
        rules, name = super().rules_below(plan, key), name_of(key)
        is_private = is_state(key) and (str(name).startswith("_") or name in plan.form.row_state)
        return rules._replace(flags=rules.flags | BOOKKEEPING) if is_private else rules

    def by_own_operation(self, plan: Plan) -> Step:
        operation = plan.operations[self.operations[0]]

        def step(first: object, column: Column, run: object, depth: Depth) -> object:
            require_all(column, lambda obj: obj is not None)
            if plan.form.pads_children:
                even = _EvenOut.of(self.row_dimension(), self.rules).step(plan.cls)
                column = even(first, column, None, depth)
            return self.checked(first, OwnCall(column[0], self, run)(operation, list(column[1:])))

        return step

    def tensor(self, plan: Plan) -> Step:
        rows, rules, join = self.row_dimension(), self.rules, self.joining()

        def step(first: Tensor, tensors: Sequence[Tensor], run: object, depth: Depth) -> Tensor:
            try:
                if rules.fill is None:
                    return join(tensors, run)
                padder = Padder(tensors, rules.fill, rules, rows)
                return (
                    self.join_padded(padder, run) if padder.is_needed else join(padder.tensors, run)
                )
            except StructureError:
                raise
            except (RuntimeError, TypeError, AttributeError, IndexError, ValueError):
                # Looking for the reason only after a failure keeps good batches fast.
                _explain(tensors, rows, rules)
                raise

        def subclass(first: Tensor, tensors: Sequence[Tensor], run: Run, depth: Depth) -> Tensor:
            joined = step(first, tensors, run, depth)
            notes = list(map(public_attributes, tensors))
            if not all(same_value(notes[0], each, loosely=True) for each in notes):
                run.doubts.meet(
                    f"this {plan.cls.__qualname__} was read as a plain tensor, but its attributes "
                    "differ between samples and could belong to them. Register its batching "
                    "operations, or mark the field Keep.LIST."
                )
            return joined

        return step if plan.cls is Tensor or not plan.is_tensor else subclass

    def fields(self, plan: Plan, lanes: Lanes) -> Step:
        pair = (
            partial(_columns_of_lists, self.for_uneven_lists) if plan.kind == SEQUENCE else columns
        )
        loop = zipping(plan, lanes, pair)

        def with_row_state(first: object, column: Column, run: object, depth: Depth) -> object:
            joined: object = loop(first, column, run, depth)
            for name in filter(vars(first).__contains__, plan.form.row_state):
                groups = [getattr(obj, name, None) or () for obj in column]
                holds = all(groups) and not self._pads_on_the_left(plan, first)
                vars(joined)[name] = [x for group in groups for x in group] if holds else None
            return joined

        return with_row_state if plan.form.row_state else loop

    def _pads_on_the_left(self, plan: Plan, obj: object) -> bool:
        """That shifts the positions which row state, such as a tokenizer's offsets, refers to."""
        fills = [self.rules_below(plan, key).fill for key in plan.form.open(obj)[0]]
        return any(fill is not None and fill.side == "left" for fill in fills)


def _columns_of_lists(
    advice: str, plan: Plan, children: Children, column: Column
) -> Mapping[Any, Column]:
    try:
        return columns(plan, children, column)
    except StructureError:
        lists = [items_of(obj) for obj in column if plan_of(type(obj)).kind == SEQUENCE]
        lengths = {len(items) for items in lists if items is not None}
        if len(lengths) < 2:
            raise
    raise StructureError(
        f"the lengths differ, from {min(lengths)} to {max(lengths)}. A list is read as "
        f"separate fields: {advice}, or mark it Keep.LIST."
    )


class _EvenOut(Walk[int | None]):
    """Each step returns its column with the tensors padded, ready for a type's own operation."""

    obeys = Join.obeys

    def untouched(self) -> Step:
        return lambda first, column, run, depth: column

    def derive(self, plan: Plan) -> Step:
        rows, rules = self.setting, self.rules

        def at_tensor(first: Tensor, tensors: Column, run: None, depth: Depth) -> Column:
            _explain(tensors, rows, rules)
            if rules.fill is None:
                return tensors
            padder = Padder(tensors, rules.fill, rules, rows)
            return padder.each() if padder.is_needed else padder.tensors

        if plan.is_leaf or plan.kind == SEQUENCE:  # A lazy stack may be ragged by design.
            return at_tensor if plan.is_tensor else self.untouched()
        loop = zip_folding(plan, self.lanes(plan), columns)

        def step(first: object, column: Column, run: None, depth: Depth) -> Column:
            evened = loop(first, column, run, depth)
            if rules.fill is None and not (rules.pad or plan.rules):
                return column
            frames = [plan.form.open(obj)[1] for obj in column]
            return [
                plan.form.close({key: each[index] for key, each in evened.items()}, frame)
                for index, frame in enumerate(frames)
            ]

        return step


def _sample_shape(tensor: Tensor, rows: int | None) -> tuple[int, ...]:
    """The shape, with a blank for the number of rows."""
    shape = list(tensor.shape)
    if rows is not None and shape:
        row_count(tensor, rows)  # It explains a dimension that is not there.
        shape[rows] = 0
    return tuple(shape)


def _explain(tensors: Sequence[Tensor], rows: int | None, rules: Rules) -> None:
    require_all(tensors, lambda obj: isinstance(obj, Tensor))
    if rules.fill is not None:  # An empty sample fits any other.
        tensors = [each for each in tensors if each.is_nested or each.numel()] or tensors
    first = tensors[0]
    if (
        rows is None
        and not first.is_nested
        and first.layout not in (torch.strided, torch.sparse_coo)
    ):
        raise StructureError(
            f"torch cannot stack tensors of {first.layout}. Call .to_sparse_coo() on them, or mark "
            "the field Keep.LIST."
        ) from None
    for other in tensors:
        if other.ndim != first.ndim:
            raise StructureError(
                f"{brief(first)} and {brief(other)} differ in their number of dimensions. "
                "Reshape them, or mark the field Keep.LIST."
            ) from None
    for other in () if first.is_nested or rules.fill is not None else tensors:
        if _sample_shape(other, rows) != _sample_shape(first, rows):
            add = "Add this field to pad=" if rules.pad else "Pass pad= for this field"
            raise StructureError(
                f"the tensors are ragged: {brief(first)} against {brief(other)}. {add}, or "
                "mark the field Keep.LIST to hold them in a list."
            ) from None


def require_all(objs: Sequence[Any], fits: Callable[[Any], bool]) -> None:
    for obj in objs:
        if not fits(obj):
            raise different_kinds(type(objs[0]), obj) from None
