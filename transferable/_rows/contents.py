"""What a value holds, which the rule for rows goes by.

A "column" here is a value that has rows beyond doubt: a tensor with a dimension, a tuple of
strings, `Rows`, or an object with a `batch_size` operation.
"""

from collections import UserString
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from torch import Tensor

from transferable._dispatch.cache import plan_of
from transferable._dispatch.form import MAPPING, SEQUENCE
from transferable._dispatch.plan import Plan
from transferable._dispatch.search import PLAIN
from transferable._dispatch.storage import Positions
from transferable._messages.errors import MAX_DEPTH, StructureError
from transferable._messages.paths import Attr
from transferable._rows.data import is_data
from transferable._types.likeness import JUDGED, judged_items
from transferable._types.rows import Rows

TEXT = (str, bytes, UserString)
# What a value may hold, in rising order of how surely it has rows: nothing with a length, a plain
# list, an array, or a *column*, which is a tensor with a dimension, a tuple of strings or `Rows`.
NO_ROWS, A_LIST, AN_ARRAY, A_COLUMN = range(4)
# Most searches end above this depth, and need not pay for noticing a cycle.
_CYCLES_FROM = 4


def items_of(value: Any) -> Sequence[Any] | None:
    """The items of a sequence, or None for anything else."""
    plan = plan_of(type(value))
    if plan.kind != SEQUENCE:
        return None
    if isinstance(plan.storage, Positions):
        return value  # type: ignore[no-any-return]
    items = [child for key, child in plan.form.open(value)[0].items() if type(key) is int]
    return items if items or (hasattr(value, "__len__") and not len(value)) else None


def with_items(like: Any, items: Sequence[Any]) -> Any:
    """A sequence of `like`'s class, and with its attributes, that holds `items`."""
    plan = plan_of(type(like))
    if isinstance(plan.storage, Positions):
        return list(items) if plan.storage.make is None else plan.storage.make(list(items))
    children, frame = plan.form.open(like)
    attributes = {key: child for key, child in children.items() if type(key) is not int}
    new = plan.form.close({**dict(enumerate(items)), **attributes}, frame)
    if (kept := len(items_of(new) or ())) != len(items):
        raise StructureError(
            f"this {plan.cls.__qualname__} would keep only {kept} of {len(items)} rows. Use a list."
        )
    return new


def are_texts(items: Sequence[Any]) -> bool:
    return bool(items) and all(isinstance(item, TEXT) for item in items)


def holds_data(values: Sequence[Any]) -> bool:
    """Whether there is a tensor or an array among `values`, at any depth."""
    return any(map(is_data, _all_within(values)))


def has_rows(value: object) -> bool:
    """Whether the value is or holds anything that could have rows, even a plain list."""
    return most_held([value]) != NO_ROWS


def most_held(values: Sequence[Any]) -> int:
    """The highest of `NO_ROWS` to `A_COLUMN` that `values` hold, at any depth."""
    if values and type(values[0]) is Tensor and values[0].ndim:  # It saves starting the search.
        return A_COLUMN
    most = NO_ROWS
    for value in _all_within(values):
        most = max(most, _rows_in(value))
        if most == A_COLUMN:
            break
    return most


def _rows_in(value: Any) -> int:
    """What the value itself is, without regard to its children."""
    if type(value) is list:
        return A_LIST if value else NO_ROWS
    plan = plan_of(type(value))
    if plan.is_data:
        return NO_ROWS if not value.ndim else A_COLUMN if plan.is_tensor else AN_ARRAY
    if isinstance(value, tuple):
        return A_COLUMN if plan.kind == SEQUENCE and are_texts(judged_items(value)) else NO_ROWS
    if isinstance(value, Rows) or (plan.is_leaf and "batch_size" in plan.operations):
        return A_COLUMN
    return A_LIST if items_of(value) else NO_ROWS


def _all_within(values: Sequence[Any]) -> Iterator[Any]:
    """`values` and all beneath them, a level at a time, less strings and numbers."""
    seen: dict[int, object] = {}
    for depth in range(MAX_DEPTH + 2):
        if PLAIN.issuperset(map(type, values)):
            return
        below: list[Any] = []
        for value in values:
            if type(value) in PLAIN or (depth >= _CYCLES_FROM and not _is_new(value, seen)):
                continue
            yield value
            below += value[:JUDGED] if type(value) is list else _judged_children(value)
        values = below


def _is_new(value: object, seen: dict[int, object]) -> bool:
    if id(value) in seen:
        return False
    seen[id(value)] = value
    return True


def _judged_children(value: object) -> Any:
    plan = plan_of(type(value))
    children = plan.contents()(value)
    return islice(children, JUDGED) if plan.kind == SEQUENCE else children


def computes_its_items(collection: Any, plan: Plan) -> bool:
    """Whether a collection hands out items that it does not hold, as an open `.npz` file does."""
    if plan.is_its_own_frame or not (hasattr(collection, "__len__") and len(collection)):
        return False
    return all(type(key) is Attr for key in plan.form.open(collection)[0])


def is_computed_mapping(value: object, plan: Plan) -> bool:
    """The row functions read such a mapping as the dict of its items."""
    is_wrapper = plan.kind == MAPPING and isinstance(value, Mapping) and not isinstance(value, dict)
    return is_wrapper and computes_its_items(value, plan)


def as_read(value: Any) -> Any:
    """The value, or the dict that stands in for it if it is a mapping that computes its items."""
    return dict(value) if is_computed_mapping(value, plan_of(type(value))) else value
