"""`pin_memory` and `record_stream`."""

from collections.abc import Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from transferable._core.cache import plan_of
from transferable._core.dense import components
from transferable._core.hidden import search
from transferable._core.plan import Plan
from transferable._core.reentry import Bodies
from transferable._core.trail import MAX_DEPTH, passed, too_deep
from transferable._engine.entry import entry_point
from transferable._engine.selector import TENSORS
from transferable._engine.walker import Walker
from transferable._ops.devices.accelerator import can_pin, has_streams

T = TypeVar("T")


@entry_point
def pin_memory(batch: T) -> T:
    """Return the batch with its host tensors in pinned memory, ready for overlapped copies.

    An object that has its own ``.pin_memory()`` is pinned by that method.

    Raises:
        RuntimeError: There is no accelerator.
    """
    pinned: T = _Pin().step(batch, 0)
    return pinned


@entry_point
def pin_structure(batch: T) -> T:
    pinned: T = _Pin().descend(batch, plan_of(type(batch)), 0)
    return pinned


@entry_point
def record_stream(batch: Any, stream: torch.Stream) -> None:
    """Keep the memory of the batch's tensors from reuse until `stream` is done with them.

    An object that has its own ``.record_stream(stream)`` is recorded by that method.
    """
    _record(_users_of_memory(batch, 0, own_methods=True), stream)


@entry_point
def record_structure(batch: Any, stream: torch.Stream) -> None:
    _record(_users_inside(batch, plan_of(type(batch)), 0, own_methods=True), stream)


@entry_point
def tensors_to_move(batch: Any) -> list[Tensor]:
    """The tensors that a transfer may read, those inside objects that move themselves too."""
    return list(_users_of_memory(batch, 0, own_methods=False))


def _has_own(name: str, obj: Any, plan: Plan, depth: int) -> bool:
    """The method may be the one that called us, to have its object's structure walked."""
    if not plan.own_methods.get(name):
        return False
    return depth > 0 or not Bodies(plan.cls, name).is_running_on(obj)


class _Pin(Walker):
    __slots__ = ("done",)

    def __init__(self) -> None:
        self.done: dict[int, tuple[Any, Any]] = {}

    def below(self, plan: Plan, key: Hashable) -> "_Pin | None":
        return None if TENSORS.below(plan, key) is None else self

    def step(self, obj: Any, depth: int) -> Any:
        plan = plan_of(type(obj))
        if not (plan.is_tensor or _has_own("pin_memory", obj, plan, depth)):
            return obj if plan.is_leaf else self.descend(obj, plan, depth)
        if id(obj) not in self.done:
            pinned = _pin(obj) if plan.is_tensor else obj.pin_memory()
            self.done[id(obj)] = (obj, obj if pinned is None else pinned)
        return self.done[id(obj)][1]


def _pin(tensor: Tensor) -> Tensor:
    if not tensor.is_cpu or not can_pin():
        return tensor
    is_expanded = tensor.layout is torch.strided and not tensor.is_nested and 0 in tensor.stride()
    # Pinning keeps the strides, and cannot write to an element twice.
    return (tensor.contiguous() if is_expanded else tensor).pin_memory()


def _users_of_memory(obj: Any, depth: int, *, own_methods: bool) -> Iterator[Any]:
    """Tensors and, with `own_methods`, objects that record a stream by themselves."""
    plan = plan_of(type(obj))
    if plan.is_tensor or (own_methods and _has_own("record_stream", obj, plan, depth)):
        yield obj
    elif plan.moves_itself or not plan.is_leaf:
        yield from _users_inside(obj, plan, depth, own_methods=own_methods)


def _users_inside(obj: Any, plan: Plan, depth: int, *, own_methods: bool) -> Iterator[Any]:
    children = plan.children(obj)
    if plan.moves_itself or not plan.is_native:
        # Tensors that user code moves or derives are in use all the same.
        yield from (tensor for _, tensor in search(obj, set(map(id, children.values()))).tensors)
    if children and depth >= MAX_DEPTH:
        raise too_deep()
    for key, child in children.items():
        try:
            if TENSORS.below(plan, key) is not None:
                yield from _users_of_memory(child, depth + 1, own_methods=own_methods)
        except Exception as error:
            passed(error, obj, key, plan.label(key))
            raise


def _record(users: Iterator[Any], stream: torch.Stream) -> None:
    for user in {id(user): user for user in users}.values():
        if not isinstance(user, Tensor):
            user.record_stream(stream)
        elif has_streams(user.device):
            for part in components(user):
                part.record_stream(stream)
