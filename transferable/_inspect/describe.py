"""`describe`: a batch as a table.

Each line shows one *spot*: a value with its path and rules (see `survey.py`). In a long container,
children like those already shown are *folded* into one line. The *usual device* is the one that
most of the tensors are on. A *fault* is a NaN or an infinity.
"""

from __future__ import annotations

import reprlib
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from transferable._arrays import byte_count
from transferable._dispatch.form import SEQUENCE
from transferable._inspect.survey import Spot, Survey
from transferable._inspect.values import NO_VALUES, Values, span_text, values_of
from transferable._messages.errors import show
from transferable._messages.formatting import brief, plural, size_text
from transferable._rules.keep import AS_IS, DEVICE, Keep
from transferable._walk.walk import entry_point

# Siblings that are alike are folded in containers longer than these.
_LONG_SEQUENCE, _LONG_MAPPING = 6, 32
_SHOWN_OF_EACH_KIND, _SHOWN_OF_EACH_FAULTY_KIND = 2, 8
_KEEP_FLAGS = sum(rule.value for rule in Keep)


# Not attrs, whose frozen classes torch.compile 2.14 cannot construct.
class _Line(NamedTuple):
    """The cells of one line of the table."""

    path: str
    cls: str = ""
    summary: str = ""
    device: str = ""
    size: str = ""
    values: str = ""
    note: str = ""


class _Facts(NamedTuple):
    """What is known of the whole batch before any line is written."""

    usual_device: torch.device | None
    # By the id of each value. It is empty unless the user asked for values.
    values: dict[int, Values]

    def values_at(self, spot: Spot) -> Values:
        return self.values.get(id(spot.value), NO_VALUES)


@entry_point
def describe(batch: Any, *, values: bool = False) -> str:
    """Return a table of a batch, with each value's path and class, and each tensor's shape.

    It points out tensors on an unusual device, and tensors that no walk reaches.

    Args:
        batch: Any nesting of supported types. It is not changed.
        values: Whether to add the range and mean of each tensor's and array's finite elements, or
            its only element. For NaN and infinity, the table gets their count and first indices.
            This reads all the data, and waits once for each accelerator.

    Example:
        >>> import torch, transferable as tr
        >>> print(tr.describe({"x": torch.tensor([1.0, torch.nan, 2.0])}, values=True))
        batch    dict
          ['x']  Tensor  f32[3]  cpu  12 B  1 to 2, mean 1.5  <-- 1 NaN at [1]
        total: 1 tensor, 12 B on cpu
    """
    survey = Survey()
    root = survey.of(batch)
    assert root is not None
    # Innermost first, so that a hidden tensor is listed under its nearest owner.
    for spot in reversed(list(root.with_descendants())):
        spot.inside += survey.hidden_in(spot)
    tensors = _tensors_in([root])
    devices = Counter(tensor.device for tensor in tensors)
    usual_device = devices.most_common(1)[0][0] if devices else None
    facts = _Facts(usual_device, values_of(root.with_descendants()) if values else {})
    lines = [*_aligned(list(_lines(root, None, facts, 0))), _total_line(tensors, devices)]
    hiding = filter(_has_unreached, root.with_descendants())
    owners = {spot.plan.cls.__qualname__ for spot in hiding}
    if owners:
        lines.append(
            f"No walk reaches some tensors in {', '.join(sorted(owners))}. Describe them with "
            "register_attributes, register_collection or __transfer__."
        )
    return "\n".join(lines)


def _total_line(tensors: list[torch.Tensor], devices: Counter[torch.device]) -> str:
    """Such as "total: 3 tensors, 96 B (2 on cuda:0, 1 on cpu)"."""
    total = f"total: {plural(len(tensors), 'tensor')}, {size_text(sum(map(byte_count, tensors)))}"
    if len(devices) > 1:
        counts = ", ".join(f"{count} on {device}" for device, count in devices.most_common())
        return f"{total} ({counts})"
    return f"{total} on {tensors[0].device}" if tensors else total


def _lines(spot: Spot, parent: Spot | None, facts: _Facts, depth: int) -> Iterator[_Line]:
    """The line for `spot`, and then the lines for all that is inside it."""
    indent, value = "  " * depth, spot.value
    path = indent + (show(spot.path).removeprefix("batch") if depth else "batch")
    cls, note = spot.plan.cls.__name__, _note(spot, parent, facts)
    values = facts.values_at(spot).text
    if spot.is_tensor:
        size = size_text(byte_count(value))
        yield _Line(path, cls, brief(value), str(value.device), size, values, note)
        return
    if spot.plan.is_array:
        yield _Line(path, cls, brief(value), size=size_text(value.nbytes), values=values, note=note)
        return
    if _fits_one_line(spot, facts):
        kinds = " | ".join(dict.fromkeys(each.plan.cls.__name__ for each in spot.inside))
        span = _span_in(spot.inside, facts)
        yield _Line(path, cls, f"{len(spot.inside)} x {kinds}", values=span, note=note)
        return
    yield _Line(path, cls, _summary(spot), values=values, note=note)
    shown, folded = _fold(spot, facts)
    for child in shown:
        yield from _lines(child, spot, facts, depth + 1)
    if folded:
        yield _folded_line(folded, indent, facts)


