"""`pin_memory`, which readies a batch for copies that overlap with other work."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor

from transferable._devices.accelerator import can_pin
from transferable._devices.tensors import Memo
from transferable._dispatch.plan import Plan
from transferable._walk.depth import Depth
from transferable._walk.map_loops import rebuilding
from transferable._walk.own_method import ByOwnMethod
from transferable._walk.walk import Step, entry_point, leave

T = TypeVar("T")


@entry_point
def pin_memory(batch: T) -> T:
    """Return the batch with its host tensors in pinned memory, ready for overlapped copies.

    An object that has its own ``.pin_memory()`` is pinned by that method.

    Raises:
        RuntimeError: There is no accelerator.

    Example:
        >>> import torch, transferable as tr
        >>> batch = {"x": torch.tensor([1, 2]), "name": ["a", "b"]}
        >>> if torch.cuda.is_available():
        ...     batch = tr.transfer(tr.pin_memory(batch), "cuda", non_blocking=True)
        >>> batch["x"].tolist()
        [1, 2]
    """
    pinned: T = _Pin.of("pin_memory").walk(batch, {})
    return pinned


class _Pin(ByOwnMethod):
    def by_method(self, plan: Plan) -> Step:
        def step(obj: Any, memo: Memo, depth: Depth) -> object:
            if id(obj) not in memo:
                pinned = obj.pin_memory()
                memo[id(obj)] = (obj, obj if pinned is None else pinned)
            return memo[id(obj)][1]

        return step

    def derive(self, plan: Plan) -> Step:
        if plan.is_leaf:
            return _pin_tensor if plan.is_tensor else leave
        return rebuilding(plan, self.lanes(plan))


def _pin_tensor(tensor: Tensor, memo: Memo, depth: Depth) -> object:
    if (key := id(tensor)) in memo:
        return memo[key][1]
    if not (tensor.is_cpu and can_pin()):
        return tensor
    source = tensor
    # Pinning keeps the strides, and so fails on an expanded tensor, whose elements overlap.
    if tensor.layout is torch.strided and not (tensor.is_contiguous() or tensor.is_nested):
        source = tensor.clone() if 0 in tensor.stride() else tensor
    pinned = source.pin_memory()
    memo[key] = (tensor, pinned)
    return pinned
