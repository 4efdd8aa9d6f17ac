"""`concat`."""

import reprlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from transferable._core.cache import plan_of
from transferable._core.equality import same_value
from transferable._core.errors import DepthError, StructureError
from transferable._core.keep import KeepRules
from transferable._core.plan import Plan
from transferable._core.trail import locate
from transferable._engine.entry import entry_point
from transferable._engine.scope import Padding, Scope, scope_for
from transferable._ops.rows import rows
from transferable._ops.rows.join import Join, listed, require_all
from transferable._ops.rows.size import size_of

T = TypeVar("T")


@entry_point
def concat(batches: Iterable[T], *, pad: Padding | None = None, keep: KeepRules | None = None) -> T:
    """Join batches along their leading dimension. It undoes :func:`split`.

    Per-sample lists are chained, 0-dim tensors such as losses are stacked, and other plain
    values must be equal. `pad` and `keep` are as for :func:`collate`.
    """
    objs, scope = listed(batches, "concat", "batches"), scope_for(keep, pad)
    joined: T = Concat(objs, scope).join(objs, scope, 0)
    return joined


class Concat(Join):
    operation = "concat"
    first_padded = 1

    def __init__(self, batches: Sequence[Any], scope: Scope) -> None:
        self.batches = batches
        self.scope = scope

    @cached_property
    def sizes(self) -> list[int]:
        """Only plain lists need these, so batches without any can have tensors of any length."""
        try:
            return [size_of(batch, self.scope, by_lists=True) for batch in self.batches]
        except DepthError:
            return []  # The join runs into it too, and then has the right path.
        except StructureError as error:
            locate(error)
            raise StructureError(
                f"whether this list has one item per sample depends on the batch size, but {error}"
            ) from None

    def tensors(self, tensors: Any) -> Tensor:
        return torch.cat(tensors) if tensors[0].ndim else torch.stack(tensors)

    def lists(self, objs: Sequence[Any], plan: Plan, scope: Scope, depth: int) -> Any:
        if rows.is_listed(objs[0], plan):
            require_all(objs, lambda obj: plan_of(type(obj)).kind == plan.kind)
            return rows.chain_rows(objs)
        return (self.plain if plan.is_leaf else super().containers)(objs, plan, scope, depth)

    def plain(self, objs: Sequence[Any], plan: Plan, scope: Scope, depth: int) -> Any:
        first = objs[0]
        if self._have_rows(objs):
            return rows.chain_rows(objs)
        require_all(objs, lambda obj: (obj is None) == (first is None))
        rows.refuse_unknown_tensors(first, plan)
        for other in objs:
            if not same_value(first, other):
                raise StructureError(
                    f"the values differ: {reprlib.repr(first)} against {reprlib.repr(other)}. Hold "
                    "them in a list with one item per sample, or mark the field Keep.WHOLE to "
                    "take the first."
                )
        return first

    def containers(self, objs: Sequence[Any], plan: Plan, scope: Scope, depth: int) -> Any:
        if self._have_rows(objs):
            return rows.chain_rows(objs)
        return super().containers(objs, plan, scope, depth)

    def _have_rows(self, objs: Sequence[Any]) -> bool:
        if not all(rows.may_have_rows(obj, plan_of(type(obj))) for obj in objs):
            return False
        if not any(map(len, objs)) or [len(obj) for obj in objs] != self.sizes:
            return False
        return not all(map(rows.looks_collated, objs, self.sizes))
