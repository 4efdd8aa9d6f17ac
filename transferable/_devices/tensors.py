"""Moving one tensor."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._devices.accelerator import HOST, has_streams
from transferable._dispatch.form import Target
from transferable._rules.keep import DEVICE, DTYPE

# One transfer's `(source, result)` for each object that it has moved, which keeps shared objects
# shared. Holding the source keeps its id from being used again.
Memo: TypeAlias = dict[Any, Any]
Mover: TypeAlias = Callable[[Memo, Tensor], Tensor]

# The memo's key for the streams that have copies to the host still running, by device.
IN_FLIGHT = "in flight"
# These skip the argument parsing of `Tensor.to`, which costs more than casting a small tensor.
_CASTS: dict[torch.dtype | None, Callable[[Tensor], Tensor]] = {
    torch.float16: Tensor.half,
    torch.bfloat16: Tensor.bfloat16,
    torch.float32: Tensor.float,
    torch.float64: Tensor.double,
}


def is_castable(source: torch.dtype, dtype: torch.dtype) -> bool:
    return source.is_complex if dtype.is_complex else source.is_floating_point


def has_arrived(target: Target, tensor: Tensor, flags: int = 0) -> bool:
    """Whether a tensor under those Keep flags is as a transfer to `target` would leave it."""
    if flags:
        target = target_without(target, flags)
    device, dtype = target.device, target.dtype
    if dtype is not None and tensor.dtype is not dtype and is_castable(tensor.dtype, dtype):
        return False
    if device is None or device is HOST:
        return device is None or tensor.is_cpu
    found = tensor.device
    return found == device or (device.index is None and found.type == device.type)


def target_without(target: Target, flags: int) -> Target:
    device = None if flags & DEVICE else target.device
    return Target(device, None if flags & DTYPE else target.dtype, target.non_blocking)


def change_flags(device: object, dtype: object) -> int:
    """Added to an object's id, this keys one result. Ids lie at least eight apart."""
    return (0 if device is None else DEVICE) | (0 if dtype is None else DTYPE)


def wait_for_host_copies(memo: Memo) -> None:
    """Wait for the copies to the host, which hold garbage until they are complete."""
    for stream in memo.pop(IN_FLIGHT, {}).values():
        stream.synchronize()


def mover_for(target: Target, *, may_overlap: bool) -> Mover:
    """`_move`, behind a test of what the target settles ahead of time."""
    device, dtype, _ = target

    def move(memo: Memo, tensor: Tensor) -> Tensor:
        return _move(memo, tensor, target, may_overlap)

    if is_dynamo_compiling():
        return move
    if dtype is None and device is HOST:
        return lambda memo, tensor: tensor if tensor.is_cpu else move(memo, tensor)
    if dtype is None:
        return lambda memo, tensor: tensor if tensor.device == device else move(memo, tensor)
    if dtype not in _CASTS or device not in (None, HOST):
        return move
    convert, keeps_device = _CASTS[dtype], device is None

    def cast(memo: Memo, tensor: Tensor) -> Tensor:
        old = tensor.dtype
        if type(tensor) is not Tensor or not (keeps_device or tensor.is_cpu):
            return move(memo, tensor)
        if old is dtype or not old.is_floating_point:
            return tensor
        key = id(tensor) + DTYPE
        if key in memo:
            return move(memo, tensor)
        new = convert(tensor)
        memo[key] = (tensor, new)
        return new

    return cast


def _move(memo: Memo, tensor: Tensor, target: Target, may_overlap: bool) -> Tensor:
    device, dtype, non_blocking = target
    if device is not None and (tensor.is_cpu if device is HOST else tensor.device == device):
        device = None
    if dtype is not None and ((old := tensor.dtype) is dtype or not is_castable(old, dtype)):
        dtype = None
    if device is None and dtype is None:
        return tensor
    # torch.compile would compile again for every batch if it saw ids.
    is_traced, change = is_dynamo_compiling(), change_flags(device, dtype)
    key = (tensor, change) if is_traced else id(tensor) + change
    if key not in memo:
        if device is None:
            moved = tensor.to(dtype=dtype)
        else:
            if may_overlap and not is_traced:
                non_blocking = _prepare_overlap(memo, tensor, device, non_blocking)
            moved = tensor.to(device=device, dtype=dtype, non_blocking=non_blocking)
        memo[key] = (tensor, moved)
    result: Tensor = memo[key][1]
    return result


def _prepare_overlap(memo: Memo, tensor: Tensor, device: torch.device, non_blocking: bool) -> bool:
    source = tensor.device
    if device.type != "cpu":
        return non_blocking and source.type in ("cpu", device.type)
    # Copying any other kind of tensor can involve reading its parts on arrival.
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    if not (is_dense and not tensor.is_nested and has_streams(source)):
        return False
    # torch would resolve such a view on the host before its data has arrived.
    if tensor.is_conj() or tensor.is_neg():
        return False
    in_flight = memo.setdefault(IN_FLIGHT, {})
    if source not in in_flight:
        in_flight[source] = torch.accelerator.current_stream(source)
    return True
