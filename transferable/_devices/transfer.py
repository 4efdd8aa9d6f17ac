"""`transfer`, and `move_data_to_device`, which stands in for Lightning's function.

Both turn their arguments into a `Move`, the walk that does the work, and remember that walk for the
next call with the same arguments. `move.py` explains the order, the memo and the rehearsal.
"""

from __future__ import annotations

from types import MethodType
from typing import Any, TypeAlias, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from transferable._devices.accelerator import HOST, names_a_target, target_for
from transferable._devices.copying import DataCopy, DeepCopy
from transferable._devices.known_walks import known_walk, remember_walk, walk_for_current_device
from transferable._devices.move import UNREHEARSED, Move, Order, RehearsalRefusal
from transferable._devices.strict import check_arrival
from transferable._devices.tensors import IN_FLIGHT, Memo, wait_for_host_copies
from transferable._dispatch.cache import refresh
from transferable._messages.errors import locate
from transferable._messages.formatting import instance_of
from transferable._rules.arguments import rules_for
from transferable._rules.keep import KeepRules
from transferable._walk.keys import check_keys
from transferable._walk.walk import Step

T = TypeVar("T")
Device: TypeAlias = torch.device | str | int

_DEVICE_OR_NAME = (torch.device, str)
_PLAIN_TARGETS = (*_DEVICE_OR_NAME, torch.dtype, type(None))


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
        keep: Rules for single fields. See :class:`transferable.Keep`.
        strict: Check what objects that move themselves did, and name every tensor left behind.

    Raises:
        LeftBehindError: A tensor that has to change is inside an unknown object or, with `strict`,
            did not arrive.
        StructureError: A key of `keep` names no field, or one in an object that moves itself.

    Example:
        >>> import torch, transferable as tr
        >>> batch = {"x": torch.tensor([0.5]), "ids": torch.tensor([30521]), "name": ["a"]}
        >>> tr.transfer(batch, "cpu", torch.half)  # or "cuda"
        {'x': tensor([0.5000], dtype=torch.float16), 'ids': tensor([30521]), 'name': ['a']}
    """
    if is_dynamo_compiling():
        _refuse_swapped_arguments(batch, device)
        return run_checked(move_for(device, dtype, non_blocking, copy, strict, keep), batch)
    rules = tuple(keep.items()) if type(keep) is dict else keep
    key: object = (device, dtype, non_blocking, copy, strict, rules)
    try:
        walk = known_walk(key)
    except TypeError:  # An argument is not hashable.
        walk = key = None
    if walk is None and (walk := walk_for_current_device(key)) is None:
        _refuse_swapped_arguments(batch, device)
        walk = move_for(device, dtype, non_blocking, copy, strict, keep)
        remember_walk(key, device, walk)
    # The rest is `entry_point` and `run_checked` written out, since a small batch feels each call.
    refresh()
    try:
        if keep is not None and (named := check_keys(batch, walk.rules)) is not walk.rules:
            walk = walk.under(named)
        memo: Memo = {UNREHEARSED: (walk, batch)}
        step = walk.steps.get(type(batch)) or walk.step(type(batch))
        result: T = step(batch, MethodType(walk.mover, memo), 0)
        if non_blocking and IN_FLIGHT in memo:
            wait_for_host_copies(memo)
        if strict:
            check_arrival(result, walk.setting.target, walk.rules)
        return result
    except RehearsalRefusal as refusal:
        raise refusal.args[0] from None
    except Exception as error:
        locate(error)
        raise


def move_data_to_device(batch: T, device: Device) -> T:
    """Return the batch on `device`. This stands in for Lightning's function of the same name.

    Unlike :func:`transfer`, it passes an unknown object on, whatever that holds.

    Copies overlap, except to the host, where results would be page-locked.

    Example:
        >>> import torch, transferable as tr
        >>> tr.move_data_to_device({"x": torch.rand(2)}, "meta")["x"].device  # or "cuda"
        device(type='meta')
    """
    key = walk = None
    if not is_dynamo_compiling():
        refresh()
        key = device if isinstance(device, _DEVICE_OR_NAME) else None
        walk = known_walk(key) or walk_for_current_device(key)
    if walk is None:
        _refuse_swapped_arguments(batch, device)
        target = target_for(device, None, non_blocking=True)
        walk = Move.of(Order(target, may_overlap=target.device is not HOST))
        remember_walk(key, device, walk)
    try:
        # No copy to the host is left running, so nothing has to be waited for.
        moved: T = walk.walk(batch, walk.bound({}))
        return moved
    except Exception as error:
        locate(error)
        raise


def _refuse_swapped_arguments(batch: object, device: object) -> None:
    """Refuse `transfer("cuda", tensor)`, which would pass since a tensor is a valid target too."""
    if names_a_target(batch) and not isinstance(device, Device | torch.dtype | None):
        raise TypeError(
            f"transfer takes the batch first and then the device, but got {batch!r} first and "
            f"{instance_of(type(device))} second."
        )


def move_for(
    device: Any, dtype: Any, non_blocking: bool, copy: bool, strict: bool, keep: KeepRules | None
) -> Move:
    """The walk for the arguments of `transfer`."""
    target = target_for(device, dtype, non_blocking)
    order = Order(target, bool(non_blocking), refuses_strays=True, is_strict=bool(strict))
    return (DeepCopy if copy else Move).of(order).under(rules_for(keep))


def data_copy_for(device: Any, dtype: Any) -> Move:
    """The walk that gives every tensor and array new memory, on that device and in that dtype."""
    is_kept = isinstance(device, _PLAIN_TARGETS) and isinstance(dtype, _PLAIN_TARGETS)
    key = (DataCopy, device, dtype) if is_kept and not is_dynamo_compiling() else None
    walk = key and (known_walk(key) or walk_for_current_device(key))
    if not walk:
        is_moved = device is not None or dtype is not None
        target = target_for(device, dtype, non_blocking=False)
        walk = DataCopy.of(Order(target, is_partial=not is_moved, refuses_strays=is_moved))
        remember_walk(key, device, walk)
    return walk


def run_checked(walk: Move, batch: T, step: Step | None = None) -> T:
    """Run `walk`, from `step` if one is given. A strict walk then has its result checked."""
    result: T = walk.run(step or walk.step(type(batch)), batch, {})
    if walk.setting.is_strict:
        check_arrival(result, walk.setting.target, walk.rules)
    return result
