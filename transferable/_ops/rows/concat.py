"""`concat`."""

import reprlib
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor

from transferable._core.depth import Depth
from transferable._core.errors import DepthError, StructureError, TransferableError
from transferable._core.keep import KeepRules
from transferable._core.plan import Plan
from transferable._core.rules import Rules
from transferable._core.trail import locate
from transferable._engine.entry import entry_point
from transferable._engine.walk import Step
from transferable._ops.arguments import Padding, rules_for
from transferable._ops.equality import same_value
from transferable._ops.rows.counts import read_counts
from transferable._ops.rows.doubts import question_join, question_length
from transferable._ops.rows.items import (
    chained,
    items_of,
    looks_collated,
    plain_items_of,
    refuse_unknown_tensors,
    sure_items_of,
)
from transferable._ops.rows.join import Column, Join, listed, require_all
from transferable._ops.rows.layouts import is_unusual, join_rows
from transferable._ops.rows.own import checked_batch, enclosing
from transferable._ops.rows.padding import Padder, padded_arrays
from transferable._ops.rows.runs import QUIET, Doubts, Run, warning_of_doubts
from transferable._ops.rows.size import check_counts, size_of, tally_of
from transferable._ops.typos import check_keys
from transferable._types.rows import Rows

T = TypeVar("T")


@entry_point
def concat(batches: Iterable[T], *, pad: Padding | None = None, keep: KeepRules | None = None) -> T:
    """Join batches along their leading dimension.

    Per-sample lists are chained, 0-dim tensors such as losses are stacked, and other plain
    values must be equal. So it undoes :func:`split`, except that a 0-dim tensor comes back once
    for each part. `pad` and `keep` are as for :func:`collate`.
    """
    column, rules = listed(batches, "concat", "batches"), rules_for(keep, pad)
    if keep is not None or pad is not None:
        check_keys(column[0], rules)
    walk = Concat.of(None, rules)
    joined: T = warning_of_doubts(lambda d: walk.walk(column[0], column, Batches(column, rules, d)))
    return joined


def derived_concat(obj: object, others: Sequence[Any]) -> Any:
    call, column = enclosing(obj, Concat), [obj, *others]
    is_same_join = call.run is not None and len(call.run.batches) == len(column)
    batches = call.run if is_same_join else Batches(column, call.rules)
    return Concat.of(None, call.rules).derived_step(type(obj))(obj, column, batches, 0)


class Batches(Run):
    known_sizes: list[int] | None = None
    _first_lengths: list[int | None] | None = None

    def __init__(self, batches: Column, rules: Rules, doubts: Doubts = QUIET) -> None:
        self.doubts = doubts
        self.batches = batches
        self.rules = rules

    def sizes(self) -> list[int]:
        """Only plain lists need these, so batches without any can have tensors of any length."""
        try:
            if self.known_sizes is None:
                self.known_sizes = _sizes_of(self.batches, self.rules)
            return self.known_sizes
        except DepthError:
            return []  # The join runs into it too, and then has the right path.
        except StructureError as error:
            locate(error)
            raise StructureError(
                f"whether this list has one item per sample depends on the batch size, but {error}"
            ) from None

    def first_lengths(self) -> list[int | None]:
        """The rows of each part of the first batch, which need not agree."""
        if self._first_lengths is None:
            self._first_lengths = []
            with suppress(TransferableError):  # The join reports it, if it matters.
                self._first_lengths = tally_of(self.batches[0], self.rules).sizes
        return self._first_lengths


def _sizes_of(batches: Column, rules: Rules) -> list[int]:
    tallies = [tally_of(batch, rules) for batch in batches]
    # A field that is 0-dim in some batch has one value for each batch so far, and no rows.
    if len({len(tally.sizes) for tally in tallies}) == 1:
        for place in {at for tally in tallies for at, n in enumerate(tally.sizes) if n is None}:
            for tally in tallies:
                tally.sizes[place] = None
    sizes = [tally.agreed() for tally in tallies]
    return [size_of(b, rules) if n is None else n for b, n in zip(batches, sizes, strict=True)]


