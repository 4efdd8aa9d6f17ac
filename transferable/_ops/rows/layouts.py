"""The rows of sparse and nested tensors, for which torch lacks most row operations."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from transferable._core.errors import StructureError


def is_unusual(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and (tensor.is_nested or tensor.layout is not torch.strided)


def select_rows(tensor: Tensor, dim: int, rows: Sequence[int]) -> Tensor:
    if tensor.is_nested:
        samples = _samples(tensor, dim)
        return _nested([samples[row] for row in rows], like=tensor)
    indices = torch.tensor(rows, dtype=torch.long, device=tensor.device)
    return _in_layout(_as_coo(tensor).index_select(dim, indices), like=tensor)


def split_rows(tensor: Tensor, sizes: Sequence[int], dim: int) -> list[Tensor]:
    edges = list(pairwise([0, *accumulate(sizes)]))
    if tensor.is_nested:
        samples = _samples(tensor, dim)
        return [_nested(samples[start:stop], like=tensor) for start, stop in edges]
    return [select_rows(tensor, dim, range(start, stop)) for start, stop in edges]


def unbind_rows(tensor: Tensor, dim: int) -> Sequence[Tensor]:
    if tensor.is_nested:
        return _samples(tensor, dim)
    samples = _as_coo(tensor).unbind(dim)
    return [_in_layout(each, like=tensor) if each.ndim > 1 else each for each in samples]


def join_rows(tensors: Sequence[Tensor], dim: int) -> Tensor:
    first = tensors[0]
    if any((each.layout, each.is_nested) != (first.layout, first.is_nested) for each in tensors):
        raise StructureError("the tensors differ in their layout. Convert them to one.")
    if first.is_nested:
        return _nested([sample for each in tensors for sample in _samples(each, dim)], like=first)
    return _in_layout(torch.cat(list(map(_as_coo, tensors)), dim), like=first)


def _samples(nested: Tensor, dim: int) -> list[Tensor]:
    if dim:
        raise StructureError(
            "the rows of a nested tensor are its first dimension. Give it Axis(0)."
        )
    return list(nested.unbind()) if nested.size(0) else []


def _nested(samples: list[Tensor], like: Tensor) -> Tensor:
    if samples or like.layout is not torch.jagged:
        return torch.nested.as_nested_tensor(samples, like.dtype, like.device, like.layout)
    offsets = torch.zeros(1, dtype=torch.long, device=like.device)
    return torch.nested.nested_tensor_from_jagged(like.values()[:0], offsets)


def _as_coo(tensor: Tensor) -> Tensor:
    return (
        tensor if tensor.layout is torch.sparse_coo else tensor.to_sparse(layout=torch.sparse_coo)
    )


def _in_layout(coo: Tensor, like: Tensor) -> Tensor:
    if like.layout is torch.sparse_coo:
        return coo.coalesce() if like.is_coalesced() else coo
    is_blocked = like.layout in (torch.sparse_bsr, torch.sparse_bsc)
    block = like.values().shape[like.ndim - like.dense_dim() - 1 :][:2] if is_blocked else None
    return coo.to_sparse(layout=like.layout, blocksize=block)
