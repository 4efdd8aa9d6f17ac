"""Ordinary tensors as columns. Each method tries torch's own call first, and explains a failure."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from transferable._arrays import has_own_kernels
from transferable._dispatch.cache import plan_of
from transferable._messages.errors import StructureError
from transferable._messages.formatting import instance_of
from transferable._rows.columns.column import Memory
from transferable._rows.columns.dense import Dense, check_kind, chosen, filled
from transferable._rows.contents import has_rows
from transferable._rows.indexing.grid import Choice
from transferable._rows.indexing.index import Cuts, Picks, Shape
from transferable._rows.joining.dtypes import promoted
from transferable._rows.joining.padding import Padder
from transferable._rows.joining.shapes import check_shapes
from transferable._rows.places import Twins
from transferable._rows.writing.writes import Writes
from transferable._tree.equality import same_constant


class Strided(Dense):
    """A tensor that is neither sparse nor nested."""

    __slots__ = ()

    @classmethod
    def joined(cls, values: Sequence[Any], dim: int) -> Any:
        tensors: Any = values if have_one_dtype(values) else promoted(values)
        joined = torch.cat(tensors, dim)
        if has_torch_function(values):
            check_classes(values)
        return joined

    @classmethod
    def stacked_losses(cls, values: Sequence[Any]) -> Any:
        # A class with rows of its own would put the losses down to the first batch's samples.
        if any(_joins_itself(each) for each in set(map(type, values))):
            values = [check_kind(values[0], each).as_subclass(Tensor) for each in values]
        return super().stacked_losses(values)

    def take(self, picks: Picks) -> Any:
        return picks.of_tensor(self.value, self.dim)

    def split(self, cuts: Cuts) -> Sequence[Any]:
        return self.value.split_with_sizes(cuts.sizes, self.dim)  # type: ignore[no-any-return]

    def unbind(self, total: int) -> Sequence[Any]:
        return self.value.unbind(self.dim)  # type: ignore[no-any-return]

    def concatenate(self, values: Sequence[Any]) -> Any:
        rules = self.rules
        try:
            if rules.fill is None:
                return self.joined(values, self.dim)
            joined = Padder(values, rules.fill, rules, rules.dim, self.memo).cat()
        except (RuntimeError, IndexError, TypeError, AttributeError):
            check_shapes([check_kind(self.value, each) for each in values], rules.dim, rules)
            raise
        check_classes(values)
        return joined

    def put(self, picks: Picks, twins: Twins, writes: Writes) -> None:
        writes.add_rows(self.value, self.dim, picks, twins[self.key])

    def choose(self, choice: Choice, other: Any) -> Any:
        return chosen(choice, self.value, other, self.dim)

    def fill(self, choice: Choice, number: complex) -> Any:
        return filled(choice, self.value, number, self.dim)

    def reshape(self, old: Shape, new: Shape) -> Any:
        if len(new) == 1 and type(self.value) is Tensor:  # It saves working out the shape.
            return self.value.flatten(self.dim, self.dim + len(old) - 1)
        return super().reshape(old, new)

    def stack(self, twins: Twins, dim: int) -> Any:
        values = twins[self.key]
        if set(map(type, values)) == {Tensor} and have_one_dtype(values):
            try:
                return torch.stack(values, self.dim + dim)
            except RuntimeError:
                pass  # The general way explains it.
        return super().stack(twins, dim)


class Subclass(Strided):
    """A tensor whose class has no batching operations. torch would drop its attributes."""

    __slots__ = ()

    def take(self, picks: Picks) -> Any:
        return with_attributes(super().take(picks), [self.value])

    def split(self, cuts: Cuts) -> Sequence[Any]:
        return [with_attributes(part, [self.value]) for part in super().split(cuts)]

    def unbind(self, total: int) -> Sequence[Any]:
        return [with_attributes(row, [self.value]) for row in super().unbind(total)]

    def concatenate(self, values: Sequence[Any]) -> Any:
        return with_attributes(super().concatenate(values), values)

    def put(self, picks: Picks, twins: Twins, writes: Writes) -> None:
        if isinstance(source := twins[self.key], type(self.value)):
            _shared_attributes([self.value, source])  # For its error, if the two differ.
        super().put(picks, twins, writes)

    def choose(self, choice: Choice, other: Any) -> Any:
        return with_attributes(super().choose(choice, other), [self.value, other])

    def fill(self, choice: Choice, number: complex) -> Any:
        return with_attributes(super().fill(choice, number), [self.value])

    def allocate(self, shape: Shape, memory: Memory) -> Any:
        return with_attributes(super().allocate(shape, memory), [self.value])

    def reshape(self, old: Shape, new: Shape) -> Any:
        return with_attributes(super().reshape(old, new), [self.value])

    def stack(self, twins: Twins, dim: int) -> Any:
        return with_attributes(super().stack(twins, dim), twins[self.key])


def have_one_dtype(tensors: Sequence[Tensor]) -> bool:
    dtype = tensors[0].dtype
    for tensor in tensors:  # noqa: SIM110 - A generator or a set takes half as long again.
        if tensor.dtype is not dtype:
            return False
    return True


def check_classes(tensors: Sequence[Tensor]) -> None:
    """The first tensor's class chose this join, which would drop what another's class adds."""
    for cls in set(map(type, tensors)) - {type(tensors[0])}:
        if _joins_itself(cls):
            raise StructureError(
                f"{instance_of(type(tensors[0]))} cannot be joined with {instance_of(cls)}. Give "
                "them one class, or keep the samples in a Keep.LIST field."
            )


def _joins_itself(cls: type) -> bool:
    return "concat" in plan_of(cls).operations


def with_attributes(result: Tensor, sources: Sequence[Any]) -> Tensor:
    """`result`, with the public attributes of the tensors that it was made from."""
    if attributes := _shared_attributes(sources):
        vars(result).update(attributes)
    return result


def _shared_attributes(tensors: Sequence[Any]) -> dict[str, Any]:
    """The public attributes of the tensors, which must be equal in all, and must have no rows."""
    cls = type(tensors[0])
    if has_own_kernels(cls):  # Such a class sets the attributes of each result by itself.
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
