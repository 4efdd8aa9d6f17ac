"""Comparing two batches in plain Python, for `tests.support.same`.

Nothing here imports `transferable`: a comparison by the library's own walks would overlook whatever
those walks lose. Other libraries may not be installed, so their types are known by name.

The *parts* of a value are its items, its attributes and slots, and properties such as a deque's
`maxlen`. Two values are equal if their classes, their parts and their own elements are.
"""

import reprlib
import weakref
from collections import deque
from enum import Enum
from types import (
    BuiltinFunctionType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)

import torch

# By the name of a base class, what its instances hold in neither an item nor an attribute.
_PROPERTIES = {
    "deque": ("maxlen",),
    "defaultdict": ("default_factory",),
    "method": ("__func__", "__self__"),
    "Tensor": ("dtype", "layout", "device"),
    "ndarray": ("dtype", "shape"),
    "TensorDictBase": ("batch_size", "names", "device", "is_locked"),
    "LazyStackedTensorDict": ("stack_dim",),
}
# Attributes that are no part of a value: a cache of PyG's, and torch.compile's note on an address.
_IGNORED = {"_cached_attr", "_dynamo_static_input_type"}


def differences(first, second, path="batch", seen=None):
    """Yield a line for each place where two values differ."""
    seen = {} if seen is None else seen
    if first is second or (id(first), id(second)) in seen:
        return
    seen[id(first), id(second)] = first, second  # Held, so that no other pair gets their ids.
    if type(first) is not type(second):
        yield f"{path}: {type(first)} against {type(second)}"
        return
    mine, theirs = _parts(first), _parts(second)
    if list(mine) != list(theirs):
        yield f"{path}: the parts {list(mine)} against {list(theirs)}"
        return
    found = [
        line
        for label in mine
        for line in differences(mine[label], theirs[label], path + label, seen)
    ]
    yield from found
    if not found and not _have_equal_values(first, second):
        yield f"{path}: {reprlib.repr(first)} against {reprlib.repr(second)}"


def _is_a(value, class_name):
    return any(base.__name__ == class_name for base in type(value).__mro__)


def _is_atom(value):
    """Whether `value` goes by its own `==` alone, as a class or a function does."""
    return isinstance(value, type | FunctionType | ModuleType | Enum)


def _parts(value):
    if _is_atom(value):
        return {}
    parts = {f"[{key!r}]": item for key, item in _items(value)}
    for base in type(value).__mro__:
        for name in _PROPERTIES.get(base.__name__, ()):
            parts[f".{name}"] = getattr(value, name)
    if not _is_a(value, "TensorDictBase"):  # Its attributes are its entries again, and caches.
        parts.update({f".{name}": each for name, each in sorted(_attributes(value).items())})
    return parts


def _items(value):
    """The `(key, item)` pairs of a container. Other collections keep theirs in attributes."""
    if isinstance(value, dict | MappingProxyType):
        return value.items()
    if isinstance(value, list | tuple | deque):
        return enumerate(value)
    if isinstance(value, weakref.ref):
        return [("referent", value())]
    if _is_a(value, "LazyStackedTensorDict"):
        return enumerate(value.tensordicts)
    if _is_a(value, "TensorDictBase"):
        return value.items()
    if _is_a(value, "ndarray"):
        return [(..., value.tolist())]
    return ()


def _attributes(value):
    """What is set in the `__dict__` and the slots of `value`, less cached values."""
    found = dict(getattr(value, "__dict__", {}))
    for base in type(value).__mro__:
        for name, slot in vars(base).items():
            is_slot = isinstance(slot, MemberDescriptorType) and "__slots__" in vars(base)
            if is_slot and hasattr(value, name):
                found[name] = getattr(value, name)
    return {
        name: each
        for name, each in found.items()
        if name not in _IGNORED and not _is_a(getattr(type(value), name, None), "cached_property")
    }


def _have_equal_values(first, second):
    """Compare what the parts do not show: a tensor's elements, a number, a string."""
    if isinstance(first, torch.Tensor):
        return _have_equal_elements(first, second)
    if not _is_atom(first) and _is_its_parts(first):
        return True
    return bool(first == second or (first != first and second != second))


def _is_its_parts(value):
    """Whether `value` has nothing but its parts, so that its own `==` is not asked."""
    containers = (dict, MappingProxyType, list, tuple, deque, weakref.ref, MethodType)
    if isinstance(value, containers) or _is_a(value, "ndarray"):
        return True
    # Any other base that is written in C, such as `str`, may hold more than the attributes show.
    base_in_c = next(
        base
        for base in type(value).__mro__
        if isinstance(vars(base).get("__new__"), BuiltinFunctionType)
    )
    has_attributes = hasattr(value, "__dict__") or hasattr(value, "__slots__")
    return has_attributes and base_in_c in (object, SimpleNamespace)


def _have_equal_elements(first, second):
    """Compare shapes and values. NaN equals NaN."""
    if first.is_nested:
        return not any(differences(first.unbind(), second.unbind()))
    if first.shape != second.shape or first.is_meta:
        return first.shape == second.shape
    mine, theirs = _dense(first), _dense(second)
    return bool(((mine == theirs) | ((mine != mine) & (theirs != theirs))).all())


def _dense(tensor):
    return tensor.as_subclass(torch.Tensor) if tensor.layout is torch.strided else tensor.to_dense()
