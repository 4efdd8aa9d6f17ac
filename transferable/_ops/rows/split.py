"""`split` and `uncollate`."""

import operator
import reprlib
from collections import deque
from collections.abc import Sequence
from itertools import accumulate, pairwise, repeat
from operator import setitem
from typing import Any, TypeVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._core.depth import Depth
from transferable._core.errors import StructureError
from transferable._core.form import Children
from transferable._core.keep import KeepRules
from transferable._core.plan import Plan
from transferable._core.rules import Rules
from transferable._core.storage import Keys
from transferable._engine.entry import entry_point
from transferable._engine.map_loops import folding
from transferable._engine.walk import Lanes, Step
from transferable._ops.rows.counts import counts_in
from transferable._ops.rows.doubts import is_per_sample, question_counted, questioning_attributes
from transferable._ops.rows.items import refuse_unknown_tensors, sure_items_of, with_items
from transferable._ops.rows.layouts import is_unusual, split_rows, unbind_rows
from transferable._ops.rows.own import OwnCall, checked_batch, checked_parts, enclosing
from transferable._ops.rows.roles import RowWalk, wrong_count
from transferable._ops.rows.runs import QUIET, Doubts, Run, warning_of_doubts
from transferable._ops.rows.size import measure, size_of

T = TypeVar("T")


@entry_point
def split(
    batch: T, sizes: int | Sequence[int] | Tensor, *, keep: KeepRules | None = None
) -> list[T]:
    """Cut a batch into smaller ones. `sizes` is an int or a list of ints, as for ``torch.split``.

    Tensors become views. Lists of plain values that have one item per sample are sliced with
    them, and other plain values and 0-dim tensors are repeated.
    """
    size, rules = measure(batch, keep)
    walk, listed = Split.of(None, rules), _sizes_for(size, sizes)
    return warning_of_doubts(lambda doubts: list(walk.walk(batch, Cuts(listed, doubts))))


@entry_point
def uncollate(batch: Any, *, keep: KeepRules | None = None) -> list[Any]:
    """The samples of a batch, each without the leading dimension. It undoes :func:`collate`."""
    size, rules = measure(batch, keep)
    walk = Uncollate.of(None, rules)
    return warning_of_doubts(lambda doubts: list(walk.walk(batch, Cuts([1] * size, doubts))))


def derived_split(obj: object, sizes: Sequence[int]) -> list[Any]:
    call = enclosing(obj, Split)
    cuts = Cuts(list(sizes), call.run.doubts if call.run else QUIET)
    return list(Split.of(None, call.rules).derived_step(type(obj))(obj, cuts, 0))


def derived_uncollate(obj: object) -> list[Any]:
    call = enclosing(obj, Uncollate)
    cuts = call.run or Cuts([1] * size_of(obj, call.rules))
    walk = Uncollate.of(None, call.rules)
    return list(walk.cached(Uncollate.without_own_uncollate, type(obj))(obj, cuts, 0))


def _sizes_for(total: int, sizes: Any) -> list[int]:
    if getattr(sizes, "ndim", 0) == 1:
        sizes = sizes.tolist()
    try:
        listed = list(map(operator.index, sizes if isinstance(sizes, Sequence) else [sizes]))
    except TypeError:
        raise TypeError(
            "sizes, the second argument of split, must be an int or a list of ints, but got "
            f"{reprlib.repr(sizes)}."
        ) from None
    if isinstance(sizes, Sequence):
        if sum(listed) != total or min(listed, default=0) < 0:
            raise StructureError(
                f"the sizes {listed} must not be negative and must add up to the batch size, "
                f"{total}."
            )
        return listed
    step = listed[0]
    if step < 1:
        raise StructureError(f"the size of each part must be at least 1, not {step}.")
    return [min(step, total - start) for start in range(0, total, step)] or [0]


class Cuts(Run):
    def __init__(self, sizes: list[int], doubts: Doubts = QUIET) -> None:
        self.doubts = doubts
        self.sizes = sizes
        self.total = sum(sizes)

    def slices_of(self, items: Sequence[Any]) -> list[Sequence[Any]]:
        return [items[start:stop] for start, stop in pairwise([0, *accumulate(self.sizes)])]


