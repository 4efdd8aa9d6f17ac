"""Reading a device argument, and all that differs from one kind of device to another.

The *host* is the CPU. All accelerators follow one path, with the exceptions in this file.
"""

from functools import cache
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from transferable._dispatch.form import Target
from transferable._messages.formatting import instance_of

# A non-blocking copy to MPS can corrupt its result, and unified memory has nothing to pin.
_UNIFIED_MEMORY = "mps"
_WITHOUT_INDEX = ("cpu", "meta")
_ACCELERATORS = ("cuda", "mps", "xpu")
# The kinds of device on which a row index that is out of range does no silent harm. CUDA fails on
# such an index, and meta has no values. XLA gives other rows or NaN, and MPS writes out of bounds.
DEVICES_THAT_CHECK_INDICES = {"cuda", "meta"}
# Targets use this one object for the host, which makes it quick to recognise.
HOST = torch.device("cpu")


def accelerator_type() -> str | None:
    """The kind of accelerator that this build of torch supports, if any."""
    try:
        accelerator = torch.accelerator.current_accelerator()
    except RuntimeError:  # torch 2.6 raises where later releases return None.
        return None
    return None if accelerator is None else accelerator.type


def has_streams(device: torch.device) -> bool:
    """Whether copies to and from `device` can safely run in the background."""
    return device.type != _UNIFIED_MEMORY and device.type == accelerator_type()


@cache  # Asking torch is slower than pinning a small tensor. The error is not cached.
def can_pin() -> bool:
    """Whether pinning does anything, which on MPS it does not. Raises with no accelerator."""
    if not torch.accelerator.is_available():
        raise RuntimeError(
            "pinning memory needs an accelerator, and torch found none. Pin only if "
            "torch.accelerator.is_available()."
        )
    return accelerator_type() != _UNIFIED_MEMORY


def target_for(device: Any, dtype: Any, non_blocking: bool) -> Target:
    """The `Target` for a transfer's arguments, as handlers and `.to` methods will see it.

    Its `non_blocking` is never set for the host, since nobody would wait for a copy that the user's
    code left running.
    """
    device, dtype = parse_target(device, dtype)
    non_blocking = bool(non_blocking)
    if device is None:
        return Target(None, dtype, non_blocking)
    device = _as_tensors_report(device)
    return Target(device, dtype, non_blocking and device.type not in ("cpu", _UNIFIED_MEMORY))


def parse_target(device: Any, dtype: Any) -> tuple[torch.device | None, torch.dtype | None]:
    """The device and dtype that two arguments mean. This does not start the accelerator."""
    if isinstance(device, torch.Tensor):
        is_inexact = device.is_floating_point() or device.is_complex()
        device, dtype = device.device, device.dtype if dtype is None and is_inexact else dtype
    elif isinstance(device, torch.dtype):
        if dtype is not None:
            raise TypeError(f"got two dtypes, {device} and {dtype}. The device comes first.")
        device, dtype = None, device
    if dtype is not None and not (
        isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)
    ):
        raise TypeError(
            f"dtype must be a floating or complex torch.dtype, not {dtype!r}. For any other cast, "
            "use apply."
        )
    try:
        return None if device is None else torch.device(device), dtype
    except TypeError:
        raise TypeError(
            "device, the second argument, must be a device, its name or index, a dtype or a "
            f"tensor, but got {instance_of(type(device))}."
        ) from None


def names_a_target(value: object) -> bool:
    """Whether `value` is a dtype, a `torch.device`, or a usual device's name such as "cuda:1"."""
    if type(value) is str:
        return value.partition(":")[0] in (*_WITHOUT_INDEX, *_ACCELERATORS, accelerator_type())
    return isinstance(value, torch.device | torch.dtype)


def is_fixed_device(device: Any) -> bool:
    """Whether `device` means the same at every call: "cuda:0" does, and "cuda" does not."""
    if device is None or isinstance(device, torch.dtype):
        return True
    parsed = torch.device(device)
    return parsed.index is not None or parsed.type in _WITHOUT_INDEX


def _as_tensors_report(device: torch.device) -> torch.device:
    """`device` as `tensor.device` will report it: "cuda" becomes "cuda:0", for example."""
    if device.type in _WITHOUT_INDEX:
        return HOST if device.type == "cpu" else torch.device("meta")
    if device.index is not None or is_dynamo_compiling() or device.type != accelerator_type():
        return device
    return torch.device(device.type, torch.accelerator.current_device_index())
