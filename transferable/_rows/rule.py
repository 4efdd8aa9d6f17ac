"""The rule for rows: what a value is to its batch. Types decide, and sizes only check."""

import enum
from collections import UserString
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from torch import Tensor

from transferable._arrays import is_array, is_data
from transferable._dispatch.cache import plan_of
from transferable._dispatch.form import MAPPING, RECORD, SEQUENCE
from transferable._dispatch.plan import Plan
from transferable._dispatch.search import PLAIN
from transferable._dispatch.storage import Positions
from transferable._messages.errors import MAX_DEPTH, StructureError
from transferable._messages.paths import Attr
from transferable._rules.keep import DECLARED, LIST
from transferable._rules.rules import NO_RULES, Rules
from transferable._types.rows import Fields, Rows

TEXT = (str, bytes, UserString)
# A list is judged by this many items, so that its length does not count in the time.
JUDGED = 16

# These have a length and items, and are one value all the same. A leaf tuple is a `torch.Size`.
_SINGLE = (*TEXT, bytearray, memoryview, tuple, type, enum.Enum)
_FOR_SAMPLES = "For samples, make it Rows or mark it Keep.LIST."


class Reading(enum.Enum):
    """The value of a refusal says what could be meant, and how to settle it."""

    ROWS = "rows"
    ITEMS = "one item for each sample"
    FIELDS = "fields"
    WHOLE = "a value of the whole batch"

    SAMPLES_OR_FIELDS = (
        f"could hold samples or separate fields. {_FOR_SAMPLES} For fields, make it Fields. For "
        "a constant, mark it Keep.WHOLE."
    )
    SAMPLES_OR_CONSTANT = (
        f"could hold samples or be a constant. {_FOR_SAMPLES} For a constant, mark it Keep.WHOLE. "
        "For fields, make it Fields."
    )
    SAMPLES_OR_STEPS = (
        "lies beneath an Axis, and could have its samples in the outer list or in the inner ones. "
        "For the outer, make it Rows. For the inner, make it Rows of Rows."
    )
    UNKNOWN_ROWS = (
        "could have rows or be a constant. For rows, make it a tensor, an array or Rows, or "
        "register its batching operations. For a constant, mark it Keep.WHOLE."
    )
    NO_LIST = "is under Keep.LIST, but is no list with one item for each sample."


def reading_of(value: Any, rules: Rules = NO_RULES, *, is_outermost: bool = False) -> Reading:
    """How a value is read, unless its type has batching operations. The first line to fit wins."""
    plan = plan_of(type(value))
    if plan.is_leaf:
        if rules.flags & LIST and value is not None:
            return Reading.NO_LIST
        if plan.is_tensor or is_array(value):
            return Reading.ROWS if value.ndim else Reading.WHOLE
        return Reading.UNKNOWN_ROWS if _could_have_rows(value, plan) else Reading.WHOLE

    items = items_of(value)
    if items is None:
        is_computed = plan.kind == SEQUENCE and _has_only_attributes(value, plan)
        return Reading.UNKNOWN_ROWS if is_computed else Reading.FIELDS
    if isinstance(value, Rows) and rules.dim > 0 and items and isinstance(items[0], Rows):
        return Reading.FIELDS  # Its rows lie in each of its items.
    if isinstance(value, Rows) or rules.flags & LIST:
        return Reading.ITEMS
    if isinstance(value, Fields):
        return Reading.FIELDS
    if not items:
        return Reading.WHOLE
    if len(items) == 2 and _are_unlike_tensors(*items):  # The lines below agree, but take longer.
        return Reading.FIELDS

    judged = _first_present(items)
    if isinstance(value, tuple) and _are_texts(judged):
        return Reading.ITEMS
    held = _most_held(judged)
    if held == _COLUMN and (_are_all_rows(judged) or _has_rules_for_fields(rules, judged)):
        return Reading.FIELDS
    if isinstance(value, tuple):
        if held == _NOTHING:
            return Reading.SAMPLES_OR_CONSTANT
        is_zipped = not is_outermost and _is_keyed(judged[0]) and _are_alike(judged)
        return Reading.SAMPLES_OR_FIELDS if is_zipped else Reading.FIELDS
    if held >= _ARRAY and not _are_alike(judged):
        return Reading.FIELDS
    if is_outermost and len(items) == 2 and all(map(_is_no_image, items)):
        return Reading.FIELDS
    if rules.dim > 0 and type(judged[0] if judged else None) is list:
        return Reading.SAMPLES_OR_STEPS
    if held == _COLUMN or (is_outermost and any(map(_has_dimension, judged))):
        return Reading.SAMPLES_OR_FIELDS
    return Reading.ITEMS


