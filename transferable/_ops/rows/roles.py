"""What each value is to a batch. Every row function is a `RowWalk`, and so asks `RowWalk.role`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from transferable._core.cache import holds_tensors
from transferable._core.errors import StructureError
from transferable._core.form import SEQUENCE
from transferable._core.formatting import brief, instance_of
from transferable._core.keep import AS_IS, LIST, WHOLE, Axis
from transferable._core.plan import Plan
from transferable._core.rules import Rules
from transferable._engine.walk import Lanes, Setting, Step, Walk
from transferable._ops.arrays import is_numpy
from transferable._ops.rows.items import items_of, looks_collated, plain_items_of
from transferable._types.rows import Rows


class RowWalk(Walk[Setting]):
    """An operation gives a step for each role. A step ends with a `Run` and the depth."""

    obeys = AS_IS | WHOLE | LIST
    # The operations of a type, any of which takes the place of this walk.
    operations: tuple[str, ...]
    # Whether it is given batches, and not samples.
    has_row_dimension = True

    def by_own_operation(self, plan: Plan) -> Step:
        raise NotImplementedError

    def tensor(self, plan: Plan) -> Step:
        raise NotImplementedError

    def items(self, plan: Plan) -> Step:
        """For a list or an array that has one item per sample."""
        raise NotImplementedError

    def plain(self, plan: Plan) -> Step:
        """For any other leaf."""
        raise NotImplementedError

    def fields(self, plan: Plan, lanes: Lanes) -> Step:
        """For a container whose children are parts of the batch."""
        raise NotImplementedError

    def counted(self, plan: Plan, name: str, rules: Rules) -> Step:
        """For a field whose sibling `name` counts its rows. `rules` are for those rows."""
        raise NotImplementedError

    def state(self) -> Step:
        """For other instance state without tensors. Like a Keep.WHOLE field, it is a constant."""
        return self.untouched()

    def has_rows(self, obj: object, *context: Any) -> bool:
        """Whether a list or an array that is under no rule has one item per sample."""
        raise NotImplementedError

    def choose(self, plan: Plan) -> Step:
        return self.role(plan, by_own=True)

    def derive(self, plan: Plan) -> Step:
        return self.role(plan, by_own=False)

    def role(self, plan: Plan, *, by_own: bool) -> Step:
        flags, axis = self.rules.flags, self.rules.axis
        if flags & (WHOLE | AS_IS):
            return self.untouched()
        if axis is not None and axis.counts is not None and plan.cls is not type(None):
            return self.counted(plan, axis.counts, self.rules._replace(axis=Axis(axis.dim)))
        if issubclass(plan.cls, Rows) and self.has_row_dimension:
            return self.items(plan)
        if flags & LIST and plan.is_leaf and plan.cls is not type(None):
            return _refuse_as_list
        if self.rules.dim and self.has_row_dimension and is_numpy(plan.cls, "ndarray"):
            return _either(lambda array, *_: array.ndim, self.items(plan), self.plain(plan))
        if flags & LIST and plan.kind == SEQUENCE:
            return _either(_is_listed, self.items(plan), self.container(plan))
        if by_own and any(name in plan.operations for name in self.operations):
            step = self.by_own_operation(plan)
            if plan.is_tensor and self.has_row_dimension:
                step = _either(lambda tensor, *_: tensor.ndim, step, self.tensor(plan))
        elif plan.is_tensor:
            return self.tensor(plan)
        else:
            step = self.plain(plan) if plan.is_leaf else self.container(plan)
            if plan.kind == SEQUENCE or (plan.is_leaf and is_numpy(plan.cls, "ndarray")):
                step = _either(self.has_rows, self.items(plan), step)
        is_state = self.rules.in_state and not flags & LIST
        return _either(_has_tensors, step, self.state()) if is_state else step

    def inert(self) -> Step:
        return lambda obj, *rest: self.step(type(obj))(obj, *rest)

    def container(self, plan: Plan) -> Step:
        lanes = self.lanes(plan)
        step = self.fields(plan, lanes)
        if not any(walk.rules.axis and walk.rules.axis.counts for walk in lanes.routes.values()):
            return step

        def as_parent(*arguments: Any) -> object:
            run = arguments[-2]
            outer, run.parent = run.parent, arguments
            result = step(*arguments)
            run.parent = outer
            return result

        return as_parent


def rows_in(obj: object, size: int | None, dim: int = 0) -> Sequence[Any] | None:
    """The items of a list or an array, if they are the samples of a batch of `size`, or of any."""
    items = plain_items_of(obj, dim)
    if items is None or size not in (None, len(items)) or looks_collated(items, size):
        return None
    return items


def row_count(tensor: Tensor, dim: int) -> int:
    if not -tensor.ndim <= dim < tensor.ndim:
        raise StructureError(
            f"Axis({dim}) covers this {brief(tensor)}, which has no such dimension. Give its field "
            "an Axis of its own, or mark it Keep.WHOLE."
        )
    return tensor.size(dim)


def public_attributes(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if not name.startswith("_")}


def wrong_count(found: int, size: int) -> StructureError:
    return StructureError(
        f"this has {found} rows in a batch of {size}. Register a `split` operation for the type "
        "that holds it, give it an Axis, or mark it Keep.WHOLE."
    )


def _either(test: Step, then: Step, otherwise: Step) -> Step:
    return lambda *arguments: (then if test(*arguments) else otherwise)(*arguments)


def _is_listed(obj: object, *_: object) -> bool:
    return type(obj) is list or items_of(obj) is not None


def _has_tensors(obj: object, *_: object) -> bool:
    return holds_tensors(obj)


def _refuse_as_list(obj: object, *_: object) -> None:
    raise StructureError(
        "a Keep.LIST field holds a list with one item per sample, but this is "
        f"{instance_of(type(obj))}."
    )
