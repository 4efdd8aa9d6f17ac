"""Tensors and arrays, as columns."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from transferable._arrays import is_array
from transferable._messages.errors import StructureError
from transferable._rows.index import Cuts, One, Picks
from transferable._rows.items import is_blank, new_items
from transferable._rows.numbers import (
    array_like,
    from_array,
    is_numeric_array,
    joined_arrays,
    mixed_dtypes,
    survives,
)
from transferable._rows.padding import Padder, check_shapes, row_count
from transferable._rows.rule import (
    has_rows,
)
from transferable._rows.table import Column, Counts, Twins
from transferable._rows.writes import Writes, wrong_shape
from transferable._tree.equality import same_constant
from transferable._walk.pairing import different_kinds


class Dense(Column):
    """A tensor with a dimension."""

    __slots__ = ()

    def take(self, picks: Picks) -> Any:
        axis = self.rules.axis  # `rules.dim` would cost a call.
        return picks.of_tensor(self.value, 0 if axis is None else axis.dim)

    def split(self, cuts: Cuts) -> Sequence[Any]:
        return self.value.split_with_sizes(cuts.sizes, self.rules.dim)  # type: ignore[no-any-return]

    def unbind(self, total: int) -> Sequence[Any]:
        return self.value.unbind(self.rules.dim)  # type: ignore[no-any-return]

    def counts(self, twins: Twins) -> Counts:
        values, dim = twins[self.key], self.rules.dim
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
                joined = torch.cat(tuple(tensors), rules.dim)
            else:
                joined = Padder(tensors, rules.fill, rules, rules.dim, self.memo).cat()
        except (RuntimeError, IndexError, TypeError, AttributeError):
            check_shapes([_check_like(self.value, each) for each in tensors], rules.dim, rules)
            raise
        dtype = joined.dtype
        for each in tensors if dtype.is_floating_point else ():
            is_promoted = each.dtype is not dtype and not each.is_floating_point()
            if is_promoted and each.is_cpu and not survives(each, each.to(dtype)):
                raise mixed_dtypes(tensors)
        return joined

    def put(self, picks: Picks, twins: Twins, writes: Writes) -> None:
        axis = self.rules.axis
        writes.add_rows(self.value, 0 if axis is None else axis.dim, picks, twins[self.key])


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


class Array(Dense):
    """A NumPy array with a dimension."""

    __slots__ = ()

    split, unbind = Column.split, Column.unbind

    def take(self, picks: Picks) -> Any:
        return self.value[self._at(picks)]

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
        shape = list(target.shape)
        if type(picks) is One:
            del shape[dim]
        else:
            shape[dim] = picks.count
        if target.dtype.kind == "O" and target.ndim == 1:
            new = self._objects(new_items(self, source, picks, target))
            new = new.reshape(shape) if len(new) == picks.count else new
        else:
            new = array_like(target, source)
        if list(new.shape) != shape and (picks.count or new.size):
            raise wrong_shape(shape, new.shape, dim, picks)
        writes.claim(target, new, picks)
        if picks.count:
            at = self._at(picks) if new.ndim else (picks.for_numpy(), ...)
            writes.others.append(partial(target.__setitem__, at, new))

    def _at(self, picks: Picks) -> tuple[Any, ...]:
        return (*[slice(None)] * (self.rules.dim % self.value.ndim), picks.for_numpy())

    def _objects(self, items: Sequence[Any]) -> Any:
        return array_like(self.value, sys.modules["numpy"].fromiter(items, object, len(items)))


def with_rows(values: Sequence[Any], counts: Counts) -> Sequence[Any]:
    """A batch with no rows has no say in a dtype or a shape."""
    if counts is None or all(counts) or not any(counts):
        return values
    return [value for value, count in zip(values, counts, strict=True) if count]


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
    return torch.cat(present) if isinstance(first, Tensor) else joined_arrays(present, 0)


def _check_like(first: object, other: Any) -> Any:
    """A tensor is joined with tensors, and an array with arrays."""
    if not (isinstance(other, Tensor) if isinstance(first, Tensor) else is_array(other)):
        raise different_kinds(type(first), other) from None
    return other