def refusal(value: object, reading: Reading) -> StructureError:
    beside = " If it comes from zip(*samples), the tuples beside it hold samples too."
    return StructureError(
        f"this {type(value).__qualname__} {reading.value}{beside if type(value) is tuple else ''}"
    )


def marked(value: Any, meant: Reading, rules: Rules, *, is_outermost: bool) -> Any:
    """A result, as `Rows` or `Fields` if it would not be read as `meant` without `keep=`."""
    if meant is Reading.ITEMS and rules.flags & DECLARED:
        return value
    plain = NO_RULES if rules.axis is None else Rules(axis=rules.axis)
    if reading_of(value, plain, is_outermost=is_outermost) is meant:
        return value
    return _as(Rows if meant is Reading.ITEMS else Fields, value)


def marked_in_sample(fields: Any, *, is_outermost: bool) -> Any:
    """A sample's fields, as `Fields` if `collate` would take them for one value."""
    return _as(Fields, fields) if is_one_value([fields], is_outermost=is_outermost) else fields


def is_one_value(lists: Sequence[Any], *, is_outermost: bool) -> bool:
    """Whether the lists that several samples have in one place are values, and not fields."""
    if isinstance(lists[0], tuple | Fields) or items_of(lists[0]) is None:
        return False
    if is_outermost:
        return all(_are_numbers(items_of(each) or ()) for each in lists)
    return not holds_data(lists)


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
    """A sequence of `like`'s class that holds `items`."""
    plan = plan_of(type(like))
    if isinstance(plan.storage, Positions):
        return list(items) if plan.storage.make is None else plan.storage.make(list(items))
    children, frame = plan.form.open(like)
    rest = {key: child for key, child in children.items() if type(key) is not int}
    new = plan.form.close({**dict(enumerate(items)), **rest}, frame)
    if (kept := len(items_of(new) or ())) != len(items):
        raise StructureError(
            f"this {plan.cls.__qualname__} would keep only {kept} of {len(items)} rows. Use a list."
        )
    return new


def holds_data(values: Sequence[Any]) -> bool:
    """Whether there is a tensor or an array among `values`, at any depth."""
    return any(map(is_data, _all_within(values)))


def has_rows(value: object) -> bool:
    return _most_held([value]) != _NOTHING


def computes_its_items(value: object, plan: Plan) -> bool:
    """Such a mapping, an open `.npz` file for one, is read as the dict of its items."""
    is_wrapper = plan.kind == MAPPING and isinstance(value, Mapping) and not isinstance(value, dict)
    return is_wrapper and _has_only_attributes(value, plan)


def as_read(value: Any) -> Any:
    return dict(value) if computes_its_items(value, plan_of(type(value))) else value


# What a value can hold, from the least to the most telling.
_NOTHING, _LIST, _ARRAY, _COLUMN = range(4)


def _most_held(values: Sequence[Any]) -> int:
    if values and type(values[0]) is Tensor and values[0].ndim:  # It saves starting the search.
        return _COLUMN
    most = _NOTHING
    for value in _all_within(values):
        if type(value) is list:
            most = max(most, _LIST if value else _NOTHING)
        elif _is_column(value):
            return _COLUMN
        elif is_array(value):
            most = max(most, _ARRAY if value.ndim else _NOTHING)
        elif not isinstance(value, tuple) and items_of(value):
            most = max(most, _LIST)
    return most


