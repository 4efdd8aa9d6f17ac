"""The laws that a type's own row operations must obey, which `check_collection` calls "batching".

A law returns a complaint, or None if it holds. It works on two batches of one class and shape:

- `sample` is the user's.
- `other` is a copy with other floats, so that a row from the wrong batch shows.

An operation is the type's *own* if the type defines it, and else *derived* from the others. A type
may refuse an own operation with a `StructureError`, and the laws that need it are then skipped.
"""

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

_REFUSED = object()


def broken_row_law(sample: Any) -> str | None:
    """The complaint of the first law that the row operations of `sample` break, if any."""
    other = sample.clone() if isinstance(sample, Tensor) else marked_copy(sample)[0]
    size = _size_by_own_operations(sample)
    complaint = _broken_collate(sample, other, size)
    if complaint or not size:
        return complaint

    can_join = not _refuses(sample, "concat", [other])
    if _offers(sample, "take", torch.tensor([0])):
        complaint = _broken_take(sample)
        if can_join and not complaint:
            complaint = _broken_take_of_join(sample, other)
    return (
        complaint
        or _broken_sample(sample)
        or _broken_put(sample, other)
        or _broken_split_or_concat(sample, other, size, can_join)
    )


def _size_by_own_operations(sample: Any) -> int | None:
    """The number of rows, or None if the type leaves rows to its children or says it has none."""
    has_no_size = _is_own(sample, "batch_size") and (
        _call_own(sample, "batch_size") in (_REFUSED, NotImplemented)
    )
    has_own_rows = any(_is_own(sample, name) for name in BATCHING if name != "collate")
    return batch_size(sample) if has_own_rows and not has_no_size else None


def _broken_collate(sample: Any, other: Any, size: int | None) -> str | None:
    """Three samples must give three rows, or all of their own rows, as PackedSequences do."""
    if not _offers(sample, "collate", [other, other]):
        return None
    found = _unless_refused(batch_size, collate([sample, other, other]))
    if found not in (_REFUSED, 3, 3 * (size or 1)):
        return f"three samples were collated into a batch of {found}"
    return None


def _broken_take(sample: Any) -> str | None:
    """`take` must give the rows that were asked for, and keep dtypes and plain attributes."""
    rows = _rows(sample)
    order = [len(rows) - 1, 0, len(rows) - 1]
    if not same_value(_rows(take(sample, order)), [rows[index] for index in order]):
        return f"`take` with the indices {order} does not give those rows, in that order"
    whole = _take_all(sample)
    if {each.dtype for each in _payload(whole)} - {each.dtype for each in leaves(sample)}:
        return "`take` changes a dtype"
    plain = _plain_attributes(sample)
    if plan_of(type(sample)).has_unknown_frame and (name := changed_attribute(plain, whole)):
        return f".{name} is lost or changed by a `take` of all the rows"
    # These two may be refused, but must raise no other error.
    _unless_refused(take, sample, [])
    _unless_refused(uncollate, sample)
    return None


def _broken_take_of_join(sample: Any, other: Any) -> str | None:
    """`take` must agree with `concat` on where each row is."""
    joined = concat([sample, other])
    if type(joined) is not type(sample):
        return None
    rows = _rows(sample)
    if not same_value(_rows(joined), rows + _rows(other)):
        return "`take` does not find the rows of two batches where `concat` put them"
    # Rows are read by `take`, so one that ignores its indices has passed so far. If all rows read
    # as the first, the whole batch must be the first row repeated.
    if all(same_value(row, rows[0]) for row in rows):
        repeated = concat([take(sample, [0])] * len(rows))
        if not same_value(_payload(_take_all(sample)), _payload(repeated)):
            return "`take` gives the same row for every index"
    return None


def _broken_sample(batch: Any) -> str | None:
    """An own `sample` is only a shortcut, so it must agree with `uncollate`."""
    samples: Any = _unless_refused(uncollate, batch) if _is_own(batch, "sample") else ()
    for index, expected in enumerate(() if samples is _REFUSED else samples):
        if not same_value(found := take(batch, index), expected):
            return f"`sample` with the index {index} does not give what `uncollate` gives there"
        if name := changed_attribute(_plain_attributes(expected), found):
            return f".{name} is lost or changed by `sample`"
    return None


