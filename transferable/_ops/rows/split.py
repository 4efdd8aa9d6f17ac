"""`split` and `uncollate`."""

import operator
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeVar

from transferable._core.cache import holds_tensors, plan_of
from transferable._core.derive import check_rebuilt
from transferable._core.errors import StructureError
from transferable._core.keep import AS_IS, LIST, WHOLE, KeepRules
from transferable._core.plan import Plan
from transferable._core.trail import passed
from transferable._engine.entry import entry_point
from transferable._engine.scope import Scope, scope_for
from transferable._ops.rows import rows
from transferable._ops.rows.size import size_of

T = TypeVar("T")


@entry_point
def split(batch: T, sizes: int | Sequence[int], *, keep: KeepRules | None = None) -> list[T]:
    """Cut a batch into smaller ones. `sizes` is an int or a list of ints, as for ``torch.split``.

    Tensors become views. Lists of plain values that have one item per sample are sliced with
    them, and other plain values and 0-dim tensors are repeated.
    """
    scope = scope_for(keep)
    return Split(_sizes_for(size_of(batch, scope, by_lists=True), sizes)).parts(batch, scope)


@entry_point
def uncollate(batch: Any, *, keep: KeepRules | None = None) -> list[Any]:
    """The samples of a batch, each without the leading dimension. It undoes :func:`collate`."""
    scope = scope_for(keep)
    return _Uncollate([1] * size_of(batch, scope, by_lists=True)).parts(batch, scope)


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


class Split:
    """`size_of` has already walked the batch, so it is known to have an end."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = list(sizes)
        self.total = sum(sizes)
        self.bounds = list(pairwise([0, *accumulate(sizes)]))

    def tensor(self, tensor: Any) -> Sequence[Any]:
        return tensor.split(self.sizes)  # type: ignore[no-any-return]

    def rows(self, obj: Any) -> Sequence[Any]:
        return [rows.rows_between(obj, start, stop) for start, stop in self.bounds]

    def by_own_operation(self, obj: Any, plan: Plan) -> Sequence[Any]:
        parts = [check_rebuilt(obj, part) for part in plan.batching["split"](obj, self.sizes)]
        if len(parts) != len(self.sizes):
            raise StructureError(
                f"the `split` of {plan.cls.__qualname__} must return one part for each of the "
                f"{len(self.sizes)} sizes, but returned {len(parts)}."
            )
        return parts

    def parts(self, obj: Any, scope: Scope, *, by_own: bool = True) -> list[Any]:
        plan = plan_of(type(obj))
        if scope.flags & (WHOLE | AS_IS) or (scope.in_state and not holds_tensors(obj)):
            return [obj] * len(self.sizes)
        if scope.flags & LIST and rows.is_listed(obj, plan):
            return list(self.rows(obj))
        if by_own and "split" in plan.batching:
            return list(self.by_own_operation(obj, plan))
        if plan.is_tensor and obj.ndim:
            self._check_rows(obj)
            return list(self.tensor(obj))
        if self._has_rows(obj, plan):
            return list(self.rows(obj))
        if plan.is_leaf:
            if not plan.is_tensor:
                rows.refuse_unknown_tensors(obj, plan)
            return [obj] * len(self.sizes)
        return self._by_structure(obj, plan, scope)

    def _by_structure(self, obj: Any, plan: Plan, scope: Scope) -> list[Any]:
        columns = {}
        for key, child in plan.children(obj).items():
            try:
                columns[key] = self.parts(child, scope.below(plan, key))
            except Exception as error:
                passed(error, obj, key, plan.label(key))
                raise
        parts = [
            check_rebuilt(obj, plan.rebuild(obj, {key: got[index] for key, got in columns.items()}))
            for index in range(len(self.sizes))
        ]
        for name in rows.per_sample_state(plan):
            items = vars(obj).get(name)
            for part, (start, stop) in zip(parts, self.bounds, strict=True) if items else ():
                vars(part)[name] = items[start:stop] if len(items) == self.total else None
        return parts

    def _has_rows(self, obj: Any, plan: Plan) -> bool:
        return (
            rows.may_have_rows(obj, plan)
            and len(obj) == self.total
            and not rows.looks_collated(obj, self.total)
        )

    def _check_rows(self, tensor: Any) -> None:
        if tensor.size(0) != self.total:
            raise StructureError(
                f"this tensor has {tensor.size(0)} rows in a batch of {self.total}. Register a "
                "`split` operation for the type that holds it, or mark it Keep.WHOLE."
            )


class _Uncollate(Split):
    def tensor(self, tensor: Any) -> Sequence[Any]:
        return tensor.unbind(0)  # type: ignore[no-any-return]

    def rows(self, obj: Any) -> Sequence[Any]:
        return list(obj)

    def by_own_operation(self, obj: Any, plan: Plan) -> Sequence[Any]:
        anatomy = plan.anatomy
        is_shipped = anatomy is not None and plan.batching["split"] == getattr(
            anatomy, "split", None
        )
        if is_shipped and anatomy is not None and anatomy.uncollate is not None:
            return anatomy.uncollate(obj)
        return super().by_own_operation(obj, plan)
