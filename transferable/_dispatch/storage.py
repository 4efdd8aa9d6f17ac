"""The ways of holding children that the loops in `_walk/` are specialised on.

A form's `open` takes an object apart into its children and its *frame*, which is all the rest, and
`close` puts them together. If both are the methods of one `Storage`, a loop may skip them and read
and write the object directly. If a form replaces either method, the loop calls both.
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
        """The quickest function that gives an instance's children, without their keys."""
        return lambda obj: self.open(obj)[0].values()

    def for_rebuilding(self) -> tuple[Open | None, Close | None]:
        """A quicker `open` and `close`, for a loop that closes at once and stores no frame.

        None for both means that the object is its own dict of children.
        """
        return self.open, self.close

    def peek(self) -> Callable[[Any], Children]:
        """A quick function that guesses an instance's children, for the other side of a zip.

        The guess must be right whenever its keys are those of the instance that it is zipped with.
        """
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
    """The object is a sequence of its children.

    `make` turns a list into such an object, and is None for `list` itself. `names` are the keys of
    the items, if they have names as in a namedtuple.
    """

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
    """The storage whose methods are the `open` and `close` of `form`, if there is one."""
    owner = getattr(form.open, "__self__", None)
    if isinstance(owner, Storage) and (form.open, form.close) == (owner.open, owner.close):
        return owner
    return None