def _broken_put(sample: Any, other: Any) -> str | None:
    """An own `put` must write the rows that it is given, and no others."""
    if not _is_own(sample, "put"):
        return None
    try:
        rows, new = _rows(sample), _rows(other)
        last = len(rows) - 1
        # A row first gets its own counterpart, since a type may refuse a row of another shape.
        for targets, sources in [([last], [last]), ([last, 0], [0, last])][: len(rows)]:
            buffer, expected = apply(Tensor.clone, _take_all(sample)), list(rows)
            put(buffer, targets, take(other, sources))
            for target, source in zip(targets, sources, strict=True):
                expected[target] = new[source]
            if not same_value(_rows(buffer), expected):
                return f"`put` with the indices {targets} does not write those rows and no others"
    except StructureError:
        pass  # The type refuses the `put`, or a `take` that would show what was written.
    return None


def _broken_split_or_concat(sample: Any, other: Any, size: int, can_join: bool) -> str | None:
    """`split`, `uncollate` and `concat` must give the right number of rows, and undo each other."""
    sizes = [size - size // 2, size // 2] if size > 1 else [1]
    can_split = _has_split_to_check(sample, sizes)
    if can_split and (found := list(map(batch_size, split(sample, sizes)))) != sizes:
        return f"a split into {sizes} gave batches of {found}"
    if _offers(sample, "uncollate"):
        uncollate(sample)  # This raises if the number of samples is wrong.
    if not can_join or type(joined := concat([sample, other])) is not type(sample):
        return None
    concat([sample, other, other])  # This raises if the number of rows is wrong.
    if not can_split:
        return None
    # The expected halves go through `split` too, which may expand a tensor that was broadcast.
    halves = [split(each, size)[0] for each in (sample, other)]
    if not same_value(_payload(split(joined, size)), _payload(halves)):
        return "`split` does not undo `concat`"
    return None


def _has_split_to_check(sample: Any, sizes: list[int]) -> bool:
    """A `split` that is derived from the type's own `take` has been checked with that `take`."""
    if _is_own(sample, "split"):
        return not _refuses(sample, "split", sizes)
    return not _is_own(sample, "take")


def _plain_attributes(obj: object) -> dict[str, Any]:
    return {name: x for name, x in attributes_to_compare(obj).items() if not holds_tensors(x)}


def _take_all(batch: Any) -> Any:
    return take(batch, list(range(batch_size(batch))))


def _rows(batch: object) -> list[list[Any]]:
    """The payload of each row, as `take` gives it."""
    return [_payload(take(batch, [index])) for index in range(batch_size(batch))]


def _payload(batch: object) -> list[Any]:
    """The floating tensors of a batch, or all its tensors if none is floating.

    Beside floats, integer tensors may be offsets or the like, which need not come back unchanged.
    """
    tensors = leaves(batch)
    return [each for each in tensors if each.is_floating_point()] or tensors


def _is_own(sample: Any, operation: str) -> bool:
    return operation in plan_of(type(sample)).operations


def _offers(sample: Any, operation: str, *arguments: object) -> bool:
    """Whether the type has its own `operation`, which accepts these arguments."""
    return _is_own(sample, operation) and _call_own(sample, operation, *arguments) is not _REFUSED


def _refuses(sample: Any, operation: str, *arguments: object) -> bool:
    """Whether the type has its own `operation`, which refuses these arguments."""
    return _is_own(sample, operation) and _call_own(sample, operation, *arguments) is _REFUSED


def _call_own(sample: Any, operation: str, *arguments: object) -> object:
    return _unless_refused(plan_of(type(sample)).operations[operation], sample, *arguments)


def _unless_refused(function: Callable[..., object], *arguments: object) -> object:
    """The result of the call, or `_REFUSED` if it raises a `StructureError`."""
    try:
        return function(*arguments)
    except StructureError:
        return _REFUSED
