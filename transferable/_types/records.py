"""Dataclasses and attrs classes."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from transferable._core.anatomy import Anatomy, Parts
from transferable._core.register import register_collection
from transferable._core.table import Step, Table
from transferable._types import map_loops, zip_loops
from transferable._types.layout import Layout, attrs_cached_slots, declared_fields, is_record

_MISSING = object()


class Record(Anatomy):
    def __init__(self, cls: type) -> None:
        super().__init__(cls)
        self.layout = Layout(cls)
        self.fields = declared_fields(cls)
        # An `init=False` field with a default is read from the class until it is assigned.
        self.defaults = {
            name: default
            for name in self.fields
            if (default := self.layout.class_attributes.get(name, _MISSING)) is not _MISSING
            and not hasattr(type(default), "__get__")
        }
        # A field that is a descriptor or a property keeps its value under `_name`, by convention.
        self.backed = tuple(
            name
            for name in self.fields
            if name not in self.layout.slots
            and hasattr(type(self.layout.class_attributes.get(name)), "__set__")
            and f"_{name}" not in self.fields
        )

    def parts(self, obj: Any) -> tuple[Parts, Any]:
        state = self.layout.read(obj)
        parts, renamed = {}, []
        for name in self.fields:
            if name in state:
                parts[name] = state.pop(name)
            elif name in self.backed and f"_{name}" in state:
                parts[name] = state.pop(f"_{name}")
                renamed.append(name)
            elif name in self.defaults:
                parts[name] = self.defaults[name]
        parts.update(state)
        return parts, tuple(renamed)

    def assemble(self, parts: Parts, frame: Any) -> Any:
        for name in frame:
            parts[f"_{name}"] = parts.pop(name)
        return self.layout.write(self.layout.allocate(), parts)

    def is_state(self, key: Hashable) -> bool:
        return key not in self.fields

    def map_loop(self, table: Table) -> Step | None:
        return self._loop(table, map_loops)

    def zip_loop(self, table: Table) -> Step | None:
        return self._loop(table, zip_loops)

    def _loop(self, table: Table, loops: Any) -> Step | None:
        layout, found = self.layout, self.layout.class_attributes
        if layout.base is not object or layout.caches_hash or not self.fields:
            return None
        step: Step | None = None
        if layout.has_dict and not layout.slots and hasattr(found["__dict__"], "__objclass__"):
            step = loops.over_dict_record(table, self.cls, self.fields, found["__dict__"].__set__)
        elif (
            not layout.has_dict and set(layout.slots) == set(self.fields) and _reads_plainly(found)
        ):
            setters = tuple((name, found[name].__set__) for name in self.fields)
            step = loops.over_slotted_record(table, self.cls, setters)
        return step


def _reads_plainly(class_attributes: Mapping[str, Any]) -> bool:
    fallback = class_attributes.get("__getattr__")
    return class_attributes["__getattribute__"] is object.__getattribute__ and (
        fallback is None or bool(attrs_cached_slots(fallback))
    )


# A record that is a collection as well belongs to the collections, which keep both views in step.
register_collection(when=lambda cls: is_record(cls) and not issubclass(cls, Mapping | Sequence))(
    Record
)
