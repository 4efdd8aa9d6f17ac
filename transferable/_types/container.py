"""What sequences and mappings share: items, and beside them the attributes of a subclass."""

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, MutableMapping, MutableSequence, MutableSet
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

from torch.compiler import is_dynamo_compiling

from transferable._dispatch.cache import holds_tensors
from transferable._dispatch.form import Children, Form, Kind
from transferable._dispatch.storage import Storage
from transferable._messages.paths import Attr, field_label, item_label
from transferable._types.layout import Layout, declared_fields

_MUTATORS = ("__setitem__", "append")
_BUILTINS = (list, dict, set, deque, OrderedDict, defaultdict)


class Container(Storage):
    """The storage of a collection, whose frame is `(extra, mirrors)`.

    `mirrors` names the attributes that are items too, or is None if the object is its `__dict__`.
    """

    kind: Kind

    def __init__(self, cls: type, *, attributes_are_fields: bool = False) -> None:
        self.cls = cls
        self.layout = Layout(cls)
        self.declared = declared_fields(cls)
        self.attributes_are_fields = attributes_are_fields
        self.is_sequence = bool(self.kind & Kind.SEQUENCE)
        self.may_be_own_dict = (
            self.layout.has_dict and issubclass(cls, dict) and cls is not OrderedDict
        )
        # A class that has its own code for adding an item may keep books on its items.
        self.keeps_books = any(type(getattr(cls, name, None)) is FunctionType for name in _MUTATORS)

    def form(self) -> Form:
        kind = self.kind | Kind.RECORD if self.declared else self.kind
        return Form(kind, self.open, self.close, label=self.label, is_transparent=True)

    def items(self, obj: Any) -> Children:
        raise NotImplementedError

    def extra(self, obj: Any) -> object:
        """What `build` needs besides the items, such as a deque's `maxlen`."""
        return None

    def build(self, items: Children, extra: Any) -> object:
        raise NotImplementedError

    def label(self, key: Hashable) -> str:
        return field_label(key) if key in self.declared or self.is_sequence else item_label(key)

    def open(self, obj: object) -> tuple[Children, Any]:
        items = self.items(obj)
        if self.layout.is_bare:
            return items, (self.extra(obj), ())
        if self.may_be_own_dict and obj.__dict__ is obj:
            return items, (self.extra(obj), None)
        return items, (self.extra(obj), self.add_attributes(items, self.layout.read(obj)))

    def add_attributes(self, children: Children, attributes: dict[str, Any]) -> tuple[str, ...]:
        """Add `attributes` to `children`, and return the names of those that mirror an item."""
        mirrors = []
        for name, value in attributes.items():
            if name in children and children[name] is value:
                mirrors.append(name)
            else:
                # A declared field that is None counts as absent, as it does among the items.
                is_field = self.attributes_are_fields or (
                    name in self.declared and value is not None
                )
                children[Attr(name, not is_field)] = value
        return tuple(mirrors)

    def close(self, children: Children, frame: Any) -> Any:
        extra, mirrors = frame or (None, ())
        if self.layout.is_bare:
            return self.build(children, extra)
        items, attributes = self.separate(children, mirrors or ())
        new = self.layout.write(self.build(items, extra), attributes)
        if mirrors is None:
            object.__setattr__(new, "__dict__", new)
        return new

    def separate(self, children: Children, mirrors: tuple[str, ...]) -> tuple[Children, Children]:
        """The items and the attributes."""
        items = {key: child for key, child in children.items() if type(key) is not Attr}
        attributes = {}
        if len(items) < len(children):
            attributes = {key.name: child for key, child in children.items() if type(key) is Attr}
            if self.keeps_books:
                attributes = _unshared(attributes, self.cls, len(items))
        return items, {**{name: items[name] for name in mirrors if name in items}, **attributes}


def _unshared(attributes: dict[str, Any], owner: type, length: int) -> dict[str, Any]:
    """Bookkeeping, such as a list of keys, changes with the items, so each object needs its own."""
    copies = {
        id(value): copy.copy(value)
        for value in attributes.values()
        if _is_bookkeeping(value, owner, length)
    }

    def unshare(value: Any) -> object:
        if type(value) in (MethodType, BuiltinMethodType) and id(value.__self__) in copies:
            return getattr(copies[id(value.__self__)], value.__name__)
        return copies.get(id(value), value)

    return {name: unshare(value) for name, value in attributes.items()}


def _is_bookkeeping(value: object, owner: type, length: int) -> bool:
    if type(value) in _BUILTINS:
        return True
    if is_dynamo_compiling():  # It cannot copy one.
        return False
    is_collection = isinstance(value, MutableSequence | MutableMapping | MutableSet)
    # One of the owner's own class is a link to its parent.
    is_apart = is_collection and not isinstance(value, owner) and not holds_tensors(value)
    return is_apart and len(value) == length  # type: ignore[arg-type]
