"""What padding makes of some shapes and dtypes, whether of tensors or of arrays."""

import cmath
from collections.abc import Sequence
from functools import lru_cache

import torch

from transferable._core.errors import StructureError
from transferable._core.pad import Pad

Shape = Sequence[int]


def padded_shape(
    shapes: Sequence[Shape], pad: Pad, rows: int | None, *, is_named: bool
) -> list[int]:
    """The shape that each is filled to. Its entry for the dimension `rows` means nothing."""
    goal = list(map(max, zip(*shapes, strict=True)))
    if pad.length is None and pad.multiple_of == 1:
        return goal
    within = [dim for dim in range(len(goal)) if rows is None or dim != rows % len(goal)]
    for given in pad.dim if isinstance(pad.dim, tuple) else (pad.dim,):
        if -len(within) <= given < len(within):
            goal[within[given]] = padded_size(goal[within[given]], pad)
        elif is_named:  # A Pad for the whole batch passes over labels and the like.
            raise StructureError(
                f"Pad(dim={pad.dim}) sizes a dimension that a sample of {len(within)} dimension(s) "
                "does not have."
            )
    return goal


def padded_size(longest: int, pad: Pad) -> int:
    if pad.length is not None and longest > pad.length:
        raise StructureError(
            f"a sample of length {longest} does not fit Pad(length={pad.length}). Truncate it."
        )
    size = longest if pad.length is None else pad.length
    return int(size + -size % pad.multiple_of)


def region(shape: Shape, goal: Shape, pad: Pad) -> tuple[slice, ...]:
    """Where a sample lies in its padded place."""
    if pad.side == "left":
        return tuple([slice(end - size, end) for size, end in zip(shape, goal, strict=True)])
    return tuple(map(slice, shape))


@lru_cache(maxsize=64)
def check_fits(value: complex, dtype: torch.dtype) -> None:
    if dtype.is_floating_point or dtype.is_complex:
        fits = not cmath.isfinite(value) or abs(value) <= torch.finfo(dtype).max
    else:
        limits = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        fits = limits[0] <= value.real <= limits[1] and value == int(value.real)
    if not fits or (value.imag and not dtype.is_complex):
        raise StructureError(
            f"a tensor of {dtype} cannot be padded with {value}. Give pad= a value for each field, "
            "as in {'labels': -100, 'mask': 0}."
        )
