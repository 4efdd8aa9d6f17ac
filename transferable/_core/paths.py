"""Where a value sits in a batch."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple


class Attr(NamedTuple):
    """The key of a container's attribute, which must not collide with an item's key."""

    name: str
    is_state: bool


def name_of(key: Hashable) -> Hashable:
    """The key as a user would write it."""
    return key.name if type(key) is Attr else key


def item_label(key: Hashable) -> str:
    return f".{key.name}" if type(key) is Attr else f"[{key!r}]"


def field_label(key: Hashable) -> str:
    return f".{key}" if isinstance(key, str) and key.isidentifier() else item_label(key)


class Path:
    """The way from a batch to a value in it.

    ``str(path)`` reads as Python, such as ``.meta['w'][0]``. Iterating or indexing gives the
    keys: ``"meta"``, ``"w"``, ``0``. Paths are immutable and hashable.
    """

    __slots__ = ("_keys", "_text")

    def __init__(self, _keys: tuple[Hashable, ...] = (), _text: str = "") -> None:
        self._keys = _keys
        self._text = _text

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Path({self._text})"

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._keys)

    def __getitem__(self, index: int) -> Hashable:
        return self._keys[index]

    def __eq__(self, other: object) -> bool:
        return type(other) is Path and (self._text, self._keys) == (other._text, other._keys)

    def __hash__(self) -> int:
        return hash(self._text)

    def __reduce__(self) -> tuple[object, ...]:
        return Path, (self._keys, self._text)


ROOT = Path()


def extend(path: Path, key: Hashable, label: str) -> Path:
    return Path((*path._keys, name_of(key)), path._text + label)


def join(outer: Path, inner: Path) -> Path:
    return Path(outer._keys + inner._keys, outer._text + inner._text)
