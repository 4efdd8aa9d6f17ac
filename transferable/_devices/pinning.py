"""`pin_memory`."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from transferable._devices.accelerator import can_pin
from transferable._devices.own_method import ByOwnMethod
from transferable._devices.tensors import Memo
from transferable._dispatch.plan import Plan
from transferable._walk.depth import Depth
from transferable._walk.entry import entry_point
from transferable._walk.map_loops import rebuilding
from transferable._walk.walk import Step, leave

T = TypeVar("T")


@entry_point
def pin_memory(batch: T) -> T:
    """Return the batch with its host tensors in pinned memory, ready for overlapped copies.

    An object that has its own ``.pin_memory()`` is pinned by that method.

    Raises:
        RuntimeError: There is no accelerator.
    """
    pinned: T = _Pin.of("pin_memory").walk(batch, {})
    return pinned


@entry_point
def pin_structure(batch: T) -> T:
    pinned: T = _Pin.of("pin_memory").derived_step(type(batch))(batch, {}, 0)
    return pinned


class _Pin(ByOwnMethod):
    def at_end(self, plan: Plan) -> Step:
        def step(obj: Any, memo: Memo, depth: Depth) -> object:
            if id(obj) not in memo:
                pinned = obj.pin_memory()
                memo[id(obj)] = (obj, obj if pinned is None else pinned)
            return memo[id(obj)][1]

        return step

    def derive(self, plan: Plan) -> Step:
        if plan.is_leaf:
            return _pin if plan.is_tensor else leave
        return rebuilding(plan, self.lanes(plan))


def _pin(tensor: Tensor, memo: Memo, depth: Depth) -> object:
    if (key := id(tensor)) in memo:
        return memo[key][1]
    if not (tensor.is_cpu and can_pin()):
        return tensor
    source = tensor
    # Pinning keeps the strides, and cannot write to an element twice.
    if tensor.layout is torch.strided and not (tensor.is_contiguous() or tensor.is_nested):
        source = tensor.contiguous() if 0 in tensor.stride() else tensor
    pinned = source.pin_memory()
    memo[key] = (tensor, pinned)
    return pinned
