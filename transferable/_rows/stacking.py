"""Stacking one field of the samples into a tensor, in shared memory where that pays."""

from collections.abc import Sequence
from functools import cached_property
from math import prod
from operator import countOf
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from transferable._dispatch.leaf_kind import LeafKind
from transferable._dispatch.plan import Plan
from transferable._messages.errors import StructureError
from transferable._private_torch import shared_empty
from transferable._rows.columns.strided import check_classes, have_one_dtype, with_attributes
from transferable._rows.data import data_in
from transferable._rows.joining.dtypes import promoted
from transferable._rows.joining.numbers import as_tensor
from transferable._rows.joining.padding import Padder
from transferable._rows.joining.shapes import check_shapes
from transferable._rows.places import Top
from transferable._rules.rules import Rules
from transferable._walk.depth import Depth

# Each tensor in shared memory is a file. In a batch of more than `_MANY` tensors, that pays only
# for those of `_LARGE` bytes, and `pack` is about to copy the small ones anyway.
_LARGE = 1 << 18
_MANY = 32
_STACKABLE = (torch.strided, torch.sparse_coo)


class Stacking:
    """What one call of `collate` carries from field to field.

    A DataLoader's worker stacks into shared memory, which saves a copy on the way to its parent.
    """

    # The samples' nearest containers that have a counted field, whose counts lie in them too, and
    # the plan and the rules of those containers.
    parents: tuple[Sequence[Any], Plan, Rules] | None = None

    def __init__(self, sample: object) -> None:
        self.memo: dict[Any, Any] = {}
        self.is_in_worker = get_worker_info() is not None
        self._sample = sample

    def stack(self, values: Any, rules: Rules) -> Tensor:
        """Tensors, arrays, numbers or lists of numbers, as one tensor under those rules."""
        tensors = values
        if countOf(map(type, values), Tensor) < len(values):
            tensors = [as_tensor(value, like=values[0]) for value in values]
            check_classes(tensors)
        try:
            stacked = self._stack_tensors(tensors, rules)
        except (RuntimeError, IndexError, ValueError):
            _explain_failure(tensors, rules)  # Only now, which keeps good batches fast.
            raise
        return stacked if type(stacked) is Tensor else with_attributes(stacked, tensors)

    def shares_stack_of(self, values: Sequence[Any], kind: LeafKind) -> bool:
        """Whether the stack of those tensors or arrays belongs in shared memory."""
        first = values[0]
        return kind.has_shape and self._shares(
            len(values) * kind.element_count(first) * first.itemsize
        )

    def top(self, depth: Depth) -> Top:
        """The top of a table for a field that is joined, with this call's memo."""
        top = Top(depth)
        top.shared = self.memo
        return top

    def _stack_tensors(self, tensors: Any, rules: Rules) -> Tensor:
        if rules.fill is not None:
            padder = Padder(tensors, rules.fill, rules, None, self.memo)
            if padder.is_needed:
                return padder.stack(rules.dim, self._allocate)
            tensors = padder.tensors
        elif not have_one_dtype(tensors):
            tensors = promoted(tensors)
        if not self.is_in_worker or rules.dim or tensors[0].is_nested:
            return torch.stack(tensors, rules.dim)
        return torch.stack(tensors, out=self._allocate(tensors, (len(tensors), *tensors[0].shape)))

    def _allocate(self, tensors: Sequence[Tensor], shape: Sequence[int]) -> Tensor | None:
        """Shared memory for the join of those tensors, or None if ordinary memory is better."""
        first = tensors[0]
        if not self._shares(prod(shape) * first.itemsize) or first.is_quantized:
            return None
        is_plain = all(type(each) is Tensor and not each.requires_grad for each in tensors)
        is_dense = first.is_cpu and first.layout is torch.strided
        return shared_empty(shape, first.dtype) if is_plain and is_dense else None

    def _shares(self, byte_count: int) -> bool:
        return self.is_in_worker and (byte_count >= _LARGE or self._has_few_fields)

    @cached_property
    def _has_few_fields(self) -> bool:
        return len(data_in(self._sample)) <= _MANY


def _explain_failure(tensors: Sequence[Tensor], rules: Rules) -> None:
    first = tensors[0]
    if first.is_nested:
        raise StructureError(
            "torch cannot stack nested tensors. Mark the field Keep.LIST."
        ) from None
    check_shapes(tensors, None, rules)
    if first.layout not in _STACKABLE:
        raise StructureError(
            f"torch cannot stack tensors of {first.layout}. Call .to_sparse_coo() on them, or "
            "mark the field Keep.LIST."
        ) from None
