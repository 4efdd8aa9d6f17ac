"""The laws that a type's batching operations must obey."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from transferable._dispatch.cache import holds_tensors, plan_of
from transferable._dispatch.registry import BATCHING
from transferable._messages.errors import StructureError
from transferable._rows.collate import collate
from transferable._rows.operations import batch_size, concat, put, split, take, uncollate
from transferable._testing.probes import attributes_to_compare, changed_attribute, marked_copy
from transferable._tree.apply import apply, leaves
from transferable._tree.equality import same_value


def broken_row_law(sample: Any) -> str | None:
    """How the batching operations are wrong, if they are."""
    other = sample.clone() if isinstance(sample, Tensor) else marked_copy(sample)[0]
    own = plan_of(type(sample)).operations

    def works(name: str, *arguments: object) -> bool:
        """A type may refuse an operation of its own. A derived one must fit with the rest."""
        return name not in own or _unless_refused(own[name], sample, *arguments) is not _REFUSED

    size = None
    has_size = "batch_size" not in own or _unless_refused(own["batch_size"], sample) not in _NO_SIZE
    if own.keys() & set(BATCHING) - {"collate"} and has_size:
        size = batch_size(sample)
    if "collate" in own and works("collate", [other, other]):
        found = _unless_refused(batch_size, collate([sample, other, other]))
        if found not in (_REFUSED, 3, 3 * (size or 1)):
            return f"three samples were collated into a batch of {found}"
    if not size:
        return None

    can_join = works("concat", [other])
    can_take = "take" in own and works("take", torch.tensor([0]))
    if can_take and (complaint := _broken_take(sample, other, can_join)):
        return complaint
    if "put" in own and isinstance(found := _unless_refused(_broken_put, sample, other), str):
        return found

    sizes = [size - size // 2, size // 2] if size > 1 else [1]
    # A `split` that comes from the type's `take` has been checked with it.
    can_split = works("split", sizes) if "split" in own else "take" not in own
    if can_split and (found := list(map(batch_size, split(sample, sizes)))) != sizes:
        return f"a split into {sizes} gave batches of {found}"
    if "uncollate" in own and works("uncollate"):
        uncollate(sample)  # It checks their number.
    if not can_join or type(joined := concat([sample, other])) is not type(sample):
        return None
    concat([sample, other, other])  # It checks the number of rows.
    # Each goes through `split`, which may spell out what was only broadcast.
    halves = [split(each, size)[0] for each in (sample, other)] if can_split else None
    if halves and not same_value(_values(split(joined, size)), _values(halves)):
        return "`split` does not undo `concat`"
    return None


def _broken_take(sample: Any, other: Any, can_join: bool) -> str | None:
    rows = _rows(sample)
    order = [len(rows) - 1, 0, len(rows) - 1]
    if not same_value(_rows(take(sample, order)), [rows[index] for index in order]):
        return f"`take` with the indices {order} does not give those rows, in that order"
    whole = take(sample, list(range(len(rows))))
    if {each.dtype for each in _values(whole)} - {each.dtype for each in leaves(sample)}:
        return "`take` changes a dtype"
    plain = {name: x for name, x in attributes_to_compare(sample).items() if not holds_tensors(x)}
    if plan_of(type(sample)).has_unknown_frame and (name := changed_attribute(plain, whole)):
        return f".{name} is lost or changed by a `take` of all the rows"
    _unless_refused(take, sample, [])
    _unless_refused(uncollate, sample)
    if not can_join or type(joined := concat([sample, other])) is not type(sample):
        return None
    if not same_value(_rows(joined), rows + _rows(other)):
        return "`take` does not find the rows of two batches where `concat` put them"
    # If every row reads as the first, so must the whole.
    if all(same_value(row, rows[0]) for row in rows):
        repeated = concat([take(sample, [0])] * len(rows))
        if not same_value(_values(whole), _values(repeated)):
            return "`take` gives the same row for every index"
    return None


def _broken_put(sample: Any, other: Any) -> str | None:
    rows, new = _rows(sample), _rows(other)
    last = len(rows) - 1
    # The row's own twin comes first, since a type may refuse a row of another shape.
    for targets, sources in [([last], [last]), ([last, 0], [0, last])][: len(rows)]:
        buffer, expected = apply(Tensor.clone, take(sample, list(range(len(rows))))), list(rows)
        put(buffer, targets, take(other, sources))
        for target, source in zip(targets, sources, strict=True):
            expected[target] = new[source]
        if not same_value(_rows(buffer), expected):
            return f"`put` with the indices {targets} does not write those rows and no others"
    return None


def _rows(batch: object) -> list[list[Any]]:
    return [_values(take(batch, [index])) for index in range(batch_size(batch))]


_REFUSED = object()


_NO_SIZE = (_REFUSED, NotImplemented)


def _unless_refused(function: Callable[..., object], *arguments: object) -> object:
    try:
        return function(*arguments)
    except StructureError:
        return _REFUSED


def _values(batch: object) -> list[Any]:
    """Beside floats, integer tensors can be bookkeeping, which need not come back as it was."""
    tensors = leaves(batch)
    return [each for each in tensors if each.is_floating_point()] or tensors
