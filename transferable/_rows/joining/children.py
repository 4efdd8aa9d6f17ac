"""Padding the children of objects that then join themselves, as TensorDicts do."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from transferable._dispatch.cache import plan_of
from transferable._dispatch.form import SEQUENCE
from transferable._dispatch.plan import Plan
from transferable._messages.errors import StructureError
from transferable._messages.formatting import brief
from transferable._rows.joining.padding import Padder
from transferable._rows.joining.shapes import check_shapes
from transferable._rules.keep import AS_IS, LIST, PAD_FLAGS
from transferable._rules.rules import Rules
from transferable._walk.depth import Depth
from transferable._walk.pairing import columns, different_kinds
from transferable._walk.walk import Step, Walk
from transferable._walk.zip_loops import zip_folding


def evened_out(
    values: Sequence[Any], rules: Rules, rows_dim: int | None, memo: dict[Any, Any]
) -> Sequence[Any]:
    """The objects, with their tensors padded to one shape if their children have the rows."""
    if not plan_of(type(values[0])).children_have_rows:
        return values
    evened: Sequence[Any] = _EvenOut.of(rows_dim).under(rules).walk(values[0], values, memo)
    return evened


class _EvenOut(Walk[int | None]):
    """Each step returns the values that the objects have in one place, padded.

    The setting is the dimension of their rows, or None for samples.
    """

    obeys = AS_IS | LIST | PAD_FLAGS

    def untouched(self) -> Step:
        return lambda first, values, memo, depth: values

    def derive(self, plan: Plan) -> Step:
        rows_dim, rules = self.setting, self.rules

        def at_tensor(first: Tensor, tensors: Any, memo: dict[Any, Any], depth: Depth) -> object:
            for each in tensors:
                if not isinstance(each, Tensor):
                    raise different_kinds(type(first), each)
            _check_child_shapes(tensors, rows_dim, rules)
            return (
                Padder(tensors, rules.fill, rules, rows_dim, memo).each() if rules.fill else tensors
            )

        if plan.is_leaf or plan.kind == SEQUENCE:  # A lazy stack may be ragged by design.
            return at_tensor if plan.is_tensor else self.untouched()
        loop = zip_folding(plan, self.lanes(plan), columns)

        def step(first: object, values: Any, memo: dict[Any, Any], depth: Depth) -> object:
            evened = loop(first, values, memo, depth)
            if rules.fill is None and not (rules.pad or plan.rules):
                return values
            frames = [plan.form.open(obj)[1] for obj in values]
            return [
                plan.form.close({key: each[index] for key, each in evened.items()}, frame)
                for index, frame in enumerate(frames)
            ]

        return step


def _check_child_shapes(tensors: Sequence[Tensor], rows_dim: int | None, rules: Rules) -> None:
    """`check_shapes`, with other advice: a TensorDict or its like cannot make a child a list."""
    try:
        check_shapes(tensors, rows_dim, rules)
    except StructureError:
        first, start = tensors[0], int(rows_dim is not None)
        odd = next((x for x in tensors if x.shape[start:] != first.shape[start:]), None)
        if odd is None or rules.dim:
            raise
        cure = "Pass pad= for this field to collate or concat"
        raise StructureError(
            f"the samples are ragged: {brief(first)} against {brief(odd)}. "
            f"{cure if odd.ndim == first.ndim else 'Reshape them'}. The object around this field "
            "cannot hold a list, so otherwise hold one whole object for each sample in a Keep.LIST "
            "field."
        ) from None
