"""Where a value sits in a batch: paths, and the keys that they are made of.

A key's *label* is how it reads in a path, such as `['x']` or `.x`. *Other instance state* is an
object's attributes that are no fields, such as one set in `__post_init__`.
"""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from transferable._messages.formatting import brief

# What a Path holds. `(the parent's link, key, label function)` is cheap to make for each child.
# When the path is first read, that chain is spelled out as `(keys, text)`.
Link: TypeAlias = tuple[Any, ...]


class Attr(NamedTuple):
    """The key of an attribute, which never collides with the key of an item or a field.

    Attributes:
        name: The attribute's name.
        is_state: Whether it is other instance state, which is searched for tensors only.

    Example:
        >>> import torch, transferable as tr
        >>> class Sample(dict): ...
        >>> sample = Sample(weight=torch.tensor(1))
        >>> sample.weight = torch.tensor(2)
        >>> tr.ops.children(sample)[tr.forms.Attr("weight")]
        tensor(2)
    """

    name: str
    is_state: bool = True


class StateName(str):
    """The key of a record's other instance state in `ops.children`.

    To users it is the attribute's name, and it pickles as a plain str. `is_state` still knows it.
    """

    __slots__ = ()

    def __reduce__(self) -> tuple[object, ...]:
        return str, (str(self),)


def is_state(key: Hashable) -> bool:
    """Whether `key` is the key of other instance state."""
    return key.is_state if type(key) is Attr else type(key) is StateName


def name_of(key: Hashable) -> Hashable:
    """The key as a user would write it."""
    return key.name if type(key) is Attr else key


def item_label(key: Hashable) -> str:
    """The label of a mapping's key or a position, such as `['x']`. An attribute's is `.x`."""
    if type(key) is Attr:
        return f".{key.name}"
    # An optimizer's state has parameters for keys, which would be printed whole.
    text = f"<{type(key).__name__} {brief(key)}>" if isinstance(key, Tensor) else repr(key)
    return f"[<{type(key).__name__}>]" if "\n" in text else f"[{text}]"


def field_label(key: Hashable) -> str:
    """The label of a record's field, such as `.x`. A key that is no identifier gets brackets."""
    return f".{key}" if isinstance(key, str) and key.isidentifier() else item_label(key)


class Path:
    """The way from a batch to a value in it.

    ``str(path)`` reads as Python, such as ``.meta['w'][0]``. Iterating or indexing gives the
    keys: ``"meta"``, ``"w"``, ``0``. Paths are immutable and hashable.

    Example:
        >>> import torch, transferable as tr
        >>> paths = []
        >>> _ = tr.apply_with_path(lambda path, x: paths.append(path), {"w": [torch.rand(2)]})
        >>> str(paths[0]), list(paths[0])
        ("['w'][0]", ['w', 0])
    """

    __slots__ = ("_link",)

    def __init__(self, _keys: tuple[Hashable, ...] = (), _text: str = "") -> None:
        self._link: Link = (_keys, _text)

    def _spelled(self) -> tuple[tuple[Hashable, ...], str]:
        link, text = self._link, ""
        keys: list[Hashable] = []
        while len(link) == 3:
            link, key, label = link
            keys, text = [name_of(key), *keys], label(key) + text
        self._link = spelled = ((*link[0], *keys), link[1] + text)
        return spelled

    def __str__(self) -> str:
        return self._spelled()[1]

    def __repr__(self) -> str:
        return f"Path({self})"

    def __len__(self) -> int:
        return len(self._spelled()[0])

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._spelled()[0])

    def __getitem__(self, index: int) -> Hashable:
        return self._spelled()[0][index]

    def __eq__(self, other: object) -> bool:
        return type(other) is Path and self._spelled() == other._spelled()

    def __hash__(self) -> int:
        return hash(str(self))

    def __reduce__(self) -> tuple[object, ...]:
        return Path, self._spelled()


# The path of the batch itself, and its link.
ROOT = Path()
TOP: Link = ((), "")


def path_at(link: Link) -> Path:
    path = object.__new__(Path)
    path._link = link
    return path


def extend(path: Path, key: Hashable, label: str) -> Path:
    return Path((*path, name_of(key)), f"{path}{label}")


def join(outer: Path, inner: Path) -> Path:
    return Path((*outer, *inner), f"{outer}{inner}")
