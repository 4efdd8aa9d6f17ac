"""Joining ragged tensors, with the gaps filled.

A "bare" `Pad` is one that `pad=` gives for the whole batch, without naming a field.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from math import prod
from operator import attrgetter, countOf, itemgetter
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._messages.errors import StructureError
from transferable._private_torch import is_in_dispatch_mode
from transferable._rows.joining.dtypes import holds_number, promoted
from transferable._rows.joining.shapes import DROP_THE_ONE, are_batches_of_one, check_shapes
from transferable._rules.keep import FILLS_A_MASK, FILLS_ALL, PADDED, SIZED_FOR_ALL, Pad, has_side
from transferable._rules.rules import Rules

Sizes: TypeAlias = Sequence[int]
# Given some tensors and the shape of their join: memory for that, or None if any will do.
Allocate: TypeAlias = Callable[[Sequence[Tensor], Sizes], Tensor | None]

_dtype_of, _shape_of = attrgetter("dtype"), attrgetter("shape")
# Up to this many elements in a sample, its filling is kept for the next batch.
_SHORT = 4096
# From this many elements in a sample, `cat` is quicker to repeat one value than to copy a run.
_LONG = 1 << 17
# The key by which a call's memo notes that a bare value has reached a field.
_BARE_VALUE = "bare value"
# The key under which it notes the lengths, in each sample, of the fields that a bare size reaches.
_BARE_SIZE = "bare size"
# The keys under which it notes the side for each tuple of lengths, and the fields not yet noted.
_SIDES, _UNCHECKED_SIDES = "sides", "unchecked sides"
_SIZE_BY_FIELD = (
    "Name every field that it is for, as in pad={'input_ids': Pad(0, multiple_of=8), "
    "'attention_mask': Pad(0, multiple_of=8), ...: 0}."
)
_BY_FIELD = (
    "Give a value for each field, as in pad={'labels': -100, 'attention_mask': 0}. If it is meant "
    "for all, give it under the key ..., as in pad={...: -100}."
)


class Padder:
    """Pads one field of several samples, or of several batches whose rows lie in `rows_dim`.

    Attributes:
        goal: The shape that each tensor is padded to. In `rows_dim`, each keeps its own size.
        is_needed: Whether any tensor falls short of the goal.
    """

    __slots__ = ("goal", "is_needed", "pad", "rows_dim", "shapes", "tensors")

    def __init__(
        self,
        tensors: Sequence[Tensor],
        pad: Pad,
        rules: Rules,
        rows_dim: int | None,
        memo: dict[Any, Any],
    ) -> None:
        shapes = list(map(_shape_of, tensors))
        with_first_dtype = countOf(map(_dtype_of, tensors), tensors[0].dtype)
        with_first_rank = countOf(map(len, shapes), len(shapes[0]))
        if min(with_first_dtype, with_first_rank) < len(shapes):
            check_shapes(tensors, rows_dim, rules)
            tensors = _made_alike(tensors)
            shapes = list(map(_shape_of, tensors))
        self.tensors, self.shapes, self.pad, self.rows_dim = tensors, shapes, pad, rows_dim
        self.goal = list(map(max, zip(*shapes, strict=True)))

        sample_dims, is_bare = self._sample_dims(), not rules.flags & PADDED
        if pad.value and sample_dims:
            _check_reach(pad.value, rules, memo)
        if pad.dim is not None or pad.length is not None or pad.multiple_of > 1:
            sized = self._size(sample_dims, is_bare=is_bare or bool(rules.flags & SIZED_FOR_ALL))
            if sized and rules.flags & SIZED_FOR_ALL:
                self._claim_bare_size(sized, sample_dims, memo)
        self.is_needed = any(list(shape) != self._goal_for(shape) for shape in shapes)
        if self.is_needed:
            check_fits(pad.value, tensors[0].dtype)
            self._claim_side(memo)

    def stack(self, dim: int, allocate: Allocate) -> Tensor:
        """The padded samples, along a new dimension."""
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
        """The rows of the padded batches, end to end."""
        dim = self.rows_dim or 0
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
        """The tensors, padded and not joined."""
        if not self.is_needed:
            return self.tensors
        return [self._place(x, self._canvas(self._goal_for(x.shape), None)) for x in self.tensors]

    def _sample_dims(self) -> list[int]:
        """The tensors' dimensions, less that of the rows."""
        dims = list(range(len(self.goal)))
        if self.rows_dim is not None and dims:
            del dims[self.rows_dim % len(dims)]
        return dims

    def _size(self, sample_dims: list[int], *, is_bare: bool) -> list[int]:
        """Bring the goal to the Pad's `length` and `multiple_of`, and return those dimensions."""
        pad, rank = self.pad, len(sample_dims)
        named = pad.dim if isinstance(pad.dim, tuple) else (pad.dim or 0,)
        sized = [sample_dims[dim] for dim in named if -rank <= dim < rank]
        if len(sized) < len(named) and not is_bare:  # A bare Pad passes over labels and the like.
            raise StructureError(
                f"Pad(dim={pad.dim or 0}) sizes a dimension that a sample of {rank} "
                "dimension(s) does not have."
            )
        if pad.dim is not None:
            self._refuse_ragged_outside(sized, sample_dims)
        elif self.rows_dim is None and are_batches_of_one(self.shapes) and len({*self.shapes}) > 1:
            raise StructureError(
                "the Pad's size would lengthen the first dimension, though the samples differ only "
                f"in a later one. {DROP_THE_ONE} Otherwise give the Pad a dim."
            )
        for dim in set(sized):
            self.goal[dim] = _padded_size(self.goal[dim], pad)
        return sized

    def _claim_side(self, memo: Any) -> None:
        """Fields of one length in every sample, as ids and their mask are, must stay in line."""
        if (self.pad.side == "right" and has_side(self.pad)) or is_dynamo_compiling():
            return
        unchecked = memo.setdefault(_UNCHECKED_SIDES, [])
        unchecked.append(self)
        if self.pad.side == "left":
            memo.setdefault(_SIDES, {})
        while unchecked and _SIDES in memo:  # With no field on the left, there is nothing to check.
            unchecked.pop()._check_side(memo[_SIDES])

    def _check_side(self, sides: dict[tuple[int, ...], str]) -> None:
        for dim in self._sample_dims():
            lengths, side = tuple(map(itemgetter(dim), self.shapes)), self.pad.side
            if min(lengths) < max(lengths) and sides.setdefault(lengths, side) != side:
                raise StructureError(
                    "this field is as long as another in every sample, but one would be padded on "
                    "the left, and the other on the right by default. Give each a side, as in "
                    "pad={'input_ids': Pad(2, side='left'), ...: Pad(0, side='left')}."
                )

    def _claim_bare_size(self, sized: list[int], sample_dims: list[int], memo: Any) -> None:
        """A size that names no field is meant for the sequences, and not for channels or labels."""
        full = {at: shape for at, shape in enumerate(self.shapes) if 0 not in shape}
        ragged = [dim for dim in sample_dims if len({x[dim] for x in full.values()}) > 1]
        is_elsewhere = ragged and sized[0] not in ragged
        if self.pad.dim is None and (len(sample_dims) > 2 or is_elsewhere):
            raise StructureError(
                "a size for all fields would lengthen this one's first dimension, which may hold "
                f"its channels. {_SIZE_BY_FIELD} An image's Pad needs a dim."
            )
        claimed = memo.setdefault(_BARE_SIZE, {})
        for at, shape in full.items():
            lengths = [shape[dim] for dim in sized]
            if (other := claimed.setdefault(at, lengths)) != lengths:
                raise StructureError(
                    f"a size for all fields would lengthen this one, which has {lengths} where "
                    f"another has {other} in the same sample. {_SIZE_BY_FIELD}"
                )

    def _refuse_ragged_outside(self, sized: list[int], sample_dims: list[int]) -> None:
        for at, dim in enumerate(sample_dims):
            sizes = {shape[dim] for shape in self.shapes if 0 not in shape}
            if dim not in sized and len(sizes) > 1:
                raise StructureError(
                    f"the samples differ in their dimension {at}, from {min(sizes)} to "
                    f"{max(sizes)}, and Pad(dim={self.pad.dim}) does not fill that one. Leave "
                    "`dim` out, or list every ragged dimension in it."
                )

    def _goal_for(self, shape: Sizes) -> list[int]:
        goal = [*self.goal]
        if self.rows_dim is not None and goal:
            goal[self.rows_dim] = shape[self.rows_dim]
        return goal

    def _canvas(self, shape: Sizes, memory: Tensor | None) -> Tensor:
        """A tensor that is all padding."""
        blank = self.tensors[0].new_empty(shape) if memory is None else memory
        return blank.fill_(self.pad.value)

    def _place(self, tensor: Tensor, canvas: Tensor) -> Tensor:
        is_left = self.pad.side == "left"
        sizes = zip(tensor.shape, canvas.shape, strict=True)
        canvas[tuple([slice(end - n, end) if is_left else slice(n) for n, end in sizes])] = tensor
        return canvas

    def _interleaved(self, allocate: Allocate) -> Tensor:
        """One `cat` of the samples and their fillings, which writes each element once.

        It serves samples that are ragged only in their first dimension.
        """
        tensors, length = self.tensors, self.goal[0]
        gaps = [length - shape[0] for shape in self.shapes]
        fillings, filling_at = self._fillings(gaps), int(self.pad.side == "right")
        pieces = [*tensors, *fillings]
        pieces[1 - filling_at :: 2], pieces[filling_at::2] = tensors, fillings
        # One empty piece would take `cat` off its fast path. An empty sample has to stay in the
        # autograd graph, but an empty filling can go.
        for index in reversed([index for index, gap in enumerate(gaps) if not gap]):
            del pieces[2 * index + filling_at]
        shape = [len(tensors), *self.goal]
        if (memory := allocate(tensors, shape)) is None:
            return torch.cat(pieces).view(shape)
        torch.cat(pieces, out=memory.flatten(0, 1))
        return memory

    def _fillings(self, gaps: list[int]) -> list[Tensor]:
        """For each gap, that many rows of padding."""
        first, size, trailing = self.tensors[0], prod(self.goal), self.goal[1:]
        is_plain = type(first) is Tensor and first.is_cpu and not is_dynamo_compiling()
        # Under a mode such as FakeTensorMode, what is made must not outlive the call.
        if is_plain and 0 < size <= _SHORT and not is_in_dispatch_mode():
            value = self.pad.value
            return list(map(_short_fillings(value, repr(value), first.dtype, *trailing), gaps))
        widest = [max(gaps), *trailing]
        is_long = first.is_cpu and size >= _LONG
        filling = self._canvas([1], None).expand(widest) if is_long else self._canvas(widest, None)
        return [filling[:gap] for gap in gaps]


