"""Reading and writing an instance's state without running any of its class's code."""

import dataclasses
from collections.abc import Mapping
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any

from torch.compiler import is_dynamo_compiling

from transferable._core.errors import RebuildError

_ATTRS_HASH = "_attrs_cached_hash"


def is_record(cls: type) -> bool:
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
        # The nearest base that is written in C. Only it can allocate an instance.
        self.base: Any = next(
            base
            for base in cls.__mro__
            if isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        )
        self.has_dict = cls.__dictoffset__ != 0
        self.class_attributes = {
            name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()
        }
        self.cached = frozenset(self._cached_names()) - {*declared_fields(cls), *fields}
        self.slots = tuple(
            name
            for name, value in self.class_attributes.items()
            if isinstance(value, MemberDescriptorType)
            and "__slots__" in vars(value.__objclass__)
            and name not in self.cached
        )
        # attrs reads its cached hash without a default, so the attribute has to exist.
        self.caches_hash = _ATTRS_HASH in getattr(
            getattr(cls.__hash__, "__code__", None), "co_names", ()
        )
        self.is_bare = not (self.has_dict or self.slots or self.caches_hash)

    def _cached_names(self) -> list[str]:
        # By name, since Django, Werkzeug and others have their own `cached_property`.
        names = [
            name
            for name, value in self.class_attributes.items()
            if any(base.__name__ == "cached_property" for base in type(value).__mro__)
        ]
        for base in self.cls.__mro__:
            names += attrs_cached_slots(vars(base).get("__getattr__"))
        return [*names, _ATTRS_HASH]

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
                if name not in self.cached:
                    state[name] = value
        return state

    def write(self, obj: Any, state: Mapping[str, Any]) -> Any:
        if self.slots or is_dynamo_compiling():
            for name, value in state.items():
                if name in self.slots or is_dynamo_compiling():
                    object.__setattr__(obj, name, value)
                else:
                    obj.__dict__[name] = value
        elif state:
            obj.__dict__.update(state)
        if self.caches_hash:
            object.__setattr__(obj, _ATTRS_HASH, None)
        return obj

    def allocate(self, *contents: Any) -> Any:
        if self.base is object:
            return object.__new__(self.cls)
        try:
            return self.base.__new__(self.cls, *contents)
        except TypeError as refusal:
            raise RebuildError(
                f"{self.cls.__qualname__} cannot be made without its constructor ({refusal}). "
                "Describe it with register_collection, or skip it with register_leaf."
            ) from refusal


def attrs_cached_slots(getattr_method: object) -> list[str]:
    """Slotted attrs classes serve cached properties from a generated `__getattr__`."""
    code = getattr(getattr_method, "__code__", None)
    if code is None or code.co_varnames[2:3] != ("cached_properties",):
        return []
    return list(getattr_method.__defaults__[0])  # type: ignore[attr-defined]
