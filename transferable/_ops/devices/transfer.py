"""`transfer` and `detach`."""

from collections.abc import Callable
from types import MethodType
from typing import Any, TypeAlias, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from transferable._core.cache import plan_of, refresh
from transferable._core.keep import KeepRules
from transferable._core.protocols import Target
from transferable._core.trail import locate
from transferable._engine.entry import entry_point
from transferable._engine.scope import scope_for
from transferable._ops.apply import apply
from transferable._ops.devices.accelerator import is_fixed, target_for
from transferable._ops.devices.move import Move
from transferable._ops.devices.move_table import TABLE
from transferable._ops.devices.shortcuts import fastest_for
from transferable._ops.devices.strict import check_arrival

T = TypeVar("T")
Device: TypeAlias = torch.device | str | int

# Parsing a device costs more than walking a small batch. There are only so many devices.
_known: dict[tuple[Any, Any, bool], tuple[Target, Callable[..., Any]]] = {}


def transfer(
    batch: T,
    device: Device | torch.dtype | None = None,
    dtype: torch.dtype | None = None,
    *,
    non_blocking: bool = False,
    keep: KeepRules | None = None,
    strict: bool = False,
) -> T:
    """Return the batch on another device, in another dtype, or both.

    A tensor that needs no change is returned as it is, one that occurs twice is moved once, and
    autograd flows through. An object that has its own ``.to`` is moved by that method.

    Args:
        batch: Any nesting of supported types. It is not changed.
        device: Anything that ``torch.device`` accepts, or a dtype, as for ``Tensor.to``.
        dtype: A floating dtype casts only floating tensors, and a complex one only complex ones.
        non_blocking: Overlap copies where that is safe. The result can always be read at once.
        keep: :class:`Keep` rules by field name or mapping key, at any depth, or by position in
            the outermost sequence.
        strict: Check that every tensor arrived, those inside unknown objects too.

    Raises:
        LeftBehindError: With `strict`, some tensors did not arrive.
    """
    if keep is not None or strict or is_dynamo_compiling():
        return transfer_by_rules(batch, device, dtype, non_blocking, keep, strict)
    try:
        known = _known.get((device, dtype, non_blocking))
    except TypeError:  # An unhashable argument, which parsing will explain.
        known = None
    target, move_tensor = known or _parse(device, dtype, non_blocking)
    refresh()
    move = Move(target)
    if non_blocking:
        move.in_flight = {}
    try:
        result: T = TABLE.steps.get(type(batch), TABLE.learn)(
            batch, MethodType(move_tensor, move), 0
        )
    except Exception as error:
        locate(error)
        raise
    if non_blocking and move.in_flight:
        move.settle()
    return result


def _parse(device: Any, dtype: Any, non_blocking: bool) -> tuple[Target, Callable[..., Any]]:
    target = target_for(device, dtype, non_blocking)
    known = target, fastest_for(target)
    if is_fixed(device):
        _known[device, dtype, non_blocking] = known
    return known


@entry_point
def transfer_by_rules(
    batch: T,
    device: Device | torch.dtype | None,
    dtype: torch.dtype | None,
    non_blocking: bool,
    keep: KeepRules | None,
    strict: bool,
    *,
    for_own_to: bool = False,
) -> T:
    """The general form of `transfer`. With `for_own_to`, the batch's `.to` is not called again."""
    move = Move(target_for(device, dtype, non_blocking))
    move.scope, move.in_flight = scope_for(keep), {} if non_blocking else None
    move.is_traced = is_dynamo_compiling()
    result: T = (
        move.without_own_to(batch, plan_of(type(batch)), 0) if for_own_to else move.step(batch, 0)
    )
    move.settle()
    if strict:
        check_arrival(result, move.target, move.scope)
    return result


def detach(batch: T) -> T:
    """Return the batch with every tensor detached from the autograd graph."""
    return apply(lambda tensor: tensor.detach(), batch)
