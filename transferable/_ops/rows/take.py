"""`take`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeVar

from torch import Tensor, strided

from transferable._core.depth import Depth
from transferable._core.errors import StructureError
from transferable._core.keep import KeepRules
from transferable._core.plan import Plan
from transferable._core.rules import Rules
from transferable._engine.entry import entry_point
from transferable._engine.map_loops import rebuilding
from transferable._engine.walk import Lanes, Step
from transferable._ops.rows.concat import Concat
from transferable._ops.rows.counts import counts_in
from transferable._ops.rows.doubts import is_per_sample, question_counted, questioning_attributes
from transferable._ops.rows.index import Index, One, Picks, Span, picks_for
from transferable._ops.rows.items import refuse_unknown_tensors, sure_items_of, with_items
from transferable._ops.rows.layouts import is_unusual, select_rows, unbind_rows
from transferable._ops.rows.own import OwnCall, checked_batch, enclosing
from transferable._ops.rows.roles import RowWalk, wrong_count
from transferable._ops.rows.runs import Doubts, warning_of_doubts
from transferable._ops.rows.size import measure, size_of
from transferable._ops.rows.split import Cuts, Split, Uncollate

T = TypeVar("T")


@entry_point
def take(batch: T, index: Index, *, keep: KeepRules | None = None) -> T:
    """Select samples, with every per-sample value in step: shuffle, sort, filter or repeat them.

    Args:
        batch: Any nesting of supported types. It is not changed.
        index: A list, array or 1-D tensor of ints, or a boolean mask, gives tensors with memory
            of their own. A slice gives views. An int gives one sample, as :func:`uncollate` would.
        keep: Rules, as for :func:`transfer`.

    Raises:
        IndexError: An index on the host is out of range, or a mask has another length.
    """
    size, rules = measure(batch, keep)
    walk, picks = Take.of(None, rules), picks_for(index, size)

    def attempt(doubts: Doubts) -> T:
        picks.doubts = doubts
        taken: T = walk.walk(batch, picks)
        return taken

    return warning_of_doubts(attempt)


def derived_take(obj: object, indices: Index) -> Any:
    call = enclosing(obj, Take)
    picks = picks_for(indices, call.run.total if call.run else size_of(obj, call.rules))
    return Take.of(None, call.rules).cached(Take.without_own_take, type(obj))(obj, picks, 0)


class Take(RowWalk[None]):
    operations = ("take", "split")

    def tensor(self, plan: Plan) -> Step:
        dim = self.rules.dim

        def step(tensor: Tensor, picks: Picks, depth: Depth) -> Tensor:
            is_dense = not is_unusual(tensor)
            shape = tensor.shape if is_dense else (tensor.size(dim),)
            if not shape:
                return tensor
            if (rows := shape[dim if is_dense else 0]) != picks.total:
                raise wrong_count(rows, picks.total)
            if is_dense:
                return picks.of_tensor(tensor, dim)
            if type(picks) is One:
                return unbind_rows(tensor, dim)[picks.positions[0]]
            return select_rows(tensor, dim, picks.positions)

        def usual(tensor: Tensor, picks: Picks, depth: Depth) -> Tensor:
            if type(picks) is Picks and picks.is_on_host and tensor.is_cpu:
                try:
                    if tensor.shape[dim] == picks.total and tensor.layout is strided:
                        return tensor.index_select(dim, picks.indices)
                except (IndexError, RuntimeError):
                    pass  # The general way deals with it, or explains it.
            return step(tensor, picks, depth)

        return usual if plan.cls is Tensor else questioning_attributes(plan, step)

    def items(self, plan: Plan) -> Step:
        dim = self.rules.dim

        def step(obj: object, picks: Picks, depth: Depth) -> object:
            picked = picks.of_items(sure_items_of(obj, dim, picks.total))
            return picked if type(picks) is One else with_items(obj, picked, dim)

        return step

    def plain(self, plan: Plan) -> Step:
        return lambda obj, picks, depth: refuse_unknown_tensors(obj, plan)

    def fields(self, plan: Plan, lanes: Lanes) -> Step:
        loop = rebuilding(plan, lanes)

        def with_row_state(obj: object, picks: Picks, depth: Depth) -> object:
            taken: object = loop(obj, picks, depth)
            for name in plan.form.row_state:
                if items := vars(obj).get(name):
                    is_in_step = len(items) == picks.total
                    vars(taken)[name] = [items[i] for i in picks.positions] if is_in_step else None
            return taken

        return with_row_state if plan.form.row_state else loop

    def counted(self, plan: Plan, name: str, rules: Rules) -> Step:
        inner = self.under(rules).step(plan.cls)

        def step(obj: object, picks: Picks, depth: Depth) -> object:
            counts = counts_in(picks.parent, name)
            question_counted(obj, counts, rules, picks)
            rows = picks.within(counts)
            rows.doubts = picks.doubts
            return inner(obj, rows, depth)

        return step

    def has_rows(self, obj: object, *context: Any) -> bool:
        return is_per_sample(obj, context[0].total, self.rules, context[0])

    def by_own_operation(self, plan: Plan) -> Step:
        otherwise = self.without_own_take(plan)

        def step(obj: object, picks: Picks, depth: Depth) -> object:
            if "take" not in plan.operations or (_is_one_cut(picks) and "split" in plan.operations):
                return otherwise(obj, picks, depth)
            call = OwnCall(obj, self, picks)
            taken = checked_batch("take", obj, call(plan.operations["take"], picks.indices))
            return self._as_sample(taken, depth) if type(picks) is One else taken

        return step

    def without_own_take(self, plan: Plan) -> Step:
        """A type with its own `split` is cut around the rows, which its own `concat` then joins."""
        derived = self.derive(plan)

        def step(obj: object, picks: Picks, depth: Depth) -> object:
            rows, is_view = picks.positions, _is_one_cut(picks)
            spans = [(rows[0], rows[-1] + 1)] if is_view and rows else [(i, i + 1) for i in rows]
            edges = sorted({0, picks.total, *[edge for span in spans for edge in span]})
            sizes = [stop - start for start, stop in pairwise(edges)]
            call = OwnCall(obj, Split.of(None, self.rules), Cuts(sizes if rows else [0, *sizes]))
            parts = dict(zip(edges, Split.own_parts(plan, call), strict=False))
            if call.was_derived and "concat" not in plan.operations:
                return derived(obj, picks, depth)
            if is_view or not rows:
                part = parts[rows[0] if rows else 0]
                return self._as_sample(part, depth) if type(picks) is One else part
            joined, was_derived = self._joined(plan, [parts[row] for row in rows])
            return derived(obj, picks, depth) if call.was_derived and was_derived else joined

        return step if "split" in plan.operations else derived

    def _joined(self, plan: Plan, parts: Sequence[object]) -> tuple[object, bool]:
        if "concat" not in plan.operations:
            raise StructureError(
                f"{plan.cls.__qualname__} has its own `split`, so `take` needs its own `concat` or "
                "its own `take`. Register one of them."
            )
        call = OwnCall(parts[0], Concat.of(None, self.rules))
        joined = call(plan.operations["concat"], list(parts[1:]))
        return checked_batch("concat", parts[0], joined), call.was_derived

    def _as_sample(self, batch: object, depth: Depth) -> object:
        return Uncollate.of(None, self.rules).step(type(batch))(batch, Cuts([1]), depth)[0]


def _is_one_cut(picks: Picks) -> bool:
    """Whether the rows are one part of a split, which can be a view."""
    return isinstance(picks, Span) and picks.positions.step == 1
