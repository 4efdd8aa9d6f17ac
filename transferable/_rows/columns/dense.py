"""Tensors and arrays, as columns."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from transferable._arrays import is_array
from transferable._devices.accelerator import HOST
from transferable._dispatch.cache import plan_of
from transferable._messages.errors import StructureError
from transferable._messages.formatting import instance_of
from transferable._rows.columns.column import Branch, Column, Counts, Memory, Twins
from transferable._rows.columns.items import copy_like, flat_items, is_blank
from transferable._rows.indexing.grid import Choice
from transferable._rows.indexing.index import INDEXABLE, Cuts, Picks, Shape, along, indexable
from transferable._rows.joining.numbers import (
    array_like,
    from_array,
    is_masked,
    is_numeric_array,
    joined_arrays,
    mixed_dtypes,
    number_like,
    survives,
)
from transferable._rows.joining.padding import Padder, check_shapes, row_count
from transferable._rows.rule import has_rows
from transferable._rows.writing.writes import Writes, wrong_shape
from transferable._rules.keep import Axis
from transferable._rules.rules import Rules
from transferable._tree.equality import same_constant
from transferable._walk.pairing import different_kinds


class Dense(Column):
    """A tensor with a dimension."""

    __slots__ = ("dim",)

    has_dimensions = True

    def __init__(
        self, value: Any, parent: Branch, key: Hashable, rules: Rules, count: int | None = None
    ) -> None:
        self.value = value
        self.parent = parent
        self.key = key
        self.rules = rules
        self.count = count
        self.dim = 0 if rules.axis is None else rules.axis.dim % value.ndim

    def take(self, picks: Picks) -> Any:
        return picks.of_tensor(self.value, self.dim)

    def split(self, cuts: Cuts) -> Sequence[Any]:
        return self.value.split_with_sizes(cuts.sizes, self.dim)  # type: ignore[no-any-return]

    def unbind(self, total: int) -> Sequence[Any]:
        return self.value.unbind(self.dim)  # type: ignore[no-any-return]

    def counts(self, twins: Twins) -> Counts:
        values, dim = twins[self.key], self.dim
        try:
            return [value.shape[dim] for value in values]
        except (AttributeError, IndexError, RuntimeError):
            pass  # The slow way deals with it, or explains it.
        counts = []
        for value in values:
            if is_blank(value):
                counts.append(0)
            elif _check_like(self.value, value).ndim:
                counts.append(row_count(value, dim))
            else:
                return None
        return counts

    def join(self, twins: Twins, counts: Counts) -> Any:
        if counts is None:
            return stacked_losses(twins[self.key])
        values = twins[self.key]
        if not all(counts):
            values = with_rows(values, counts) if any(counts) else [self.value]
        return self.concatenate(values)

    def concatenate(self, tensors: Sequence[Tensor]) -> Any:
        rules = self.rules
        try:
            if rules.fill is None:
                joined = torch.cat(tensors, self.dim)  # type: ignore[arg-type]
            else:
                joined = Padder(tensors, rules.fill, rules, rules.dim, self.memo).cat()
        except (RuntimeError, IndexError, TypeError, AttributeError):
            check_shapes([_check_like(self.value, each) for each in tensors], rules.dim, rules)
            raise
        if has_torch_function(tensors):
            check_classes(tensors)
        dtype = joined.dtype
        for each in tensors if dtype.is_floating_point else ():
            if each.dtype is not dtype and not _survives_promotion(each, dtype):
                raise mixed_dtypes(tensors)
        return joined

    def put(self, picks: Picks, twins: Twins, writes: Writes) -> None:
        writes.add_rows(self.value, self.dim, picks, twins[self.key])

    def where(self, choice: Choice, twins: Twins) -> Any:
        value, other = self.value, twins[self.key]
        if type(other) is not type(value):
            _check_like(value, other)
        if other.shape != value.shape:
            raise _other_shape(value, other)
        return self.choose(choice, other)

    def choose(self, choice: Choice, other: Any) -> Any:
        value, device = self.value, self.value.device
        if isinstance(other, Tensor) and (other.dtype is not value.dtype or other.device != device):
            other, dtype = other.to(device), torch.promote_types(value.dtype, other.dtype)
            if not (_survives_promotion(value, dtype) and _survives_promotion(other, dtype)):
                raise mixed_dtypes([value, other])
        mask = choice.beside(device, value.ndim - self.dim)
        if (dtype := value.dtype) in INDEXABLE or getattr(other, "dtype", dtype) is not dtype:
            return torch.where(mask, value, other)
        other = torch.as_tensor(other, dtype=dtype, device=device)
        return torch.where(mask, indexable(value), indexable(other)).view(dtype)

    def fill(self, choice: Choice, number: complex) -> Any:
        return self.choose(choice, number_like(number, self.value.dtype))

    def allocate(self, shape: Shape, memory: Memory) -> Any:
        return memory.tensor(self, self._shape_with(shape, len(shape)))

    def shape(self, ndim: int) -> Shape | None:
        shape = tuple(self.value.shape)[self.dim : self.dim + ndim]
        if len(shape) < ndim:
            raise StructureError(
                f"this has the shape {list(self.value.shape)}, so it lacks {ndim} batch "
                "dimensions. Give it them, or mark it Keep.WHOLE."
            )
        return shape

    def reshape(self, old: Shape, new: Shape) -> Any:
        if len(new) == 1 and type(self.value) is Tensor:  # It saves working out the shape.
            return self.value.flatten(self.dim, self.dim + len(old) - 1)
        return self.value.reshape(self._shape_with(new, len(old)))

    def stack(self, twins: Twins, dim: int) -> Any:
        values, at = twins[self.key], self.dim + dim
        if set(map(type, values)) == {Tensor} and len({each.dtype for each in values}) == 1:
            try:
                return torch.stack(values, at)
            except RuntimeError:
                pass  # The slow way explains it.
        for value in values:
            if _check_like(self.value, value).shape != self.value.shape:
                raise _other_shape(self.value, value)
        wider = [value[along(at, None)] for value in values]
        return type(self)(wider[0], self.parent, self.key, Rules(axis=Axis(at))).concatenate(wider)

    def _shape_with(self, sizes: Shape, ndim: int) -> Shape:
        """Its shape, with `sizes` in place of its first `ndim` batch dimensions."""
        shape, start = list(self.value.shape), self.dim
        shape[start : start + ndim] = sizes
        return tuple(shape)


class Subclass(Dense):
    """A tensor whose class has no batching operations. torch would drop its attributes."""

    __slots__ = ()

    def take(self, picks: Picks) -> Any:
        return with_attributes(super().take(picks), [self.value])

    def split(self, cuts: Cuts) -> Sequence[Any]:
        return [with_attributes(part, [self.value]) for part in super().split(cuts)]

    def unbind(self, total: int) -> Sequence[Any]:
        return [with_attributes(row, [self.value]) for row in super().unbind(total)]

    def concatenate(self, tensors: Sequence[Tensor]) -> Any:
        return with_attributes(super().concatenate(tensors), tensors)

    def put(self, picks: Picks, twins: Twins, writes: Writes) -> None:
        if isinstance(source := twins[self.key], type(self.value)):
            _shared_attributes([self.value, source])
        super().put(picks, twins, writes)

    def choose(self, choice: Choice, other: Any) -> Any:
        sources = [self.value, other] if isinstance(other, Tensor) else [self.value]
        return with_attributes(super().choose(choice, other), sources)

    def allocate(self, shape: Shape, memory: Memory) -> Any:
        return with_attributes(super().allocate(shape, memory), [self.value])

    def reshape(self, old: Shape, new: Shape) -> Any:
        return with_attributes(super().reshape(old, new), [self.value])

    def stack(self, twins: Twins, dim: int) -> Any:
        return with_attributes(super().stack(twins, dim), twins[self.key])


class Array(Dense):
    """A NumPy array with a dimension."""

    __slots__ = ()

    split, unbind = Column.split, Column.unbind

    def take(self, picks: Picks) -> Any:
        return self.value[along(self.dim, *picks.for_numpy())]

    def concatenate(self, tensors: Sequence[Any]) -> Any:
        rules, tensors = self.rules, [_check_like(self.value, each) for each in tensors]
        if rules.fill is not None and all(map(is_numeric_array, tensors)):
            padder = Padder(list(map(from_array, tensors)), rules.fill, rules, rules.dim, self.memo)
            return padder.cat().numpy()
        check_shapes(tensors, rules.dim, rules._replace(fill=None))
        return joined_arrays(tensors, rules.dim)

    def put(self, picks: Picks, twins: Twins, writes: Writes) -> None:
        target, source, dim = self.value, twins[self.key], self.rules.dim
        if source is None and target.dtype.kind != "O":
            raise different_kinds(type(target), source)
        if not target.flags.writeable:
            raise StructureError("this array is read-only.")
        shape = self._shape_with(picks.shape, picks.ndim)
        if target.dtype.kind == "O" and target.ndim == picks.ndim:
            olds = target.flat[list(picks.positions())]
            items = list(map(copy_like, flat_items(source, picks.shape, like=target), olds))
            new = sys.modules["numpy"].fromiter(items, object, len(items)).reshape(shape)
        else:
            new = array_like(target, source)
        if new.shape != shape and (picks.count or new.size):
            raise wrong_shape(shape, new.shape, dim, picks)
        if picks.count:
            writes.add_array(target, along(self.dim, *picks.for_numpy(), ...), new, picks)

    def choose(self, choice: Choice, other: Any) -> Any:
        value, numpy = self.value, sys.modules["numpy"]
        if not is_array(other):
            other = array_like(value, other)
        elif other.dtype != value.dtype:
            value, other = numpy.split(joined_arrays([value, other], 0), 2)
        mask = choice.beside(HOST, value.ndim - self.dim).numpy()
        return (numpy.ma if is_masked(value) or is_masked(other) else numpy).where(
            mask, value, other
        )

    def fill(self, choice: Choice, number: complex) -> Any:
        return self.choose(choice, number)


def with_rows(values: Sequence[Any], counts: Counts) -> Sequence[Any]:
    """A batch with no rows has no say in a dtype or a shape."""
    if counts is None or all(counts) or not any(counts):
        return values
    return [value for value, count in zip(values, counts, strict=True) if count]


def _survives_promotion(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.is_floating_point() or not tensor.is_cpu or survives(tensor, tensor.to(dtype))


def check_classes(tensors: Sequence[Tensor]) -> None:
    """The first tensor's class chose this join, which would drop what another's class adds."""
    for cls in {type(each) for each in tensors} - {type(tensors[0])}:
        if "concat" in plan_of(cls).operations:
            raise StructureError(
                f"{instance_of(type(tensors[0]))} cannot be joined with {instance_of(cls)}. Give "
                "them one class, or mark the field Keep.LIST."
            )


def with_attributes(result: Tensor, sources: Sequence[Any]) -> Tensor:
    if attributes := _shared_attributes(sources):
        vars(result).update(attributes)
    return result


def _shared_attributes(tensors: Sequence[Any]) -> dict[str, Any]:
    cls = type(tensors[0])
    if cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:  # It sees to them itself.
        return {}
    first, *others = (
        {name: value for name, value in getattr(each, "__dict__", {}).items() if name[0] != "_"}
        for each in tensors
    )
    listed = [name for name, value in first.items() if has_rows(value)]
    if listed or not all(same_constant(first, other) for other in others):
        problem = f"attribute {listed[0]!r} could have rows" if listed else "attributes differ"
        raise StructureError(
            f"this {cls.__qualname__}'s {problem}. Register its batching operations, or hold "
            "the samples in a Keep.LIST field."
        )
    return first


def stacked_losses(values: Sequence[Any]) -> Any:
    """Each 0-dim tensor is one item, beside those that an earlier join has stacked."""
    first = values[0]
    for value in values:
        if _check_like(first, value).ndim > 1:
            raise StructureError(
                f"this has no dimension in one batch and {value.ndim} in another. Reshape it."
            )
    present = [value.reshape(-1) for value in values if value.shape != (0,)]
    if not isinstance(first, Tensor):
        return joined_arrays(present, 0)
    # A class with rows of its own would put the losses down to the first batch's samples.
    is_own = any("concat" in plan_of(cls).operations for cls in set(map(type, present)))
    return torch.cat([each.as_subclass(Tensor) for each in present] if is_own else present)


def _check_like(first: object, other: Any) -> Any:
    """A tensor is joined with tensors, and an array with arrays."""
    if not (isinstance(other, Tensor) if isinstance(first, Tensor) else is_array(other)):
        raise different_kinds(type(first), other) from None
    return other


def _other_shape(first: Any, other: Any) -> StructureError:
    return StructureError(
        f"the shapes differ: {list(first.shape)} against {list(other.shape)}. Nothing is broadcast "
        "or padded."
    )
