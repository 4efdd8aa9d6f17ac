"""list, tuple, deque, namedtuples, and their subclasses.

`container.py` defines the frame that they share, with its setting and its mirrors.
"""

from collections import deque
from dataclasses import replace
from types import MethodType
from typing import Any

from torch.compiler import is_dynamo_compiling

from transferable._dispatch.form import Children, Form, Kind
from transferable._dispatch.storage import Positions
from transferable._types.container import Container


class BuiltinSequence(Container):
    """A sequence whose items are held by `builtin`, which is list, deque or tuple."""

    kind = Kind.SEQUENCE
    builtin: Any

    def __init__(self, cls: type, *, attributes_are_fields: bool = False) -> None:
        super().__init__(cls, attributes_are_fields=attributes_are_fields)
        self.reads_as_builtin = all(
            getattr(cls, name) is getattr(self.builtin, name)
            for name in ("__iter__", "__len__", "__getitem__")
        )

    def positions(self) -> Positions | None:
        """The faster `Positions` if the instances hold items and nothing else, and else None."""
        return None

    def form(self) -> Form:
        positions, form = self.positions(), super().form()
        return replace(form, open=positions.open, close=positions.close) if positions else form

    def items(self, obj: Any) -> Children:
        # A subclass may wrap the items that it hands out, so the built-in type reads them then.
        return dict(enumerate(obj if self.reads_as_builtin else self.builtin.__iter__(obj)))


class List(BuiltinSequence):
    builtin = list

    def positions(self) -> Positions | None:
        if self.cls is list:
            return Positions(None)
        return (
            Positions(self._make)
            if self.layout.has_no_attributes and self.reads_as_builtin
            else None
        )

    def build(self, items: Children, setting: None) -> object:
        return self._make([*items.values()])

    def _make(self, values: list[Any]) -> object:
        new = self.layout.allocate()
        if is_dynamo_compiling() and self.cls.extend is list.extend:  # type: ignore[attr-defined]
            new.extend(values)  # The only spelling that torch.compile traces.
        else:
            list.extend(new, values)
        return new


class Deque(BuiltinSequence):
    builtin = deque

    def setting(self, obj: Any) -> object:
        return obj.maxlen  # Before torch 2.16, compiled code reads it as None, and so drops it.

    def build(self, items: Children, setting: int | None) -> object:
        if self.cls is deque:
            return deque(list(items.values()), setting)
        new = self.layout.allocate()
        deque.__init__(new, items.values(), setting)
        return new


class Tuple(BuiltinSequence):
    builtin = tuple

    def positions(self) -> Positions | None:
        return Positions(tuple) if self.cls is tuple else None

    def build(self, items: Children, setting: None) -> object:
        return self.layout.allocate(tuple(items.values()))


class TupleWithNames(BuiltinSequence):
    """A namedtuple, or its like from a C module, such as the result of `torch.max(x, dim)`."""

    kind = Kind.SEQUENCE | Kind.RECORD
    builtin = tuple

    def __init__(self, cls: Any, *, attributes_are_fields: bool = False) -> None:
        super().__init__(cls, attributes_are_fields=attributes_are_fields)
        self.fields = tuple(cls._fields if hasattr(cls, "_fields") else cls.__match_args__)

    def positions(self) -> Positions | None:
        if self.layout.has_no_attributes and self.layout.base is tuple and self.reads_as_builtin:
            return Positions(MethodType(tuple.__new__, self.cls), self.fields)
        return None

    def form(self) -> Form:
        return replace(super().form(), fields=self.fields)

    def items(self, obj: Any) -> Children:
        return dict(zip(self.fields, super().items(obj).values(), strict=True))

    def build(self, items: Children, setting: None) -> object:
        return self._make([items[name] for name in self.fields])

    def _make(self, values: list[Any]) -> object:
        cls: Any = self.cls
        return tuple.__new__(cls, tuple(values)) if self.layout.base is tuple else cls(values)
