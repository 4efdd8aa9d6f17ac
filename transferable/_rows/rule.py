"""The rule for rows: what a value is to its batch. Types decide, and sizes only check."""

import enum
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from transferable._dispatch.cache import plan_of
from transferable._dispatch.form import MAPPING, RECORD, SEQUENCE
from transferable._dispatch.plan import Plan
from transferable._dispatch.search import PLAIN
from transferable._messages.errors import StructureError
from transferable._messages.formatting import brief, plural
from transferable._rows.contents import (
    A_COLUMN,
    AN_ARRAY,
    NO_ROWS,
    TEXT,
    are_texts,
    computes_its_items,
    holds_data,
    items_of,
    most_held,
)
from transferable._rows.data import has_dimension, is_data
from transferable._rows.unclear import noun_for, unclear
from transferable._rules.keep import FIELDS, LIST
from transferable._rules.rules import NO_RULES, Rules
from transferable._types.likeness import JUDGED, are_alike, judged_items
from transferable._types.rows import Fields, Rows

# These have a length and items, and are one value all the same. A leaf tuple is a `torch.Size`.
_SINGLE_VALUES = (*TEXT, bytearray, memoryview, tuple, type, enum.Enum)


class Reading(enum.Enum):
    """What a value is to its batch. After the first four come refusals, each with its problem."""

    ROWS = "rows"
    ITEMS = "one item for each sample"
    FIELDS = "fields"
    WHOLE = "a value of the whole batch"

    SAMPLES_OR_FIELDS = "could hold samples or fields."
    SAMPLES_OR_CONSTANT = "could hold samples or be a constant."
    SAMPLES_OR_STEPS = (
        "lies beneath an Axis, and could have its samples in the outer list or in the inner ones."
    )
    UNKNOWN_ROWS = "could have rows or be a constant."
    NO_LIST = "is under Keep.LIST, but is no list with one item for each sample."


# What a refusal advises if no `keep=` can be offered.
_CURES = {
    Reading.SAMPLES_OR_FIELDS: "For samples, make it Rows. For fields, make it Fields.",
    Reading.SAMPLES_OR_CONSTANT: (
        "For samples, make it Rows. For a constant, mark it Keep.WHOLE. For fields, such as "
        "losses, make it Fields."
    ),
    Reading.SAMPLES_OR_STEPS: "For the outer, make it Rows. For the inner, make it Rows of Rows.",
    Reading.UNKNOWN_ROWS: (
        "For rows, make it a tensor, an array or Rows, or register its batching operations. For a "
        "constant, mark it Keep.WHOLE."
    ),
    Reading.NO_LIST: "Make it a list, or take the rule off it.",
}


def reading_of(value: Any, rules: Rules = NO_RULES, *, is_outermost: bool = False) -> Reading:
    """How a value is read, unless its type has batching operations of its own."""
    # The rest of the rule agrees with these two lines, but takes several times as long.
    if type(value) is tuple and _is_tuple_of_fields(value, rules, is_outermost=is_outermost):
        return Reading.FIELDS
    if _is_images_and_labels(value) and not rules.flags & LIST:
        return Reading.FIELDS
    items = items_of(value)
    if items is None:
        return _reading_by_type(value, rules)
    judged = judged_items(items)
    if said := _reading_as_said(value, judged, rules):
        return said
    if not items:
        return Reading.WHOLE
    if isinstance(value, tuple):
        return _reading_of_tuple(judged, is_outermost=is_outermost)
    return _reading_of_list(judged, rules, is_outermost=is_outermost)


def always_holds_fields(plan: Plan) -> bool:
    """Whether the class alone shows that its instances hold fields, as for a dataclass."""
    return plan.cls is dict or not (plan.is_leaf or plan.kind in (SEQUENCE, MAPPING))


def refusal(value: object, reading: Reading) -> StructureError:
    cure = _CURES[reading]
    if type(value) is tuple and reading is not Reading.NO_LIST:
        cure += " If it comes from zip(*samples), the tuples beside it hold samples too."
    return unclear(f"this {_with_contents(value)} {reading.value}", cure)


def _with_contents(value: object) -> str:
    """A value's class and what it holds, such as "list of 5 tensors"."""
    name, items = type(value).__qualname__, items_of(value)
    return f"{name} of {plural(len(items), noun_for(items))}" if items else name


def _reading_by_type(value: Any, rules: Rules) -> Reading:
    """Tensors and arrays have rows, mappings and records hold fields, and the rest is constant."""
    plan = plan_of(type(value))
    if not plan.is_leaf:
        hides_its_items = plan.kind == SEQUENCE and computes_its_items(value, plan)
        return Reading.UNKNOWN_ROWS if hides_its_items else Reading.FIELDS
    if rules.flags & LIST and value is not None:
        return Reading.NO_LIST
    if plan.is_data:
        return Reading.ROWS if value.ndim else Reading.WHOLE
    return Reading.UNKNOWN_ROWS if _could_have_rows(value, plan) else Reading.WHOLE


