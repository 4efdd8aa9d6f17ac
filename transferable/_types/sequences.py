"""list, tuple, deque, namedtuples, and their subclasses."""

from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from itertools import count
from typing import Any

from transferable._core.anatomy import RECORD, SEQUENCE, Parts
from transferable._core.paths import field_label
from transferable._core.register import register_collection
from transferable._core.table import Step, Table
from transferable._types import map_loops, zip_loops
from transferable._types.container import Container


class BuiltinSequence(Container):
    kind = SEQUENCE
    builtin: Any
    fields: tuple[str, ...] | None = None

    def __init__(self, cls: Any, *, attributes_are_fields: bool = False) -> None:
        super().__init__(cls, attributes_are_fields=attributes_are_fields)
        self.reads_as_builtin = all(
            getattr(cls, name) is getattr(self.builtin, name)
            for name in ("__iter__", "__len__", "__getitem__")
        )

    def items(self, obj: Any) -> Parts:
        # Through the base class if a subclass changes what it hands out.
        values = obj if self.reads_as_builtin else self.builtin.__iter__(obj)
        if self.fields is None:
            return dict(enumerate(values))
        return dict(zip(self.fields, values, strict=True))

    def contents(self, obj: Any) -> Iterable[Any]:
        return obj if self.cls is self.builtin else super().contents(obj)

    def columns(self, objs: Sequence[Any]) -> Parts | None:
        if not self._is_ordinary() or len(set(map(type, objs))) > 1 or len(set(map(len, objs))) > 1:
            return None
        return dict(zip(self.fields or count(), zip(*objs, strict=True), strict=False))

    def map_loop(self, table: Table) -> Step | None:
        return (
            map_loops.over_sequence(table, self.cls, self.fields) if self._is_ordinary() else None
        )

    def zip_loop(self, table: Table) -> Step | None:
        return (
            zip_loops.over_sequence(table, self.cls, self.fields) if self._is_ordinary() else None
        )

    def _is_ordinary(self) -> bool:
        return self.cls in (list, tuple)


@register_collection(when=lambda cls: issubclass(cls, list))
class List(BuiltinSequence):
    builtin = list

    def build(self, items: Parts, setting: None) -> Any:
        if self.cls is list:
            return list(items.values())
        new = self.layout.allocate()
        if self.cls.extend is list.extend:  # type: ignore[attr-defined]
            new.extend(list(items.values()))  # The only spelling that torch.compile traces.
        else:
            list.extend(new, items.values())
        return new


@register_collection(when=lambda cls: issubclass(cls, deque))
class Deque(BuiltinSequence):
    builtin = deque

    def setting(self, obj: Any) -> Any:
        return obj.maxlen

    def build(self, items: Parts, setting: int | None) -> Any:
        if self.cls is deque:
            return deque(list(items.values()), setting)
        new = self.layout.allocate()
        deque.__init__(new, items.values(), setting)
        return new


@register_collection(when=lambda cls: issubclass(cls, tuple))
class Tuple(BuiltinSequence):
    builtin = tuple

    def build(self, items: Parts, setting: None) -> Any:
        values = tuple(items.values())
        return values if self.cls is tuple else self.layout.allocate(values)


@register_collection(when=lambda cls: issubclass(cls, tuple) and hasattr(cls, "_fields"))
class NamedTuple(Tuple):
    kind = SEQUENCE | RECORD
    fields: tuple[str, ...]

    def __init__(self, cls: type, *, attributes_are_fields: bool = False) -> None:
        super().__init__(cls, attributes_are_fields=attributes_are_fields)
        self.fields = tuple(getattr(cls, "_fields", None) or cls.__match_args__)  # type: ignore[attr-defined]

    def build(self, items: Parts, setting: None) -> Any:
        values = tuple([items[name] for name in self.fields])
        return tuple.__new__(self.cls, values) if self.layout.base is tuple else self.cls(values)

    def label(self, key: Hashable) -> str:
        return field_label(key)

    def position(self, key: Hashable) -> int | None:
        return self.fields.index(key) if key in self.fields else None

    def _is_ordinary(self) -> bool:
        return self.layout.is_bare and self.layout.base is tuple and self.reads_as_builtin
