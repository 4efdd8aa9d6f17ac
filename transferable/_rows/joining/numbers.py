"""Turning numbers, lists of numbers and arrays into tensors, with their values intact."""

import array
import sys
from collections.abc import Collection, Sequence
from itertools import chain
from operator import attrgetter, countOf
from typing import Any

import torch
from torch import Tensor

from transferable._arrays import is_array, is_numpy
from transferable._messages.errors import StructureError
from transferable._walk.pairing import different_kinds

# From the narrowest to the widest. A Python float is a float64, whatever torch's default is.
_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_dtype_of = attrgetter("dtype")


def is_number(cls: type) -> bool:
    if issubclass(cls, (int, float, complex)):
        return True
    return is_numpy(cls, "number", "bool_") and not is_numpy(cls, "timedelta64")


def is_numeric_array(value: Any) -> bool:
    return is_array(value) and value.dtype.kind in "biufc"


def number_classes(items: Sequence[Any]) -> set[type] | None:
    """The classes in a list, perhaps a nested one, unless it holds anything but numbers."""
    classes = set(map(type, items))
    while classes and classes <= {list, tuple}:
        items = list(chain.from_iterable(items))
        classes = set(map(type, items))
    return classes if all(map(is_number, classes)) else None


def from_numbers(values: Sequence[Any], classes: Collection[type]) -> Tensor:
    """`classes` are those of the numbers. `values` may be nested."""
    try:
        if len(classes) == 1 and (dtype := _DTYPES.get(next(iter(classes)))):
            return torch.tensor(values, dtype=dtype)
        if not _DTYPES.keys() >= set(classes) and any(is_numpy(cls, "generic") for cls in classes):
            return from_array(sys.modules["numpy"].array(values))
        widest = torch.int64 if not classes else torch.bool
        for base, dtype in _DTYPES.items():
            if any(issubclass(cls, base) and (base is bool) == (cls is bool) for cls in classes):
                widest = dtype
        return torch.tensor(values, dtype=widest)
    except (TypeError, ValueError, RuntimeError, OverflowError) as problem:
        raise StructureError(
            f"these numbers make no tensor: {problem}. Make the inner lists of a sample equally "
            "long, or mark the field Keep.LIST to keep them as they are."
        ) from None


