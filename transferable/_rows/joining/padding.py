"""Joining ragged tensors, with the gaps filled."""

import cmath
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, reduce
from math import prod
from operator import attrgetter, countOf
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._messages.errors import StructureError
from transferable._messages.formatting import brief
from transferable._rules.keep import PADDED, Pad
from transferable._rules.rules import Rules

Sizes: TypeAlias = Sequence[int]
# `(tensors, shape) ->` memory for their result, or None if any will do.
Allocate: TypeAlias = Callable[[Sequence[Tensor], Sizes], Tensor | None]

_dtype_of, _shape_of = attrgetter("dtype"), attrgetter("shape")
# Up to this many elements in a sample, its filling is kept for the next batch.
_SHORT = 4096
# From this many elements in a sample, `cat` is quicker to repeat one value than to copy a run.
_LONG = 1 << 17
# The key by which a call's memo notes that a bare value has reached a field.
_BARE = "bare pad"
_BY_FIELD = "Give a value for each field, as in pad={'labels': -100, 'attention_mask': 0}."


class Padder:
    """For one field of several samples, or of batches whose dimension of rows is `rows`."""

    __slots__ = ("goal", "is_needed", "pad", "rows", "shapes", "tensors")

    def __init__(
        self,
        tensors: Sequence[Tensor],
        pad: Pad,
        rules: Rules,
        rows: int | None,
        memo: dict[Any, Any],
    ) -> None:
        shapes = list(map(_shape_of, tensors))
        same_dtype = countOf(map(_dtype_of, tensors), tensors[0].dtype)
        if min(same_dtype, countOf(map(len, shapes), len(shapes[0]))) < len(shapes):
            check_shapes(tensors, rows, rules)
            tensors = _made_alike(tensors)
            shapes = list(map(_shape_of, tensors))
        self.tensors, self.shapes, self.pad, self.rows = tensors, shapes, pad, rows
        self.goal = list(map(max, zip(*shapes, strict=True)))
        within = [
            dim for dim in range(len(self.goal)) if rows is None or dim != rows % len(self.goal)
        ]
        if pad.value and within and not rules.flags & PADDED:
            claim_bare_value(pad.value, memo, _BY_FIELD)
        if pad.dim is not None or pad.length is not None or pad.multiple_of > 1:
            self._size(within, is_named=bool(rules.flags & PADDED))
        self.is_needed = any(list(shape) != self._goal_for(shape) for shape in shapes)
        if self.is_needed:
            check_fits(pad.value, tensors[0].dtype)

    def stack(self, dim: int, allocate: Allocate) -> Tensor:
        goal, count = self.goal, len(self.tensors)
        if dim == 0 and (len(goal) == 1 or {x[1:] for x in self.shapes} == {tuple(goal[1:])}):
            return self._interleaved(allocate)
        shape = [*goal]
        shape.insert(dim % (len(goal) + 1), count)
        canvas = self._canvas(shape, allocate(self.tensors, shape))
        for index, tensor in enumerate(self.tensors):
            self._place(tensor, canvas.select(dim, index))
        return canvas

    def cat(self) -> Tensor:
        dim = self.rows or 0
        if not self.is_needed:
            return torch.cat(tuple(self.tensors), dim)
        shape, start = [*self.goal], 0
        shape[dim] = sum(each[dim] for each in self.shapes)
        canvas = self._canvas(shape, None)
        for tensor in self.tensors:
            self._place(tensor, canvas.narrow(dim, start, tensor.shape[dim]))
            start += tensor.shape[dim]
        return canvas

    def each(self) -> Sequence[Tensor]:
        if not self.is_needed:
            return self.tensors
        return [self._place(x, self._canvas(self._goal_for(x.shape), None)) for x in self.tensors]

    def _size(self, within: list[int], *, is_named: bool) -> None:
        """`within` are the dimensions of a sample."""
        pad = self.pad
        given = pad.dim if isinstance(pad.dim, tuple) else (pad.dim or 0,)
        sized = [within[dim] for dim in given if -len(within) <= dim < len(within)]
        if is_named and len(sized) < len(given):  # A bare Pad passes over labels and the like.
            raise StructureError(
                f"Pad(dim={pad.dim or 0}) sizes a dimension that a sample of {len(within)} "
                "dimension(s) does not have."
            )
        for at, dim in enumerate(within if pad.dim is not None else ()):
            sizes = {shape[dim] for shape in self.shapes if 0 not in shape}
            if dim not in sized and len(sizes) > 1:
                raise StructureError(
                    f"the samples differ in their dimension {at}, from {min(sizes)} to "
                    f"{max(sizes)}, and Pad(dim={pad.dim}) does not fill that one. Leave `dim` "
                    "out, or list every ragged dimension in it."
                )
        for dim in set(sized):
            if pad.length is not None and self.goal[dim] > pad.length:
                raise StructureError(
                    f"a sample of length {self.goal[dim]} does not fit Pad(length={pad.length}). "
                    "Truncate it."
                )
            size = self.goal[dim] if pad.length is None else pad.length
            self.goal[dim] = int(size + -size % pad.multiple_of)

    def _goal_for(self, shape: Sizes) -> list[int]:
        goal = [*self.goal]
        if self.rows is not None and goal:
            goal[self.rows] = shape[self.rows]
        return goal

    def _canvas(self, shape: Sizes, memory: Tensor | None) -> Tensor:
        blank = self.tensors[0].new_empty(shape) if memory is None else memory
        return blank.fill_(self.pad.value)

    def _place(self, tensor: Tensor, canvas: Tensor) -> Tensor:
        is_left = self.pad.side == "left"
        sizes = zip(tensor.shape, canvas.shape, strict=True)
        canvas[tuple([slice(end - n, end) if is_left else slice(n) for n, end in sizes])] = tensor
        return canvas

    def _interleaved(self, allocate: Allocate) -> Tensor:
        """One `cat` of the samples and their fillings, which writes each element once."""
        tensors, (length, *trailing) = self.tensors, self.goal
        gaps, at = [length - shape[0] for shape in self.shapes], int(self.pad.side == "left")
        first, size = tensors[0], prod(self.goal)
        is_plain = type(first) is Tensor and first.is_cpu and not is_dynamo_compiling()
        if is_plain and 0 < size <= _SHORT:
            value = self.pad.value
            fillings = list(map(_fillings(value, repr(value), first.dtype, *trailing), gaps))
        else:
            widest, is_long = [max(gaps), *trailing], first.is_cpu and size >= _LONG
            filling = self._canvas([1] if is_long else widest, None)
            filling = filling.expand(widest) if is_long else filling
            fillings = [filling[:gap] for gap in gaps]
        pieces = [*tensors, *fillings]
        pieces[at::2], pieces[1 - at :: 2] = tensors, fillings
        # One empty piece would take `cat` off its fast path. An empty sample has to stay in the
        # graph, but an empty filling can go.
        for index in reversed([index for index, gap in enumerate(gaps) if not gap]):
            del pieces[2 * index + 1 - at]
        shape = [len(tensors), length, *trailing]
        if (memory := allocate(tensors, shape)) is None:
            return torch.cat(pieces).view(shape)
        torch.cat(pieces, out=memory.flatten(0, 1))
        return memory


