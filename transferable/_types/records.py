"""Opening and closing records: objects whose children are their attributes.

A *field* is an attribute that the class declares, and its key is its name. Any other attribute is
*other instance state*: its key is an `Attr`, and walks search it for tensors only.
"""

from collections.abc import Callable, Mapping
from typing import Any

from transferable._dispatch.form import Children, Close, Open
from transferable._dispatch.storage import Slots, Storage
from transferable._messages.paths import Attr, name_of
from transferable._types.layout import Layout, attrs_cached_slots

_MISSING = object()


class Attributes(Storage):
    """A record in which every attribute is a field, such as a SimpleNamespace."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.layout = Layout(cls)

    def open(self, obj: object) -> tuple[Children, None]:
        return self.layout.read(obj), None

    def close(self, children: Children, frame: object) -> Any:
        return self.layout.write(self.layout.allocate(), children)


class Record(Storage):
    """A record with declared fields, such as a dataclass.

    The frame names the fields that are stored as `_name`, behind a property or another descriptor.
    """

    def __init__(self, cls: type, fields: tuple[str, ...]) -> None:
        self.cls = cls
        self.fields = fields
        self.layout = layout = Layout(cls, fields)
        class_attributes = layout.class_attributes
        # An `init=False` field with a default is read from the class until it is assigned.
        self.defaults = {
            name: default
            for name in fields
            if (default := class_attributes.get(name, _MISSING)) is not _MISSING
            and not hasattr(type(default), "__get__")
        }
        # A field that is a descriptor or a property keeps its value under `_name`, by convention.
        self.behind_descriptors = tuple(
            name
            for name in fields
            if name not in layout.slots
            and hasattr(type(class_attributes.get(name)), "__set__")
            and f"_{name}" not in fields
        )
        self.is_plain_object = layout.base is object and not layout.hash_caches
        has_only_a_dict = self.is_plain_object and layout.has_dict and not layout.slots
        # The setter of `__dict__`, if a dict is all that an instance has, and else false.
        self.set_dict: Any = has_only_a_dict and getattr(
            class_attributes["__dict__"], "__set__", None
        )

    def storage(self) -> Storage:
        """The faster `Slots` if the fields are just the slots of a plain object, else `self`."""
        layout, class_attributes = self.layout, self.layout.class_attributes
        has_only_slots = (
            self.is_plain_object and not layout.has_dict and {*layout.slots} == {*self.fields}
        )
        if has_only_slots and self.fields and _has_no_attribute_hooks(class_attributes):
            return Slots(self.cls, {name: class_attributes[name].__set__ for name in self.fields})
        return self

    def peek(self) -> Callable[[Any], Children]:
        return vars if self.set_dict else super().peek()

    def for_rebuilding(self) -> tuple[Open, Close]:
        """Use an instance's `__dict__` as its children if it holds just the fields, in order.

        The frame is then None, and the new children become the new instance's `__dict__`.
        """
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
            elif name in self.behind_descriptors and f"_{name}" in state:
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


def _has_no_attribute_hooks(class_attributes: Mapping[str, object]) -> bool:
    """Whether reading a slot runs no user code. An unset slot would call a `__getattr__`."""
    fallback = class_attributes.get("__getattr__")
    return class_attributes["__getattribute__"] is object.__getattribute__ and (
        fallback is None or bool(attrs_cached_slots(fallback))
    )
