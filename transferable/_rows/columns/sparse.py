"""Sparse and nested tensors as columns. torch lacks most row operations for them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from transferable._messages.errors import StructureError
from transferable._rows.columns.column import Column
from transferable._rows.columns.strided import Strided
from transferable._rows.indexing.grid import Choice
from transferable._rows.indexing.index import Cuts, One, Picks
from transferable._rows.places import Twins
from transferable._rows.writing.writes import Writes


class _NotDense(Strided):
    """It can be cut and joined, but has one batch dimension and cannot be written."""

    __slots__ = ()

    split, has_dimensions = Column.split, False
    fill, allocate = Column.fill, Column.allocate

    def where(self, choice: Choice, twins: Twins) -> Any:
        both = self.concatenate([self.value, twins[self.key]])
        if both.size(self.rules.dim) != 2 * choice.shape[0]:
            raise StructureError("the two batches differ in their number of rows here.")
        return type(self)(both, self.parent, self.key, self.rules).take(choice.picks())

    def put(self, picks: Picks, twins: Twins, writes: Writes) -> None:
        raise StructureError("this tensor cannot be written in place: it is not dense.")

    def _check_layouts(self, tensors: Sequence[Tensor]) -> None:
        if len({(getattr(x, "layout", None), getattr(x, "is_nested", None)) for x in tensors}) > 1:
            raise StructureError("the tensors differ in their layout. Convert them to one.")


class Sparse(_NotDense):
    """torch indexes only the COO layout, so the other layouts go there and back."""

    __slots__ = ()

    def take(self, picks: Picks) -> Any:
        coo, dim = _as_coo(self.value), self.rules.dim
        if type(picks) is One:
            return self._in_layout(coo.select(dim, picks.start))
        return self._in_layout(coo.index_select(dim, picks.on(coo.device)))

    def unbind(self, total: int) -> Sequence[Any]:
        return list(map(self._in_layout, _as_coo(self.value).unbind(self.rules.dim)))

    def concatenate(self, tensors: Sequence[Tensor]) -> Any:
        self._check_layouts(tensors)
        return self._in_layout(torch.cat(list(map(_as_coo, tensors)), self.rules.dim))

    def _in_layout(self, coo: Tensor) -> Tensor:
        """A result in the layout of this column, if that layout can hold it."""
        like = self.value
        if like.layout is torch.sparse_coo or coo.ndim < 2:
            is_coalesced = like.layout is torch.sparse_coo and like.is_coalesced()
            return coo.coalesce() if is_coalesced and coo.is_sparse else coo
        is_blocked = like.layout in (torch.sparse_bsr, torch.sparse_bsc)
        block = like.values().shape[like.ndim - like.dense_dim() - 1 :][:2] if is_blocked else None
        return coo.to_sparse(layout=like.layout, blocksize=block)


class Nested(_NotDense):
    """A nested tensor of the strided layout."""

    __slots__ = ()

    def take(self, picks: Picks) -> Any:
        picked = picks.of_items(self.unbind(picks.total))
        return picked if type(picks) is One else self._holding(picked)

    def split(self, cuts: Cuts) -> Sequence[Any]:
        samples = self.unbind(sum(cuts.sizes))
        return [self._holding(span.of_items(samples)) for span in cuts.spans()]

    def unbind(self, total: int) -> Sequence[Any]:
        return self.value.unbind() if total else ()

    def concatenate(self, tensors: Sequence[Tensor]) -> Any:
        self._check_layouts(tensors)
        return self._holding([row for each in tensors if each.size(0) for row in each.unbind()])

    def _holding(self, samples: Sequence[Tensor]) -> Tensor:
        return torch.nested.as_nested_tensor(list(samples), self.value.dtype, self.value.device)


class Jagged(Nested):
    """A nested tensor of the jagged layout.

    torch can add two such tensors only if they have the very same offsets. So fields that share
    theirs get shared offsets in the result too, through the call's memo.
    """

    __slots__ = ()

    split = Column.split

    def take(self, picks: Picks) -> Any:
        jagged = _without_holes(self.value)
        key = id(jagged.offsets()), id(picks)
        if key not in self.memo:
            edges = jagged.offsets().cpu().long()
            lengths = edges.diff()[picks.on(edges.device)]
            self.memo[key] = (jagged, picks), picks.within(edges), _offsets(lengths, like=jagged)
        _, rows, offsets = self.memo[key]
        values = rows.of_tensor(jagged.values(), _ragged_dim(jagged) - 1)
        return values if type(picks) is One else self._over(values, offsets)

    def concatenate(self, tensors: Sequence[Any]) -> Any:
        self._check_layouts(tensors)
        tensors = list(map(_without_holes, tensors))
        key = tuple([id(each.offsets()) for each in tensors])
        if key not in self.memo:
            lengths = torch.cat([each.offsets().diff() for each in tensors])
            self.memo[key] = tensors, _offsets(lengths, like=tensors[0])
        dim = _ragged_dim(self.value) - 1
        used = [x.values().narrow(dim, 0, int(x.offsets()[-1])) for x in tensors]
        return self._over(torch.cat(used, dim), self.memo[key][1])

    def _over(self, values: Tensor, offsets: Tensor) -> Tensor:
        dim = _ragged_dim(self.value)
        return torch.nested.nested_tensor_from_jagged(values, offsets, jagged_dim=dim)


def _as_coo(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_sparse else tensor.to_sparse(layout=torch.sparse_coo)


def _ragged_dim(jagged: Tensor) -> int:
    return next(dim for dim, size in enumerate(jagged.shape) if type(size) is not int)


def _without_holes(jagged: Any) -> Any:
    """A jagged tensor that has `lengths` besides its offsets has unused values between rows."""
    return jagged if jagged.lengths() is None else jagged.contiguous()


def _offsets(lengths: Tensor, like: Any) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).to(like.offsets())
