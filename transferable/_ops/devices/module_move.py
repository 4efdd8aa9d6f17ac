"""Moving a batch as `nn.Module._apply` moves parameters: by a function from tensor to tensor."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from transferable._core.protocols import Target
from transferable._engine.entry import entry_point
from transferable._engine.scope import Scope
from transferable._ops.devices.move import Move

Convert = Callable[[Tensor], Tensor]


@entry_point
def follow_module(
    batch: dict[str, Any], convert: Convert, device: torch.device, ties: list[tuple[Tensor, Tensor]]
) -> Any:
    """`device` is where the module is now, and `ties` its own tensors, as they were and are."""
    move = _ModuleMove(Target(_device_of(convert, device), dtype_of(convert)))
    move.convert, move.whole, move.is_partial = convert, move.target, True
    move.done.update({id(old): (old, new) for old, new in ties})
    return move.step(batch, 0)


# Keep rules and objects' own `.to` need a device and a dtype, which only probing can tell.
def _device_of(convert: Convert, device: torch.device) -> torch.device | None:
    start = "cpu" if device.type == "meta" else "meta"
    try:
        return None if convert(torch.empty(0, device=start)).device.type == start else device
    except RuntimeError:  # Includes the NotImplementedError of copying out of the meta device.
        return device


def dtype_of(convert: Convert) -> torch.dtype | None:
    """The dtype that `convert` casts floating tensors to, if it casts them."""
    probes = [torch.empty(0, device="cpu", dtype=dtype) for dtype in (torch.half, torch.float)]
    first, second = (convert(probe).dtype for probe in probes)
    return first if first == second and (first.is_floating_point or first.is_complex) else None


class _ModuleMove(Move):
    convert: Convert
    whole: Target

    def part(self, target: Target, scope: Scope) -> Self:
        move = super().part(target, scope)
        move.convert, move.whole = self.convert, self.whole
        return move

    def tensor(self, tensor: Tensor) -> Tensor:
        if self.target != self.whole:
            return super().tensor(tensor)
        if id(tensor) not in self.done:
            self.done[id(tensor)] = (tensor, self.convert(tensor))
        converted: Tensor = self.done[id(tensor)][1]
        return converted
