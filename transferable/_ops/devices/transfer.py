"""`transfer` and `detach`."""

from types import MethodType
from typing import TypeAlias, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from transferable._core.cache import refresh
from transferable._core.formatting import instance_of
from transferable._core.keep import KeepRules
from transferable._core.trail import locate
from transferable._ops.apply import apply
from transferable._ops.arguments import rules_for
from transferable._ops.devices.accelerator import is_fixed, names_a_target, target_for
from transferable._ops.devices.copying import DeepCopy
from transferable._ops.devices.move import Move, Order
from transferable._ops.devices.strict import check_arrival
from transferable._ops.devices.tensors import Memo, settle
from transferable._ops.typos import check_keys

T = TypeVar("T")
Device: TypeAlias = torch.device | str | int

# The walk for some arguments, since parsing them costs more than walking a small batch.
_known: dict[tuple[object, ...], Move] = {}
_MAX_KNOWN = 256
_UNHASHABLE = object()


def transfer(
    batch: T,
    device: Device | torch.dtype | torch.Tensor | None = None,
    dtype: torch.dtype | None = None,
    *,
    non_blocking: bool = False,
    copy: bool = False,
    keep: KeepRules | None = None,
    strict: bool = False,
) -> T:
    """Return the batch on another device, in another dtype, or both.

    A tensor that needs no change is returned as it is, one that occurs twice is moved once, and
    autograd flows through. An object that has its own ``.to`` is moved by that method.

    Args:
        batch: Any nesting of supported types. Only modules, optimizers and other objects that
            move themselves in place are changed.
        device: Anything that ``torch.device`` accepts, or a dtype, as for ``Tensor.to``. A tensor
            stands for its device, and for its dtype if that is floating or complex.
        dtype: A floating dtype casts only floating tensors, and a complex one only complex ones.
        non_blocking: Overlap copies where that is safe. The result can always be read at once.
        copy: Give every tensor and array memory of its own, and change nothing in `batch`.
        keep: A rule for the whole batch, or rules by key. A name matches a field or a mapping key
            at any depth, a dotted name those keys in a row, and an int a position in the
            outermost sequence. A rule is a :class:`Keep`, an :class:`Axis` or a tuple of them.
        strict: Check that every tensor arrived, those inside unknown objects too.

    Raises:
        LeftBehindError: With `strict`, some tensors did not arrive.
    """
    try:
        rules: object = tuple(keep.items()) if type(keep) is dict else keep
        key = (device, dtype, non_blocking, copy, rules)
        walk = None if is_dynamo_compiling() else _known.get(key)
    except TypeError:  # An argument that is not hashable.
        rules = _UNHASHABLE
        walk = None
    if walk is None:
        _check_order(batch, device)
        walk = move_for(device, dtype, non_blocking, copy, keep)
        if is_dynamo_compiling():
            traced: T = walk.move(batch, {})
            return checked(walk, traced, strict)
        if len(_known) >= _MAX_KNOWN:
            _known.clear()
        if is_fixed(device) and rules is not _UNHASHABLE:
            _known[key] = walk
    # What `entry_point` and `Move.move` do, without the calls.
    refresh()
    memo: Memo = {}
    try:
        if keep is not None:
            check_keys(batch, walk.rules, strict=strict)
        step = walk.steps.get(type(batch)) or walk.step(type(batch))
        result: T = step(batch, MethodType(walk.mover, memo), 0)
        if non_blocking and memo:
            settle(memo)
        return checked(walk, result, strict) if strict else result
    except Exception as error:
        locate(error)
        raise


def _check_order(batch: object, device: object) -> None:
    """A tensor is a batch and a target, so swapped arguments could pass in silence."""
    if names_a_target(batch) and not isinstance(device, Device | torch.dtype | None):
        raise TypeError(
            f"transfer takes the batch first and then the device, but got {batch!r} first and "
            f"{instance_of(type(device))} second."
        )


def move_for(
    device: object, dtype: object, non_blocking: bool, copy: bool, keep: KeepRules | None
) -> Move:
    order = Order(target_for(device, dtype, non_blocking), bool(non_blocking))
    return (DeepCopy if copy else Move).of(order).under(rules_for(keep))


def checked(walk: Move, result: T, strict: bool) -> T:
    if strict:
        check_arrival(result, walk.setting.target, walk.rules)
    return result


def detach(batch: T) -> T:
    """Return the batch with every tensor detached from the autograd graph."""
    return apply(lambda tensor: tensor.detach(), batch)
