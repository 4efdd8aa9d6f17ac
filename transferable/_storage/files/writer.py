"""Turning a batch into the JSON and the tensors of its file."""

import json
from collections.abc import Callable, Hashable, Iterable
from contextlib import closing
from enum import Enum
from functools import partial
from operator import is_
from typing import Any, TypeAlias

from torch import Tensor

from transferable._arrays import is_numpy
from transferable._dispatch.cache import plan_of
from transferable._messages.errors import MAX_DEPTH, DepthError, StructureError, passed
from transferable._messages.formatting import instance_of
from transferable._messages.paths import field_label, item_label, name_of
from transferable._storage.files import plain_values
from transferable._storage.files.arrays import write_numpy
from transferable._storage.files.classes import BUILT_IN_BASES, StoredClass
from transferable._storage.files.nodes import FORMAT, Node
from transferable._storage.files.objects import Parts, opener_for
from transferable._storage.files.tensors import TensorWriter
from transferable._types.rows import Fields, Rows
from transferable._walk.depth import SHALLOW, Depth, deeper
from transferable._walk.walk import entry_point

Write: TypeAlias = Callable[[Any], Node]
Label: TypeAlias = Callable[[Hashable], str]

_SEQUENCE_TAGS = {tuple: "tuple", Rows: "rows", Fields: "fields"}


@entry_point
def write_batch(batch: object) -> tuple[str, dict[str, Tensor]]:
    """The JSON of `batch`, and the tensors that the JSON names."""
    with closing(_Writer()) as writer:
        node = writer.write(batch)
    classes = [each.to_json() for each in writer.classes]
    content = {"format": FORMAT, "classes": classes, "batch": node}
    return json.dumps(content, separators=(",", ":")), writer.tensors.for_safetensors()