@lru_cache(maxsize=8)
def _short_fillings(
    value: complex, spelling: str, dtype: torch.dtype, *trailing: int
) -> Callable[[int], Tensor]:
    """Views of one run of filling, by length. Making a view costs more than copying a sample.

    `spelling` is there for the cache, which would take -0.0 for 0.0.
    """
    run = torch.empty(_SHORT // prod(trailing), *trailing, dtype=dtype, device="cpu").fill_(value)
    return cache(lambda length: run[:length])


def _padded_size(longest: int, pad: Pad) -> int:
    if pad.length is not None and longest > pad.length:
        raise StructureError(
            f"a sample of length {longest} does not fit Pad(length={pad.length}). Truncate it."
        )
    size = longest if pad.length is None else pad.length
    return int(size + -size % pad.multiple_of)


def _check_reach(value: complex, rules: Rules, memo: dict[Any, Any]) -> None:
    """Refuse a value other than 0 that was probably meant for another field."""
    if not rules.flags & (PADDED | FILLS_ALL):
        claim_bare_value(value, memo, _BY_FIELD)
    if rules.flags & FILLS_A_MASK:
        raise StructureError(
            f"this mask would be filled with {value}, and so hide no padding. Give that value to "
            f"the ids alone, as in pad={{'input_ids': {value}, ...: 0}}, or name this field too."
        )


def claim_bare_value(value: complex, memo: dict[Any, Any], cure: str) -> None:
    """In one call, a value that names no field may fill only one field."""
    if _BARE_VALUE in memo:
        raise StructureError(
            f"{value} would fill this field and others alike in any batch where they are ragged, "
            f"though one may be a mask. {cure}"
        )
    memo[_BARE_VALUE] = True


def _made_alike(tensors: Sequence[Tensor]) -> list[Tensor]:
    """One dtype and rank for all. An empty sample, such as `tensor([])`, has no say in either."""
    full = promoted([tensor for tensor in tensors if tensor.numel()] or tensors)
    dtype, shape = full[0].dtype, max(map(_shape_of, full), key=len)
    return [
        (each if each.numel() else each.view(*each.shape, *shape[each.ndim :])).to(dtype)
        for each in tensors
    ]


def check_fits(value: complex, dtype: torch.dtype) -> None:
    if not holds_number(dtype, value):
        raise StructureError(
            f"a tensor of {dtype} cannot be padded with {value}. Give it a dtype that can, or give "
            "this field another value."
        )
