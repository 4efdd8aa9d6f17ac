"""`batch_size`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from transferable._core.depth import Depth
from transferable._core.errors import StructureError, show
from transferable._core.keep import KeepRules
from transferable._core.plan import Plan
from transferable._core.rules import Rules, rules_for
from transferable._core.trail import locate
from transferable._engine.entry import entry_point
from transferable._engine.map_loops import folding
from transferable._engine.walk import Step, leave
from transferable._ops.rows.items import items_of
from transferable._ops.rows.own import OwnCall, checked_size, enclosing
from transferable._ops.rows.roles import RowWalk, rows_in

Report = Callable[[int], None]

_UNKNOWN = (
    "the batch size is unknown, since no tensor has a leading dimension. Mark a list that has one "
    "item per sample Keep.LIST."
)


@entry_point
def batch_size(batch: Any, *, keep: KeepRules | None = None) -> int:
    """The number of samples in a batch.

    A type's own ``batch_size`` operation speaks for it, as for a batch of graphs. Otherwise it
    is the leading dimension of the tensors, which must agree.

    Raises:
        StructureError: Two parts disagree, or nothing has a leading dimension.
    """
    return _known(_agreed(_Sizes.of(False, rules_for(keep)).step(type(batch)), batch))


def size_of(batch: object, rules: Rules) -> int:
    """Where there is no tensor to ask, plain lists decide."""
    size = _agreed(_Sizes.of(False, rules).step(type(batch)), batch)
    return _known(
        _agreed(_Sizes.of(True, rules).step(type(batch)), batch) if size is None else size
    )


def derived_batch_size(obj: object) -> int:
    call = enclosing(obj, _Sizes)
    walk = _Sizes.of(call.walk.setting if call.walk else False, call.rules)
    return _known(_agreed(walk.derived_step(type(obj)), obj))


class _Sizes(RowWalk[bool]):
    """It reports each size that it finds to `run`. Its setting is whether plain lists count."""

    operations = ("batch_size",)

    def by_own_operation(self, plan: Plan) -> Step:
        def step(obj: object, report: Report, depth: Depth) -> None:
            call = OwnCall(obj, self)
            try:
                size = call(plan.operations["batch_size"])
            except StructureError as error:
                if call.was_derived and error.args == (_UNKNOWN,):
                    return  # The rest of the batch may know.
                raise
            report(checked_size(obj, size))

        return step

    def tensor(self, plan: Plan) -> Step:
        return _report_rows

    def items(self, plan: Plan) -> Step:
        return lambda obj, report, depth: report(len(items_of(obj)))  # type: ignore[arg-type]

    def plain(self, plan: Plan) -> Step:
        return leave

    def fields(self, plan: Plan) -> Step:
        return folding(plan, self.lanes(plan))

    def has_rows(self, obj: object, *context: object) -> bool:
        return self.setting and rows_in(obj, None) is not None


def _report_rows(tensor: Tensor, report: Report, depth: Depth) -> None:
    if tensor.ndim:
        report(tensor.size(0))


def _known(size: int | None) -> int:
    if size is None:
        raise StructureError(_UNKNOWN)
    return size


def _agreed(step: Step, batch: object) -> int | None:
    sizes: list[int] = []
    step(batch, sizes.append, 0)
    if sizes and sizes.count(sizes[0]) < len(sizes):
        odd = next(size for size in sizes if size != sizes[0])
        raise StructureError(
            f"the batch size is unclear: {_place_of(sizes[0], step, batch)} has {sizes[0]} rows "
            f"and {_place_of(odd, step, batch)} has {odd}. Mark a field Keep.WHOLE if it belongs "
            "to the whole batch, or Keep.LIST if it is a list with one item per sample."
        )
    return sizes[0] if sizes else None


def _place_of(size: int, step: Step, batch: object) -> str:
    """A walk builds a path only for an error, so this walks again and raises one."""

    def stop(found: int) -> None:
        if found == size:
            raise StructureError

    try:
        step(batch, stop, 0)
    except StructureError as error:
        locate(error)
        return show(error.path)
    return "one part"
