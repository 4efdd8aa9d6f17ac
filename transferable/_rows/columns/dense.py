"""The general column for data with a dimension. It needs only what the value's kind says.

A kind may name a subclass, to be quicker or to handle values that no tensor can hold.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from transferable._dispatch.cache import plan_of
from transferable._messages.errors import StructureError
from transferable._rows.columns.column import Column, Memory, is_blank, with_rows
from transferable._rows.data import kind_of
from transferable._rows.indexing.grid import Choice
from transferable._rows.indexing.index import INDEXABLE, Picks, Shape, along, indexable
from transferable._rows.joining.dtypes import number_like, promoted
from transferable._rows.joining.padding import Padder, check_fits
from transferable._rows.joining.shapes import check_shapes, row_count
from transferable._rows.places import Branch, Counts, Twins
from transferable._rows.writing.tensors import wrong_shape
from transferable._rows.writing.writes import Writes
from transferable._rules.rules import Rules
from transferable._walk.pairing import different_kinds


class Dense(Column):
    """A tensor or an array, whose rows lie in the dimension `dim`."""

    __slots__ = ("dim",)

    has_dimensions = True

    def __init__(
        self, value: Any, parent: Branch, key: Hashable, rules: Rules, count: int | None = None
    ) -> None:
        # Not through `super()`, whose call would be a good part of the time to read a small batch.
        self.value = value
        self.parent = parent
        self.key = key
        self.rules = rules
        self.count = count
        self.dim = 0 if rules.axis is None else rules.axis.dim % value.ndim

    @classmethod
    def joined(cls, values: Sequence[Any], dim: int) -> Any:
        """Values of this kind whose shapes fit, end to end and in one dtype."""
        kind = kind_of(values[0])
        return kind.from_tensor(torch.cat([*promoted(list(map(kind.as_tensor, values)))], dim))

    @classmethod
    def stacked_losses(cls, values: Sequence[Any]) -> Any:
        """Each 0-dim value becomes one item, beside those that an earlier join has stacked."""
        for value in values:
            if check_kind(values[0], value).ndim > 1:
                raise StructureError(
                    f"this has no dimension in one batch and {value.ndim} in another. Reshape it."
                )
        return cls.joined([value.reshape(-1) for value in values if value.shape != (0,)], 0)

    def take(self, picks: Picks) -> Any:
        return picks.of_array(self.value, self.dim)

    def counts(self, twins: Twins) -> Counts:
        values, dim = twins[self.key], self.dim
        try:
            return [value.shape[dim] for value in values]
        except (AttributeError, IndexError, RuntimeError):
            pass  # Some batch has an empty list or a loss here, or something to refuse.
        counts = []
        for value in values:
            if is_blank(value):
                counts.append(0)
            elif check_kind(self.value, value).ndim:
                counts.append(row_count(value, dim))
            else:
                return None
        return counts

    def join(self, twins: Twins, counts: Counts) -> Any:
        if counts is None:
            return self.stacked_losses(twins[self.key])
        values = twins[self.key]
        if not all(counts):
            values = with_rows(values, counts) if any(counts) else [self.value]
        return self.concatenate(values)

    def concatenate(self, values: Sequence[Any]) -> Any:
        """The rows of `values` end to end, padded if the rules say so."""
        rules, kind = self.rules, kind_of(self.value)
        values = [check_kind(self.value, each) for each in values]
        if rules.fill is not None and all(map(kind.is_numeric, values)):
            tensors = list(map(kind.as_tensor, values))
            return kind.from_tensor(Padder(tensors, rules.fill, rules, rules.dim, self.memo).cat())
        check_shapes(values, rules.dim, rules._replace(fill=None))
        return self.joined(values, self.dim)

    def put(self, picks: Picks, twins: Twins, writes: Writes) -> None:
        target, kind = self.value, kind_of(self.value)
        if not kind.is_writable(target):
            raise StructureError("this array is read-only.")
        shape = self._shape_with(picks.shape, picks.ndim)
        new = self.new_rows(picks, twins[self.key])
        if new.shape != shape and (picks.count or kind.element_count(new)):
            raise wrong_shape(shape, new.shape, self.dim, picks)
        if picks.count:
            writes.add_array(target, kind, self.dim, picks, new)

    def new_rows(self, picks: Picks, source: Any) -> Any:
        """A copy of what a `put` was given, as a value of this column's kind and dtype."""
        if source is None:
            raise different_kinds(type(self.value), source)
        return kind_of(self.value).fitted(source, self.value)

    def where(self, choice: Choice, twins: Twins) -> Any:
        value, other = self.value, twins[self.key]
        if type(other) is not type(value):
            check_kind(value, other)
        if other.shape != value.shape:
            raise _other_shape(value, other)
        return self.choose(choice, other)

    def choose(self, choice: Choice, other: Any) -> Any:
        """`where`, once `other` is known to have this kind and shape."""
        kind = kind_of(self.value)
        mine, theirs = kind.as_tensor(self.value), kind.as_tensor(other)
        return kind.from_tensor(chosen(choice, mine, theirs, self.dim))

    def fill(self, choice: Choice, number: complex) -> Any:
        kind = kind_of(self.value)
        return kind.from_tensor(filled(choice, kind.as_tensor(self.value), number, self.dim))

    def padding(self, count: int) -> Any:
        kind, fill = kind_of(self.value), self.rules.fill
        if fill is None or not (kind.is_dense(self.value) and kind.is_numeric(self.value)):
            return super().padding(count)
        tensor = kind.as_tensor(self.value)
        check_fits(fill.value, tensor.dtype)
        return kind.from_tensor(tensor.new_full(self._shape_with((count,), 1), fill.value))

    def check_dimensions(self) -> None:
        if not self.has_dimensions:
            super().check_dimensions()
        if self.rules.dim < 0:
            raise StructureError(
                f"Axis({self.rules.dim}) counts from the end, so a second batch dimension would "
                "move the rows. Give it an Axis that counts from the start."
            )

    def allocate(self, shape: Shape, memory: Memory) -> Any:
        return memory.tensor(self, self._shape_with(shape, len(shape)))

    def shape(self, ndim: int) -> Shape | None:
        shape = (*self.value.shape,)[self.dim : self.dim + ndim]
        if len(shape) < ndim:
            raise StructureError(
                f"this has the shape {list(self.value.shape)}, so it lacks {ndim} batch "
                "dimensions. Give it them. Only if it is a constant, mark it Keep.WHOLE."
            )
        return shape

    def reshape(self, old: Shape, new: Shape) -> Any:
        return self.value.reshape(self._shape_with(new, len(old)))

    def stack(self, twins: Twins, dim: int) -> Any:
        values, at = twins[self.key], self.dim + dim
        for value in values:
            if check_kind(self.value, value).shape != self.value.shape:
                raise _other_shape(self.value, value)
        return self.joined([value[along(at, None)] for value in values], at)

    def _shape_with(self, sizes: Shape, ndim: int) -> Shape:
        """The value's shape, with `sizes` in place of its first `ndim` batch dimensions."""
        shape, start = tuple(self.value.shape), self.dim
        return shape[:start] + sizes + shape[start + ndim :]


