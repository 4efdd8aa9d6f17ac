"""`transfer` and `detach`."""

from typing import Any, TypeAlias, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from transferable._devices.accelerator import is_fixed, target_for
from transferable._devices.move import TABLE, Move
from transferable._devices.strict import check_arrival
from transferable._dispatch.cache import plan_of, refresh
from transferable._keep import KeepRules
from transferable._protocols import Target
from transferable._trail import locate
from transferable._walk.apply import apply
from transferable._walk.entry import entry_point
from transferable._walk.scope import EVERYTHING, scope_for

T = TypeVar("T")
Device: TypeAlias = torch.device | str | int

# Parsing a device costs more than walking a small batch. There are only so many devices.
_targets: dict[tuple[Any, Any, bool], Target] = {}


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
    result: T
    scope = EVERYTHING if keep is None else scope_for(keep)
    if is_dynamo_compiling():
        result = Move(target_for(device, dtype, non_blocking), scope).step(batch, 0)
        if strict:
            check_arrival(result, target_for(device, dtype, non_blocking), scope)
        return result
    try:
        target = _targets[device, dtype, non_blocking]
    except (KeyError, TypeError):
        target = None
    if target is None:
        target = target_for(device, dtype, non_blocking)
        if is_fixed(device):
            _targets[device, dtype, non_blocking] = target
    refresh()
    move = Move(target, scope, non_blocking)
    try:
        if keep is None:
            result = TABLE.steps.get(type(batch), TABLE.learn)(batch, move.tensor, 0)
        else:
            result = move.step(batch, 0)
        if move.in_flight:
            move.settle()
        if strict:
            check_arrival(result, target, scope)
    except Exception as error:
        locate(error)
        raise
    return result


@entry_point
def transfer_structure(
    batch: T,
    device: Device | torch.dtype | None,
    dtype: torch.dtype | None,
    non_blocking: bool,
    keep: KeepRules | None = None,
    strict: bool = False,
) -> T:
    """`transfer` on behalf of the batch's own `.to`, which must not be called again."""
    target, scope = target_for(device, dtype, non_blocking), scope_for(keep)
    move = Move(target, scope, non_blocking)
    result: T = move.without_own_to(batch, plan_of(type(batch)), 0)
    move.settle()
    if strict:
        check_arrival(result, target, scope)
    return result


def detach(batch: T) -> T:
    """Return the batch with every tensor detached from the autograd graph."""
    return apply(lambda tensor: tensor.detach(), batch)
