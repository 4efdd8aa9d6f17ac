"""What `Move.tensor` does, cut down to what one target needs."""

from collections.abc import Callable

import torch
from torch import Tensor

from transferable._core.keep import DTYPE
from transferable._core.protocols import Target
from transferable._ops.devices.accelerator import HOST
from transferable._ops.devices.move import Move

# These skip the argument parsing of `Tensor.to`, which costs more than casting a small tensor.
_CASTS: dict[torch.dtype, Callable[[Tensor], Tensor]] = {
    torch.float16: Tensor.half,
    torch.bfloat16: Tensor.bfloat16,
    torch.float32: Tensor.float,
    torch.float64: Tensor.double,
}


def fastest_for(target: Target) -> Callable[[Move, Tensor], Tensor]:
    """`Move.tensor` for plain tensors, with what `target` settles decided ahead of time."""
    device, dtype, _ = target
    if dtype is None and device is HOST:
        return lambda move, tensor: tensor if tensor.is_cpu else move.tensor(tensor)
    if dtype is None:
        return lambda move, tensor: tensor if tensor.device == device else move.tensor(tensor)
    if dtype not in _CASTS or device not in (None, HOST):
        return Move.tensor
    convert, stays = _CASTS[dtype], device is None

    def cast(move: Move, tensor: Tensor) -> Tensor:
        if not (stays or tensor.is_cpu):
            return move.tensor(tensor)
        old = tensor.dtype
        if old is dtype or not old.is_floating_point:
            return tensor
        key, done = id(tensor) + DTYPE, move.done
        if key in done:
            return move.tensor(tensor)
        new = convert(tensor)
        done[key] = (tensor, new)
        return new

    return cast
