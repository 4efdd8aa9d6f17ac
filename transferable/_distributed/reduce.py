"""`all_reduce`, which pairs the ranks' tensors by path and reduces one buffer for each dtype.

A rank's *signature* maps each path to the shape and dtype of its tensor. The ranks compare
signatures before they reduce anything.
"""

from __future__ import annotations

from enum import Enum
from numbers import Number
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from transferable._dispatch.plan import Plan
from transferable._distributed.gradients import (
    GradNeeds,
    grad_need_of,
    link_reduced,
    sync_grads_text,
)
from transferable._distributed.world import SUM, World
from transferable._inspect.unreached import refuse_unreached
from transferable._loading.buffers import Grouping, fuse, is_dense, unfuse_to
from transferable._loading.pack import Packed
from transferable._messages.errors import StructureError, at
from transferable._messages.formatting import brief, instance_of
from transferable._rows.joining.dtypes import is_inexact
from transferable._rules.arguments import rules_for
from transferable._rules.keep import AS_IS, WHOLE, KeepRules
from transferable._tree.structure import Flatten, Structure, paths_of_leaves, unflatten
from transferable._walk.keys import check_keys
from transferable._walk.selector import TENSORS
from transferable._walk.walk import Step, entry_point

T = TypeVar("T")


@entry_point
def all_reduce(
    batch: T,
    op: Any = SUM,
    *,
    keep: KeepRules | None = None,
    sync_grads: bool = False,
    group: dist.ProcessGroup | None = None,
) -> T:
    """Return a new batch with each tensor summed over the ranks, or reduced by another `op`.

    Strings stay this rank's own.

    Args:
        batch: Any nesting of supported types. It is not changed.
        op: A ``torch.distributed.ReduceOp``.
        keep: Rules for single fields. See :class:`transferable.Keep`. A tensor, number or array
            under ``Keep.WHOLE`` or ``Keep.AS_IS`` is not reduced, and stays this rank's own.
        sync_grads: Whether this rank's tensors get the sum of all ranks' gradients, for ``SUM`` or
            ``AVG``. Every rank must then call backward. Without it, what is reduced is detached.
        group: The process group, by default the world.

    Raises:
        StructureError: If the batch has a number or an array under neither rule, or if the ranks
            differ in `op`, or in a tensor's path, shape or dtype. If one rank raises, all do.

    Example:
        >>> import torch, transferable as tr
        >>> counts = {"correct": torch.tensor(3), "seen": torch.tensor(4)}  # of this rank
        >>> totals = tr.distributed.all_reduce(counts)
        >>> totals["correct"] / totals["seen"]
        tensor(0.7500)
    """
    world, name = World(group), _name_of(op)
    # Not every backend has AVG, so a mean is a SUM, in a dtype wide enough not to overflow.
    is_mean = name == "AVG"
    carries_gradients = sync_grads and torch.is_grad_enabled()

    def prepare() -> tuple[_Staged, tuple[dict[str, str], GradNeeds]]:
        _check_op(op, name, sync_grads)
        walk = _Summands.of(TENSORS).under(check_keys(batch, rules_for(keep)))
        tensors, structure = walk.flatten(batch, [])
        by_path = _by_path(tensors, structure)
        refuse_unreached(batch, "it would not be reduced", walk.rules, _is_whole)
        world.choose_device(list(by_path.values()))
        # Sorted by path, since mappings pair by key and ranks may have filled them in any order.
        paths = sorted(by_path)
        buffers, grouping = fuse([world.staged(by_path[path]).contiguous() for path in paths])
        dtypes = [buffer.dtype for buffer in buffers]
        if is_mean:
            buffers = [buffer.to(_dtype_for_sum(buffer.dtype)) for buffer in buffers]
        signature = {path: brief(tensor) for path, tensor in by_path.items()}
        needs = [grad_need_of(*each) for each in by_path.items()] if carries_gradients else []
        return _Staged(by_path, structure, paths, buffers, dtypes, grouping), (signature, needs)

    call = f"all_reduce with op={name}{sync_grads_text(sync_grads)}"
    mine, messages = world.announce(call, prepare)
    signatures, needs = map(list, zip(*messages, strict=True))
    _require_agreement(signatures, world.ranks)
    totals = [world.all_reduce(buffer, SUM if is_mean else op) for buffer in mine.buffers]
    if is_mean:
        totals = [_mean(*each, len(world.ranks)) for each in zip(totals, mine.dtypes, strict=True)]
    reduced = mine.tensors_in(totals)
    if carries_gradients:
        divisor = len(world.ranks) if is_mean else 1
        reduced = link_reduced(mine.by_path, reduced, needs, world, divisor)
    result: T = world.conclude(lambda: mine.batch_of(reduced))
    return result


