"""Turning the JSON and the tensors of a file into a batch again.

Anyone may have written the JSON. It chooses among the tags here and the classes that the caller
gave, and can name nothing else. JSON that makes no sense raises one of `SIGNS_OF_DAMAGE`.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from transferable._messages.errors import MAX_DEPTH, RebuildError
from transferable._storage.files import arrays, plain_values, tensors
from transferable._storage.files.classes import (
    BUILT_IN_BASES,
    LOAD_WITHOUT,
    StoredClass,
    match_classes,
)
from transferable._storage.files.nodes import Node, expect
from transferable._storage.files.objects import Parts, closer_for, without_class
from transferable._storage.files.tensors import Tensors
from transferable._types.rows import Fields, Rows
from transferable._walk.walk import entry_point

SIGNS_OF_DAMAGE = (
    *(ArithmeticError, AttributeError, LookupError),
    *(RuntimeError, TypeError, ValueError),
)
# An array or a scalar has up to two nodes within its own, though it is no level of the batch.
_DEEPEST_NODE = 2 * MAX_DEPTH + 2


@entry_point
def read_batch(content: dict[str, Any], named: Tensors, given: Sequence[type]) -> Any:
    """The batch that a file's parsed JSON stands for."""
    stored = [StoredClass.from_json(each) for each in expect(list, content["classes"])]
    with closing(_Reader(named, stored, match_classes(stored, given))) as reader:
        return reader.read(content["batch"])


class _Reader:
    """Gives the value of each node of one file."""

    def __init__(
        self, named: Tensors, stored: list[StoredClass], classes: list[type | None]
    ) -> None:
        # Dicts by position. A list would accept a negative position from a damaged file.
        self._stored, self._classes = dict(enumerate(stored)), dict(enumerate(classes))
        self._closers: dict[int, Callable[[Parts], object]] = {}
        self._depth = 0
        # While an object's attributes are read: its items, by position.
        self._items: dict[int, Any] = {}
        self._readers: dict[str, Callable[[Any], Any]] = {
            **plain_values.READERS,
            **tensors.readers_for(named),
            **{tag: partial(reader, read=self.read) for tag, reader in arrays.READERS.items()},
            "dict": self._read_mapping,
            "tuple": lambda content: tuple(self._read_list(content)),
            "rows": lambda content: Rows(self._read_list(content)),
            "fields": lambda content: Fields(self._read_list(content)),
            "set": lambda content: set(self._read_keys(content)),
            "frozenset": lambda content: frozenset(self._read_keys(content)),
            "enum": self._read_enum,
            "object": self._read_object,
            "item": lambda position: self._items[position],
        }

    def read(self, node: Node) -> Any:
        if type(node) not in (list, dict):
            return node
        self._depth += 1
        if self._depth > _DEEPEST_NODE:
            raise RecursionError
        if type(node) is list:
            value = self._read_list(node)
        else:
            [(tag, content)] = node.items()
            value = self._readers[tag](content)
        self._depth -= 1
        return value

    def close(self) -> None:
        """Drop the reader's references to itself, which would keep the file's tensors alive."""
        self._readers.clear()

    def _read_list(self, content: object) -> list[Any]:
        nodes = expect(list, content)
        if set(map(type, nodes)).isdisjoint((list, dict)):
            return nodes
        return list(map(self.read, nodes))

    def _read_mapping(self, content: object) -> dict[Any, Any]:
        if type(content) is dict:
            return dict(zip(content, map(self.read, content.values()), strict=True))
        pairs = [expect(list, pair) for pair in expect(list, content)]
        keys = self._read_keys([key for key, _ in pairs])
        return dict(zip(keys, self._read_list([node for _, node in pairs]), strict=True))

    def _read_keys(self, content: object) -> list[Any]:
        """The keys of a dict or the members of a set. An enum's value may be unfit for either."""
        # A key may hold no "item" node. With such nodes, a small file could nest tuples that share
        # their parts, and hashing those takes exponential time.
        outer, self._items = self._items, {}
        keys, self._items = self._read_list(content), outer
        if _are_distinct(keys):
            return keys
        for position, stored in self._stored.items():
            if stored.base == "enum" and self._classes[position] is None:
                raise RebuildError(
                    f"the values of an enum, such as {stored.name}, cannot stand for its members "
                    "as keys. Give the enum to load."
                )
        raise ValueError("a key is repeated, or is not hashable")

    def _read_enum(self, content: Any) -> object:
        cls, value = self._classes[content["class"]], self.read(content["value"])
        if self._stored[content["class"]].base != "enum":
            raise ValueError("an enum has another kind of class")
        try:
            return value if cls is None else cls(value)
        except ValueError:
            name = self._stored[content["class"]].name
            raise RebuildError(f"{name} has lost a member of the file. {LOAD_WITHOUT}") from None

    def _read_object(self, content: Any) -> object:
        position = content["class"]
        stored, cls = self._stored[position], self._classes[position]
        if stored.base == "enum":
            raise ValueError("an object has an enum for its class")
        parts = self._read_parts(content, stored)
        if cls is None:
            return without_class(parts, stored)
        if position not in self._closers:
            self._closers[position] = closer_for(cls, stored)
        try:
            return self._closers[position](parts)
        except AttributeError:  # The class has slots now, or other ones.
            raise RebuildError(
                f"{cls.__qualname__} has no place for an attribute of the file. {LOAD_WITHOUT}"
            ) from None

    def _read_parts(self, content: Any, stored: StoredClass) -> Parts:
        items: Any
        if "list" in content:
            values = items = self._read_list(content["list"])
        else:
            items = self._read_mapping(content["dict"])
            values = list(items.values())
        if "attributes" in content:
            outer, self._items = self._items, dict(enumerate(values))
            attributes, self._items = self._read_mapping(content["attributes"]), outer
        else:
            attributes = {} if stored.base in BUILT_IN_BASES else expect(dict, items)
        return Parts(items, attributes, "is_own_dict" in content, content.get("setting"))


def _are_distinct(keys: list[Any]) -> bool:
    try:
        return len(set(keys)) == len(keys)
    except TypeError:
        return False
