"""What a buffer needs on disk, as found by a dry run of `Table.allocate`."""

from math import prod
from typing import Any

import torch
from attrs import frozen
from torch import Tensor

from transferable._messages.errors import StructureError
from transferable._messages.formatting import instance_of
from transferable._rows.columns.column import Column, Memory
from transferable._rows.contents import has_rows, holds_data
from transferable._rows.indexing.index import Shape
from transferable._rules.keep import AS_IS, PRIVATE
from transferable._storage.buffers.constants import constant_text


@frozen(eq=False)
class NeededTensor:
    """One tensor of a buffer, which gets a file of its own."""

    dtype: torch.dtype
    shape: Shape
    # Where the batch dimensions start.
    axis: int
    # The sample's value, for a tensor of the whole batch. A tensor with rows starts as zeros.
    initial: Tensor | None = None

    @property
    def byte_count(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class Needs(Memory):
    """A `Memory` that allocates nothing. It lists the parts, and refuses those that no file holds.

    Attributes:
        shape: The sizes of the batch dimensions.
        tensors: The tensors by field, in the order of their files.
        constants: The text of each other value of the whole batch, by field.
    """

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.tensors: dict[str, NeededTensor] = {}
        self.constants: dict[str, str] = {}

    def tensor(self, column: Column, shape: Shape) -> Tensor:
        return self._add(column, shape, initial=None)

    def constant(self, column: Column) -> Any:
        value = column.value
        if column.rules.flags & (AS_IS | PRIVATE):
            return value
        if isinstance(value, Tensor):
            return self._add(column, tuple(value.shape), initial=value)
        if has_rows(value) or holds_data([value]):
            self.require_ram(column)
        self.constants[field_of(column)] = constant_text(value)
        return value

    def require_ram(self, column: Column) -> None:
        raise StructureError(
            f"a buffer on disk holds plain tensors, and this is {instance_of(type(column.value))}. "
            "Store a tensor in its place, or keep the field in a buffer of its own, with no path."
        )

    def _add(self, column: Column, shape: Shape, initial: Tensor | None) -> Tensor:
        value, field = column.value, field_of(column)
        if type(value) is not Tensor or value.is_quantized or value.layout is not torch.strided:
            self.require_ram(column)
        if field in self.tensors:
            raise StructureError(
                "two keys here have one repr, so a file could not tell them apart. Use strings."
            )
        self.tensors[field] = NeededTensor(value.dtype, shape, column.rules.dim, initial)
        return torch.empty(shape, dtype=value.dtype, device="meta")


def field_of(column: Column) -> str:
    """The name of a column in the manifest, such as `batch.obs['pixels']`."""
    return f"batch{column.path()}"