def _folded_line(folded: list[Spot], indent: str, facts: _Facts) -> _Line:
    """The line that stands for the `folded` children. It counts those that have a fault."""
    tensors = _tensors_in(folded)
    faulty = sum(bool(_faults_in(child, facts)) for child in folded)
    return _Line(
        f"{indent}  ... {len(folded)} more like these",
        device=", ".join(dict.fromkeys(str(tensor.device) for tensor in tensors)),
        size=size_text(sum(map(byte_count, tensors))) if tensors else "",
        values=_span_in(folded, facts),
        note=f"<-- {faulty} with NaN or infinity" if faulty else "",
    )


def _span_in(spots: list[Spot], facts: _Facts) -> str:
    """The range of all the finite numbers at or beneath `spots`."""
    beneath = _at_or_beneath(spots) if facts.values else []
    return span_text([end for each in beneath for end in facts.values_at(each).span])


def _faults_in(child: Spot, facts: _Facts) -> frozenset[Hashable]:
    """Each kind of fault at or beneath `child`, with the name of the field that has it."""
    return frozenset(
        (None if each is child else each.path[-1], faults)
        for each in (child.with_descendants() if facts.values else ())
        if (faults := facts.values_at(each).faults)
    )


def _fits_one_line(spot: Spot, facts: _Facts) -> bool:
    """Whether a spot is a sequence of single values, none of which is a fault."""
    is_filled_sequence = spot.plan.kind == SEQUENCE and bool(spot.inside)
    are_single = is_filled_sequence and all(map(_is_single_value, spot.inside))
    return are_single and not _faults_in(spot, facts)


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


def _note(spot: Spot, parent: Spot | None, facts: _Facts) -> str:
    """The last cell: faults, an unusual device, an unreached tensor, or a rule that starts."""
    fault_text = facts.values_at(spot).fault_text
    notes = [f"<-- {fault_text}"] if fault_text else []
    if spot.is_tensor and spot.value.device != facts.usual_device:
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


def _fold(spot: Spot, facts: _Facts) -> tuple[list[Spot], list[Spot]]:
    """The children to show, and the children to fold.

    A child is folded only if others with the same classes, dtypes, devices, rules and faults are
    shown, so the odd one out is always shown.
    """
    is_list = spot.plan.kind == SEQUENCE or spot.plan.is_leaf
    if len(spot.inside) <= (_LONG_SEQUENCE if is_list else _LONG_MAPPING):
        return spot.inside, []
    shown, folded = list[Spot](), list[Spot]()
    counts: Counter[Hashable] = Counter()
    for child in spot.inside:
        likeness = frozenset(
            (each.plan.cls, bool(each.hidden_at), each.rules.flags, _kind_of_data(each))
            for each in child.with_descendants()
        )
        faults = _faults_in(child, facts)
        counts[likeness, faults] += 1
        most = _SHOWN_OF_EACH_FAULTY_KIND if faults else _SHOWN_OF_EACH_KIND
        (shown if counts[likeness, faults] <= most else folded).append(child)
    return shown, folded


def _kind_of_data(spot: Spot) -> Hashable:
    """A tensor's dtype and device, an array's kind of dtype, or False for any other value."""
    if spot.is_tensor:
        return spot.value.dtype, spot.value.device
    return spot.plan.is_array and getattr(spot.value.dtype, "kind", None)


def _tensors_in(spots: Iterable[Spot]) -> list[torch.Tensor]:
    """The tensors at or beneath `spots`, each once."""
    found = {id(each.value): each.value for each in _at_or_beneath(spots) if each.is_tensor}
    return list(found.values())


def _at_or_beneath(spots: Iterable[Spot]) -> list[Spot]:
    return [each for spot in spots for each in spot.with_descendants()]


def _aligned(lines: list[_Line]) -> list[str]:
    """The lines as text, in columns of equal width. A column that is all empty is left out."""
    columns = []
    for name in _Line._fields:
        cells: list[str] = [getattr(line, name) for line in lines]
        if width := max(map(len, cells)):
            columns.append([x.rjust(width) if name == "size" else x.ljust(width) for x in cells])
    return ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
