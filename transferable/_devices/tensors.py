"""Moving and casting one tensor.

- A *target* is the device and dtype to go to. Either may be None, which means "as it is".
- A *memo* is the dict that one transfer carries along. It maps each object that was moved to
  `(source, result)`, so an object that occurs twice is moved once. Its string keys hold the rest of
  the call's state.
- A *mover* is a function `(memo, tensor) -> tensor` for one target.
- A copy to the host is *in flight* while it runs in the background. Its result holds garbage until
  `wait_for_host_copies` has returned.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._devices.accelerator import HOST, has_streams
from transferable._dispatch.form import Target
from transferable._rules.keep import DEVICE, DTYPE

# An entry holds its source too, which keeps Python from giving the source's id to another object.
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
    """Whether a cast to `dtype` applies to `source`: both are floating, or both are complex."""
    return source.is_complex if dtype.is_complex else source.is_floating_point


def has_arrived(target: Target, tensor: Tensor, flags: int = 0) -> bool:
    """Whether a transfer to `target` would return `tensor` as it is, under those Keep flags."""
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
    """`target` with None for each part that `flags` names: no dtype under DTYPE, for example."""
    device = None if flags & DEVICE else target.device
    return Target(device, None if flags & DTYPE else target.dtype, target.non_blocking)


def change_flags(device: object, dtype: object) -> int:
    """The Keep flags for the parts that are not None: DEVICE, DTYPE, both, or 0 for neither.

    An object's id plus these flags is its key in the memo, since one tensor may be cast in one
    field and only moved in another. Ids lie at least eight apart, so such keys cannot collide.
    """
    return (0 if device is None else DEVICE) | (0 if dtype is None else DTYPE)


def wait_for_host_copies(memo: Memo) -> None:
    """Wait until no copy to the host is in flight."""
    for stream in memo.pop(IN_FLIGHT, {}).values():
        stream.synchronize()


def mover_for(target: Target, *, may_overlap: bool) -> Mover:
    """The mover for `target`. `may_overlap` says that the caller asked for `non_blocking`.

    `_move` is right for every target. The other movers are shortcuts for the commonest cases, such
    as a tensor that is on the device already, and they leave the rest to `_move`.
    """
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
    """Change only what differs from `target`, and only once for each memo."""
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
    """The `non_blocking` that is safe for this copy.

    If the copy will be in flight to the host, its stream is noted in the memo for the wait.
    """
    source = tensor.device
    if device.type != "cpu":
        return non_blocking and source.type in ("cpu", device.type)
    # To copy a sparse, nested or subclassed tensor, torch may read its parts on arrival.
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    if not (is_dense and not tensor.is_nested and has_streams(source)):
        return False
    # torch would resolve a conjugate or negative view on the host before its data has arrived.
    if tensor.is_conj() or tensor.is_neg():
        return False
    in_flight = memo.setdefault(IN_FLIGHT, {})
    if source not in in_flight:
        in_flight[source] = torch.accelerator.current_stream(source)
    return True