class _Staged(NamedTuple):
    """This rank's batch, with its tensors fused into the buffers that are reduced."""

    # The original tensors, in the order of the structure's leaves.
    by_path: dict[str, Tensor]
    structure: Structure
    # The order in which the tensors were fused, which is the same on all ranks.
    paths: list[str]
    buffers: list[Tensor]
    # The dtype of each buffer before it was widened for a mean.
    dtypes: list[torch.dtype]
    grouping: Grouping

    def tensors_in(self, totals: list[Tensor]) -> dict[str, Tensor]:
        """The tensors in the reduced buffers by path, each on the device of its original."""
        devices = [self.by_path[path].device for path in self.paths]
        return dict(zip(self.paths, unfuse_to(totals, self.grouping, devices), strict=True))

    def batch_of(self, reduced: dict[str, Tensor]) -> Any:
        return unflatten(self.structure, [reduced[path] for path in self.by_path])


def _name_of(op: object) -> str:
    """The name of a `ReduceOp`, such as "SUM". One with a factor keeps its kind in `.op`."""
    return str(getattr(op, "op", op)).rpartition(".")[2]


def _check_op(op: object, name: str, sync_grads: bool) -> None:
    if isinstance(op, str):
        raise TypeError(f"op must be a torch.distributed.ReduceOp, such as AVG, not {op!r}.")
    if sync_grads and name not in ("SUM", "AVG"):
        raise ValueError(
            f"sync_grads takes the ops SUM and AVG, not {name}. For another, call all_gather with "
            "sync_grads and reduce its results yourself."
        )


def _dtype_for_sum(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which to add up for a mean: at least float32, or int64 for integers."""
    return torch.promote_types(dtype, torch.float) if is_inexact(dtype) else torch.long


def _mean(total: Tensor, dtype: torch.dtype, count: int) -> Tensor:
    """`total / count` in the original `dtype`, except that a mean of integers is a float."""
    return total / count if total.dtype is torch.long else (total / count).to(dtype)


class _Summands(Flatten):
    """The walk that flattens a batch for `all_reduce`.

    The walk passes over all that is under `Keep.WHOLE`. Elsewhere it refuses a number or an array,
    which would come back unchanged and pass for a reduced one.
    """

    obeys = AS_IS | WHOLE

    def at_leaf(self) -> Step:
        return self.untouched() if self.rules.flags & WHOLE else super().at_leaf()

    def derive(self, plan: Plan) -> Step:
        if self.rules.flags & WHOLE:
            return super().derive(plan)
        if plan.cls is Packed:
            return _refuse_packed
        is_number_or_array = issubclass(plan.cls, Number) or (plan.leaf_kind and not plan.is_tensor)
        if is_number_or_array and not (issubclass(plan.cls, Enum) or self.rules.in_state):
            return _refuse_number
        return super().derive(plan)


def _is_whole(tensor: Tensor, flags: int) -> bool:
    return bool(flags & WHOLE)


def _refuse_packed(*_: object) -> NoReturn:
    raise StructureError("a Packed has no fields to pair across ranks. Call .unpack() first.")


def _refuse_number(value: object, *_: object) -> NoReturn:
    raise StructureError(
        f"all_reduce reduces tensors only, and this is {instance_of(type(value))}. Make it a "
        "tensor to reduce it, or mark it Keep.WHOLE to keep this rank's own."
    )


def _by_path(tensors: list[Tensor], structure: Structure) -> dict[str, Tensor]:
    """The tensors in order, by the text of their paths. Refuses a tensor that is not dense."""
    found: dict[str, Tensor] = {}
    for tensor, path in zip(tensors, paths_of_leaves(structure), strict=True):
        if not is_dense(tensor.detach() if type(tensor) is not Tensor else tensor):
            problem = (
                "this is not a plain dense tensor, so it cannot be reduced. Convert it, as by "
                ".to_dense(), or mark it Keep.WHOLE to keep this rank's own."
            )
            raise at(path, StructureError(problem))
        # Keys that print alike, such as parameters of one shape, pair in their order.
        text = f"batch{path}"
        found[f"{text} (tensor {len(found)})" if text in found else text] = tensor
    return found


def _require_agreement(signatures: list[dict[str, str]], ranks: list[int]) -> None:
    """Refuse the first path at which a rank's signature differs from the first rank's."""
    first = signatures[0]
    for rank, other in zip(ranks, signatures, strict=True):
        for path in {**first, **other} if other != first else ():
            if first.get(path) != other.get(path):
                raise StructureError(
                    f"the ranks disagree at {path}: rank {ranks[0]} has "
                    f"{first.get(path, 'no tensor')} and rank {rank} has "
                    f"{other.get(path, 'no tensor')}. A reduce needs the same tensors on every "
                    "rank, so one with no rows adds zeros. Use all_gather for batches that differ."
                )
