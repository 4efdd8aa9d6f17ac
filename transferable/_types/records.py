"""Objects whose children are their attributes."""

from collections.abc import Callable, Mapping
from typing import Any

from transferable._dispatch.form import Children, Close, Open
from transferable._dispatch.storage import Slots, Storage
from transferable._messages.paths import Attr, name_of
from transferable._types.layout import Layout, attrs_cached_slots

_MISSING = object()


class Attributes(Storage):
    """Every attribute is a field."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.layout = Layout(cls)

    def open(self, obj: object) -> tuple[Children, None]:
        return self.layout.read(obj), None

    def close(self, children: Children, frame: object) -> Any:
        return self.layout.write(self.layout.allocate(), children)


class Record(Storage):
    """Some attributes are fields, and the rest are other state.

    The frame names the fields that are stored under another name.
    """

    def __init__(self, cls: type, fields: tuple[str, ...]) -> None:
        self.cls = cls
        self.fields = fields
        self.layout = layout = Layout(cls, fields)
        found = layout.class_attributes
        # An `init=False` field with a default is read from the class until it is assigned.
        self.defaults = {
            name: default
            for name in fields
            if (default := found.get(name, _MISSING)) is not _MISSING
            and not hasattr(type(default), "__get__")
        }
        # A field that is a descriptor or a property keeps its value under `_name`, by convention.
        self.backed = tuple(
            name
            for name in fields
            if name not in layout.slots
            and hasattr(type(found.get(name)), "__set__")
            and f"_{name}" not in fields
        )
        self.is_plain = layout.base is object and not layout.hash_caches
        has_only_a_dict = self.is_plain and layout.has_dict and not layout.slots
        self.set_dict: Any = has_only_a_dict and getattr(found["__dict__"], "__set__", None)

    def storage(self) -> Storage:
        layout, found = self.layout, self.layout.class_attributes
        has_only_slots = self.is_plain and not layout.has_dict and {*layout.slots} == {*self.fields}
        if has_only_slots and self.fields and _reads_plainly(found):
            return Slots(self.cls, {name: found[name].__set__ for name in self.fields})
        return self

    def peek(self) -> Callable[[Any], Children]:
        return vars if self.set_dict else super().peek()

    def for_rebuilding(self) -> tuple[Open, Close]:
        cls, fields, allocate, set_dict = self.cls, [*self.fields], object.__new__, self.set_dict

        def open_(obj: object) -> tuple[Children, object]:
            state = obj.__dict__
            return (state, None) if [*state] == fields else self.open(obj)

        def close(children: Children, frame: Any) -> object:
            if frame is not None:
                return self.close(children, frame)
            new: object = allocate(cls)
            set_dict(new, children)
            return new

        return (open_, close) if set_dict else (self.open, self.close)

    def open(self, obj: object) -> tuple[Children, tuple[str, ...]]:
        state = self.layout.read(obj)
        if tuple(state) == self.fields:
            return state, ()
        children: Children = {}
        renamed = []
        for name in self.fields:
            if name in state:
                children[name] = state.pop(name)
            elif name in self.backed and f"_{name}" in state:
                children[name] = state.pop(f"_{name}")
                renamed.append(name)
            elif name in self.defaults:
                children[name] = self.defaults[name]
        children.update({Attr(name): value for name, value in state.items()})
        return children, tuple(renamed)

    def close(self, children: Children, frame: tuple[str, ...] | None) -> Any:
        state: Children = {name_of(key): child for key, child in children.items()}
        for name in frame or ():
            state[f"_{name}"] = state.pop(name)
        return self.layout.write(self.layout.allocate(), state)


def _reads_plainly(class_attributes: Mapping[str, object]) -> bool:
    fallback = class_attributes.get("__getattr__")
    return class_attributes["__getattribute__"] is object.__getattribute__ and (
        fallback is None or bool(attrs_cached_slots(fallback))
    )
