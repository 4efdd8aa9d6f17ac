"""`split` and `uncollate`."""

import operator
from collections.abc import Sequence
from itertools import accumulate, pairwise, repeat
from typing import Any, TypeVar

from torch import Tensor

from transferable._core.depth import Depth
from transferable._core.errors import StructureError
from transferable._core.keep import KeepRules
from transferable._core.plan import Plan
from transferable._core.rules import rules_for
from transferable._engine.entry import entry_point
from transferable._engine.map_loops import folding
from transferable._engine.walk import Step
from transferable._ops.rows.items import items_of, refuse_unknown_tensors, with_items
from transferable._ops.rows.own import OwnCall, checked_batch, checked_parts, enclosing
from transferable._ops.rows.roles import RowWalk, rows_in
from transferable._ops.rows.size import size_of

T = TypeVar("T")


@entry_point
def split(batch: T, sizes: int | Sequence[int], *, keep: KeepRules | None = None) -> list[T]:
    """Cut a batch into smaller ones. `sizes` is an int or a list of ints, as for ``torch.split``.

    Tensors become views. Lists of plain values that have one item per sample are sliced with
    them, and other plain values and 0-dim tensors are repeated.
    """
    rules = rules_for(keep)
    return list(_Split.of(None, rules).walk(batch, _Cuts(_sizes_for(size_of(batch, rules), sizes))))


@entry_point
def uncollate(batch: Any, *, keep: KeepRules | None = None) -> list[Any]:
    """The samples of a batch, each without the leading dimension. It undoes :func:`collate`."""
    rules = rules_for(keep)
    return list(_Uncollate.of(None, rules).walk(batch, _Cuts([1] * size_of(batch, rules))))


def derived_split(obj: object, sizes: Sequence[int]) -> list[Any]:
    step = _Split.of(None, enclosing(obj, _Split).rules).derived_step(type(obj))
    return list(step(obj, _Cuts(list(sizes)), 0))


def derived_uncollate(obj: object) -> list[Any]:
    call = enclosing(obj, _Uncollate)
    cuts = call.run or _Cuts([1] * size_of(obj, call.rules))
    walk = _Uncollate.of(None, call.rules)
    return list(walk.cached(_Uncollate.without_own_uncollate, type(obj))(obj, cuts, 0))


def _sizes_for(total: int, sizes: Any) -> list[int]:
    if isinstance(sizes, Sequence):
        listed = [operator.index(size) for size in sizes]
        if sum(listed) != total or min(listed, default=0) < 0:
            raise StructureError(
                f"the sizes {listed} must not be negative and must add up to the batch size, "
                f"{total}."
            )
        return listed
    step = operator.index(sizes)
    if step < 1:
        raise StructureError(f"the size of each part must be at least 1, not {step}.")
    return [min(step, total - start) for start in range(0, total, step)] or [0]


class _Cuts:
    __slots__ = ("sizes", "total")

    def __init__(self, sizes: list[int]) -> None:
        self.sizes = sizes
        self.total = sum(sizes)

    def slices_of(self, items: Sequence[Any]) -> list[Sequence[Any]]:
        return [items[start:stop] for start, stop in pairwise([0, *accumulate(self.sizes)])]


class _Split(RowWalk[None]):
    """Each step returns a sequence, with one result for each part."""

    operations: tuple[str, ...] = ("split",)

    def untouched(self) -> Step:
        return lambda obj, cuts, depth: [obj] * len(cuts.sizes)

    def by_own_operation(self, plan: Plan) -> Step:
        return lambda obj, cuts, depth: self._own_parts(plan, OwnCall(obj, self, cuts))

    def _own_parts(self, plan: Plan, call: OwnCall) -> list[Any]:
        sizes = list(call.run.sizes)
        parts = checked_parts("split", call.obj, call(plan.operations["split"], sizes), len(sizes))
        return [checked_batch("split", call.obj, part) for part in parts]

    def tensor(self, plan: Plan) -> Step:
        def step(tensor: Tensor, cuts: _Cuts, depth: Depth) -> Sequence[Tensor]:
            if not tensor.ndim:
                return [tensor] * len(cuts.sizes)
            if tensor.size(0) != cuts.total:
                raise StructureError(
                    f"this tensor has {tensor.size(0)} rows in a batch of {cuts.total}. Register a "
                    "`split` operation for the type that holds it, or mark it Keep.WHOLE."
                )
            return self._cut(tensor, cuts)

        return step

    def _cut(self, tensor: Tensor, cuts: _Cuts) -> Sequence[Tensor]:
        return tensor.split(cuts.sizes)  # type: ignore[no-untyped-call,no-any-return]

    def items(self, plan: Plan) -> Step:
        return lambda obj, cuts, _: [with_items(obj, x) for x in cuts.slices_of(items_of(obj))]

    def plain(self, plan: Plan) -> Step:
        def step(obj: object, cuts: _Cuts, depth: Depth) -> list[object]:
            refuse_unknown_tensors(obj, plan)
            return [obj] * len(cuts.sizes)

        return step

    def fields(self, plan: Plan) -> Step:
        loop = folding(plan, self.lanes(plan), lambda columns, frame: (columns, frame))
        close = plan.form.close

        def step(obj: object, cuts: _Cuts, depth: Depth) -> list[object]:
            columns, frame = loop(obj, cuts, depth)
            rows = zip(*columns.values(), strict=True) if columns else [()] * len(cuts.sizes)
            parts = [close(each, frame) for each in map(dict, map(zip, repeat(columns), rows))]
            for name in plan.form.row_state:
                if items := vars(obj).get(name):
                    for part, share in zip(parts, cuts.slices_of(items), strict=True):
                        vars(part)[name] = share if len(items) == cuts.total else None
            return parts

        return step

    def has_rows(self, obj: object, *context: Any) -> bool:
        return rows_in(obj, context[0].total) is not None


class _Uncollate(_Split):
    operations = ("uncollate", "split")

    def by_own_operation(self, plan: Plan) -> Step:
        if "uncollate" not in plan.operations:
            return self.without_own_uncollate(plan)

        def step(obj: object, cuts: _Cuts, depth: Depth) -> list[object]:
            samples = OwnCall(obj, self, cuts)(plan.operations["uncollate"])
            return checked_parts("uncollate", obj, samples, cuts.total)

        return step

    def without_own_uncollate(self, plan: Plan) -> Step:
        """The samples of a type with its own `split` are batches of one."""

        def step(obj: object, cuts: _Cuts, depth: Depth) -> list[object]:
            call = OwnCall(obj, self, cuts)
            parts = self._own_parts(plan, call)
            if not call.was_derived:
                return parts
            derived = self.under(call.rules).derived_step(plan.cls)
            return [derived(part, _Cuts([1]), depth)[0] for part in parts]

        return step if "split" in plan.operations else self.derive(plan)

    def _cut(self, tensor: Tensor, cuts: _Cuts) -> Sequence[Tensor]:
        return tensor.unbind(0)

    def items(self, plan: Plan) -> Step:
        return lambda obj, cuts, depth: list(items_of(obj))  # type: ignore[arg-type]
