"""Holding DDP and FSDP to the `Keep` rules, although they move and cast their inputs again.

An argument with rules passes the wrapper in a box that it cannot open. Empty tensors travel beside
the box and show what the wrapper does to an input, which is then done to the argument, with its
rules obeyed. So no wrapper's settings have to be read or changed.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import PackedSequence

from transferable._core.errors import DepthError
from transferable._core.inlining import inline_only
from transferable._core.keep import AS_IS, DEVICE, DTYPE
from transferable._core.plan import Plan
from transferable._core.protocols import Target
from transferable._engine.entry import entry_point
from transferable._engine.map_loops import folding
from transferable._engine.walk import Step, Walk, call, leave
from transferable._ops.devices.module_move import dtype_of
from transferable._ops.devices.move import Order
from transferable._private_torch import delays_all_gradients, pre_hooks_of
from transferable.integrations._arguments import ArgumentCast

Inputs: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]


def guard_wrappers(model: nn.Module) -> None:
    """Hook each wrapper in `model` that is not hooked yet."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    for module in model.modules():
        if {_box, _box_for_inner}.intersection(pre_hooks_of(module)):
            continue
        if isinstance(module, FSDPModule):  # It wraps nothing, and does its work in a hook.
            module.register_forward_pre_hook(_box, with_kwargs=True, prepend=True)
            module.register_forward_pre_hook(_unbox, with_kwargs=True)
        elif isinstance(module, FullyShardedDataParallel) or _is_converting_ddp(module):
            module.register_forward_pre_hook(_box_for_inner, with_kwargs=True)


def _is_converting_ddp(module: nn.Module) -> bool:
    return (
        isinstance(module, DistributedDataParallel)
        and bool(module.device_ids or module.mixed_precision)
        # If so, it leaves its inputs alone, and skips the hooks of its module.
        and not delays_all_gradients(module)
    )


class _Box:
    def __init__(self, value: object) -> None:
        self.value = value


class _Parcel(NamedTuple):
    box: _Box
    half: Tensor
    single: Tensor


def _box(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
    return _each(_packed, args, kwargs)


def _unbox(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
    return _each(_unpacked, args, kwargs)


def _box_for_inner(wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
    # For one call only, since a hook left on the user's module would be pickled and scripted.
    def unbox_once(*arguments: Any) -> Inputs:
        handle.remove()
        return _unbox(*arguments)

    args, kwargs = _box(wrapper, args, kwargs)
    if _Parcel in map(type, (*args, *kwargs.values())):
        handle = wrapper.module.register_forward_pre_hook(
            unbox_once, with_kwargs=True, prepend=True
        )
    return args, kwargs


def _each(fn: Callable[[Any], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
    return tuple(map(fn, args)), {name: fn(value) for name, value in kwargs.items()}


@entry_point
def _packed(argument: object) -> object:
    ruled: list[object] = []
    with suppress(DepthError):  # DDP alone would not follow a cycle through dataclasses.
        _Ruled.of(None).walk(argument, ruled.append)
    if not ruled:
        return argument
    probes = [torch.empty(0, device="cpu", dtype=dtype) for dtype in (torch.half, torch.float)]
    return _Parcel(_Box(argument), *probes)


@entry_point
def _unpacked(argument: object) -> object:
    if type(argument) is not _Parcel:
        return argument
    box, half, single = argument
    value, dtype = box.value, dtype_of(lambda x: half if x.dtype is torch.half else single)
    for target in (Target(None if single.is_cpu else single.device), Target(None, dtype)):
        if target != Target():
            value = _AsWrapper.of(Order(target, is_partial=True)).move(value, {})
    return value


def _is_entered(plan: Plan, *, by_cast: bool) -> bool:
    """Whether torch looks inside. Its move knows fewer types than its cast."""
    if by_cast and (issubclass(plan.cls, set) or hasattr(plan.cls, "__dataclass_fields__")):
        return True
    return issubclass(plan.cls, (dict, list, tuple))


class _Ruled(Walk[None]):
    """It finds the objects that a wrapper would enter, although they have a say of their own."""

    def derive(self, plan: Plan) -> Step:
        if not _is_entered(plan, by_cast=True) or plan.cls is PackedSequence:  # torch knows it.
            return leave
        has_rules = any(mark.flags & (DEVICE | DTYPE | AS_IS) for mark in plan.rules.values())
        if has_rules or plan.moves_itself or plan.form.own_keep is not None:
            return call
        return leave if plan.is_leaf else folding(plan, self.lanes(plan))


class _AsWrapper(ArgumentCast):
    """It reaches no further than the wrapper would have."""

    def choose(self, plan: Plan) -> Step:
        by_cast = self.setting.target.device is None
        is_reached = plan.is_tensor or _is_entered(plan, by_cast=by_cast)
        return super().choose(plan) if is_reached else leave


inline_only(__name__)
