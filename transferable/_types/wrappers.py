"""Mappings and sequences in Python that are not built on dict, list, tuple or deque."""

from collections import UserDict, UserList
from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from operator import is_
from typing import Any

from transferable._core.anatomy import MAPPING, RECORD, SEQUENCE, Parts, class_of
from transferable._core.cache import plan_of
from transferable._core.paths import Attr
from transferable._core.register import register_collection
from transferable._types.container import Container, separate
from transferable._types.layout import Layout

_MISSING = object()


def _is_python_collection(cls: type) -> bool:
    if not issubclass(cls, Mapping | Sequence):
        return False
    layout = Layout(cls)
    return layout.base is object and not layout.is_bare


@register_collection(when=_is_python_collection)
class Wrapper(Container):
    """A collection that keeps its items in its attributes.

    Where an attribute holds exactly the items, it is rebuilt with the new ones. Otherwise the
    collection is walked through its attributes. Neither way assigns to the original's storage.
    """

    def __init__(self, cls: type, *, attributes_are_fields: bool = False) -> None:
        self.kind = self.store_kind = MAPPING if issubclass(cls, Mapping) else SEQUENCE
        super().__init__(cls, attributes_are_fields=attributes_are_fields)
        self.is_mutable = issubclass(cls, MutableMapping | MutableSequence)
        self.known_store = "data" if issubclass(cls, UserDict | UserList) else None

    def parts(self, obj: Any) -> tuple[Parts, Any]:
        attributes = self.layout.read(obj)
        parts: Parts = {}
        stores = {}
        for name, value in list(attributes.items()):
            # A declared field stays a field, so that its name and its rules count.
            found = None if name in self.declared else self._as_store(obj, name, value)
            if found is not None:
                parts, stores[name] = found
                del attributes[name]
        if not stores:
            parts = self._items_among(obj, attributes)
        if stores or parts:
            return parts, (stores, self.add_attributes(parts, attributes))
        for name, value in attributes.items():
            is_field = (
                self.attributes_are_fields or name in self.declared or _is_content(value, obj)
            )
            parts[Attr(name, not is_field)] = value
        return parts, (stores, ())

    def assemble(self, parts: Parts, frame: Any) -> Any:
        stores, mirrors = frame
        items, attributes = separate(parts, mirrors)
        if self.is_mutable:
            # Bookkeeping, such as a list of keys, changes with the items and cannot be shared.
            for name, value in attributes.items():
                if type(value) in (list, dict, set) and name not in mirrors:
                    attributes[name] = value.copy()
        for name, (token, inner_frame, slots) in stores.items():
            inner = plan_of(class_of(token)).anatomy
            assert inner is not None
            stored = dict(items) if slots is None else _filled(slots, items)
            attributes[name] = inner.assemble(stored, inner_frame)
        return self.layout.write(self.layout.allocate(), attributes)

    def _as_store(self, obj: Any, name: str, value: Any) -> tuple[Parts, Any] | None:
        """If `value` holds exactly the items, those and the way to make `value` again."""
        inner = plan_of(type(value))
        if inner.native is None or inner.kind & RECORD:
            return None
        if self.known_store not in (None, name) or _wraps_back(value, obj):
            return None
        stored, frame = inner.native.parts(value)
        if any(type(key) is Attr for key in stored):
            return None
        if self.known_store is None and len(stored) != len(obj):
            return None
        if inner.kind == self.store_kind and (self.known_store or self._hands_out(obj, stored)):
            return stored, (inner.native.token, frame, None)
        if self.store_kind != MAPPING or not stored:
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
                return items, (inner.native.token, frame, slots)
        return None

    def _items_among(self, obj: Any, attributes: dict[str, Any]) -> Parts:
        """The items of a mapping that keeps each one as an attribute."""
        if not self.kind & MAPPING or len(obj) > len(attributes):
            return {}
        items = {key: attributes.get(key, _MISSING) for key in obj}
        return items if self._hands_out(obj, items) else {}

    def _hands_out(self, obj: Any, items: Parts) -> bool:
        try:
            if self.kind & MAPPING:
                return items.keys() == set(obj) and all(obj[k] is v for k, v in items.items())
            return all(map(is_, obj, items.values()))
        except (LookupError, TypeError, NotImplementedError):
            return False


def _filled(slots: list[Any], items: Parts) -> Parts:
    return {
        place: items.get(key) if head is None else (*head, items.get(key))
        for place, key, head in slots
    }


def _is_content(value: object, owner: object) -> bool:
    """Whether an attribute may hold items: it is no scalar, and no link back to its owner."""
    plan = plan_of(type(value))
    return plan.is_tensor if plan.is_leaf else not _leads_to(value, owner)


def _wraps_back(value: object, owner: object) -> bool:
    return isinstance(plan_of(type(value)).anatomy, Wrapper) and _leads_to(value, owner)


def _leads_to(value: object, owner: object) -> bool:
    pending, seen = [value], {id(value): value}
    while pending:
        obj = pending.pop()
        if obj is owner:
            return True
        plan = plan_of(type(obj))
        # Other wrappers are read raw, as asking for their parts would come back here.
        raw = plan.anatomy.layout.read(obj).values() if isinstance(plan.anatomy, Wrapper) else None
        for part in plan.contents_getter()(obj) if raw is None else raw:
            if id(part) not in seen and not plan_of(type(part)).is_leaf:
                seen[id(part)] = part
                pending.append(part)
    return False
