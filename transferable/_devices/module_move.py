"""Moving a batch as `nn.Module._apply` moves parameters.

`module.to(...)`, `.half()` and the like all end in `_apply(convert)`, where `convert` is an opaque
function from tensor to tensor. Keep rules and an object's own `.to` need a device and a dtype, so
those are found by trying `convert` on empty tensors.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from transferable._devices.move import Move, Order
from transferable._devices.tensors import Memo
from transferable._dispatch.form import Target
from transferable._rules.rules import Rules
from transferable._walk.walk import entry_point

Convert = Callable[[Tensor], Tensor]

# The key of `(order, convert)` in the memo, the dict that holds the state of one move.
_CONVERT = "convert"


@entry_point
def check_module_move(batch: dict[str, Any], convert: Convert, device: torch.device) -> None:
    """Refuse a batch that could not follow the module to `device`."""
    Move.of(Order(_target_of(convert, device))).rehearse(batch, {})


@entry_point
def follow_module(
    batch: dict[str, Any], convert: Convert, device: torch.device, ties: list[tuple[Tensor, Tensor]]
) -> Any:
    """The batch, converted as its module has just been.

    `device` is where the module is now. `ties` has `(old, new)` for the module's own tensors, so
    that a batch that held an old one holds the new one.
    """
    order = Order(_target_of(convert, device), is_partial=True)
    memo: Memo = {_CONVERT: (order, convert), **{id(old): (old, new) for old, new in ties}}
    return _ModuleMove.of(order).move(batch, memo)


def _target_of(convert: Convert, device: torch.device) -> Target:
    return Target(_move_device_of(convert, device), cast_dtype_of(convert))


def _move_device_of(convert: Convert, device: torch.device) -> torch.device | None:
    """`device` if `convert` moves tensors, or None if it leaves them where they are."""
    start = "cpu" if device.type == "meta" else "meta"
    try:
        return None if convert(torch.empty(0, device=start)).device.type == start else device
    except RuntimeError:  # Includes the NotImplementedError of copying out of the meta device.
        return device


def cast_dtype_of(convert: Convert) -> torch.dtype | None:
    """The dtype that `convert` casts floating tensors to, if it casts them."""
    probes = [torch.empty(0, device="cpu", dtype=dtype) for dtype in (torch.half, torch.float)]
    first, second = (convert(probe).dtype for probe in probes)
    return first if first == second and (first.is_floating_point or first.is_complex) else None


class _ModuleMove(Move):
    """A move that calls `convert` on each tensor.

    Where a Keep rule or an own `.to` has taken the device or the dtype out of the target, `convert`
    would do too much, so the tensor takes the ordinary move.
    """

    def __init__(self, setting: Order, rules: Rules) -> None:
        super().__init__(setting, rules)
        by_target = self.mover

        def mover(memo: Memo, tensor: Tensor) -> Tensor:
            order, convert = memo[_CONVERT]
            if self.target != order.target:
                return by_target(memo, tensor)
            if id(tensor) not in memo:
                memo[id(tensor)] = (tensor, convert(tensor))
            converted: Tensor = memo[id(tensor)][1]
            return converted

        self.mover = mover
