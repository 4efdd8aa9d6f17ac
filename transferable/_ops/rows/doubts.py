"""Sequences that are read as fields although the batch shows that they could be samples."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from numbers import Number
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._core.cache import holds_tensors, plan_of
from transferable._core.depth import Depth
from transferable._core.errors import StructureError
from transferable._core.form import SEQUENCE
from transferable._core.keep import LIST
from transferable._core.plan import Plan
from transferable._core.rules import Rules
from transferable._engine.walk import Step
from transferable._ops.rows.items import is_text_tuple, items_of
from transferable._ops.rows.roles import public_attributes, rows_in
from transferable._ops.rows.runs import Run
from transferable._ops.rows.size import Sizes, Tally
from transferable._types.rows import Rows

_FOR_SAMPLES = "For samples, make it Rows or mark it Keep.LIST."


def is_per_sample(obj: object, size: int, rules: Rules, run: Run) -> bool:
    """`RowWalk.has_rows`, for a batch of a known size."""
    if rows_in(obj, size, rules.dim) is None:
        question_length(obj, size, rules, run)
        return False
    items = _open_to_doubt(obj) if rules.dim and size > 1 else None
    if items and all(type(item) in (list, tuple) and len(item) == size for item in items):
        run.doubts.meet(
            f"this list was read as {size} samples, but under Axis({rules.dim}) it could hold "
            f"{size} lists of samples. {_FOR_SAMPLES} Otherwise, make each inner list Rows."
        )
    return True


def questioning_attributes(plan: Plan, step: Step) -> Step:
    """For cutting a tensor subclass that has no operations of its own. Its run has a `total`."""

    def subclass(tensor: Tensor, run: Any, depth: Depth) -> object:
        for name, value in public_attributes(tensor).items() if run.total > 1 else ():
            is_row = isinstance(value, list) or getattr(value, "ndim", 0) > 0
            if is_row and len(value) == run.total:
                run.doubts.meet(
                    f"this {plan.cls.__qualname__} was read as a plain tensor, but its attribute "
                    f"{name!r} could have one item per sample. Register its batching operations."
                )
        return step(tensor, run, depth)

    return step if plan.cls is Tensor else subclass


def question_counted(obj: object, counts: list[int], rules: Rules, run: Run) -> None:
    """For a field with counts, if it is a list of tensors that is as long as their sum."""
    items = None if rules.flags & LIST or isinstance(obj, Rows) else _open_to_doubt(obj)
    if items and len(items) == sum(counts) > 1 and isinstance(obj, list) and holds_tensors(obj):
        run.doubts.meet(
            f"this list was read as {len(items)} fields, but could be the {len(items)} rows that "
            "are counted. For rows, make it Rows or mark it Keep.LIST. For fields, make it a tuple."
        )


def question_length(obj: object, size: int, rules: Rules, run: Run) -> None:
    """For a sequence that is not read as samples, and has just as many items."""
    items = None if size < 2 else _open_to_doubt(obj)
    if items is None or len(items) != size or not _are_alike(items):
        return
    sizes = _sizes_in(obj, rules, counts_lists=True)
    if all(is_text_tuple(item) and len(item) == size for item in items):
        reading = "fields that `default_collate` gathered"
    elif set(sizes) - {None} == {size} or size in _sizes_in(obj, rules, counts_lists=False):
        return
    elif None in sizes:
        reading = "fields of 0-dim tensors"
    else:
        run.doubts.meet(
            f"this {type(obj).__qualname__} was read as a constant of the whole batch, but could "
            f"hold one item for each of its {size} samples. {_FOR_SAMPLES} For a constant, mark "
            "it Keep.WHOLE."
        )
        return
    if rules.axis is None:
        run.doubts.meet(
            f"this list was read as {size} {reading}, but could be {size} samples. {_FOR_SAMPLES} "
            "For fields, give it Axis(0)."
        )


def question_join(
    column: Sequence[Any],
    rules: Rules,
    run: Run,
    sizes: Callable[[], list[int]],
    lengths: Callable[[], list[int | None]],
) -> None:
    """For the sequences that `concat` reads as fields. Those of one batch have the same rows."""
    for index, obj in enumerate(column):
        items = _open_to_doubt(obj)
        if items is None or len(items) < 2 or not _are_alike(items):
            return
        rows = [each for each in _sizes_in(obj, rules, counts_lists=False) if each is not None]
        if not rows:
            with suppress(StructureError, IndexError):  # With no batch size, there is no doubt.
                question_length(obj, sizes()[index], rules, run)
            return
        is_uneven = len(set(rows)) > 1 and rows != rows[: len(rows) // len(items)] * len(items)
        is_as_long_as_a_field = not index and len(items) not in rows and len(items) in lengths()
        if (is_uneven or is_as_long_as_a_field) and rules.axis is None:
            sign = "differ in their rows" if is_uneven else "match another field's rows in number,"
            run.doubts.meet(
                f"this list was read as {len(items)} fields, each joined with its counterparts, "
                f"but they {sign} and could be {len(items)} samples. {_FOR_SAMPLES} For "
                "fields, give it Axis(0)."
            )
            return


def _open_to_doubt(obj: object) -> Sequence[Any] | None:
    """The items of a sequence. Compiled code cannot warn, and so has no doubts."""
    is_asked = plan_of(type(obj)).kind == SEQUENCE and not is_dynamo_compiling()
    return items_of(obj) if is_asked else None


def _sizes_in(obj: object, rules: Rules, *, counts_lists: bool) -> list[int | None]:
    step = Sizes.of(counts_lists, rules).cached(Sizes.container, type(obj))
    return Tally.of(step, obj).sizes


def _are_alike(items: Sequence[Any]) -> bool:
    """Whether they could be one field of several samples, in some of which it is None."""
    items = [item for item in items if item is not None]
    if len({Number if isinstance(item, Number) else type(item) for item in items}) != 1:
        return False
    first, plan = items[0], plan_of(type(items[0]))
    if isinstance(first, Tensor):
        return all((x.dtype, x.ndim) == (first.dtype, first.ndim) for x in items)
    if plan.is_leaf or plan.kind == SEQUENCE:
        return True
    keys = [frozenset(plan.form.open(item)[0]) for item in items]
    return frozenset().union(*keys) in keys  # Some samples may lack an optional key.
