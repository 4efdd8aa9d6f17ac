"""The base class that opens and closes Python's sequences and mappings, and their subclasses.

A collection's children are its items, and then its attributes under `Attr` keys. Its *frame*, the
rest of what it takes to rebuild it, is `(setting, mirrors)`:

- The *setting* is what the built-in type holds besides items, such as a deque's `maxlen`.
- A *mirror* is an attribute that is the same object as the item of its name, as when `batch.x is
  batch["x"]`. It is no child, and is set from the new item. `mirrors` is a tuple of such names, or
  None for a dict that is its own `__dict__`.
"""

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
_MUTABLE_BUILTINS = (list, dict, set, deque, OrderedDict, defaultdict)


class Container(Storage):
    """Opens and closes instances of one collection class. Subclasses read and build the items."""

    kind: Kind

    def __init__(self, cls: type, *, attributes_are_fields: bool = False) -> None:
        self.cls = cls
        self.layout = Layout(cls)
        self.declared_names = declared_fields(cls)
        self.attributes_are_fields = attributes_are_fields
        self.is_sequence = bool(self.kind & Kind.SEQUENCE)
        self.may_be_own_dict = (
            self.layout.has_dict and issubclass(cls, dict) and cls is not OrderedDict
        )
        # A class with Python code for adding an item may track its items, as in a list of keys.
        self.may_keep_books = any(
            type(getattr(cls, name, None)) is FunctionType for name in _MUTATORS
        )

    def form(self) -> Form:
        kind = self.kind | Kind.RECORD if self.declared_names else self.kind
        return Form(kind, self.open, self.close, label=self.label, is_transparent=True)

    def items(self, obj: Any) -> Children:
        raise NotImplementedError

    def setting(self, obj: Any) -> object:
        """What `build` needs besides the items, such as a deque's `maxlen`."""
        return None

    def build(self, items: Children, setting: Any) -> object:
        """A new instance with these items and no attributes, made without its constructor."""
        raise NotImplementedError

    def label(self, key: Hashable) -> str:
        return (
            field_label(key) if key in self.declared_names or self.is_sequence else item_label(key)
        )

    def open(self, obj: object) -> tuple[Children, Any]:
        items = self.items(obj)
        if self.layout.has_no_attributes:
            return items, (self.setting(obj), ())
        if self.may_be_own_dict and obj.__dict__ is obj:
            return items, (self.setting(obj), None)
        return items, (self.setting(obj), self.add_attributes(items, self.layout.read(obj)))

    def add_attributes(self, children: Children, attributes: dict[str, Any]) -> tuple[str, ...]:
        """Add `attributes` to `children`, and return the names of those that mirror an item."""
        mirrors = []
        for name, value in attributes.items():
            if name in children and children[name] is value:
                mirrors.append(name)
            else:
                # A declared field that is None counts as absent, as it does among the items.
                is_field = self.attributes_are_fields or (
                    name in self.declared_names and value is not None
                )
                children[Attr(name, not is_field)] = value
        return tuple(mirrors)

    def close(self, children: Children, frame: Any) -> Any:
        setting, mirrors = frame or (None, ())
        if self.layout.has_no_attributes:
            return self.build(children, setting)
        items, attributes = self.separate(children, mirrors or ())
        new = self.layout.write(self.build(items, setting), attributes)
        if mirrors is None:
            object.__setattr__(new, "__dict__", new)
        return new

    def separate(self, children: Children, mirrors: tuple[str, ...]) -> tuple[Children, Children]:
        """Split children into the items by key, and the attributes by name, mirrors included."""
        items = {key: child for key, child in children.items() if type(key) is not Attr}
        attributes = {}
        if len(items) < len(children):
            attributes = {key.name: child for key, child in children.items() if type(key) is Attr}
            if self.may_keep_books:
                attributes = _with_own_bookkeeping(attributes, self.cls, len(items))
        return items, {**{name: items[name] for name in mirrors if name in items}, **attributes}


def _with_own_bookkeeping(attributes: dict[str, Any], owner: type, length: int) -> dict[str, Any]:
    """`attributes`, with a copy of each that may track the items, such as a list of keys.

    Otherwise, adding an item to the new object would change the original's list. A bound method of
    such an attribute, as in `self.add = self.keys.append`, is bound to the copy.
    """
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
    """Whether an attribute may track the `length` items of an instance of `owner`.

    Any built-in mutable container may. Another mutable collection may if it has one entry for each
    item and no tensors.
    """
    if type(value) in _MUTABLE_BUILTINS:
        return True
    # torch.compile cannot trace `copy.copy` of other collections, so a SortedDict shares its index.
    if is_dynamo_compiling():
        return False
    is_collection = isinstance(value, MutableSequence | MutableMapping | MutableSet)
    # An instance of the owner's class is a link to a parent, as in a nested config.
    is_candidate = is_collection and not isinstance(value, owner) and not holds_tensors(value)
    return is_candidate and len(value) == length  # type: ignore[arg-type]