def _all_within(values: Sequence[Any]) -> Iterator[Any]:
    """`values` and all beneath them, a level at a time, less strings and numbers."""
    seen: dict[int, object] = {}
    for depth in range(MAX_DEPTH + 2):
        if PLAIN.issuperset(map(type, values)):
            return
        below: list[Any] = []
        for value in values:
            if type(value) is list and depth < 2:
                yield value
                below += value[:JUDGED]
            elif type(value) not in PLAIN and (depth < 4 or id(value) not in seen):
                if depth >= 4:  # Most searches end sooner, and need not look out for cycles.
                    seen[id(value)] = value
                yield value
                plan = plan_of(type(value))
                children = plan.contents()(value)
                below += islice(children, JUDGED) if plan.kind == SEQUENCE else children
        values = below


def _is_column(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.ndim > 0
    if isinstance(value, tuple):
        return plan_of(type(value)).kind == SEQUENCE and _are_texts(_first_present(value))
    plan = plan_of(type(value))
    return isinstance(value, Rows) or (plan.is_leaf and "batch_size" in plan.operations)


def _first_present(items: Sequence[Any]) -> Sequence[Any]:
    head = items[:JUDGED]
    if type(None) not in set(map(type, head)):
        return head
    return list(islice((item for item in items if item is not None), JUDGED))


def _are_numbers(items: Sequence[Any]) -> bool:
    return all(
        hasattr(cls, "real") and not hasattr(cls, "__len__") for cls in set(map(type, items))
    )


def _are_texts(items: Sequence[Any]) -> bool:
    return bool(items) and all(isinstance(item, TEXT) for item in items)


def _are_all_rows(items: Sequence[Any]) -> bool:
    return all(isinstance(item, Rows) for item in items)


def _has_rules_for_fields(rules: Rules, items: Sequence[Any]) -> bool:
    """An Axis above some tensors says that they have the rows, and so does a rule by position."""
    if rules.axis is not None and rules.axis.counts is None:
        return holds_data(items)
    return any(entry.is_position for entry in rules.keep)


def _are_alike(items: Sequence[Any]) -> bool:
    """What is empty is like anything, unless nothing is full and it has a shape of its own."""
    data = list(filter(is_data, items))
    full = [item for item in data if _element_count(item)]
    kinds = set(map(_likeness, full or filter(_is_no_placeholder, data)))
    others = [item for item in items if not is_data(item)]
    return len(kinds | {type(item) for item in others if type(item) is not list or item}) < 2


def _are_unlike_tensors(first: Any, second: Any) -> bool:
    """As images and their labels are."""
    is_unlike = type(first) is Tensor is type(second) and first.dtype is not second.dtype
    return is_unlike and bool(first.ndim and first.numel() and second.numel())


def _element_count(data: Any) -> int:
    count: int = data.numel() if isinstance(data, Tensor) else data.size
    return count


def _is_no_placeholder(empty: Any) -> bool:
    """`tensor([])` and `array([])` say nothing of what is missing."""
    return empty.ndim != 1 or "float" not in str(empty.dtype)


def _likeness(data: Any) -> object:
    is_text = getattr(data.dtype, "kind", "") in ("S", "U", "T")
    return type(data), str if is_text else data.dtype, data.ndim


def _is_keyed(value: object) -> bool:
    return bool(plan_of(type(value)).kind & (MAPPING | RECORD))


def _has_dimension(value: Any) -> bool:
    return is_data(value) and value.ndim > 0


def _is_no_image(value: Any) -> bool:
    return _has_dimension(value) and value.ndim != 3


def _could_have_rows(value: object, plan: Plan) -> bool:
    if plan.cls in PLAIN or plan.is_users_choice or isinstance(value, _SINGLE):
        return False
    shape = getattr(value, "shape", None)
    if isinstance(shape, tuple):
        return bool(shape)
    return hasattr(plan.cls, "__len__") and hasattr(plan.cls, "__getitem__")


def _has_only_attributes(collection: Any, plan: Plan) -> bool:
    keys = plan.form.open(collection)[0]
    is_filled = hasattr(collection, "__len__") and len(collection) > 0
    return is_filled and not plan.is_opaque and all(type(key) is Attr for key in keys)


def _as(cls: type, sequence: Any) -> Any:
    """A sequence that has attributes stays as it is, since it would lose them."""
    plan, items = plan_of(type(sequence)), items_of(sequence)
    if items is None or plan.is_opaque:
        return sequence
    is_bare = isinstance(plan.storage, Positions) or len(plan.form.open(sequence)[0]) == len(items)
    return cls(items) if is_bare else sequence
