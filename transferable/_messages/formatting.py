"""How tensors, classes and sizes are written in messages."""

from typing import Any

import torch

_ABBREVIATIONS = (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c"))


def dtype_name(dtype: object) -> str:
    """The short name of a dtype, such as `f32` for `torch.float32`."""
    name = str(dtype).removeprefix("torch.")
    for long, short in _ABBREVIATIONS:
        if name.startswith(long):
            return short + name.removeprefix(long)
    return name


def brief(data: Any) -> str:
    """The dtype and shape of a tensor or an array, such as `f32[3,4]`."""
    if torch.nn.parameter.is_lazy(data):
        return f"{dtype_name(data.dtype)}[lazy]"
    if getattr(data, "is_nested", False):
        return f"{dtype_name(data.dtype)}[{data.size(0)},ragged]"
    return f"{dtype_name(data.dtype)}[{','.join(map(str, data.shape))}]"


def instance_of(cls: type) -> str:
    """A class's name with its article, such as `a list` or `an int`."""
    name = cls.__qualname__
    # "an ndarray" and "an Unknown", but "a UserDict" and "a uint8".
    return f"an {name}" if name.lower().startswith((*"aeio", "nd", "un")) else f"a {name}"


def size_text(count: float) -> str:
    """A number of bytes, such as `12 B` or `1.5 MiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
