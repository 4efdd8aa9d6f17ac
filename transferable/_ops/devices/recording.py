"""`pin_memory` and `record_stream`."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from transferable._core.dense import components
from transferable._core.depth import Depth
from transferable._core.hidden import search
from transferable._core.plan import Plan
from transferable._core.reentry import Bodies
from transferable._engine.entry import entry_point
from transferable._engine.map_loops import folding, rebuilding
from transferable._engine.walk import Step, Walk, leave
from transferable._ops.devices.accelerator import can_pin, has_streams
from transferable._ops.devices.tensors import Memo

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


@entry_point
def record_stream(batch: Any, stream: torch.Stream) -> None:
    """Keep the memory of the batch's tensors from reuse until `stream` is done with them.

    An object that has its own ``.record_stream(stream)`` is recorded by that method.
    """
    users: list[Any] = []
    _Users.of("record_stream").walk(batch, users)
    _record(users, stream)


@entry_point
def record_structure(batch: Any, stream: torch.Stream) -> None:
    users: list[Any] = []
    _Users.of("record_stream").derived_step(type(batch))(batch, users, 0)
    _record(users, stream)


@entry_point
def tensors_to_move(batch: Any) -> list[Tensor]:
    """The tensors that a transfer may read, those inside objects that move themselves too."""
    tensors: list[Tensor] = []
    _Users.of(None).walk(batch, tensors)
    return tensors


class _ByOwnMethod(Walk[str | None]):
    """A walk that stops at tensors, and at objects that have the method that it is set to."""

    def at_end(self, plan: Plan) -> Step:
        raise NotImplementedError

    def choose(self, plan: Plan) -> Step:
        derived = super().choose(plan)
        if self.rules.flags or self.setting not in plan.operations:
            return derived
        bodies, own = Bodies(plan.cls, self.setting), self.at_end(plan)

        def step(obj: object, run: object, depth: Depth) -> object:
            # The method may be the one that called us, to have its object's structure walked.
            return (derived if depth == 0 and bodies.is_running_on(obj) else own)(obj, run, depth)

        return step


class _Pin(_ByOwnMethod):
    def at_end(self, plan: Plan) -> Step:
        def step(obj: Any, memo: Memo, depth: Depth) -> object:
            if id(obj) not in memo:
                pinned = _pin(obj) if plan.is_tensor else obj.pin_memory()
                memo[id(obj)] = (obj, obj if pinned is None else pinned)
            return memo[id(obj)][1]

        return step

    def derive(self, plan: Plan) -> Step:
        if plan.is_leaf:
            return self.at_end(plan) if plan.is_tensor else leave
        return rebuilding(plan, self.lanes(plan))


def _pin(tensor: Tensor) -> Tensor:
    if not tensor.is_cpu or not can_pin():
        return tensor
    is_expanded = tensor.layout is torch.strided and not tensor.is_nested and 0 in tensor.stride()
    # Pinning keeps the strides, and cannot write to an element twice.
    return (tensor.contiguous() if is_expanded else tensor).pin_memory()


class _Users(_ByOwnMethod):
    """It lists what uses memory."""

    def at_end(self, plan: Plan) -> Step:
        return lambda obj, users, depth: users.append(obj)

    def derive(self, plan: Plan) -> Step:
        if plan.is_leaf and not plan.moves_itself:
            return self.at_end(plan) if plan.is_tensor else leave
        loop = folding(plan, self.lanes(plan))

        def with_search(obj: object, users: list[Any], depth: Depth) -> None:
            # Tensors that user code moves or derives are in use all the same.
            children = plan.form.open(obj)[0]
            users += [tensor for _, tensor in search(obj, map(id, children.values())).tensors]
            loop(obj, users, depth)

        return with_search if plan.moves_itself or not plan.form.is_transparent else loop


def _record(users: Iterable[Any], stream: torch.Stream) -> None:
    for user in {id(user): user for user in users}.values():
        if not isinstance(user, Tensor):
            user.record_stream(stream)
        elif has_streams(user.device):
            for part in components(user):
                part.record_stream(stream)
