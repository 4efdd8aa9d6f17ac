"""`concat`."""

import reprlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from transferable._core.depth import Depth
from transferable._core.equality import same_value
from transferable._core.errors import DepthError, StructureError
from transferable._core.keep import KeepRules
from transferable._core.plan import Plan
from transferable._core.rules import Padding, Rules, rules_for
from transferable._core.trail import locate
from transferable._engine.entry import entry_point
from transferable._engine.walk import Step
from transferable._ops.rows.items import (
    chained,
    items_of,
    looks_collated,
    plain_items_of,
    refuse_unknown_tensors,
)
from transferable._ops.rows.join import Column, Join, listed, require_all
from transferable._ops.rows.own import checked_batch, enclosing
from transferable._ops.rows.size import size_of

T = TypeVar("T")


@entry_point
def concat(batches: Iterable[T], *, pad: Padding | None = None, keep: KeepRules | None = None) -> T:
    """Join batches along their leading dimension. It undoes :func:`split`.

    Per-sample lists are chained, 0-dim tensors such as losses are stacked, and other plain
    values must be equal. `pad` and `keep` are as for :func:`collate`.
    """
    column, rules = listed(batches, "concat", "batches"), rules_for(keep, pad)
    joined: T = _Concat.of(None, rules).walk(column[0], column, _Batches(column, rules))
    return joined


def derived_concat(obj: object, others: Sequence[Any]) -> Any:
    call, column = enclosing(obj, _Concat), [obj, *others]
    is_same_join = call.run is not None and len(call.run.batches) == len(column)
    batches = call.run if is_same_join else _Batches(column, call.rules)
    return _Concat.of(None, call.rules).derived_step(type(obj))(obj, column, batches, 0)


class _Batches:
    def __init__(self, batches: Column, rules: Rules) -> None:
        self.batches = batches
        self.rules = rules

    @cached_property
    def sizes(self) -> list[int]:
        """Only plain lists need these, so batches without any can have tensors of any length."""
        try:
            return [size_of(batch, self.rules) for batch in self.batches]
        except DepthError:
            return []  # The join runs into it too, and then has the right path.
        except StructureError as error:
            locate(error)
            raise StructureError(
                f"whether this list has one item per sample depends on the batch size, but {error}"
            ) from None


class _Concat(Join):
    operations = ("concat",)
    first_padded = 1

    def checked(self, first: object, joined: object) -> object:
        return checked_batch("concat", first, joined)

    def join_tensors(self, tensors: Any, run: _Batches) -> Tensor:
        return torch.cat(tensors) if tensors[0].ndim else torch.stack(tensors)

    def items(self, plan: Plan) -> Step:
        def step(first: object, column: Column, run: _Batches, depth: Depth) -> object:
            require_all(column, lambda obj: items_of(obj) is not None)
            return chained(first, list(map(items_of, column)))  # type: ignore[arg-type]

        return step

    def plain(self, plan: Plan) -> Step:
        def step(first: object, column: Column, run: _Batches, depth: Depth) -> object:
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
        groups = []
        for each in column:
            if (items := plain_items_of(each)) is None:
                return False
            groups.append(items)
        if not any(map(len, groups)) or list(map(len, groups)) != run.sizes:
            return False
        return not all(map(looks_collated, groups, run.sizes))