@lru_cache(maxsize=8)
def _fillings(
    value: complex, _: str, dtype: torch.dtype, *trailing: int
) -> Callable[[int], Tensor]:
    """Views of one run of filling, by length. Making a view costs more than copying a sample.

    The value's `repr` tells the cache -0.0 from 0.0.
    """
    run = torch.empty(_SHORT // prod(trailing), *trailing, dtype=dtype, device="cpu").fill_(value)
    return cache(lambda length: run[:length])


def row_count(data: Any, dim: int) -> int:
    """For a tensor or an array."""
    is_nested = getattr(data, "is_nested", False)
    if is_nested and dim:
        raise StructureError(
            "the rows of a nested tensor are its first dimension. Give it Axis(0)."
        )
    if not -data.ndim <= dim < data.ndim:
        raise StructureError(
            f"Axis({dim}) covers this {brief(data)}, which has no such dimension. Give its field "
            "an Axis of its own, or mark it Keep.WHOLE."
        )
    count: int = data.size(0) if is_nested else data.shape[dim]
    return count


def check_shapes(values: Sequence[Any], rows: int | None, rules: Rules) -> None:
    """Say why some tensors or arrays cannot be joined, if their shapes are the reason."""
    if rules.fill is not None:  # An empty sample fits any other.
        values = [each for each in values if 0 not in each.shape] or values
    first = values[0]
    for other in values:
        if other.ndim != first.ndim:
            raise StructureError(
                f"{brief(first)} and {brief(other)} differ in their number of dimensions. "
                "Reshape them, pass pad= if one is empty, or mark the field Keep.LIST."
            ) from None
    for other in () if getattr(first, "is_nested", False) or rules.fill is not None else values:
        if _sample_shape(other, rows) != _sample_shape(first, rows):
            add = "Add this field to pad=" if rules.pad else "Pass pad= for this field"
            lists = "mark the field Keep.LIST" if rows is None else "make the field Rows"
            raise StructureError(
                f"the samples are ragged: {brief(first)} against {brief(other)}. {add}, or "
                f"{lists} to hold them in a list."
            ) from None


def _sample_shape(data: Any, rows: int | None) -> list[int]:
    shape = list(data.shape)
    if rows is not None and shape:
        row_count(data, rows)  # It explains a dimension that is not there.
        del shape[rows]
    return shape


def claim_bare_value(value: complex, memo: dict[Any, Any], cure: str) -> None:
    """In one call, a value that names no field may fill only one."""
    if _BARE in memo:
        raise StructureError(
            f"{value} would fill this field and others alike, though one may be a mask. {cure}"
        )
    memo[_BARE] = True


def _made_alike(tensors: Sequence[Tensor]) -> list[Tensor]:
    """One dtype for all. An empty sample, such as `tensor([])`, has no say in it or the shape."""
    full = [tensor for tensor in tensors if tensor.numel()] or tensors
    dtype = reduce(torch.promote_types, map(_dtype_of, full))
    shape = max(map(_shape_of, full), key=len)
    return [
        (each if each.numel() else each.view(*each.shape, *shape[each.ndim :])).to(dtype)
        for each in tensors
    ]


@lru_cache(maxsize=64)
def check_fits(value: complex, dtype: torch.dtype) -> None:
    if dtype.is_floating_point or dtype.is_complex:
        fits = not cmath.isfinite(value) or abs(value) <= torch.finfo(dtype).max
    else:
        limits = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        fits = limits[0] <= value.real <= limits[1] and value == int(value.real)
    if not fits or (value.imag and not dtype.is_complex):
        raise StructureError(
            f"a tensor of {dtype} cannot be padded with {value}. Give it a dtype that can, or give "
            "this field another value."
        )
