"""Joining ragged tensors or arrays, with the gaps filled."""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from math import prod
from operator import attrgetter, countOf
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._core.errors import StructureError
from transferable._core.keep import PADDED
from transferable._core.pad import Pad
from transferable._core.rules import Rules
from transferable._ops.rows.sizing import Shape, check_fits, padded_shape, region

# `(tensors, shape) ->` memory for their result, or None if any will do.
Allocate: TypeAlias = Callable[[Sequence[Tensor], Shape], Tensor | None]

_dtype_of, _shape_of = attrgetter("dtype"), attrgetter("shape")
# Up to this many elements, a run of filling is kept for the next batch.
_SHORT = 4096
# From this many elements in a sample, `cat` is quicker to repeat one value than to copy a run.
_LONG = 1 << 17


class Padder:
    """For one column of tensors. `rows` is their dimension of rows, if they have one."""

    __slots__ = ("goal", "is_needed", "pad", "rows", "shapes", "tensors")

    def __init__(self, tensors: Sequence[Tensor], pad: Pad, rules: Rules, rows: int | None) -> None:
        shapes = list(map(_shape_of, tensors))
        count, dtypes = len(shapes), map(_dtype_of, tensors)
        if (
            min(countOf(dtypes, tensors[0].dtype), countOf(map(len, shapes), len(shapes[0])))
            < count
        ):
            tensors = _made_alike(tensors)
            shapes = list(map(_shape_of, tensors))
        self.tensors, self.shapes, self.pad, self.rows = tensors, shapes, pad, rows
        self.goal = padded_shape(shapes, pad, rows, is_named=bool(rules.flags & PADDED))
        self.is_needed = any(list(shape) != self._goal_for(shape) for shape in shapes)
        if self.is_needed:
            check_fits(pad.value, tensors[0].dtype)

    def stack(self, dim: int, allocate: Allocate) -> Tensor:
        goal, count = self.goal, len(self.tensors)
        if dim == 0 and (len(goal) == 1 or all(list(each[1:]) == goal[1:] for each in self.shapes)):
            return self._interleaved(allocate)
        shape = [*goal]
        shape.insert(dim % (len(goal) + 1), count)
        canvas = self._canvas(shape, allocate(self.tensors, shape))
        for index, tensor in enumerate(self.tensors):
            canvas.select(dim, index)[region(tensor.shape, goal, self.pad)] = tensor
        return canvas

    def cat(self, dim: int) -> Tensor:
        shape, start = [*self.goal], 0
        shape[dim] = sum(each[dim] for each in self.shapes)
        canvas = self._canvas(shape, None)
        for tensor, each in zip(self.tensors, self.shapes, strict=True):
            canvas.narrow(dim, start, each[dim])[region(each, self._goal_for(each), self.pad)] = (
                tensor
            )
            start += each[dim]
        return canvas

    def each(self) -> list[Tensor]:
        canvases = [self._canvas(self._goal_for(shape), None) for shape in self.shapes]
        for canvas, tensor in zip(canvases, self.tensors, strict=True):
            canvas[region(tensor.shape, canvas.shape, self.pad)] = tensor
        return canvases

    def _goal_for(self, shape: Shape) -> list[int]:
        goal = [*self.goal]
        if self.rows is not None and goal:
            goal[self.rows] = shape[self.rows]
        return goal

    def _canvas(self, shape: Shape, memory: Tensor | None) -> Tensor:
        blank = self.tensors[0].new_empty(shape) if memory is None else memory
        return blank.fill_(self.pad.value)

    def _interleaved(self, allocate: Allocate) -> Tensor:
        """One `cat` of the samples and their fillings, which writes each element once."""
        tensors, (length, *trailing) = self.tensors, self.goal
        gaps = [length - shape[0] for shape in self.shapes]
        first, at = tensors[0], int(self.pad.side == "left")
        if (
            trailing
            or length > _SHORT
            or type(first) is not Tensor
            or not first.is_cpu
            or is_dynamo_compiling()
        ):
            widest, is_long = [max(gaps), *trailing], first.is_cpu and prod(self.goal) >= _LONG
            filling = self._canvas([1] if is_long else widest, None)
            filling = filling.expand(widest) if is_long else filling
            fillings = [filling[:gap] for gap in gaps]
        else:
            fillings = list(map(_fillings(self.pad.value, first.dtype).__getitem__, gaps))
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


class _Fillings(dict[int, Tensor]):
    """Views of one run of filling, by length. Making a view costs more than copying a sample."""

    def __init__(self, run: Tensor) -> None:
        self.run = run

    def __missing__(self, length: int) -> Tensor:
        return self.setdefault(length, self.run[:length])


@lru_cache(maxsize=8)
def _fillings(value: complex, dtype: torch.dtype) -> _Fillings:
    return _Fillings(torch.empty(_SHORT, dtype=dtype, device="cpu").fill_(value))


def _made_alike(tensors: Sequence[Tensor]) -> list[Tensor]:
    """One dtype for all. An empty sample, such as `tensor([])`, has no say in it or the shape."""
    full = [tensor for tensor in tensors if tensor.numel()] or tensors
    dtype = reduce(torch.promote_types, map(_dtype_of, full))
    shape = max(map(_shape_of, full), key=len)
    return [
        (each if each.numel() else each.view(*each.shape, *shape[each.ndim :])).to(dtype)
        for each in tensors
    ]


def padded_arrays(arrays: Sequence[Any], pad: Pad, rules: Rules) -> Sequence[Any]:
    """Each has its rows first."""
    numpy = sys.modules["numpy"]
    goal = padded_shape(
        [each.shape for each in arrays], pad, 0, is_named=bool(rules.flags & PADDED)
    )
    if all(list(each.shape[1:]) == goal[1:] for each in arrays):
        return arrays
    dtype = numpy.result_type(*([each for each in arrays if each.size] or arrays))
    if dtype.kind not in "biufc":
        raise StructureError(f"an array of {dtype} cannot be padded. Mark the field Keep.WHOLE.")
    check_fits(pad.value, torch.from_numpy(numpy.empty(0, dtype)).dtype)
    canvases = [numpy.full([len(each), *goal[1:]], pad.value, dtype) for each in arrays]
    for canvas, each in zip(canvases, arrays, strict=True):
        canvas[region(each.shape, canvas.shape, pad)] = each
    return canvases
