"""In a DataLoader worker, stacking straight into shared memory, which saves a copy."""

import sys
from collections.abc import Sequence
from functools import cached_property
from math import prod

import torch
from torch import Tensor

from transferable._private_torch import shared_empty
from transferable._tree.leaves import leaves

# Each shared tensor is a file. In a batch of many, that pays only for large ones, and `pack` is
# about to copy the small ones anyway.
LARGE = 1 << 18
_MANY = 32


class Sharing:
    def __init__(self, sample: object) -> None:
        self._sample = sample

    @cached_property
    def _has_few_fields(self) -> bool:
        array = getattr(sys.modules.get("numpy"), "ndarray", Tensor)
        return len(leaves(self._sample, on=(Tensor, array))) <= _MANY

    def wants(self, byte_count: int) -> bool:
        return byte_count >= LARGE or self._has_few_fields

    def allocate(self, tensors: Sequence[Tensor], shape: Sequence[int]) -> Tensor | None:
        first = tensors[0]
        if not self.wants(prod(shape) * first.itemsize) or first.is_quantized:
            return None
        is_plain = all(
            type(each) is Tensor and each.dtype is first.dtype and not each.requires_grad
            for each in tensors
        )
        is_dense = first.is_cpu and first.layout is torch.strided
        return shared_empty(shape, first.dtype) if is_plain and is_dense else None