class Concat(Join):
    operations = ("concat",)
    for_uneven_lists = "make it Rows if it has one item per sample"

    def checked(self, first: object, joined: object) -> object:
        return checked_batch("concat", first, joined)

    def joining(self) -> Callable[[Any, Batches], Tensor]:
        dim = self.rules.dim

        def join(tensors: Any, run: Batches) -> Tensor:
            # 0-dim tensors are stacked, also onto those that an earlier concat has stacked.
            if tensors[0].ndim < 2 and not all(map(Tensor.dim, tensors)):
                return torch.hstack(tensors)
            return join_rows(tensors, dim) if is_unusual(tensors[0]) else torch.cat(tensors, dim)

        return join

    def tensor(self, plan: Plan) -> Step:
        step = super().tensor(plan)
        if self.rules.fill is None:
            return step
        losses = self.under(self.rules._replace(fill=None)).tensor(plan)
        return lambda first, column, *rest: (
            losses if any(getattr(each, "ndim", 1) == 0 for each in column) else step
        )(first, column, *rest)

    def join_padded(self, padder: Padder, run: Batches) -> Tensor:
        return padder.cat(self.rules.dim)

    def items(self, plan: Plan) -> Step:
        def step(first: object, column: Column, run: Batches, depth: Depth) -> object:
            require_all(column, lambda obj: items_of(obj, dim) is not None)
            like = Rows() if type(first) is list and Rows in map(type, column) else first
            groups = [sure_items_of(obj, dim) for obj in column]
            return chained(like, self._evened_out(groups) if plan.is_leaf else groups, dim)

        dim = self.rules.dim
        return step

    def _evened_out(self, groups: Column) -> Column:
        arrays = list(map(sys.modules["numpy"].asanyarray, groups))
        shapes = {each.shape[1:] for each in arrays}
        if self.rules.fill is not None and len(set(map(len, shapes))) == 1:
            return padded_arrays(arrays, self.rules.fill, self.rules)
        if len(shapes) > 1:
            raise StructureError(
                f"the arrays are ragged: their rows have the shapes {sorted(shapes)}. Pass pad= to "
                "fill them out, or reshape them."
            )
        return arrays

    def counted(self, plan: Plan, name: str, rules: Rules) -> Step:
        return by_counts(name, rules)

    def plain(self, plan: Plan) -> Step:
        def step(first: object, column: Column, run: Batches, depth: Depth) -> object:
            require_all(column, lambda obj: (obj is None) == (first is None))
            refuse_unknown_tensors(first, plan)
            for other in column:
                if not same_value(first, other):
                    raise StructureError(
                        f"the values differ: {reprlib.repr(first)} against {reprlib.repr(other)}. "
                        "Hold them in a list with one item per sample, or mark the field "
                        "Keep.WHOLE to take the first."
                    )
            return first

        return step

    def has_rows(self, obj: object, *context: Any) -> bool:
        column, run, _ = context
        if Rows in map(type, column):
            return True
        groups = []
        for each in column:
            if (items := plain_items_of(each, self.rules.dim)) is None:
                break
            groups.append(items)
        else:
            is_in_step = any(map(len, groups)) and list(map(len, groups)) == run.sizes()
            if is_in_step and not all(map(looks_collated, groups, run.sizes())):
                return True
            if is_in_step:
                question_length(obj, run.sizes()[0], self.rules, run)
            return False
        question_join(column, self.rules, run, run.sizes, run.first_lengths)
        return False


def by_counts(name: str, rules: Rules) -> Step:
    """The step for a field with counts, which `collate` too joins and does not stack."""
    walk = Concat.of(None, rules)

    def step(first: object, column: Column, run: Run, depth: Depth) -> object:
        parents = run.parent[1] if run.parent else [None]
        rows = Batches(column, rules, run.doubts)
        rows.known_sizes = []
        for parent, each in zip(parents, column, strict=False):
            counts = read_counts(parent, name)
            check_counts(each, counts, name, rules)
            rows.known_sizes.append(sum(counts))
        return walk.step(type(first))(first, column, rows, depth)

    return step
