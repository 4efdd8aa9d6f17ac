"""The one rule for mixed dtypes: every value stays as it is, or the call is refused.

A join promotes to one dtype, and a `put` casts to the buffer's. The only change that is allowed is
that a `put` rounds floats to a narrower float. Where the two dtypes cannot show that a cast is
safe, its values are read, which waits for an accelerator.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from transferable._messages.errors import StructureError

# torch promotes these with no other dtype, so each takes part as the dtype beside it.
_PROMOTED_AS = dict.fromkeys((torch.uint16, torch.uint32, torch.uint64), torch.int64)


def promoted(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The tensors in one dtype, as torch would promote them."""
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) < 2:
        return tensors
    try:
        dtype = reduce(torch.promote_types, [_PROMOTED_AS.get(each, each) for each in dtypes])
    except RuntimeError:  # float8 and quantized dtypes have no promotion.
        raise mixed_dtypes(tensors) from None
    return [_promoted_to(dtype, tensor, tensors) for tensor in tensors]


def _promoted_to(dtype: torch.dtype, tensor: Tensor, joined: Sequence[Tensor]) -> Tensor:
    cast = checked_cast(tensor, dtype)
    if cast is None:
        raise mixed_dtypes(joined)
    return cast


def tensor_like(target: Tensor, source: Tensor) -> Tensor:
    """`source` on the device and in the dtype of `target`, for a `put`."""
    cast = checked_cast(source.cpu() if target.is_cpu else source, target.dtype)
    if cast is None:
        raise does_not_fit(target.dtype)
    return cast.to(target.device)


def checked_cast(source: Tensor, dtype: torch.dtype) -> Tensor | None:
    """`source` in `dtype`, or None if that would do more to a value than round a float."""
    if source.dtype is dtype:
        return source
    if source.is_complex() and not dtype.is_complex:
        return None
    if _holds_all_of(dtype, source.dtype) or not source.numel():
        return source.to(dtype)
    # Whole numbers in a float tensor are an accident, and not worth a wait for an accelerator.
    if is_inexact(source.dtype) and not (is_inexact(dtype) or source.is_cpu):
        return None
    cast = source.to(dtype)
    return cast if source.is_meta or _kept_its_values(source, cast) else None


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _holds_all_of(dtype: torch.dtype, other: torch.dtype) -> bool:
    """Whether `dtype` holds every value of `other`, if floats may round."""
    if is_inexact(other):
        return is_inexact(dtype) and torch.finfo(dtype).max >= torch.finfo(other).max
    lowest, highest = _whole_numbers_in(dtype)
    other_lowest, other_highest = _whole_numbers_in(other)
    return lowest <= other_lowest and other_highest <= highest


def _whole_numbers_in(dtype: torch.dtype) -> tuple[float, float]:
    """The ends of the run of integers that a dtype holds exactly, such as ±2048 for float16."""
    if is_inexact(dtype):
        return -2 / torch.finfo(dtype).eps, 2 / torch.finfo(dtype).eps
    return (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _kept_its_values(source: Tensor, cast: Tensor) -> bool:
    if source.layout is not torch.strided or source.is_nested:  # torch cannot compare these.
        return False
    if is_inexact(source.dtype) and is_inexact(cast.dtype):
        return not _has_overflowed(source, cast)
    if is_inexact(cast.dtype):
        real = cast.real
        return _are_within(real, source.dtype) and torch.equal(real.to(source.dtype), source)
    if is_inexact(source.dtype) and not _are_within(source, cast.dtype):
        return False
    return not _has_changed_sign(source, cast) and torch.equal(cast.to(source.dtype), source)


def _are_within(floats: Tensor, integers: torch.dtype) -> bool:
    """A float that is out of range may be cast to the nearest integer, and so survive a return."""
    lowest, highest = _whole_numbers_in(integers)
    wide = floats if floats.itemsize >= 4 else floats.float()
    return bool(((wide >= float(lowest)) & (wide < float(highest + 1))).all())


def _has_overflowed(source: Tensor, cast: Tensor) -> bool:
    if cast.itemsize == 1:  # A cast to float8 may stop at the greatest value, and not at infinity.
        return bool((source.double().abs() > torch.finfo(cast.dtype).max).any())
    is_finite = cast.isfinite()
    return not (is_finite.all() or torch.equal(is_finite, source.to(torch.cdouble).isfinite()))


def _has_changed_sign(source: Tensor, cast: Tensor) -> bool:
    """-1 becomes 255 as a uint8, and -1 again on its way back."""
    if source.dtype.is_signed == cast.dtype.is_signed or is_inexact(source.dtype):
        return False
    return bool((source if source.dtype.is_signed else cast).min() < 0)


def holds_number(dtype: torch.dtype, number: complex) -> bool:
    """Whether a number from the caller, such as a padding, fits. A float dtype may round it."""
    if not number:  # The commonest by far, and it saves asking torch for the dtype's range.
        return True
    if number.imag and not dtype.is_complex:
        return False
    if is_inexact(dtype):
        return not torch.finfo(dtype).max < abs(number) < math.inf
    lowest, highest = _whole_numbers_in(dtype)
    return lowest <= number.real <= highest and number == int(number.real)


def number_like(number: Any, dtype: torch.dtype) -> complex:
    """`number` as a Python number for which torch will not promote `dtype`."""
    value: complex = number.item() if hasattr(number, "item") else number
    if not holds_number(dtype, value):
        raise does_not_fit(dtype)
    if is_inexact(dtype):
        return value if dtype.is_complex else value.real
    return bool(value) if dtype is torch.bool else int(value.real)


def mixed_dtypes(values: Sequence[Any]) -> StructureError:
    dtypes = ", ".join(dict.fromkeys(str(each.dtype) for each in values))
    return StructureError(f"joining {dtypes} would change some values. Cast them to one dtype.")


def does_not_fit(dtype: object) -> StructureError:
    return StructureError(
        f"this field is {dtype}, which cannot hold the new values. Give it a dtype that can, or "
        "convert them first."
    )