class _Writer:
    """Gives the node of each value of one batch, and collects the tensors and classes it meets."""

    def __init__(self) -> None:
        self.tensors = TensorWriter()
        # The position of each class in the file's list.
        self.classes: dict[StoredClass, int] = {}
        self._writers: dict[type, Write] = {**plain_values.WRITERS}
        # The way down to the present value: the ids of the containers, and the keys within them.
        self._above: list[int] = []
        self._keys: list[Hashable] = []
        self._depth: Depth = 0
        # While an object's attributes are written: the position of each of its items, by id.
        self._item_positions: dict[int, int] = {}

    def write(self, value: object) -> Node:
        if id(value) in self._item_positions:
            return {"item": self._item_positions[id(value)]}
        if (write := self._writers.get(type(value))) is None:
            write = self._writers[type(value)] = self._writer_for(type(value))
        return write(value)

    def close(self) -> None:
        """Drop the writer's references to itself, which would keep the batch's tensors alive."""
        self._writers.clear()

    def _writer_for(self, cls: type) -> Write:
        if cls is dict:
            return lambda value: {"dict": self._write_mapping(value, value, item_label)}
        if cls is list:
            return lambda value: self._write_sequence(value, value)
        if cls in _SEQUENCE_TAGS:
            return lambda value: {_SEQUENCE_TAGS[cls]: self._write_sequence(value, value)}
        if cls in (set, frozenset):
            return self._write_set
        if issubclass(cls, Tensor):
            return lambda value: self.tensors.write(value, self._keys)
        if issubclass(cls, Enum):
            return partial(self._write_enum, StoredClass.of(cls))
        if is_numpy(cls, "ndarray", "generic"):
            return self._write_numpy
        return self._object_writer(cls)

    def _write_sequence(self, owner: object, items: Iterable[Any]) -> list[Node]:
        values = list(items)
        if not self._item_positions and plain_values.are_own_nodes(values):
            self._check_depth(owner)
            return values
        return self._write_children(owner, enumerate(values), item_label)

    def _write_mapping(self, owner: object, items: dict[Any, Any], label: Label) -> Node:
        """A JSON object if all the keys are strings, and otherwise a list of pairs."""
        nodes = self._write_children(owner, items.items(), label)
        if set(map(type, items)) <= {str}:
            return dict(zip(items, nodes, strict=True))
        return [list(pair) for pair in zip(self._write_keys(owner, items), nodes, strict=True)]

    def _write_set(self, members: Iterable[Hashable]) -> Node:
        # Sorted, so that equal batches give equal files.
        return {type(members).__name__: sorted(self._write_keys(members, members), key=repr)}

    def _write_keys(self, owner: object, keys: Iterable[Hashable]) -> list[Node]:
        """The nodes of a dict's keys or a set's members, which must be hashable in any `load`."""
        for key in keys:
            _check_key(key)
        outer, self._item_positions = self._item_positions, {}
        nodes = self._write_children(owner, ((key, key) for key in keys), item_label)
        self._item_positions = outer
        return nodes

    def _write_enum(self, stored: StoredClass, member: Enum) -> Node:
        [value] = self._write_children(member, [("value", member.value)], field_label)
        return {"enum": {"class": self._position_of(stored), "value": value}}

    def _write_numpy(self, value: Any) -> Node:
        self._check_depth(value)  # An array of objects can hold itself.
        self._above.append(id(value))
        node = write_numpy(value, self.write)
        self._above.pop()
        return node

    def _object_writer(self, cls: type) -> Write:
        plan = plan_of(cls)
        stored = StoredClass.of(cls)
        return partial(self._write_object, stored, opener_for(plan, stored), plan.label)

    def _write_object(
        self, stored: StoredClass, open_: Callable[[Any], Parts], label: Label, obj: object
    ) -> Node:
        parts, content = open_(obj), dict[str, Node]({"class": self._position_of(stored)})
        if isinstance(parts.items, list):
            content["list"] = self._write_sequence(obj, parts.items)
        else:
            content["dict"] = self._write_mapping(obj, parts.items, label)
        if not _are_attributes_implied(parts, stored):
            content["attributes"] = self._write_attributes(obj, parts)
        if parts.is_own_dict:
            content["is_own_dict"] = True
        if parts.setting is not None:
            content["setting"] = parts.setting
        return {"object": content}

    def _write_attributes(self, obj: object, parts: Parts) -> Node:
        """An item that an attribute holds is referred to, so the two stay one object."""
        items = parts.items if isinstance(parts.items, list) else parts.items.values()
        positions = {id(item): at for at, item in enumerate(items) if item is not None}
        outer, self._item_positions = self._item_positions, positions
        node = self._write_mapping(obj, parts.attributes, field_label)
        self._item_positions = outer
        return node

    def _write_children(
        self, owner: object, children: Iterable[tuple[Hashable, Any]], label: Label
    ) -> list[Node]:
        outer, nodes = self._depth, []
        self._depth = self._check_depth(owner)
        self._above.append(id(owner))
        for key, child in children:
            self._keys.append(name_of(key))
            try:
                nodes.append(self.write(child))
            except Exception as error:
                passed(error, owner, key, label(key))
                raise
            self._keys.pop()
        self._above.pop()
        self._depth = outer
        return nodes

    def _check_depth(self, owner: object) -> Depth:
        """The depth of the children of `owner`. Refuses a cycle, and a batch that is too deep.

        The errors of a walk are not used, since they advise a Keep rule, which `save` ignores.
        """
        if id(owner) in self._above:
            raise DepthError("the batch has a cycle here, which a file cannot hold. Break it.")
        try:
            return (deeper(owner, self._depth) if self._depth >= SHALLOW else self._depth) + 1
        except DepthError:
            raise DepthError(
                f"the batch is nested more than {MAX_DEPTH} levels deep, or repeats deep "
                "containers without end. Flatten it."
            ) from None

    def _position_of(self, stored: StoredClass) -> int:
        return self.classes.setdefault(stored, len(self.classes))


def _check_key(key: object) -> None:
    cls = type(key)
    if cls in (tuple, frozenset):
        for part in key:  # type: ignore[attr-defined]
            _check_key(part)
    elif not (cls in plain_values.WRITERS or issubclass(cls, Enum) or is_numpy(cls, "generic")):
        raise StructureError(
            f"a file cannot hold {instance_of(cls)} as a key or in a set. Use plain values, such "
            "as strings, or tuples of them."
        )


def _are_attributes_implied(parts: Parts, stored: StoredClass) -> bool:
    """Whether the attributes are the usual: none for a container, and its fields for a record."""
    if stored.base in BUILT_IN_BASES:
        return not parts.attributes
    items = parts.items
    return (
        isinstance(items, dict)
        and list(items) == list(parts.attributes)
        and all(map(is_, items.values(), parts.attributes.values()))
    )