class Split(RowWalk[None]):
    """Each step returns a sequence, with one result for each part."""

    operations: tuple[str, ...] = ("split",)

    def untouched(self) -> Step:
        return lambda obj, cuts, depth: [obj] * len(cuts.sizes)

    def by_own_operation(self, plan: Plan) -> Step:
        return lambda obj, cuts, depth: self.own_parts(plan, OwnCall(obj, self, cuts))

    @staticmethod
    def own_parts(plan: Plan, call: OwnCall) -> list[Any]:
        sizes = list(call.run.sizes)
        parts = checked_parts("split", call.obj, call(plan.operations["split"], sizes), len(sizes))
        return [checked_batch("split", call.obj, part) for part in parts]

    def tensor(self, plan: Plan) -> Step:
        dim, cut = self.rules.dim, self._cut

        def step(tensor: Tensor, cuts: Cuts, depth: Depth) -> Sequence[Tensor]:
            if not tensor.ndim:
                return [tensor] * len(cuts.sizes)
            if tensor.size(dim) != cuts.total:
                raise wrong_count(tensor.size(dim), cuts.total)
            return cut(tensor, cuts.sizes, dim)

        return questioning_attributes(plan, step)

    def _cut(self, tensor: Tensor, sizes: list[int], dim: int) -> Sequence[Tensor]:
        return (
            split_rows(tensor, sizes, dim)
            if is_unusual(tensor)
            else tensor.split_with_sizes(sizes, dim)
        )

    def items(self, plan: Plan) -> Step:
        def step(obj: object, cuts: Cuts, depth: Depth) -> list[object]:
            shares = cuts.slices_of(sure_items_of(obj, self.rules.dim, cuts.total))
            return [with_items(obj, share, self.rules.dim) for share in shares]

        return step

    def plain(self, plan: Plan) -> Step:
        return lambda obj, cuts, depth: [refuse_unknown_tensors(obj, plan)] * len(cuts.sizes)

    def counted(self, plan: Plan, name: str, rules: Rules) -> Step:
        inner = Split.of(None, rules).step(plan.cls)

        def step(obj: object, cuts: Cuts, depth: Depth) -> object:
            counts = counts_in(cuts.parent, name)
            question_counted(obj, counts, rules, cuts)
            sizes = list(map(sum, cuts.slices_of(counts)))
            return inner(obj, Cuts(sizes, cuts.doubts), depth)

        return step

    def fields(self, plan: Plan, lanes: Lanes) -> Step:
        loop = folding(plan, lanes, lambda columns, frame: (columns, frame))
        close = None if type(plan.storage) is Keys else plan.form.close

        def step(obj: object, cuts: Cuts, depth: Depth) -> list[object]:
            columns, frame = loop(obj, cuts, depth)
            parts: list[Any] = _transposed(columns, len(cuts.sizes))
            if close is not None:
                parts = [close(children, frame) for children in parts]
            for name in plan.form.row_state:
                if items := vars(obj).get(name):
                    for part, share in zip(parts, cuts.slices_of(items), strict=True):
                        vars(part)[name] = share if len(items) == cuts.total else None
            return parts

        return step

    def has_rows(self, obj: object, *context: Any) -> bool:
        return is_per_sample(obj, context[0].total, self.rules, context[0])


def _transposed(columns: Children, count: int) -> list[Children]:
    if is_dynamo_compiling():
        return [{key: column[index] for key, column in columns.items()} for index in range(count)]
    parts = list(map(dict.copy, repeat(dict.fromkeys(columns), count)))
    for key, column in columns.items():
        deque(map(setitem, parts, repeat(key), column), maxlen=0)  # A loop, run in C.
    return parts


class Uncollate(Split):
    operations = ("uncollate", "split")

    def by_own_operation(self, plan: Plan) -> Step:
        if "uncollate" not in plan.operations:
            return self.without_own_uncollate(plan)

        def step(obj: object, cuts: Cuts, depth: Depth) -> list[object]:
            samples = OwnCall(obj, self, cuts)(plan.operations["uncollate"])
            return checked_parts("uncollate", obj, samples, cuts.total)

        return step

    def without_own_uncollate(self, plan: Plan) -> Step:
        """The samples of a type with its own `split` are batches of one."""

        def step(obj: object, cuts: Cuts, depth: Depth) -> list[object]:
            call = OwnCall(obj, self, cuts)
            parts = self.own_parts(plan, call)
            if not call.was_derived:
                return parts
            derived = self.under(call.rules).derived_step(plan.cls)
            return [derived(part, Cuts([1]), depth)[0] for part in parts]

        return step if "split" in plan.operations else self.derive(plan)

    def _cut(self, tensor: Tensor, sizes: list[int], dim: int) -> Sequence[Tensor]:
        return unbind_rows(tensor, dim) if is_unusual(tensor) else tensor.unbind(dim)

    def items(self, plan: Plan) -> Step:
        return lambda obj, cuts, depth: list(sure_items_of(obj, self.rules.dim, cuts.total))
