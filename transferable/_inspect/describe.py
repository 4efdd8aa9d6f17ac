"""`describe`: a batch as a table.

Each line shows one *spot*: a value with its path and rules (see `survey.py`). In a long container,
children like those already shown are *folded* into one line. The *usual device* is the one that
most of the tensors are on.
"""

import reprlib
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import attrs
import torch

from transferable._arrays import byte_count
from transferable._dispatch.form import SEQUENCE
from transferable._inspect.survey import Spot, Survey
from transferable._messages.errors import show
from transferable._messages.formatting import brief, plural, size_text
from transferable._rules.keep import AS_IS, DEVICE, Keep
from transferable._walk.walk import entry_point

# Siblings that are alike are folded in containers longer than these.
_LONG_SEQUENCE, _LONG_MAPPING = 6, 32
_SHOWN_OF_EACH_KIND = 2
_KEEP_FLAGS = sum(rule.value for rule in Keep)


@attrs.frozen
class _Line:
    """The cells of one line of the table."""

    path: str
    cls: str = ""
    summary: str = ""
    device: str = ""
    size: str = ""
    note: str = ""


@entry_point
def describe(batch: Any) -> str:
    """A table of a batch: each value's path and class, and the data in each tensor and array.

    It points out tensors on an unusual device, and tensors that no walk reaches.
    """
    survey = Survey()
    root = survey.of(batch)
    assert root is not None
    for spot in reversed(list(root.with_descendants())):
        spot.inside += survey.hidden_in(spot)
    tensors = _tensors_in([root])
    devices = Counter(tensor.device for tensor in tensors)
    usual_device = devices.most_common(1)[0][0] if devices else None
    lines = _aligned(list(_lines(root, None, usual_device, 0)))

    total = f"total: {plural(len(tensors), 'tensor')}, {size_text(sum(map(byte_count, tensors)))}"
    if len(devices) > 1:
        total += (
            f" ({', '.join(f'{count} on {device}' for device, count in devices.most_common())})"
        )
    elif devices:
        total += f" on {usual_device}"
    lines.append(total)
    owners = {p.plan.cls.__qualname__ for p in root.with_descendants() if _has_unreached(p)}
    if owners:
        lines.append(
            f"No walk reaches some tensors in {', '.join(sorted(owners))}. Describe them with "
            "register_attributes, register_collection or __transfer__."
        )
    return "\n".join(lines)


def _lines(spot: Spot, parent: Spot | None, usual_device: Any, depth: int) -> Iterator[_Line]:
    """The line for `spot`, and then the lines for all that is inside it."""
    indent, value = "  " * depth, spot.value
    path = indent + (show(spot.path).removeprefix("batch") if depth else "batch")
    cls, note = spot.plan.cls.__name__, _note(spot, parent, usual_device)
    if spot.is_tensor:
        yield _Line(path, cls, brief(value), str(value.device), size_text(byte_count(value)), note)
        return
    if spot.plan.is_array:
        yield _Line(path, cls, brief(value), size=size_text(value.nbytes), note=note)
        return
    if spot.plan.kind == SEQUENCE and spot.inside and all(map(_is_single_value, spot.inside)):
        kinds = " | ".join(dict.fromkeys(each.plan.cls.__name__ for each in spot.inside))
        yield _Line(path, cls, f"{len(spot.inside)} x {kinds}", note=note)
        return
    yield _Line(path, cls, _summary(spot), note=note)
    shown, folded = _fold(spot)
    for child in shown:
        yield from _lines(child, spot, usual_device, depth + 1)
    if folded:
        tensors = _tensors_in(folded)
        devices = ", ".join(dict.fromkeys(str(tensor.device) for tensor in tensors))
        size = size_text(sum(map(byte_count, tensors))) if tensors else ""
        yield _Line(f"{indent}  ... {len(folded)} more like these", device=devices, size=size)


def _is_single_value(spot: Spot) -> bool:
    """Whether a spot is a leaf with no tensor or array in it, such as a number or a string."""
    return spot.plan.is_leaf and not (spot.is_tensor or spot.inside or spot.plan.is_array)


def _summary(spot: Spot) -> str:
    """The text for a value that is no tensor or array: "3 items", or a short repr."""
    if spot.plan.is_leaf:
        # Only built-in values are shown, since any other repr would run the user's code.
        is_simple = type(spot.value) in (int, float, bool, str, bytes, range, torch.Size)
        return reprlib.repr(spot.value) if is_simple else ""
    return plural(len(spot.inside), "item") if spot.plan.kind == SEQUENCE and spot.inside else ""


def _note(spot: Spot, parent: Spot | None, usual_device: Any) -> str:
    """The last cell: an unusual device, a tensor that no walk reaches, or a rule that starts."""
    notes = []
    if spot.is_tensor and spot.value.device != usual_device:
        notes.append("other device" if spot.rules.flags & (DEVICE | AS_IS) else "<-- OTHER DEVICE")
    if spot.hidden_at and parent is not None and not spot.rules.flags & AS_IS:
        notes.append("moved only by its owner" if parent.plan.moves_itself else "<-- NOT REACHED")
    if own_flags := _KEEP_FLAGS & spot.rules.flags & ~(parent.rules.flags if parent else 0):
        notes.append(f"Keep.{Keep(own_flags).name}")
    return ", ".join(notes)


def _has_unreached(spot: Spot) -> bool:
    """Whether the value hides a tensor that nothing would move, and that no rule excuses."""
    return not spot.plan.moves_itself and any(
        each.hidden_at and not each.rules.flags & AS_IS for each in spot.inside
    )


def _fold(spot: Spot) -> tuple[list[Spot], list[Spot]]:
    """The children to show, and the children to fold.

    A child is folded only if others with the same classes, dtypes, devices and rules are shown, so
    the odd one out is always shown.
    """
    is_list = spot.plan.kind == SEQUENCE or spot.plan.is_leaf
    if len(spot.inside) <= (_LONG_SEQUENCE if is_list else _LONG_MAPPING):
        return spot.inside, []
    shown, folded = list[Spot](), list[Spot]()
    counts: Counter[Hashable] = Counter()
    for child in spot.inside:
        likeness = frozenset(
            (p.plan.cls, bool(p.hidden_at), p.rules.flags, _kind_of_data(p))
            for p in child.with_descendants()
        )
        counts[likeness] += 1
        (shown if counts[likeness] <= _SHOWN_OF_EACH_KIND else folded).append(child)
    return shown, folded


def _kind_of_data(spot: Spot) -> Hashable:
    """A tensor's dtype and device, an array's kind of dtype, or False for any other value."""
    if spot.is_tensor:
        return spot.value.dtype, spot.value.device
    return spot.plan.is_array and getattr(spot.value.dtype, "kind", None)


def _tensors_in(spots: Iterable[Spot]) -> list[torch.Tensor]:
    """The tensors at or beneath `spots`, each once."""
    found = {id(p.value): p.value for spot in spots for p in spot.with_descendants() if p.is_tensor}
    return list(found.values())


def _aligned(lines: list[_Line]) -> list[str]:
    """The lines as text, in columns of equal width. A column that is all empty is left out."""
    columns = []
    for name in attrs.fields_dict(_Line):
        cells: list[str] = [getattr(line, name) for line in lines]
        if width := max(map(len, cells)):
            columns.append([x.rjust(width) if name == "size" else x.ljust(width) for x in cells])
    return ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
