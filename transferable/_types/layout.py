"""Reading and writing an instance's state without running any of its class's code.

The *state* is the attributes in an instance's `__dict__` and slots, less its caches: the values of
cached properties, and a stored hash. Those would be stale in an object with new children.
"""

import dataclasses
import dis
from collections.abc import Mapping
from functools import lru_cache
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any

from torch.compiler import is_dynamo_compiling

from transferable._messages.errors import RebuildError

_UNSET = object()


def is_record(cls: type) -> bool:
    """Whether `cls` is a dataclass or an attrs class."""
    return dataclasses.is_dataclass(cls) or hasattr(cls, "__attrs_attrs__")


def declared_fields(cls: type) -> tuple[str, ...]:
    """The fields of a dataclass or an attrs class, or of a class that is both."""
    names = [field.name for field in getattr(cls, "__attrs_attrs__", ())]
    if dataclasses.is_dataclass(cls):
        names += [field.name for field in dataclasses.fields(cls)]
    return tuple(dict.fromkeys(names))


class Layout:
    """Where the instances of one class keep their attributes."""

    def __init__(self, cls: type, fields: tuple[str, ...] = ()) -> None:
        self.cls = cls
        # The nearest base that is written in C, whose `__new__` alone can allocate an instance.
        self.base: Any = next(
            base
            for base in cls.__mro__
            if isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        )
        self.has_dict = cls.__dictoffset__ != 0
        self.class_attributes = {
            name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()
        }
        # The names of the cached properties. A field of such a name is no cache.
        self.cached = frozenset(self._cached_property_names()) - {*declared_fields(cls), *fields}
        self.hash_caches = _hash_caches(cls)
        self._caches = self.cached.union(self.hash_caches)
        self.slots = tuple(
            name
            for name, value in self.class_attributes.items()
            if isinstance(value, MemberDescriptorType)
            and "__slots__" in vars(value.__objclass__)
            and name not in self._caches
        )
        self.has_no_attributes = not (self.has_dict or self.slots or self.hash_caches)

    def _cached_property_names(self) -> list[str]:
        # The decorator is known by name, since Django, Werkzeug and others have their own.
        names = [
            name
            for name, value in self.class_attributes.items()
            if any(base.__name__ == "cached_property" for base in type(value).__mro__)
        ]
        for base in self.cls.__mro__:
            names += attrs_cached_slots(vars(base).get("__getattr__"))
        return names

    def read(self, obj: Any) -> dict[str, Any]:
        """The attributes that are set, less cached values."""
        state = {}
        read_slot = getattr if is_dynamo_compiling() else object.__getattribute__
        for name in self.slots:
            try:  # noqa: SIM105 - torch.compile cannot trace contextlib.suppress everywhere.
                state[name] = read_slot(obj, name)
            except AttributeError:
                pass
        if self.has_dict:
            for name, value in obj.__dict__.items():
                if name not in self._caches:
                    state[name] = value
        return state

    def write(self, obj: Any, state: Mapping[str, Any]) -> Any:
        """Set `state` on a newly allocated `obj`, reset its stored hash, and return `obj`."""
        if self.slots or is_dynamo_compiling():
            for name, value in state.items():
                if name in self.slots or is_dynamo_compiling():
                    object.__setattr__(obj, name, value)
                else:
                    obj.__dict__[name] = value
        elif state:
            obj.__dict__.update(state)
        for name, blank in self.hash_caches.items():
            if blank is not _UNSET:
                object.__setattr__(obj, name, blank)
        return obj

    def allocate(self, *contents: Any) -> Any:
        """An instance with no attributes. `contents` go to the C base, as a tuple's items must."""
        if self.base is object:
            return object.__new__(self.cls)
        try:
            return self.base.__new__(self.cls, *contents)
        except TypeError as refusal:
            raise RebuildError(
                f"{self.cls.__qualname__} cannot be made without its constructor ({refusal}). "
                "Describe it with register_collection, or skip it with register_leaf."
            ) from refusal


# For code that needs a layout at every call, since making one takes longer than a small walk.
layout_of = lru_cache(maxsize=256)(Layout)


def _hash_caches(cls: type) -> dict[str, object]:
    """The attributes in which `__hash__` stores its result, each with its initial value.

    They are read off the method's bytecode. `if self._hash == -1: self._hash = ...` gives
    `{"_hash": -1}`. A method that tests by `hasattr` gives `_UNSET`, and any other None.
    """
    code = getattr(cls.__hash__, "__code__", None)
    if code is None or not (names := [name for name in code.co_names if "_hash" in name]):
        return {}
    written = {op.argval for op in dis.get_instructions(code) if op.opname == "STORE_ATTR"}
    written.update(code.co_consts)  # A frozen class hands the name to `object.__setattr__`.
    may_be_unset = "hasattr" in code.co_names or "AttributeError" in code.co_names
    blank = _UNSET if may_be_unset else -1 if -1 in code.co_consts else None
    return {name: blank for name in names if name in written}


def attrs_cached_slots(getattr_method: object) -> list[str]:
    """The cached properties that `getattr_method` serves, if attrs made it for a slotted class."""
    code = getattr(getattr_method, "__code__", None)
    if code is None or code.co_varnames[2:3] != ("cached_properties",):
        return []
    return list(getattr_method.__defaults__[0])  # type: ignore[attr-defined]
