"""Modules, optimizers, schedulers, torch's return types and PackedSequence."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from transferable import (
    Handler,
    Keep,
    StructureError,
    Target,
    forms,
    ops,
    register_collection,
    transfer,
)

# Entries of an optimizer's state that it reads on the host, unless it is capturable or fused. On an
# accelerator, they would cost a wait at every step.
_READ_ON_THE_HOST = ("step", "mu_product")


@register_collection(when=lambda cls: cls.__module__ == "torch.return_types")
class ReturnTypes(Handler[Any]):
    def form(self, cls: type) -> forms.Form:
        return forms.sequence(cls)


@register_collection(nn.Module)
class Modules(Handler[nn.Module]):
    def transfer(self, module: nn.Module, target: Target) -> nn.Module:
        """Move the module in place. Its own `.to` would cast complex tensors to a real dtype."""
        device, dtype, non_blocking = target

        def convert(tensor: Tensor) -> Tensor:
            is_cast = dtype is not None and (
                tensor.is_complex() if dtype.is_complex else tensor.is_floating_point()
            )
            return tensor.to(device, dtype if is_cast else None, non_blocking)

        module._apply(convert)  # type: ignore[no-untyped-call]
        return module


@register_collection(Optimizer)
class Optimizers(Handler[Optimizer]):
    def form(self, cls: type) -> forms.Form:
        return forms.LEAF

    def transfer(self, optimizer: Optimizer, target: Target) -> Optimizer:
        """Move the state in place, and never cast it. The parameters are the model's to move."""
        if target.device is None:
            return optimizer
        move = partial(transfer, device=target.device, non_blocking=target.non_blocking)
        left_on_host = {}
        # A wrapper, such as ZeroRedundancyOptimizer, leaves its state to an inner optimizer.
        move([inner for inner in vars(optimizer).values() if isinstance(inner, Optimizer)])
        for group in optimizer.param_groups:
            if group.get("capturable") or group.get("fused"):
                group["lr"] = move(group["lr"])
            elif target.device.type != "cpu":
                left_on_host.update(dict.fromkeys(group["params"], _READ_ON_THE_HOST))
        for parameter, state in optimizer.state.items():
            if isinstance(state, dict):
                kept = left_on_host.get(parameter, ())
                state.update(move({name: x for name, x in state.items() if name not in kept}))
            else:
                optimizer.state[parameter] = move(state)
        return optimizer


@register_collection(LRScheduler)
class Schedulers(Handler[LRScheduler]):
    def form(self, cls: type) -> forms.Form:
        return forms.LEAF

    def transfer(self, scheduler: LRScheduler, target: Target) -> LRScheduler:
        if hasattr(scheduler, "optimizer"):
            transfer(scheduler.optimizer, target.device, non_blocking=target.non_blocking)
        return scheduler


@register_collection(PackedSequence)
class PackedSequences(Handler[PackedSequence]):
    def form(self, cls: type) -> forms.Form:
        # torch requires `batch_sizes` on the CPU.
        return replace(forms.sequence(cls), rules={"batch_sizes": Keep.AS_IS}, needs_tensors=True)

    def batch_size(self, obj: PackedSequence) -> int:
        return int(obj.batch_sizes[0])

    def split(self, obj: PackedSequence, sizes: Sequence[int]) -> list[PackedSequence]:
        sequences = iter(unpack_sequence(obj))
        return [_pack([next(sequences) for _ in range(size)], like=[obj]) for size in sizes]

    def concat(self, obj: PackedSequence, others: Sequence[PackedSequence]) -> PackedSequence:
        batches = [obj, *others]
        return _pack([one for batch in batches for one in unpack_sequence(batch)], like=batches)

    collate = concat


def _pack(sequences: list[Tensor], like: list[PackedSequence]) -> PackedSequence:
    """Pack `sequences` in the class of `like[0]`, with no sorting indices if `like` needs none."""
    if not sequences:
        raise StructureError("a PackedSequence cannot be empty. Give each part at least one row.")
    lengths = [len(sequence) for sequence in sequences]
    is_sorted = all(batch.sorted_indices is None for batch in like)
    is_sorted = is_sorted and lengths == sorted(lengths, reverse=True)
    packed = pack_sequence(sequences, enforce_sorted=is_sorted)
    new: PackedSequence = ops.rebuild(like[0], packed._asdict())
    return new
