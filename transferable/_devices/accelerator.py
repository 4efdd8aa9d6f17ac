"""What differs between devices. All accelerators follow one path, with the exceptions here."""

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
# The kinds of device that may be handed an index that is out of range. CUDA stops at one, and meta
# has no values. XLA gives other rows or NaN, and MPS writes out of bounds.
CHECKS_INDICES = {"cuda", "meta"}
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


@cache  # Asking is slower than pinning a small tensor. An error is not remembered.
def can_pin() -> bool:
    if not torch.accelerator.is_available():
        raise RuntimeError(
            "pinning memory needs an accelerator, and torch found none. Pin only if "
            "torch.accelerator.is_available()."
        )
    return accelerator_type() != _UNIFIED_MEMORY


def target_for(device: Any, dtype: Any, non_blocking: bool) -> Target:
    """The target as user code sees it. Only our own copies to the host are ever left running."""
    device, dtype = parse_target(device, dtype)
    non_blocking = bool(non_blocking)
    if device is None:
        return Target(None, dtype, non_blocking)
    device = _as_tensors_report(device)
    return Target(device, dtype, non_blocking and device.type not in ("cpu", _UNIFIED_MEMORY))


def parse_target(device: Any, dtype: Any) -> tuple[torch.device | None, torch.dtype | None]:
    """Check the arguments of a transfer, without starting the accelerator."""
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
    """Whether it is a dtype, a device, or the name of a usual one."""
    if type(value) is str:
        return value.partition(":")[0] in (*_WITHOUT_INDEX, *_ACCELERATORS, accelerator_type())
    return isinstance(value, torch.device | torch.dtype)


def is_fixed_device(device: Any) -> bool:
    """Whether `device` means the same at every call, unlike "cuda"."""
    if device is None or isinstance(device, torch.dtype):
        return True
    parsed = torch.device(device)
    return parsed.index is not None or parsed.type in _WITHOUT_INDEX


def _as_tensors_report(device: torch.device) -> torch.device:
    """The device as `tensor.device` will report it."""
    if device.type in _WITHOUT_INDEX:
        return HOST if device.type == "cpu" else torch.device("meta")
    if device.index is not None or is_dynamo_compiling() or device.type != accelerator_type():
        return device
    return torch.device(device.type, torch.accelerator.current_device_index())
