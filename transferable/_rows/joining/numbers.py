"""The kind of Python's numbers, and turning numbers and lists of them into tensors."""

import array
import reprlib
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from transferable._dispatch.cache import plan_of
from transferable._dispatch.leaf_kind import LeafKind, register_kind
from transferable._messages.errors import StructureError
from transferable._rows.data import is_number
from transferable._rows.joining.dtypes import is_inexact
from transferable._walk.pairing import different_kinds

# From the narrowest to the widest. A Python float is a float64, whatever torch's default is.
_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


class NumberKind(LeafKind):
    """A number belongs to the whole batch, and the numbers of several samples become a tensor."""

    has_shape = False

    def as_tensor(self, value: Any) -> Tensor:
        return from_numbers(value, [type(value)])

    def copy(self, value: Any) -> Any:
        return value

    def stack_at_once(self, values: Sequence[Any]) -> Tensor | None:
        classes = set(map(type, values))
        are_numbers = len(classes) == 1 or all(map(is_number, classes))
        return from_numbers(values, classes) if are_numbers else None

    def tensor_of(self, values: Any, classes: Collection[type]) -> Tensor:
        """A number, or nested lists of numbers of those classes, as one tensor."""
        widest = torch.bool if classes else torch.int64
        for base, dtype in _DTYPES.items():
            if any(issubclass(cls, base) and (base is bool) == (cls is bool) for cls in classes):
                widest = dtype
        return torch.tensor(values, dtype=widest)


_PYTHONS = NumberKind()
for _cls in (int, float, complex):
    register_kind(_cls, _PYTHONS)


def number_classes(items: Sequence[Any]) -> set[type] | None:
    """The classes in a list, perhaps a nested one, unless it holds anything but numbers."""
    classes = set(map(type, items))
    while classes and classes <= {list, tuple}:
        items = list(chain.from_iterable(items))
        classes = set(map(type, items))
    return classes if all(map(is_number, classes)) else None


def from_numbers(values: Any, classes: Collection[type]) -> Tensor:
    """A number, or nested lists of them, as one tensor. `classes` are those of the numbers."""
    try:
        if len(classes) == 1 and (dtype := _DTYPES.get(next(iter(classes)))):
            return torch.tensor(values, dtype=dtype)
        tensor = _kind_for_all(classes).tensor_of(values, classes)
    except (TypeError, ValueError, RuntimeError, OverflowError) as problem:
        for number in _integers_in(values):
            if not -(2**63) <= number < 2**63:
                raise _too_large(number, "does not fit int64") from None
        raise StructureError(
            f"these numbers make no tensor: {problem}. Make the inner lists of a sample equally "
            "long, or mark the field Keep.LIST to keep them as they are."
        ) from None
    if len(classes) > 1 and is_inexact(tensor.dtype):
        _refuse_rounded(values, tensor.dtype)
    return tensor


def _refuse_rounded(values: Any, dtype: torch.dtype) -> None:
    exact_up_to = 2 / torch.finfo(dtype).eps
    for number in _integers_in(values):
        if abs(number) > exact_up_to and torch.tensor(float(number), dtype=dtype).item() != number:
            raise _too_large(number, "would be rounded beside the floats")


def _integers_in(values: Any) -> Iterator[int]:
    if isinstance(values, list | tuple):
        for value in values:
            yield from _integers_in(value)
    elif isinstance(values, Integral):
        yield int(values)


def _too_large(number: int, fate: str) -> StructureError:
    return StructureError(
        f"the number {reprlib.repr(number)} {fate}. Make the values strings, or mark the field "
        "Keep.LIST to keep them as they are."
    )


def _kind_for_all(classes: Collection[type]) -> NumberKind:
    """A library's numbers have dtypes of their own, so its kind converts those beside them too."""
    kinds: list[Any] = [plan_of(cls).leaf_kind for cls in classes]
    return next((kind for kind in kinds if kind is not _PYTHONS), _PYTHONS)


def as_tensor(value: Any, like: object) -> Tensor:
    """A tensor, an array, a number or a list of numbers, which stands opposite `like`."""
    if isinstance(value, Tensor):
        return value
    kind = plan_of(type(value)).leaf_kind
    if kind is not None and kind.is_numeric(value):
        return kind.as_tensor(value)
    if isinstance(value, list) and (classes := number_classes(value)) is not None:
        return from_numbers(value, classes)
    raise different_kinds(type(like), value)


def int_tensors(lists: Sequence[Any]) -> Sequence[Tensor] | None:
    """A tensor for each list of Python's ints, in a fraction of the time that torch takes."""
    flat = array.array("q")
    try:
        for each in lists:
            if type(each) is not list or (each and type(each[0]) is not int):
                return None
            # The sum tells Python's ints from what only converts to one, such as a tensor.
            if type(sum(each)) is not int:
                return None
            flat.fromlist(each)
    except (TypeError, OverflowError, RuntimeError, ValueError):
        return None
    if not flat:
        return None
    return torch.frombuffer(flat, dtype=torch.int64).split_with_sizes(list(map(len, lists)))
