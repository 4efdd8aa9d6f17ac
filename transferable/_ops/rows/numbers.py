"""Turning numbers, lists of numbers and arrays into tensors."""

import array
import sys
from collections.abc import Sequence
from numbers import Number
from operator import attrgetter, countOf
from typing import Any

import torch
from torch import Tensor

from transferable._core.errors import StructureError
from transferable._core.pad import Pad
from transferable._ops.arrays import is_numpy
from transferable._ops.rows.join import require_all

_dtype_of = attrgetter("dtype")
# Beyond it, float32 rounds off whole units.
_LARGEST_IN_FLOAT32 = 2**24


def stack_numbers(values: Sequence[Any]) -> Tensor:
    dtype = torch.float64 if isinstance(values[0], float) else None
    if countOf(map(type, values), int) == len(values):
        dtype = torch.int64  # torch would find the same, in twice the time.
    try:
        stacked = torch.tensor(values, dtype=dtype)
    except (TypeError, ValueError, RuntimeError):
        require_all(values, lambda value: isinstance(value, Number))
        raise
    is_mixed = dtype is None and isinstance(values[0], int) and stacked.is_floating_point()
    if is_mixed and max(map(abs, values)) > _LARGEST_IN_FLOAT32:
        return torch.tensor(values, dtype=torch.float64)
    return stacked


def is_numeric_array(obj: Any) -> bool:
    return is_numpy(type(obj), "ndarray") and obj.dtype.kind in "biufc"


def from_array(obj: Any) -> Tensor:
    """It shares the array's memory where torch can."""
    if not is_numeric_array(obj):
        return torch.as_tensor(obj)
    is_shareable = obj.flags.writeable and obj.dtype.isnative
    if not is_shareable or any(stride < 0 or stride % obj.itemsize for stride in obj.strides):
        obj = obj.astype(obj.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(obj)


def stack_like_arrays(arrays: Sequence[Any]) -> Tensor | None:
    """In one call, if they agree in class, dtype and shape."""
    first, count, numpy = arrays[0], len(arrays), sys.modules["numpy"]
    if countOf(map(type, arrays), numpy.ndarray) < count:
        return None
    if countOf(map(_dtype_of, arrays), first.dtype) < count or not first.dtype.isnative:
        return None
    try:
        return torch.from_numpy(numpy.array(arrays))
    except ValueError:
        return None


def from_lists(samples: Sequence[Any], pad: Pad) -> Sequence[Tensor] | None:
    """A tensor for each list, unless they hold something other than numbers."""
    if (flat := _flat_ints(samples)) is not None:
        return flat.split_with_sizes(list(map(len, samples)))
    if not all(holds_numbers(each) for each in samples if type(each) is list):
        return None
    require_all(samples, lambda each: type(each) is list or hasattr(each, "shape"))
    empty = torch.tensor([], dtype=torch.int64 if pad.value.real % 1 == 0 else None)
    return [_from_list(each, empty) if type(each) is list else from_array(each) for each in samples]


def holds_numbers(items: Sequence[Any]) -> bool:
    classes = set(map(type, items))
    if classes <= {list, tuple}:
        return all(map(holds_numbers, items))
    return all(issubclass(cls, Number) or is_numpy(cls, "bool_") for cls in classes)


def _flat_ints(samples: Sequence[Any]) -> Tensor | None:
    flat = array.array("q")
    try:
        for sample in samples:
            # The sum tells Python's ints from what only converts to one, such as a tensor.
            if type(sample) is not list or type(sum(sample)) is not int:
                return None
            if sample and type(sample[0]) is bool:
                return None
            flat.fromlist(sample)
    except (TypeError, OverflowError, RuntimeError, ValueError):
        return None
    return torch.frombuffer(flat, dtype=torch.int64) if flat else None


def _from_list(sample: list[Any], empty: Tensor) -> Tensor:
    if not sample:
        return empty
    try:
        tensor = torch.tensor(sample)
    except (TypeError, ValueError, RuntimeError) as problem:
        raise StructureError(
            f"this list is under a Pad, but is no tensor of numbers: {problem}. Make its inner "
            "lists equal in length, or mark the field Keep.LIST."
        ) from None
    if tensor.is_floating_point():
        return tensor.to(torch.get_default_dtype())
    return tensor if tensor.is_complex() or tensor.dtype is torch.bool else tensor.long()
