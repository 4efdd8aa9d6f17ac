"""Wrappers: mappings and sequences in Python that are not built on dict, list, tuple or deque.

A `UserDict` is one, and so is a tokenizer's output. A wrapper keeps its items in its attributes,
and is rebuilt through them:

- A *store* is an attribute that holds exactly the items, such as a UserDict's `data`. It is no
  child, and is made anew from the new items.
- A store's *recipe* is `(class token, the store's own frame, places)`. `places` is None if the
  store has the wrapper's own keys, and else has a `Place` for each item.
- A *mirror* is an attribute that is the same object as the item of its name. A mapping without a
  store may keep all its items so.

The *frame*, the rest of what it takes to rebuild a wrapper, is `({name: recipe}, mirrors)`.
"""

from collections import UserDict, UserList
from collections.abc import Hashable
from operator import is_
from typing import Any, TypeAlias

from transferable._dispatch.cache import plan_of
from transferable._dispatch.form import RECORD, Children, Kind, class_of
from transferable._dispatch.plan import Plan
from transferable._messages.errors import RegistrationError
from transferable._messages.paths import Attr
from transferable._types.container import Container

_MISSING = object()

# Where one item lies in a store: `(key in the store, key in the wrapper, head)`. The head is what
# precedes the item in a `(key, item)` pair, or None if the store holds the item alone.
Place: TypeAlias = tuple[Hashable, Hashable, tuple[Any] | None]


class Wrapper(Container):
    """Opens and closes a wrapper that is described by `forms.mapping` or `forms.sequence`."""

    def __init__(self, cls: type, kind: Kind) -> None:
        self.kind = kind
        super().__init__(cls)
        self.is_mapping = kind is Kind.MAPPING
        self.known_store = "data" if issubclass(cls, UserDict | UserList) else None

    def open(self, obj: Any) -> tuple[Children, Any]:
        attributes = self.layout.read(obj)
        children: Children = {}
        stores = {}
        for name, value in list(attributes.items()):
            # A declared field stays a field, so that its name and its rules count.
            may_be_store = name not in self.declared_names and self.known_store in (None, name)
            if may_be_store and (found := self._as_store(obj, value)):
                children, stores[name] = found
                del attributes[name]
        # Without a store, each item may be an attribute of its own.
        if not stores and self.is_mapping and len(obj) <= len(attributes):
            items = {key: attributes.get(key, _MISSING) for key in obj}
            children = items if self._hands_out(obj, items) else {}
        if stores or children:
            return children, (stores, self.add_attributes(children, attributes))
        return self.children_without_store(obj, attributes), (stores, ())

    def children_without_store(self, obj: Any, attributes: dict[str, Any]) -> Children:
        """The children of a wrapper that is empty, or that computes its items: its attributes."""
        if len(obj) and not self.declared_names:
            raise RegistrationError(
                f"no attribute of this {self.cls.__qualname__} holds exactly the items that it "
                "hands out, so they cannot be replaced. Describe it with forms.record, or write "
                "its Form."
            )
        return {Attr(name, name not in self.declared_names): x for name, x in attributes.items()}

    def close(self, children: Children, frame: Any) -> Any:
        stores, mirrors = frame
        items, attributes = self.separate(children, mirrors)
        for name, (token, inner_frame, places) in stores.items():
            inner = plan_of(class_of(token))
            stored = dict(items) if places is None else _in_their_places(places, items)
            attributes[name] = (inner.declared_form or inner.form).close(stored, inner_frame)
        return self.layout.write(self.layout.allocate(), attributes)

    def _as_store(self, obj: Any, value: object) -> tuple[Children, Any] | None:
        """If the attribute `value` is a store of `obj`, return the items and the store's recipe."""
        plan = plan_of(type(value))
        form = plan.declared_form
        if form is None or not _may_open_as_store(plan, value, obj):
            return None
        stored, frame = form.open(value)
        has_attributes = any(type(key) is Attr for key in stored)
        if has_attributes or (self.known_store is None and len(stored) != len(obj)):
            return None
        if form.kind is self.kind and (self.known_store or self._hands_out(obj, stored)):
            return dict(stored), (plan.token, frame, None)
        if self.is_mapping and stored and (found := self._items_by_position(obj, stored)):
            items, places = found
            return items, (plan.token, frame, places)
        return None

    def _items_by_position(self, obj: Any, stored: Children) -> tuple[Children, list[Place]] | None:
        """Find the items of a mapping that stores them in order, but under other keys.

        A mapping that ignores case may store `{"accept": ("Accept", item)}`, and another a list of
        the items alone. Walked through its attributes, either would zip by position and not by key.
        """
        are_pairs = all(type(entry) is tuple and len(entry) == 2 for entry in stored.values())
        for in_pairs in (False, True) if are_pairs else (False,):
            items, places = {}, []
            for key, (stored_key, entry) in zip(obj, stored.items(), strict=False):
                items[key] = entry[1] if in_pairs else entry
                places.append((stored_key, key, entry[:1] if in_pairs else None))
            if self._hands_out(obj, items):
                return items, places
        return None

    def _hands_out(self, obj: Any, items: Children) -> bool:
        """Whether indexing or iterating `obj` gives the very objects in `items`."""
        try:
            if self.is_mapping:
                return items.keys() == set(obj) and all(obj[k] is v for k, v in items.items())
            return all(map(is_, obj, items.values()))
        except (LookupError, TypeError, NotImplementedError):
            return False


class UnregisteredWrapper(Wrapper):
    """A wrapper that nobody has described. If it computes its items, walks enter its attributes."""

    def children_without_store(self, obj: Any, attributes: dict[str, Any]) -> Children:
        return {
            Attr(name, not (name in self.declared_names or _may_hold_items(value, obj))): value
            for name, value in attributes.items()
        }


def _may_open_as_store(plan: Plan, value: object, wrapper: object) -> bool:
    """Whether `value` is a sequence or a mapping that is safe to open in search of the items."""
    if plan.is_leaf or plan.kind & RECORD:
        return False
    if plan.is_its_own_frame and plan.cls.__module__ not in ("builtins", "collections"):
        return False  # The class has operations of its own, which its plain form would bypass.
    # To open an inner wrapper that links back to the outer one would never end.
    return not (isinstance(plan.storage, Wrapper) and _leads_to(value, wrapper))


def _in_their_places(places: list[Place], items: Children) -> Children:
    """The children of a store that holds `items` under other keys."""
    return {
        stored_key: items.get(key) if head is None else (*head, items.get(key))
        for stored_key, key, head in places
    }


def _may_hold_items(value: object, owner: object) -> bool:
    """Whether the attribute `value` is a tensor, or a container that does not link to `owner`."""
    plan = plan_of(type(value))
    return plan.is_tensor if plan.is_leaf else not _leads_to(value, owner)


def _leads_to(value: object, owner: object) -> bool:
    """Whether `owner` is `value`, or lies at any depth inside `value`."""
    pending, seen = [value], {id(value): value}
    while pending:
        obj = pending.pop()
        if obj is owner:
            return True
        plan = plan_of(type(obj))
        # Another wrapper is read by its attributes, since opening it would call this again.
        raw = plan.storage.layout.read(obj).values() if isinstance(plan.storage, Wrapper) else None
        for part in plan.contents()(obj) if raw is None else raw:
            if id(part) not in seen and not plan_of(type(part)).is_leaf:
                seen[id(part)] = part
                pending.append(part)
    return False
