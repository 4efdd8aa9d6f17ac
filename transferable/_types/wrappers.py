"""Mappings and sequences in Python that are not built on dict, list, tuple or deque."""

from collections import UserDict, UserList
from operator import is_
from typing import Any

from transferable._core.cache import plan_of
from transferable._core.form import RECORD, Children, Kind, class_of
from transferable._core.paths import Attr
from transferable._types.container import Container

_MISSING = object()


class Wrapper(Container):
    """A collection that keeps its items in its attributes. Its frame is `(stores, mirrors)`.

    Where an attribute holds exactly the items, it is rebuilt with the new ones. Otherwise the
    collection is walked through its attributes. Neither way assigns to the original's storage.
    """

    def __init__(self, cls: type, kind: Kind) -> None:
        self.kind = kind
        super().__init__(cls)
        self.is_mapping = kind is Kind.MAPPING
        self.known_store = "data" if issubclass(cls, UserDict | UserList) else None

    def open(self, obj: object) -> tuple[Children, Any]:
        attributes = self.layout.read(obj)
        children: Children = {}
        stores = {}
        for name, value in list(attributes.items()):
            # A declared field stays a field, so that its name and its rules count.
            found = None if name in self.declared else self._as_store(obj, name, value)
            if found is not None:
                children, stores[name] = found
                del attributes[name]
        if not stores:
            children = self._items_among(obj, attributes)
        if stores or children:
            return children, (stores, self.add_attributes(children, attributes))
        for name, value in attributes.items():
            is_field = name in self.declared or _is_content(value, obj)
            children[Attr(name, not is_field)] = value
        return children, (stores, ())

    def close(self, children: Children, frame: Any) -> Any:
        stores, mirrors = frame
        items, attributes = self.separate(children, mirrors)
        for name, (token, inner_frame, slots) in stores.items():
            inner = plan_of(class_of(token))
            stored = dict(items) if slots is None else _filled(slots, items)
            attributes[name] = (inner.declared or inner.form).close(stored, inner_frame)
        return self.layout.write(self.layout.allocate(), attributes)

    def _as_store(self, obj: Any, name: str, value: object) -> tuple[Children, Any] | None:
        """If `value` holds exactly the items, those and the way to make `value` again."""
        inner = plan_of(type(value))
        form = inner.declared
        if form is None or inner.is_leaf or inner.kind & RECORD:
            return None
        if inner.is_opaque and inner.cls.__module__ not in ("builtins", "collections"):
            return None  # It may have more to say about its children than which they are.
        if self.known_store not in (None, name) or _wraps_back(value, obj):
            return None
        stored, frame = form.open(value)
        if any(type(key) is Attr for key in stored):
            return None
        if self.known_store is None and len(stored) != len(obj):
            return None
        if form.kind is self.kind and (self.known_store or self._hands_out(obj, stored)):
            return dict(stored), (inner.token, frame, None)
        if not self.is_mapping or not stored:
            return None
        # A mapping may keep its values in order under other keys, alone or in (key, value) pairs.
        for in_pairs in (False, True):
            if in_pairs and not all(type(x) is tuple and len(x) == 2 for x in stored.values()):
                break
            items, slots = {}, []
            for key, (place, entry) in zip(obj, stored.items(), strict=False):
                items[key] = entry[1] if in_pairs else entry
                slots.append((place, key, entry[:1] if in_pairs else None))
            if self._hands_out(obj, items):
                return items, (inner.token, frame, slots)
        return None

    def _items_among(self, obj: Any, attributes: dict[str, Any]) -> Children:
        """The items of a mapping that keeps each one as an attribute."""
        if not self.is_mapping or len(obj) > len(attributes):
            return {}
        items = {key: attributes.get(key, _MISSING) for key in obj}
        return items if self._hands_out(obj, items) else {}

    def _hands_out(self, obj: Any, items: Children) -> bool:
        try:
            if self.is_mapping:
                return items.keys() == set(obj) and all(obj[k] is v for k, v in items.items())
            return all(map(is_, obj, items.values()))
        except (LookupError, TypeError, NotImplementedError):
            return False


def _filled(slots: list[Any], items: Children) -> Children:
    return {
        place: items.get(key) if head is None else (*head, items.get(key))
        for place, key, head in slots
    }


def _is_content(value: object, owner: object) -> bool:
    """Whether an attribute may hold items: it is no scalar, and no link back to its owner."""
    plan = plan_of(type(value))
    return plan.is_tensor if plan.is_leaf else not _leads_to(value, owner)


def _wraps_back(value: object, owner: object) -> bool:
    return isinstance(plan_of(type(value)).storage, Wrapper) and _leads_to(value, owner)


def _leads_to(value: object, owner: object) -> bool:
    pending, seen = [value], {id(value): value}
    while pending:
        obj = pending.pop()
        if obj is owner:
            return True
        plan = plan_of(type(obj))
        # Other wrappers are read raw, as asking for their parts would come back here.
        raw = plan.storage.layout.read(obj).values() if isinstance(plan.storage, Wrapper) else None
        for part in plan.contents()(obj) if raw is None else raw:
            if id(part) not in seen and not plan_of(type(part)).is_leaf:
                seen[id(part)] = part
                pending.append(part)
    return False
