"""Holding DDP and FSDP to the `Keep` rules, although they move and cast their inputs again.

A *wrapper* is DDP, FSDP or a module under `fully_shard`. A tensor is *ruled* if a class above it
has Keep rules, or if it or such a class moves itself. A rule is *at stake* if the wrapper would
change a ruled tensor. To *guard* a wrapper is to make it check its inputs for that.

A wrapper always receives the real arguments, since it finds in them what to wait for in backward.
If a rule is at stake, the wrapper's option to move or cast is off during the call, and the
arguments are converted here. Where the option cannot be switched, the call is refused.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import PackedSequence

from transferable._devices.move import Order
from transferable._devices.tensors import has_arrived
from transferable._dispatch.cache import plan_of
from transferable._dispatch.form import Target
from transferable._dispatch.inlining import inline_only
from transferable._dispatch.plan import Plan
from transferable._messages.errors import RegistrationError, at
from transferable._messages.paths import TOP, Link, path_at
from transferable._private_torch import (
    fsdp_input_dtype,
    fully_shard_input_target,
    register_fully_shard_pre_hook,
)
from transferable._tree.apply import apply, leaves
from transferable._walk.walk import Step, entry_point, leave
from transferable.integrations._leniency import has_rules
from transferable.integrations._precision import ArgumentCast
from transferable.integrations._subclassing import extend_in_place

Inputs: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]

_FSDP_MOVE = (
    "FSDP would move this tensor, which is meant to stay, and has no option not to. Hold it in a "
    "dataclass, which FSDP does not move."
)
_SPOILS = "would cast what is meant to keep its dtype, or run a __post_init__ that changes it."
_FULLY_SHARD_CAST = (
    f"fully_shard {_SPOILS} Give the module that receives it "
    "MixedPrecisionPolicy(cast_forward_inputs=False), and cast each argument with transfer."
)
_DDP_CAST = f"DDP {_SPOILS} Use Lightning's precision= instead of DDP's mixed_precision=."


def guard_wrappers(model: nn.Module) -> None:
    """Guard each wrapper in `model` that is not guarded yet."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    for module in model.modules():
        if isinstance(module, FSDPModule):
            register_fully_shard_pre_hook(module, _check_fully_shard)
        elif isinstance(module, FullyShardedDataParallel):
            extend_in_place(module, _FSDP)
        elif isinstance(module, DistributedDataParallel):
            extend_in_place(module, _DDP)


class _DDP:
    """The guard of DDP. Its move can be switched off, and its cast cannot."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        forward, inputs = super().forward, (args, kwargs)  # type: ignore[misc]
        if self.mixed_precision is not None:
            _refuse_broken_rule(inputs, Target(None, self.mixed_precision.param_dtype), _DDP_CAST)
        device = torch.device(self.device_type, self.device_ids[0]) if self.device_ids else None
        if not _is_rule_at_stake(inputs, Target(device)):
            return forward(*args, **kwargs)
        args, kwargs = _converted(inputs, Target(device))
        with _option_set_to(self, "device_ids", None):
            return forward(*args, **kwargs)


class _FSDP:
    """The guard of `FullyShardedDataParallel`. Its cast can be switched off, but not its move."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        forward, inputs = super().forward, (args, kwargs)  # type: ignore[misc]
        if self.check_is_root():
            _refuse_broken_rule(inputs, Target(self.compute_device), _FSDP_MOVE)
        cast = Target(None, fsdp_input_dtype(self))
        if not _is_rule_at_stake(inputs, cast):
            return forward(*args, **kwargs)
        args, kwargs = _converted(inputs, cast)
        off = {"cast_forward_inputs": False, "cast_root_forward_inputs": False}
        with _option_set_to(self, "mixed_precision", replace(self.mixed_precision, **off)):
            return forward(*args, **kwargs)


def _check_fully_shard(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """The guard of `fully_shard`, as a forward pre-hook. It can only refuse."""
    device, dtype = fully_shard_input_target(module)
    _refuse_broken_rule((args, kwargs), Target(device), _FSDP_MOVE)
    _refuse_broken_rule((args, kwargs), Target(None, dtype), _FULLY_SHARD_CAST)


@contextmanager
def _option_set_to(wrapper: nn.Module, name: str, value: object) -> Iterator[None]:
    before = getattr(wrapper, name)
    setattr(wrapper, name, value)
    try:
        yield
    finally:
        setattr(wrapper, name, before)


def _refuse_broken_rule(inputs: Inputs, target: Target, message: str) -> None:
    """Raise `message` if the wrapper would take to `target` a tensor that the rules hold back."""
    if not _is_rule_at_stake(inputs, target):
        return
    args, kwargs = _converted(inputs, target)
    for argument in (*args, *kwargs.values()):
        if link := _link_to_ruled(argument, target):
            raise at(path_at(link), RegistrationError(message))


@entry_point
def _is_rule_at_stake(inputs: Inputs, target: Target) -> bool:
    return target != Target() and _link_to_ruled(inputs, target) is not None


def _link_to_ruled(
    obj: Any, target: Target, is_ruled: bool = False, link: Link = TOP
) -> Link | None:
    """The place of the first ruled tensor that the wrapper would change, or None.

    A dataclass that the wrapper's cast would spoil by rebuilding it counts too.
    """
    plan = plan_of(type(obj))
    if issubclass(plan.cls, Tensor):
        return link if (is_ruled or plan.moves_itself) and not has_arrived(target, obj) else None
    if target.dtype is not None and _is_changed_by_its_constructor(obj):
        return link
    if _is_entered_by_torch(plan, target):
        is_ruled = is_ruled or has_rules(plan) or plan.moves_itself
        for key, child in plan.form.open(obj)[0].items():
            if found := _link_to_ruled(child, target, is_ruled, (link, key, plan.label)):
                return found
    return None


def _is_changed_by_its_constructor(obj: Any) -> bool:
    """Whether `obj` is a dataclass whose `__post_init__` replaces a tensor, or cannot run again.

    torch's cast makes a dataclass anew, so a `__post_init__` that halves a field halves it twice.
    """
    if not (is_dataclass(obj) and hasattr(obj, "__post_init__")) or is_dynamo_compiling():
        return False
    probe: Any = apply(lambda tensor: tensor.detach().clone(), obj)
    try:
        again = replace(probe, **{each.name: getattr(probe, each.name) for each in fields(probe)})
    except (TypeError, ValueError):
        return True
    return list(map(id, leaves(again))) != list(map(id, leaves(probe)))


def _is_entered_by_torch(plan: Plan, target: Target) -> bool:
    """Whether a wrapper looks inside the class. Its cast enters dataclasses; its move does not."""
    if target.device is None and hasattr(plan.cls, "__dataclass_fields__"):
        return True
    return issubclass(plan.cls, (dict, list, tuple)) and plan.cls is not PackedSequence


@entry_point
def _converted(inputs: Inputs, target: Target) -> Inputs:
    """The inputs as the wrapper would move or cast them, but with the rules obeyed."""
    converted: Inputs = _AsWrapper.of(Order(target, is_partial=True)).move(inputs, {})
    return converted


class _AsWrapper(ArgumentCast):
    """A move or cast that enters only the classes that the wrapper would have entered."""

    def choose(self, plan: Plan) -> Step:
        is_converted_as_one = issubclass(plan.cls, Tensor) or plan.cls is PackedSequence
        return (
            super().choose(plan)
            if is_converted_as_one or _is_entered_by_torch(plan, self.setting.target)
            else leave
        )


inline_only(__name__)
