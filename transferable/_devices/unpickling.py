"""Reading the pickle in a saved export with torch's restricted unpickler."""

import io
import pickle
import pickletools
from collections import ChainMap, UserDict, UserList, defaultdict, deque
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import serialization

from transferable._messages.paths import Attr
from transferable._tree.structure import Structure
from transferable._types.mappings import mapping_proxy_type


def _load_storage(data: bytes) -> Any:
    """torch's own function for this would lift the restriction."""
    return torch.load(io.BytesIO(data), weights_only=True)


# What a structure names without the user having written it, and torch does not allow by itself.
_ALLOWED: list[Any] = [
    *(Structure, Attr, mapping_proxy_type, str, dict, list, tuple),
    *(deque, defaultdict, ChainMap, UserDict, UserList, SimpleNamespace),
    (Attr, "transferable._paths.Attr"),
    (_load_storage, "torch.storage._load_from_bytes"),
]


def restricted_loads(data: bytes) -> Any:
    """Like `pickle.loads`, but the pickle may name only what `torch.load` allows by default."""
    header = (serialization.MAGIC_NUMBER, serialization.PROTOCOL_VERSION, dict[str, Any]())
    parts = [*(pickle.dumps(each, 2) for each in header), _in_protocol_2(data), pickle.dumps([], 2)]
    # Leaving the context disallows its classes, even those that were allowed before.
    known = serialization.get_safe_globals()
    # torch 2.6 knows a nested class by the last part of its name alone.
    in_full = [(x, f"{x.__module__}.{x.__qualname__}") for x in known if isinstance(x, type)]
    with serialization.safe_globals([each for each in (*_ALLOWED, *in_full) if each not in known]):
        return torch.load(io.BytesIO(b"".join(parts)), weights_only=True)


def _in_protocol_2(data: bytes) -> bytes:
    """torch reads no later protocol, and pickle cannot write a nested class in that one."""
    # A string stays a string to the end, since it may turn out to be half the name of a class.
    out: list[bytes | str] = []
    texts, memo_size = dict[int, str](), 0
    ops: list[Any] = list(pickletools.genops(data))
    for (op, argument, start), (_, _, end) in pairwise(ops):
        if "UNICODE" in op.name:
            out.append(argument)
        elif "BINBYTES" in op.name:
            arguments = [argument.decode("latin1"), "latin1", pickle.TUPLE2]
            out += [_global("_codecs", "encode"), *arguments, pickle.REDUCE]
        elif op.name == "STACK_GLOBAL":
            out[-2:] = [_global(*out[-2:])]
        elif op.name == "MEMOIZE":
            if isinstance(out[-1], str):
                texts[memo_size] = out[-1]
            else:
                out.append(pickle.LONG_BINPUT + memo_size.to_bytes(4, "little"))
            memo_size += 1
        elif "BINGET" in op.name and argument in texts:
            out.append(texts[argument])
        elif op.name not in ("PROTO", "FRAME"):
            out.append(data[start:end])
    return b"".join(_text(each) if isinstance(each, str) else each for each in out) + pickle.STOP


def _global(module: object, name: object) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _text(text: str) -> bytes:
    encoded = text.encode(errors="surrogatepass")
    return pickle.BINUNICODE + len(encoded).to_bytes(4, "little") + encoded
