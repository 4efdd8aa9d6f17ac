"""The walk that moves and casts."""

from collections.abc import Hashable
from typing import Any, Self

import torch
from torch import Tensor

from transferable._core.cache import plan_of
from transferable._core.derive import check_rebuilt
from transferable._core.keep import AS_IS, DEVICE, DTYPE
from transferable._core.own_to import OwnTo
from transferable._core.plan import Plan
from transferable._core.protocols import Target
from transferable._engine.scope import EVERYTHING, Scope
from transferable._engine.walker import Walker
from transferable._ops.devices.accelerator import HOST, has_streams
from transferable._ops.devices.move_table import TABLE


def is_castable(source: torch.dtype, dtype: torch.dtype) -> bool:
    return source.is_complex if dtype.is_complex else source.is_floating_point


def masked(target: Target, flags: int) -> Target:
    device = None if flags & DEVICE else target.device
    return Target(device, None if flags & DTYPE else target.dtype, target.non_blocking)


def _change(device: object, dtype: object) -> int:
    """Added to an object's id, this keys one result. Ids lie at least eight apart."""
    return (0 if device is None else DEVICE) | (0 if dtype is None else DTYPE)


class Move(Walker):
    """One transfer, under the rules of one place in the batch.

    All the places of a transfer share `done`, which keeps shared tensors shared, and `in_flight`,
    the streams that have copies to the host still running.
    """

    scope = EVERYTHING
    # None unless the user asked for overlap.
    in_flight: dict[torch.device, torch.Stream] | None = None
    # Whether this is only part of what the user asked for. If so, an object's own `.to` is not
    # called when it would receive nothing.
    is_partial = False
    # Whether it began under torch.compile, which would compile again for every batch if it saw ids.
    is_traced = False

    def __init__(self, target: Target) -> None:
        self.target = target
        self.done: dict[Any, tuple[Any, Any]] = {}

    def part(self, target: Target, scope: Scope) -> Self:
        move = type(self)(target)
        move.scope, move.done, move.in_flight = scope, self.done, self.in_flight
        move.is_traced = self.is_traced
        move.is_partial = self.is_partial or target != self.target
        return move

    def below(self, plan: Plan, key: Hashable) -> Self | None:
        if not (plan.rules or self.scope.keep):
            return self
        scope = self.scope.below(plan, key)
        if scope.flags & AS_IS:
            return None
        return self if scope is self.scope else self.part(masked(self.target, scope.flags), scope)

    def step(self, obj: Any, depth: int) -> Any:
        if not (self.scope.keep or self.is_traced):
            return TABLE.steps.get(type(obj), TABLE.learn)(obj, self.tensor, depth)
        plan = plan_of(type(obj))
        if plan.is_tensor:
            return self.tensor(obj)
        if plan.moves_itself:
            return self.delegate(obj, plan, depth)
        return self.without_own_to(obj, plan, depth)

    def tensor(self, tensor: Tensor) -> Tensor:
        device, dtype, _ = self.target
        if device is not None and (tensor.is_cpu if device is HOST else tensor.device == device):
            device = None
        if dtype is not None and ((old := tensor.dtype) is dtype or not is_castable(old, dtype)):
            dtype = None
        if device is None and dtype is None:
            return tensor
        change = _change(device, dtype)
        key = (tensor, change) if self.is_traced else id(tensor) + change
        if key in self.done:
            moved: Tensor = self.done[key][1]
            return moved
        if device is None:
            moved = tensor.to(dtype=dtype)
        else:
            moved = tensor.to(
                device=device, dtype=dtype, non_blocking=self._overlaps(tensor, device)
            )
        self.done[key] = (tensor, moved)  # Holding the source keeps its id from being reused.
        return moved

    def _overlaps(self, tensor: Tensor, device: torch.device) -> bool:
        if self.in_flight is None or self.is_traced:
            return self.target.non_blocking
        source = tensor.device
        if device.type != "cpu":
            return self.target.non_blocking and source.type in ("cpu", device.type)
        # Copying any other kind of tensor can involve reading its parts on arrival.
        is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
        if not (is_dense and not tensor.is_nested and has_streams(source)):
            return False
        if source not in self.in_flight:
            self.in_flight[source] = torch.accelerator.current_stream(source)
        return True

    def settle(self) -> None:
        """Wait for the copies to the host, which hold garbage until they are complete."""
        while self.in_flight:
            self.in_flight.popitem()[1].synchronize()

    def delegate(self, obj: Any, plan: Plan, depth: int) -> Any:
        """Let an object's own `.to`, or its registered `transfer`, do the work, and only once."""
        key = None if self.is_traced else id(obj) + _change(*self.target[:2])
        if key in self.done:
            return self.done[key][1]
        own_to = plan.own_to
        if own_to is None or (depth == 0 and own_to.is_running_on(obj)):
            moved = self.without_own_to(obj, plan, depth)
        else:
            moved = self._by_own_to(obj, own_to, depth)
        if key is not None:
            self.done[key] = (obj, moved)
        return moved

    def without_own_to(self, obj: Any, plan: Plan, depth: int) -> Any:
        if plan.transfer is not None:
            return check_rebuilt(obj, plan.transfer(obj, self.target))
        if plan.is_leaf:
            return obj
        return self.under_rules_of(obj, plan).descend(obj, plan, depth, self.target)

    def _by_own_to(self, obj: Any, own_to: OwnTo, depth: int) -> Any:
        taken = (DEVICE if own_to.takes_device else 0) | (DTYPE if own_to.takes_dtype else 0)
        rest = masked(self.target, taken)
        moved = obj
        if not self.is_partial or rest != self.target:
            moved = own_to.call(obj, self.target)
            if own_to.is_inherited:
                check_rebuilt(obj, moved)
        if rest.device is None and rest.dtype is None:
            return moved
        move = self.part(rest, self.scope)
        move.is_partial = True
        plan = plan_of(type(moved))
        return move.tensor(moved) if plan.is_tensor else move.without_own_to(moved, plan, depth)

    def under_rules_of(self, obj: Any, plan: Plan) -> Self:
        if plan.anatomy is None or plan.anatomy.rules_within is None:
            return self
        keep = plan.anatomy.rules_within(obj, self.scope.keep)
        return self.part(self.target, self.scope._replace(keep=keep))
