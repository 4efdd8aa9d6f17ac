"""The ways of holding children that the engine's loops are specialised on.

A form's `open` and `close` can be the methods of a storage. A loop then reads and writes the
object directly, from the same declaration. Replace either method, and the loop calls both.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from transferable._dispatch.form import Children, Close, Form, Open


class Storage:
    """How the instances of one class hold their children."""

    def open(self, obj: Any) -> tuple[Children, Any]:
        raise NotImplementedError

    def close(self, children: Children, frame: Any) -> Any:
        raise NotImplementedError

    def contents(self) -> Callable[[Any], Iterable[Any]]:
        """The quickest way to the children alone."""
        return lambda obj: self.open(obj)[0].values()

    def for_rebuilding(self) -> tuple[Open | None, Close | None]:
        """`open` and `close` for a loop that rebuilds at once. None is for doing nothing."""
        return self.open, self.close

    def peek(self) -> Callable[[Any], Children]:
        """A quick guess at the children, which must be right if its keys match a twin's."""
        return lambda obj: self.open(obj)[0]


class Keys(Storage):
    """The object is its own dict of children."""

    def open(self, obj: Children) -> tuple[Children, None]:
        return obj, None

    def close(self, children: Children, frame: object) -> Children:
        return children

    def contents(self) -> Callable[[Any], Iterable[Any]]:
        return dict.values

    def for_rebuilding(self) -> tuple[None, None]:
        return None, None


class Positions(Storage):
    """The object is a row of children, and `make` turns a list into one. A list needs none."""

    def __init__(
        self, make: Callable[[list[Any]], Any] | None, names: tuple[str, ...] = ()
    ) -> None:
        self.make = make
        self.names = names

    def open(self, obj: Sequence[Any]) -> tuple[Children, None]:
        if self.names:
            return dict(zip(self.names, obj, strict=True)), None
        return dict(enumerate(obj)), None

    def close(self, children: Children, frame: object) -> Any:
        values = [children[name] for name in self.names] if self.names else [*children.values()]
        return values if self.make is None else self.make(values)

    def contents(self) -> Callable[[Any], Iterable[Any]]:
        return iter

    def key(self, index: int) -> str | int:
        return self.names[index] if self.names else index


class Slots(Storage):
    """The children are in the slots of an otherwise plain object. Any slot may be unset."""

    def __init__(self, cls: type, setters: dict[str, Callable[[Any, Any], None]]) -> None:
        self.cls = cls
        self.setters = setters

    def open(self, obj: Any) -> tuple[Children, None]:
        return {name: getattr(obj, name) for name in self.setters if hasattr(obj, name)}, None

    def close(self, children: Children, frame: object) -> Any:
        new: Any = object.__new__(self.cls)
        for name, child in children.items():
            object.__setattr__(new, name, child)
        return new


def storage_of(form: Form) -> Storage | None:
    owner = getattr(form.open, "__self__", None)
    if isinstance(owner, Storage) and (form.open, form.close) == (owner.open, owner.close):
        return owner
    return None