def from_array(value: Any) -> Tensor:
    """It shares the array's memory where torch can."""
    if is_masked(value):
        raise StructureError(
            "a tensor cannot hold this array's mask. Call .filled(), and keep the mask in a field "
            "of its own, or mark the field Keep.LIST."
        )
    is_shareable = value.flags.writeable and value.dtype.isnative
    if not is_shareable or any(stride < 0 or stride % value.itemsize for stride in value.strides):
        value = value.astype(value.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(value)


def is_masked(value: object) -> bool:
    return is_array(value) and hasattr(value, "mask")


def as_tensor(value: Any, like: object) -> Tensor:
    """For what stands opposite `like`: a tensor, an array, a number or a list of numbers."""
    if isinstance(value, Tensor):
        return value
    if is_numeric_array(value):
        return from_array(value)
    classes = number_classes(value if isinstance(value, list) else [value])
    if classes is None or isinstance(value, tuple):
        raise different_kinds(type(like), value)
    return from_numbers(value, classes)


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


def int_tensors(lists: Sequence[Any]) -> Sequence[Tensor] | None:
    """A tensor for each list of Python's ints, in a fraction of the time that torch takes."""
    flat = array.array("q")
    try:
        for each in lists:
            # The sum tells Python's ints from what only converts to one, such as a tensor.
            if type(each) is not list or (each and type(each[0]) is not int):
                return None
            if type(sum(each)) is not int:
                return None
            flat.fromlist(each)
    except (TypeError, OverflowError, RuntimeError, ValueError):
        return None
    if not flat:
        return None
    return torch.frombuffer(flat, dtype=torch.int64).split_with_sizes(list(map(len, lists)))


def tensor_like(target: Tensor, source: Tensor) -> Tensor:
    """`source` on the device and in the dtype of `target`. Only floats may round."""
    dtype = target.dtype
    source = source.to(target.device) if target.is_cpu else source
    if source.is_complex() and not dtype.is_complex:
        raise _does_not_fit(dtype)
    if source.dtype is not dtype and source.is_cpu:
        cast = source.to(dtype)
        if _is_inexact(dtype) and _is_inexact(source.dtype):
            # Only the narrowest dtypes overflow at numbers that occur.
            fits = dtype.itemsize > 2 or torch.equal(cast.float().isfinite(), source.isfinite())
        else:
            fits = survives(source, cast)
        if not fits:
            raise _does_not_fit(dtype)
        source = cast
    return source.to(target.device, dtype)


def survives(source: Tensor, cast: Tensor) -> bool:
    """Whether a cast has kept every value."""
    if source.dtype.is_signed != cast.dtype.is_signed and source.numel():
        # A negative number can wrap around, and back again.
        signed = source if source.dtype.is_signed else cast
        if not _is_inexact(signed.dtype) and signed.min() < 0:
            return False
    return torch.equal(cast.to(source.dtype), source)


def array_like(target: Any, source: Any) -> Any:
    """A copy of `source` in the dtype of `target`, by the same rule."""
    numpy, kind = sys.modules["numpy"], target.dtype.kind
    if isinstance(source, Tensor):
        source = (source.float() if source.dtype is torch.bfloat16 else source).numpy(force=True)
    if is_masked(source) and not is_masked(target) and numpy.any(source.mask):
        raise StructureError("this has a mask, and the buffer's array has none to keep it in.")
    try:
        given = numpy.asanyarray(source, object if kind == "O" else None)
        is_same_kind = kind == "O" or _family(given.dtype.kind) == _family(kind) or not given.size
        if kind == "V" and given.dtype != target.dtype:  # NumPy would pair the fields by position.
            raise _does_not_fit(target.dtype)
        if not is_same_kind or (given.dtype.kind == "c" and kind not in "cO"):
            raise _does_not_fit(target.dtype)
        with numpy.errstate(all="ignore"):
            new = given.astype(target.dtype)
    except (TypeError, ValueError, OverflowError):
        raise _does_not_fit(target.dtype) from None
    if kind == "f" and given.dtype.kind == "f":
        fits = numpy.array_equal(numpy.isfinite(new), numpy.isfinite(given))
    else:
        fits = kind not in "biufSUMm" or numpy.array_equal(new, given, equal_nan=kind in "Mm")
    if not fits:
        raise _does_not_fit(target.dtype)
    return new


def joined_arrays(arrays: Sequence[Any], dim: int) -> Any:
    numpy, kinds = sys.modules["numpy"], {each.dtype.kind for each in arrays}
    if len(set(map(_family, kinds))) > 1 and "O" not in kinds:
        raise mixed_dtypes(arrays)
    joined = (numpy.ma if any(map(is_masked, arrays)) else numpy).concatenate(arrays, dim)
    for each in arrays if len(kinds) > 1 and joined.dtype.kind in "fc" else ():
        if each.dtype.kind in "iu" and (each.astype(joined.dtype).astype(each.dtype) != each).any():
            raise mixed_dtypes(arrays)
    return joined


def mixed_dtypes(values: Sequence[Any]) -> StructureError:
    dtypes = ", ".join(dict.fromkeys(str(each.dtype) for each in values))
    return StructureError(f"joining {dtypes} would change some values. Cast them to one dtype.")


def _family(kind: str) -> str:
    return "number" if kind in "biufc" else "text" if kind in "UT" else kind


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _does_not_fit(dtype: object) -> StructureError:
    return StructureError(
        f"this field is {dtype}, which cannot hold the new values. Give it a dtype that can, or "
        "convert them first."
    )


def number_like(number: Any, dtype: torch.dtype) -> complex:
    """`number` as a Python number that torch will not promote `dtype` for."""
    value: complex = number.item() if hasattr(number, "item") else number
    if _is_inexact(dtype) and type(value) is not complex:
        return value
    if type(value) is int and value == 0:  # The usual one needs no check.
        return False if dtype is torch.bool else value
    like = torch.empty(0, dtype=dtype, device="cpu")
    return tensor_like(like, as_tensor(value, like=like)).item()