def _reading_as_said(value: Any, judged: Sequence[Any], rules: Rules) -> Reading | None:
    """What the user has said of a sequence, by its class or by a rule, if anything."""
    if isinstance(value, Rows):
        # Under Axis(1), the rows of `Rows` of `Rows` lie in each of the inner lists.
        has_rows_inside = rules.dim > 0 and value and isinstance(value[0], Rows)
        return Reading.FIELDS if has_rows_inside else Reading.ITEMS
    if rules.flags & LIST:
        return Reading.ITEMS
    if rules.flags & FIELDS and most_held(judged) >= AN_ARRAY:
        return Reading.FIELDS
    if isinstance(value, Fields) or _are_all_rows(judged) or _has_rule_for_fields(judged, rules):
        return Reading.FIELDS
    return None


def _reading_of_tuple(judged: Sequence[Any], *, is_outermost: bool) -> Reading:
    """A tuple holds fields, except that strings are samples, as `default_collate` leaves them."""
    if are_texts(judged):
        return Reading.ITEMS
    if most_held(judged) == NO_ROWS:
        return Reading.SAMPLES_OR_CONSTANT
    if _looks_zipped(judged, is_outermost=is_outermost):
        return Reading.SAMPLES_OR_FIELDS
    return Reading.FIELDS


def _reading_of_list(judged: Sequence[Any], rules: Rules, *, is_outermost: bool) -> Reading:
    """A list holds samples, unless its data differ in kind, as in `[images, labels]`."""
    held = most_held(judged)
    if held >= AN_ARRAY and not are_alike(judged):
        return Reading.FIELDS
    if rules.dim > 0 and judged and type(judged[0]) is list:
        return Reading.SAMPLES_OR_STEPS
    if held == A_COLUMN or (is_outermost and any(map(has_dimension, judged))):
        return Reading.SAMPLES_OR_FIELDS
    return Reading.ITEMS


def _is_images_and_labels(value: Any) -> bool:
    """Whether it is a plain pair of tensors of different dtypes, which is the commonest batch."""
    if type(value) not in (tuple, list) or len(value) != 2:
        return False
    first, second = value
    are_unlike = type(first) is Tensor is type(second) and first.dtype is not second.dtype
    return are_unlike and bool(first.ndim and first.numel() and second.numel())


def _is_tuple_of_fields(items: tuple[Any, ...], rules: Rules, *, is_outermost: bool) -> bool:
    """Whether one item with rows shows at once that a tuple holds fields, as in `(h, c)`."""
    if rules.flags & LIST or not items:
        return False
    ndim = items[0].ndim if type(items[0]) is Tensor else 0
    if is_outermost:
        return ndim > 0 or any(map(has_dimension, items[:JUDGED]))
    may_be_images = ndim == 3 and (rules.axis is None or rules.axis.counts is not None)
    return ndim > 0 and not may_be_images


def _could_have_rows(value: object, plan: Plan) -> bool:
    """Whether an unknown object has a shape, or a length and items, as an HDF5 dataset has."""
    if plan.cls in PLAIN or plan.user_decides_moves or isinstance(value, _SINGLE_VALUES):
        return False
    shape = getattr(value, "shape", None)
    if isinstance(shape, tuple):
        return bool(shape)
    return hasattr(plan.cls, "__len__") and hasattr(plan.cls, "__getitem__")


def _are_all_rows(items: Sequence[Any]) -> bool:
    """Whether each item is a `Rows`. Most lists show at their first item that they are not."""
    return bool(items) and isinstance(items[0], Rows) and all(isinstance(x, Rows) for x in items)


def _has_rule_for_fields(items: Sequence[Any], rules: Rules) -> bool:
    """An `Axis` above tensors says that they have the rows, and so does a rule for a position."""
    if rules.axis is not None and rules.axis.counts is None:
        return most_held(items) == A_COLUMN and holds_data(items)
    if not rules.keep:
        return False
    return any(group.is_position for group in rules.keep) and most_held(items) == A_COLUMN


def _looks_zipped(items: Sequence[Any], *, is_outermost: bool) -> bool:
    """Whether a tuple may come from `zip(*samples)`, and so hold samples, or tuples of them."""
    if is_outermost:  # As in `((image, image), (label, label))`.
        lengths = {len(item) if type(item) is tuple else None for item in items}
        are_parallel = len(lengths) == 1 and None not in lengths
        return are_parallel and any(any(map(is_data, item[:JUDGED])) for item in items)
    plan = plan_of(type(items[0]))
    if plan.is_tensor:  # Images of several sizes, unlike an LSTM's `(h, c)`.
        are_images = items[0].ndim == 3 and are_alike(items)
        return are_images and len({brief(item) for item in items if is_data(item)}) > 1
    return bool(plan.kind & (MAPPING | RECORD)) and are_alike(items)
