"""What NumPy's arrays are without importing it, and what sparse and nested tensors are made of."""

import sys

import torch
from torch import Tensor

from transferable._private_torch import coo_components


def array_classes() -> tuple[type, ...]:
    """For `on=`. Until NumPy is imported there are no arrays."""
    return (sys.modules["numpy"].ndarray,) if "numpy" in sys.modules else ()


def is_numpy(cls: type, *names: str) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and issubclass(cls, tuple(getattr(numpy, name) for name in names))


def has_own_kernels(cls: type[Tensor]) -> bool:
    """Whether a subclass computes by itself, and so may only wrap other tensors or hold no data."""
    return cls.__torch_dispatch__ is not Tensor.__torch_dispatch__


def components(tensor: Tensor) -> tuple[Tensor, ...]:
    if torch.nn.parameter.is_lazy(tensor):
        return ()
    layout = tensor.layout
    if layout is torch.sparse_coo:
        return coo_components(tensor)
    if layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    if layout in (torch.sparse_csc, torch.sparse_bsc):
        return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
    if layout is torch.jagged:
        return tensor.values(), tensor.offsets()  # type: ignore[attr-defined]
    return (tensor.values(),) if tensor.is_nested else (tensor,)


def byte_count(tensor: Tensor) -> int:
    return sum(part.numel() * part.element_size() for part in components(tensor))
