"""The nodes of values that hold no other: numbers, text, paths, and torch's dtypes and sizes."""

import base64
import math
from collections.abc import Callable
from pathlib import Path, PosixPath, PurePosixPath, PureWindowsPath, WindowsPath
from typing import Any

import torch

from transferable._storage.files.nodes import Node, expect

# Many readers of JSON round a larger int, and Python refuses one of thousands of digits.
_LARGEST_INT = 2**63 - 1
_AS_IN_JSON = {str, bool, type(None)}
_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


def _write_int(value: int) -> Node:
    return value if abs(value) <= _LARGEST_INT else {"int": hex(value)}


def _write_float(value: float) -> Node:
    return value if math.isfinite(value) else {"float": repr(value)}


def _read_bytes(content: object) -> bytes:
    return base64.b64decode(expect(str, content), validate=True)


def _read_ints(content: object) -> list[int]:
    return [expect(int, each) for each in expect(list, content)]


# By exact class, since an instance of a subclass would not come back as it was.
WRITERS: dict[type, Callable[[Any], Node]] = {
    **dict.fromkeys(_AS_IN_JSON, lambda value: value),
    int: _write_int,
    float: _write_float,
    complex: lambda value: {"complex": repr(value)},
    bytes: lambda value: {"bytes": base64.b64encode(value).decode()},
    bytearray: lambda value: {"bytearray": base64.b64encode(value).decode()},
    range: lambda value: {"range": [value.start, value.stop, value.step]},
    **dict.fromkeys((PosixPath, WindowsPath), lambda value: {"path": value.as_posix()}),
    PurePosixPath: lambda value: {"posix_path": str(value)},
    PureWindowsPath: lambda value: {"windows_path": str(value)},
    torch.dtype: lambda value: {"dtype": str(value)},
    torch.device: lambda value: {"device": str(value)},
    torch.Size: lambda value: {"size": list(value)},
}

READERS: dict[str, Callable[[Any], object]] = {
    "int": lambda content: int(expect(str, content), 16),
    "float": lambda content: float(expect(str, content)),
    "complex": lambda content: complex(expect(str, content)),
    "bytes": _read_bytes,
    "bytearray": lambda content: bytearray(_read_bytes(content)),
    "range": lambda content: range(*_read_ints(content)),
    "path": lambda content: Path(expect(str, content)),
    "posix_path": lambda content: PurePosixPath(expect(str, content)),
    "windows_path": lambda content: PureWindowsPath(expect(str, content)),
    "dtype": lambda content: _DTYPES[content],
    "device": lambda content: torch.device(expect(str, content)),
    "size": lambda content: torch.Size(_read_ints(content)),
}


def are_own_nodes(values: list[Any]) -> bool:
    """A quick test that JSON holds each of `values` as it is, for long lists of text or tokens."""
    classes = set(map(type, values))
    if classes == {int}:
        return bool(max(map(abs, values)) <= _LARGEST_INT)
    if classes == {float}:
        return all(map(math.isfinite, values))
    return classes <= _AS_IN_JSON
