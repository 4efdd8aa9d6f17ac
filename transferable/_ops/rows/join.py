"""What `collate` and `concat` share: walking many objects in step to make one."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from transferable._core.anatomy import SEQUENCE
from transferable._core.cache import holds_tensors, plan_of
from transferable._core.derive import check_rebuilt
from transferable._core.errors import StructureError
from transferable._core.formatting import brief
from transferable._core.keep import AS_IS, LIST, WHOLE
from transferable._core.plan import Plan
from transferable._core.trail import MAX_DEPTH, passed, too_deep
from transferable._engine.pairing import different_kinds, opposites
from transferable._engine.scope import Scope
from transferable._ops.rows.rows import per_sample_state


def listed(objs: Iterable[Any], function: str, noun: str) -> Sequence[Any]:
    if type(objs) is not list:
        if isinstance(objs, Mapping | Tensor | str):
            raise TypeError(f"{function} takes a list of {noun}, not a {type(objs).__qualname__}.")
        objs = list(objs)
    if not objs:
        raise StructureError(
            f"{function} got an empty list, which has no structure to follow. Give it one or more "
            f"{noun}, or skip this batch."
        )
    return objs


class Join:
    operation: ClassVar[str]
    # The first dimension that padding may extend.
    first_padded: ClassVar[int]

    def tensors(self, tensors: Sequence[Tensor]) -> Tensor:
        raise NotImplementedError

    def plain(self, objs: Sequence[Any], plan: Plan, scope: Scope, depth: int) -> Any:
        raise NotImplementedError

    def lists(self, objs: Sequence[Any], plan: Plan, scope: Scope, depth: int) -> Any:
        """Join a Keep.LIST field."""
        raise NotImplementedError

    def join(self, objs: Sequence[Any], scope: Scope, depth: int, *, by_own: bool = True) -> Any:
        first = objs[0]
        plan = plan_of(type(first))
        if scope.flags:
            if scope.flags & (WHOLE | AS_IS):
                return first
            if scope.flags & LIST:
                return self.lists(objs, plan, scope, depth)
        if plan.batching and by_own and self.operation in plan.batching:
            require_all(objs, lambda obj: obj is not None)
            if plan.anatomy is not None and plan.anatomy.pads_children:
                objs = self._evened_out(objs, scope)
            return plan.batching[self.operation](objs[0], list(objs[1:]))
        if plan.is_tensor:
            return self.padded_tensors(objs, scope)
        if scope.in_state and not holds_tensors(first):
            return first
        if plan.is_leaf:
            return self.plain(objs, plan, scope, depth)
        return self.containers(objs, plan, scope, depth)

    def columns(self, objs: Sequence[Any], plan: Plan) -> dict[Any, Any]:
        """Each key's children across `objs`."""
        children = plan.children(objs[0])
        table = [children, *[opposites(plan, children, other) for other in objs[1:]]]
        return {key: [row[key] for row in table] for key in children}

    def containers(self, objs: Sequence[Any], plan: Plan, scope: Scope, depth: int) -> Any:
        if depth >= MAX_DEPTH:
            raise too_deep()
        first = objs[0]
        anatomy = plan.native
        quick = None if anatomy is None else anatomy.columns(objs)
        columns = self.columns(objs, plan) if quick is None else quick
        for key, column in columns.items():
            try:
                columns[key] = self.join(column, scope.below(plan, key), depth + 1)
            except Exception as error:
                passed(error, first, key, plan.label(key))
                raise
        if anatomy is not None and quick is not None:
            return anatomy.from_columns(columns)
        joined = check_rebuilt(first, plan.rebuild(first, columns))
        for name in per_sample_state(plan):
            if name in vars(first):
                groups = [getattr(obj, name, None) or () for obj in objs]
                vars(joined)[name] = [x for group in groups for x in group] if all(groups) else None
        return joined

    def padded_tensors(self, tensors: Sequence[Tensor], scope: Scope) -> Tensor:
        try:
            return self.tensors(tensors if scope.fill is None else self._pad(tensors, scope.fill))
        except (RuntimeError, TypeError, AttributeError):
            # Looking for the reason only after a failure keeps good batches fast.
            self._explain(tensors, scope)
            raise

    def _evened_out(self, objs: Sequence[Any], scope: Scope) -> Sequence[Any]:
        """`objs` with their tensors padded, ready for their type's own operation."""
        plan = plan_of(type(objs[0]))
        if plan.is_tensor:
            self._explain(objs, scope)
            return objs if scope.fill is None else self._pad(objs, scope.fill)
        if plan.is_leaf or plan.kind == SEQUENCE:  # A lazy stack may be ragged by design.
            return objs
        children = plan.children(objs[0])
        table = [dict(opposites(plan, children, obj)) for obj in objs]
        is_changed = False
        for key in children:
            column = [row[key] for row in table]
            try:
                evened = self._evened_out(column, scope.below(plan, key))
            except Exception as error:
                passed(error, objs[0], key, plan.label(key))
                raise
            is_changed |= evened is not column
            for row, child in zip(table, evened, strict=True):
                row[key] = child
        return list(map(plan.rebuild, objs, table)) if is_changed else objs

    def _pad(self, tensors: Sequence[Tensor], fill: float) -> Sequence[Tensor]:
        start = self.first_padded
        shapes = {tensor.shape[start:] for tensor in tensors}
        if len(shapes) == 1 or len({tensor.ndim for tensor in tensors}) > 1:
            return tensors
        dtype = tensors[0].dtype
        if (
            not (dtype.is_floating_point or dtype.is_complex)
            and torch.tensor(fill).to(dtype).item() != fill
        ):
            raise StructureError(
                f"a tensor of {dtype} cannot be padded with {fill}. Give pad= a value for each "
                "field, as in {'labels': -100, 'mask': 0}."
            )
        longest = [max(sizes) for sizes in zip(*shapes, strict=True)]
        padded = [tensor.new_full((*tensor.shape[:start], *longest), fill) for tensor in tensors]
        for canvas, tensor in zip(padded, tensors, strict=True):
            canvas[tuple(map(slice, tensor.shape))] = tensor
        return padded

    def _explain(self, tensors: Sequence[Tensor], scope: Scope) -> None:
        require_all(tensors, lambda obj: isinstance(obj, Tensor))
        first, start = tensors[0], self.first_padded
        for other in tensors:
            if other.ndim != first.ndim:
                raise StructureError(
                    f"{brief(first)} and {brief(other)} differ in their number of dimensions. "
                    "Reshape them, or mark the field Keep.LIST."
                ) from None
        for other in () if first.is_nested or scope.fill is not None else tensors:
            if other.shape[start:] != first.shape[start:]:
                add = "Add this field to pad=" if scope.pad else "Pass pad= to fill them out"
                raise StructureError(
                    f"the tensors are ragged: {brief(first)} against {brief(other)}. {add}, or "
                    "mark the field Keep.LIST to hold them in a list."
                ) from None


def require_all(objs: Sequence[Any], fits: Any) -> None:
    for obj in objs:
        if not fits(obj):
            raise different_kinds(type(objs[0]), obj) from None
