"""What each value is to a batch. Every row function is a `RowWalk`, and so asks `RowWalk.role`."""

from collections.abc import Sequence
from typing import Any

from transferable._core.cache import holds_tensors
from transferable._core.errors import StructureError
from transferable._core.form import SEQUENCE
from transferable._core.keep import AS_IS, LIST, WHOLE
from transferable._core.plan import Plan
from transferable._engine.walk import Setting, Step, Walk
from transferable._ops.rows.items import is_numpy, items_of, looks_collated, plain_items_of


class RowWalk(Walk[Setting]):
    """An operation gives a step for each role. For a constant, that is `untouched`."""

    obeys = AS_IS | WHOLE | LIST
    # The operations of a type, any of which takes the place of this walk.
    operations: tuple[str, ...]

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

    def fields(self, plan: Plan) -> Step:
        """For a container whose children are parts of the batch."""
        raise NotImplementedError

    def has_rows(self, obj: object, *context: Any) -> bool:
        """Whether a list or an array that is under no rule has one item per sample."""
        raise NotImplementedError

    def choose(self, plan: Plan) -> Step:
        return self.role(plan, by_own=True)

    def derive(self, plan: Plan) -> Step:
        return self.role(plan, by_own=False)

    def role(self, plan: Plan, *, by_own: bool) -> Step:
        flags = self.rules.flags
        if flags & (WHOLE | AS_IS):
            return self.untouched()
        if flags & LIST and plan.is_leaf and plan.cls is not type(None):
            return _refuse_as_list
        if flags & LIST and plan.kind == SEQUENCE:
            return _either(_is_listed, self.items(plan), self.fields(plan))
        if by_own and any(name in plan.operations for name in self.operations):
            step = self.by_own_operation(plan)
        elif plan.is_tensor:
            return self.tensor(plan)
        else:
            step = self.plain(plan) if plan.is_leaf else self.fields(plan)
            if plan.kind == SEQUENCE or (plan.is_leaf and is_numpy(plan.cls, "ndarray")):
                step = _either(self.has_rows, self.items(plan), step)
        return _either(_has_tensors, step, self.untouched()) if self.rules.in_state else step


def rows_in(obj: object, size: int | None) -> Sequence[Any] | None:
    """The items of a list or an array, if they are the samples of a batch of `size`, or of any."""
    items = plain_items_of(obj)
    if items is None or size not in (None, len(items)) or looks_collated(items, size):
        return None
    return items


def _either(test: Step, then: Step, otherwise: Step) -> Step:
    return lambda *arguments: (then if test(*arguments) else otherwise)(*arguments)


def _is_listed(obj: object, *_: object) -> bool:
    return items_of(obj) is not None


def _has_tensors(obj: object, *_: object) -> bool:
    return holds_tensors(obj)


def _refuse_as_list(obj: object, *_: object) -> None:
    raise StructureError(
        "a Keep.LIST field holds a list with one item per sample, but this is a "
        f"{type(obj).__qualname__}."
    )
