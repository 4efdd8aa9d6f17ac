"""Which description of a class wins. `RANKS` is the whole rule."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from transferable._core import registry
from transferable._core.protocols import Visitor
from transferable._private_torch import PYTREE_NODES

F = TypeVar("F", bound=Callable[..., Any])

OWN_METHODS = ("to", "pin_memory", "record_stream")
_DELEGATES = "_transferable_delegates"


class Source(NamedTuple):
    """Some operations for a class."""

    operations: Mapping[str, Any]
    # The base class that they come from, or None for a family.
    base: type | None = None
    shipped: bool = False


def delegates(function: F) -> F:
    """Mark a function that only calls back into this library, and so describes nothing."""
    setattr(function, _DELEGATES, True)
    return function


def _registered(base: type) -> Iterator[Source]:
    for entry in registry.entries_for(base):
        yield Source(entry.operations, base, entry.shipped)


def _protocol(base: type) -> Iterator[Source]:
    if callable(vars(base).get("__transfer__")):
        yield Source({"map": vars(base)["__transfer__"]}, base)


def _own_methods(base: type) -> Iterator[Source]:
    # An attribute that is no method still hides an inherited one, as it does in Python.
    found = {name: _as_method(base, name) for name in OWN_METHODS if name in vars(base)}
    if found:
        yield Source(found, base)


def _as_method(base: type, name: str) -> object:
    method = getattr(base, name, None)
    is_field = name in getattr(base, "__dataclass_fields__", ())
    is_own = callable(method) and not (is_field or hasattr(method, _DELEGATES))
    return method if is_own else None


WITHIN_ONE_CLASS = (_registered, _protocol, _own_methods)


def _real_bases(cls: type) -> Iterator[Source]:
    for base in cls.__mro__:
        for find in WITHIN_ONE_CLASS:
            yield from find(base)


def _families(cls: type) -> Iterator[Source]:
    for entry in registry.families_of(cls):
        yield Source(entry.operations, None, entry.shipped)


def _torch_pytree(cls: type) -> Iterator[Source]:
    if cls in PYTREE_NODES and not hasattr(PYTREE_NODES[cls].flatten_fn, _DELEGATES):
        yield Source({"map": _map_pytree_node})


def _map_pytree_node(obj: Any, visit: Visitor) -> Any:
    node = PYTREE_NODES[type(obj)]
    if node.flatten_with_keys_fn is None:
        children, context = node.flatten_fn(obj)
        keyed = list(enumerate(children))
    else:
        entries, context = node.flatten_with_keys_fn(obj)
        keyed = [
            (getattr(entry, "name", getattr(entry, "key", position)), child)
            for position, (entry, child) in enumerate(entries)
        ]
    return node.unflatten_fn([visit(key, child) for key, child in keyed], context)


RANKS = (_real_bases, _families, _torch_pytree)


def sources_for(cls: type) -> list[Source]:
    """Everything that describes `cls`, strongest first. With nothing, it is a leaf."""
    return [source for rank in RANKS for source in rank(cls)]
