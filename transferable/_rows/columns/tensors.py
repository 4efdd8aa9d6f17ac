"""The kind of tensors, which picks a column by the tensor's layout and class."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from transferable._devices.accelerator import HOST
from transferable._dispatch.leaf_kind import LeafKind, register_kind
from transferable._rows.columns.sparse import Jagged, Nested, Sparse
from transferable._rows.columns.strided import Strided, Subclass, have_one_dtype
from transferable._rows.indexing.index import INDEXABLE, indexable
from transferable._rows.joining.dtypes import is_inexact


class TensorKind(LeafKind):
    def as_tensor(self, value: Tensor) -> Tensor:
        return value

    def from_tensor(self, tensor: Tensor) -> Tensor:
        return tensor

    def is_dense(self, value: Tensor) -> bool:
        return value.layout is torch.strided and not value.is_nested

    def compact(self, view: Tensor) -> Tensor:
        return view.contiguous()

    def spread(self, value: Tensor, places: Tensor, rows: int, fill: complex) -> Any:
        if value.dtype in INDEXABLE:
            return super().spread(value, places, rows, fill)
        bits = indexable(torch.tensor(fill, dtype=value.dtype, device=HOST)).item()
        return super().spread(indexable(value), places, rows, bits).view(value.dtype)

    def stack_at_once(self, values: Any) -> Tensor | None:
        if has_torch_function(values):
            return None
        try:
            stacked = torch.stack(values)
        except (RuntimeError, TypeError):
            return None
        # Of torch's promotions, only those to a float can change a value.
        may_have_rounded = is_inexact(stacked.dtype)
        return None if may_have_rounded and not have_one_dtype(values) else stacked

    def element_count(self, value: Tensor) -> int:
        return value.numel()

    def column_class(self, value: Tensor) -> type[Strided]:
        if value.is_nested:
            return Jagged if value.layout is torch.jagged else Nested
        if value.layout is not torch.strided:
            return Sparse
        return Strided if type(value) is Tensor else Subclass


register_kind(Tensor, TensorKind())
