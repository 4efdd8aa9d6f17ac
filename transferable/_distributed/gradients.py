"""Carrying gradients back through a gather, for `sync_grads=True`.

Each rank's loss may use the tensors of every rank. So the gradient of a tensor is the sum, over all
ranks, of the gradients of its gathered copies.
"""

from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from transferable._distributed.world import SUM, World
from transferable._loading.buffers import fuse, is_dense, unfuse
from transferable._messages.errors import StructureError, at
from transferable._tree.structure import Structure, paths_of_leaves


class _GradNeed(NamedTuple):
    """What a rank tells the others of one tensor, so that all build the same autograd node."""

    path: str
    requires_grad: bool
    is_empty: bool


# One for each leaf of a rank's batch.
GradNeeds: TypeAlias = list[_GradNeed]


def grad_needs_of(tensors: list[Tensor], structure: Structure) -> GradNeeds:
    """The needs of this rank's batch. Refuses a tensor that requires grad and is not dense."""
    needs: GradNeeds = []
    for tensor, path in zip(tensors, paths_of_leaves(structure), strict=True):
        if tensor.requires_grad and not is_dense(tensor.detach()):
            problem = "sync_grads takes plain dense tensors only. Convert this one, or detach it."
            raise at(path, StructureError(problem))
        needs.append(_GradNeed(f"batch{path}", tensor.requires_grad, not tensor.numel()))
    return needs


def attach_gradients(
    mine: list[Tensor], gathered: list[list[Tensor]], needs: list[GradNeeds], world: World
) -> list[list[Tensor]]:
    """`gathered`, with each tensor that required grad on its rank as an output of one node.

    `mine` holds this rank's original tensors. With a single node, backward makes the same
    collectives on each rank, whichever of the outputs that rank's loss uses.
    """
    _require_agreement(needs, world.ranks)
    position = world.ranks.index(world.rank)
    copies = list(map(_requiring_grad, gathered, needs))
    outputs = [copy for each in copies for copy in each]
    if not outputs:
        return gathered
    # A rank with no rows may have no input that requires grad. The anchor makes autograd call the
    # node's backward on that rank too.
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    start = sum(map(len, copies[:position]))
    inputs = _requiring_grad(mine, needs[position])
    linked = _SumOverRanks.apply(world, outputs, start, anchor, *inputs)  # type: ignore[no-untyped-call]
    by_id = dict(zip(map(id, outputs), linked, strict=True))
    return [[by_id.get(id(tensor), tensor) for tensor in each] for each in gathered]


def _requiring_grad(tensors: list[Tensor], needs: GradNeeds) -> list[Tensor]:
    """The tensors whose need says that they require grad, each once even if two fields hold it."""
    pairs = zip(tensors, needs, strict=True)
    return list({id(tensor): tensor for tensor, need in pairs if need.requires_grad}.values())


def _require_agreement(needs: list[GradNeeds], ranks: list[int]) -> None:
    """Refuse a path whose tensor requires grad on one rank and not on another.

    An empty tensor is left out, since it may only stand in for rows that a rank lacks.
    """
    rank_with: dict[tuple[str, bool], int] = {}
    for rank, each in zip(ranks, needs, strict=True):
        rank_with.update({(x.path, x.requires_grad): rank for x in each if not x.is_empty})
    for (path, requires_grad), rank in rank_with.items():
        if requires_grad and (other := rank_with.get((path, False), rank)) != rank:
            raise StructureError(
                f"the ranks disagree at {path}: it requires grad on rank {rank}, and not on rank "
                f"{other}. With sync_grads, detach it on all ranks or on none."
            )


class _SumOverRanks(torch.autograd.Function):
    """Passes the gathered copies on. Backward sums their gradients, and keeps this rank's share."""

    @staticmethod
    def forward(
        ctx: Any, world: World, outputs: list[Tensor], start: int, anchor: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        """The copies of `inputs`, the tensors of this rank, lie in `outputs` from `start` on."""
        ctx.world, ctx.start, ctx.devices = world, start, [each.device for each in inputs]
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        buffers, grouping = fuse([ctx.world.staged(grad).contiguous() for grad in grads])
        totals = [ctx.world.all_reduce(buffer, SUM) for buffer in buffers]
        mine = unfuse(totals, grouping)[ctx.start :]
        return None, None, None, None, *map(Tensor.to, mine, ctx.devices)
