"""Carrying gradients back through a gather or a reduce, for `sync_grads=True`.

Each rank's loss may use the tensors of every rank. So the gradient of a tensor is the sum, over all
ranks, of the gradients of its gathered copies, or of the total that it is a part of.

A backward pass is *partial* if it is asked for chosen inputs only, as by `autograd.grad`. It skips
each node that leads to none of them. A rank that sent a *stand-in*, such as an empty tensor that no
model computed, would skip the sum in which the others wait for it. So they refuse such a pass.
"""

from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from transferable._distributed.world import SUM, World
from transferable._loading.buffers import fuse, is_dense, unfuse
from transferable._messages.errors import StructureError, TransferableError, at
from transferable._private_torch import is_backward_partial
from transferable._tree.structure import Structure, paths_of_leaves


class _Origin(IntEnum):
    """How far back a tensor's gradient can go."""

    CONSTANT, LEAF, COMPUTED = range(3)


class _GradNeed(NamedTuple):
    """What a rank tells the others of one tensor, so that all build the same autograd node."""

    path: str
    origin: _Origin
    is_empty: bool

    @property
    def requires_grad(self) -> bool:
        return self.origin is not _Origin.CONSTANT


# One for each leaf of a rank's batch.
GradNeeds: TypeAlias = list[_GradNeed]


class _WayBack(NamedTuple):
    """What the backward pass needs to know of the call."""

    world: World
    rank_with_stand_in: int | None
    # The index among the node's outputs from which they belong to this rank's inputs, in order.
    start: int = 0
    # What the forward pass divided by: the number of ranks for a mean.
    divisor: int = 1


def grad_needs_of(tensors: list[Tensor], structure: Structure) -> GradNeeds:
    """The needs of this rank's batch. Refuses a tensor that requires grad and is not dense."""
    needs: GradNeeds = []
    for tensor, path in zip(tensors, paths_of_leaves(structure), strict=True):
        if tensor.requires_grad and not is_dense(tensor.detach()):
            problem = "sync_grads takes plain dense tensors only. Convert this one, or detach it."
            raise at(path, StructureError(problem))
        needs.append(grad_need_of(f"batch{path}", tensor))
    return needs


def grad_need_of(path: str, tensor: Tensor) -> _GradNeed:
    origin = _Origin.LEAF if tensor.is_leaf else _Origin.COMPUTED
    return _GradNeed(path, origin if tensor.requires_grad else _Origin.CONSTANT, not tensor.numel())


def sync_grads_text(sync_grads: bool) -> str:
    """How the argument shows in the text of a call, on which the ranks must agree."""
    if not sync_grads:
        return ""
    return " with sync_grads" if torch.is_grad_enabled() else " with sync_grads, under no_grad"


def link_gathered(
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
    start = sum(map(len, copies[:position]))
    inputs = _requiring_grad(mine, needs[position])
    linked = _linked(outputs, inputs, _WayBack(world, _rank_with_stand_in(needs, world), start))
    return [[linked.get(id(tensor), tensor) for tensor in each] for each in gathered]


def link_reduced(
    mine: dict[str, Tensor],
    reduced: dict[str, Tensor],
    needs: list[GradNeeds],
    world: World,
    divisor: int,
) -> dict[str, Tensor]:
    """`reduced`, with each tensor that required grad on any rank as an output of one node.

    Both dicts are by path, and `reduced` has one order on all ranks. `divisor` is what the sum was
    divided by. A rank may have added a constant, such as the zeros of a rank with no rows.
    """
    furthest = _furthest_origins(needs)
    paths = [path for path in reduced if furthest[path] is not _Origin.CONSTANT]
    way = _WayBack(world, _rank_with_stand_in(needs, world), divisor=divisor)
    linked = _linked([reduced[path] for path in paths], [mine[path] for path in paths], way)
    return {path: linked.get(id(tensor), tensor) for path, tensor in reduced.items()}


def _linked(outputs: list[Tensor], inputs: list[Tensor], way: _WayBack) -> dict[int, Tensor]:
    """For the id of each of `outputs`, that tensor as an output of one `_SumOverRanks` node."""
    if not outputs:
        return {}
    # A rank with no rows may have no input that requires grad. The anchor makes autograd call the
    # node's backward on that rank too.
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    linked = _SumOverRanks.apply(way, outputs, anchor, *inputs)  # type: ignore[no-untyped-call]
    return dict(zip(map(id, outputs), linked, strict=True))


def _furthest_origins(needs: list[GradNeeds]) -> dict[str, _Origin]:
    """For each path, the greatest origin that its tensor has on any rank."""
    in_order = sorted((need for each in needs for need in each), key=lambda need: need.origin)
    return {need.path: need.origin for need in in_order}


def _rank_with_stand_in(needs: list[GradNeeds], world: World) -> int | None:
    """The first rank with nothing that requires grad, or with a lesser origin than another's."""
    furthest = _furthest_origins(needs)
    for rank, each in zip(world.ranks, needs, strict=True):
        sent_constants_only = not any(need.requires_grad for need in each)
        if sent_constants_only or any(need.origin < furthest[need.path] for need in each):
            return rank
    return None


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
    """Passes a collective's results on. Backward sums their gradients, and keeps this rank's."""

    @staticmethod
    def forward(
        ctx: Any, way: _WayBack, outputs: list[Tensor], anchor: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.way, ctx.devices = way, [each.device for each in inputs]
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        way: _WayBack = ctx.way
        if way.rank_with_stand_in is not None and is_backward_partial():
            raise TransferableError(
                f"rank {way.rank_with_stand_in} did not compute all the tensors that it sent with "
                "sync_grads, so autograd.grad and backward(inputs=) would leave it out of the sum "
                "of the gradients. Call backward() without inputs, or have that rank run the "
                "model on a batch of no rows."
            )
        buffers, grouping = fuse([way.world.staged(grad).contiguous() for grad in grads])
        totals = [way.world.all_reduce(buffer.div_(way.divisor), SUM) for buffer in buffers]
        mine = unfuse(totals, grouping)[way.start :]
        return None, None, None, *map(Tensor.to, mine, ctx.devices)
