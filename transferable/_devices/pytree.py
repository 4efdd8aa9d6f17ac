"""Showing a batch class to torch's pytree, and reading it back from a saved export."""

import base64
import io
import pickle
import pickletools
import re
from collections import ChainMap, UserDict, UserList, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, serialization
from torch.compiler import is_dynamo_compiling

from transferable._dispatch.cache import plan_of
from transferable._dispatch.precedence import delegates
from transferable._messages.errors import RegistrationError
from transferable._messages.paths import Attr
from transferable._private_torch import (
    PYTREE_NODES,
    AttributeKey,
    register_flatten_spec,
    register_pytree_node,
)
from transferable._tree.apply import leaves, leaves_with_paths
from transferable._tree.structure import Structure, flatten, runs_user_code, unflatten
from transferable._types.mappings import mapping_proxy_type

Class = TypeVar("Class", bound=type)


def register_pytree(cls: Class) -> Class:
    """Register a walkable class with torch's pytree: tensors are leaves, and the rest is static.

    ``torch.func``, ``torch.export`` and DDP then see inside it. A class that torch knows already
    is left as it is. Returns `cls`, so it also decorates.
    """
    if not isinstance(cls, type):
        raise RegistrationError(f"register_pytree takes a class, not {cls!r}.")
    if cls not in PYTREE_NODES:
        register_pytree_node(
            cls,
            _flatten,
            _unflatten,
            flatten_with_keys_fn=_flatten_with_keys,
            serialized_type_name=f"{cls.__module__}.{cls.__qualname__}",
            to_dumpable_context=lambda context: base64.b64encode(pickle.dumps(context, 4)).decode(),
            from_dumpable_context=lambda text: restricted_loads(base64.b64decode(text)),
        )
        if torch.__version__ < "2.8":
            register_flatten_spec(cls, lambda batch: _flatten(batch)[0])
    return cls


def require_structure(obj: object) -> None:
    if plan_of(type(obj)).is_leaf:
        raise RegistrationError(
            f"{type(obj).__qualname__} has no known structure. Make it a dataclass or an attrs "
            "class, give it __transfer__, or decorate it with register_attributes."
        )


class _IntLeaf(int):
    """An int in a tensor's place. torch flattens such a batch again, expecting the same leaves."""

    __slots__ = ()

    def __reduce__(self) -> tuple[object, ...]:
        return int, (int(self),)


_LEAVES = (Tensor, _IntLeaf)


@dataclass(frozen=True)
class _LeafKey(AttributeKey):
    """torch sees the batch as one flat node, and makes argument names from its keys."""

    index: int

    def get(self, obj: Any) -> Any:
        return leaves(obj, on=_LEAVES)[self.index]


@delegates
def _flatten(batch: Any) -> tuple[list[Any], Any]:
    require_structure(batch)
    found, structure = flatten(batch, on=_LEAVES)
    # Traced code can hand back a context only if it is made of built-in values.
    return found, structure.__getstate__() if is_dynamo_compiling() else structure


def _flatten_with_keys(batch: Any) -> tuple[list[tuple[Any, Any]], Any]:
    found, structure = _flatten(batch)
    keys: dict[str, _LeafKey] = {}
    for index, (path, _) in enumerate(leaves_with_paths(batch, on=_LEAVES)):
        name = "_".join(re.findall(r"\w+", str(path)))
        while name in keys or not name.isidentifier():
            name = f"_{name}"
        keys[name] = _LeafKey(name, index)
    return list(zip(keys.values(), found, strict=True)), structure


def _unflatten(values: Iterable[Any], context: Any) -> Any:
    structure = context if isinstance(context, Structure) else Structure(*context[1:])
    found = [_IntLeaf(value) if type(value) is int else value for value in values]
    is_placeholder = [isinstance(value, _IntLeaf) and value == 0 for value in found]
    if found and all(is_placeholder) and runs_user_code(structure):
        return found  # torch only wants to count them, and a constructor must not see them.
    return unflatten(structure, found)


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
    with serialization.safe_globals([each for each in _ALLOWED if each not in known]):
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