def column_class_of(data: object) -> type[Dense]:
    cls: type[Dense] = kind_of(data).column_class(data) or Dense
    return cls


def check_kind(first: object, other: Any) -> Any:
    """Return `other` if it can be joined with `first`: a tensor with a tensor, for example."""
    if plan_of(type(other)).leaf_kind is not kind_of(first):
        raise different_kinds(type(first), other) from None
    return other


def chosen(choice: Choice, tensor: Tensor, other: Tensor, dim: int) -> Tensor:
    """The rows of `tensor` where the choice is true, and otherwise those of `other`."""
    device = tensor.device
    if other.dtype is not tensor.dtype or other.device != device:
        tensor, other = promoted([tensor, other.to(device)])
    mask = choice.mask_for(device, tensor.ndim - dim)
    if tensor.dtype in INDEXABLE:
        return torch.where(mask, tensor, other)
    return torch.where(mask, indexable(tensor), indexable(other)).view(tensor.dtype)


def filled(choice: Choice, tensor: Tensor, number: complex, dim: int) -> Tensor:
    """`number` in the rows where the choice is true, and otherwise the rows of `tensor`."""
    dtype, device = tensor.dtype, tensor.device
    number = number_like(number, dtype)
    # `masked_fill` is the quicker, but would undo a layout such as channels-last.
    if dtype in INDEXABLE and tensor.is_contiguous():
        return tensor.masked_fill(choice.mask_for(device, tensor.ndim - dim), number)
    scalar = torch.tensor(number, dtype=dtype, device=device)
    return chosen(choice.opposite(), tensor, scalar, dim)


def _other_shape(first: Any, other: Any) -> StructureError:
    return StructureError(
        f"the shapes differ: {list(first.shape)} against {list(other.shape)}. Nothing is broadcast "
        "or padded."
    )
