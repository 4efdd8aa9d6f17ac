"""A class of every form that the shipped handlers serve, and a way to fill each."""

import argparse
from collections import ChainMap, Counter, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import InitVar, dataclass, field
from types import MappingProxyType, SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import attrs

from transferable import Handler, register_attributes, register_collection


class Point(NamedTuple):
    x: Any
    y: Any


class CheckedPoint(Point):
    def __new__(cls, x, y, *, unit):
        self = super().__new__(cls, x, y)
        self.unit = unit
        return self


class TaggedList(list):
    def __init__(self, tag, items=()):
        super().__init__(items)
        self.tag = tag


class FrozenList(list):
    def extend(self, items):
        raise TypeError("frozen")


class TaggedTuple(tuple):
    def __new__(cls, tag, *items):
        self = super().__new__(cls, items)
        self.tag = tag
        return self


class Window(deque):
    def __init__(self, size, items):
        super().__init__(items, size)


class NamedDict(dict):
    def __init__(self, name, **items):
        super().__init__(**items)
        self.name = name


class Lists(defaultdict):
    def __init__(self, **items):
        super().__init__(list, **items)


class FrozenOrderedDict(OrderedDict):
    def __init__(self, **items):
        for key, value in items.items():
            super().__setitem__(key, value)

    def __setitem__(self, key, value):
        raise TypeError("frozen")


class SelfDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class MirrorDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        vars(self).update(items)


class ForwardingDict(dict):
    __getattr__ = dict.__getitem__
    __setattr__ = dict.__setitem__


class Wrapped(Mapping):
    def __init__(self, tag, inner):
        self.tag, self._inner = tag, inner

    def __getitem__(self, key):
        return self._inner[key]

    def __iter__(self):
        return iter(self._inner)

    def __len__(self):
        return len(self._inner)


class AttributeMapping(Wrapped):
    def __init__(self, **items):
        vars(self).update(items)

    _inner = property(vars)


class Caseless(MutableMapping):
    def __init__(self, **items):
        self._pairs = {key.lower(): (key, value) for key, value in items.items()}

    def __getitem__(self, key):
        return self._pairs[key.lower()][1]

    def __setitem__(self, key, value):
        self._pairs[key.lower()] = (key, value)

    def __delitem__(self, key):
        del self._pairs[key.lower()]

    def __iter__(self):
        return (key for key, _ in self._pairs.values())

    def __len__(self):
        return len(self._pairs)


class Parallel(Mapping):
    def __init__(self, **items):
        self._keys, self._values = list(items), list(items.values())

    def __getitem__(self, key):
        return dict(zip(self._keys, self._values, strict=True))[key]

    def __iter__(self):
        return iter(self._keys)

    def __len__(self):
        return len(self._keys)


class Row(Sequence):
    __slots__ = ("__items",)

    def __init__(self, *items):
        self.__items = items

    def __getitem__(self, index):
        return self.__items[index]

    def __len__(self):
        return len(self.__items)


@dataclass
class Plain:
    x: Any
    y: Any


@dataclass(frozen=True)
class Frozen:
    x: Any
    y: Any


@dataclass(frozen=True, slots=True, kw_only=True)
class Slotted:
    x: Any
    y: Any


@dataclass(slots=True)
class Base:
    x: Any


@dataclass
class Derived(Base):
    seed: InitVar[Any]
    y: Any = field(init=False)
    version: ClassVar[int] = 1

    def __post_init__(self, seed):
        self.y = seed


@dataclass
class Hybrid(OrderedDict):
    x: Any
    y: Any

    def __post_init__(self):
        self.update(x=self.x, y=self.y)


@attrs.define
class Private:
    _x: Any
    y: Any = attrs.field(kw_only=True)


@attrs.frozen(cache_hash=True)
class Hashed:
    x: Any
    y: Any


@attrs.frozen(slots=False)
class Unslotted:
    x: Any
    y: Any


class Graph:
    def __init__(self, x, y, name="graph"):
        self.x, self.y, self.name = x, y, name

    def __transfer__(self, visit):
        return type(self)(visit("x", self.x), visit("y", self.y), self.name)


class Box:
    def __init__(self, x, y):
        self.x, self.y = x, y


class ByFunction(Box):
    pass


@register_collection(ByFunction)
def _(box, visit):
    return ByFunction(visit("x", box.x), visit("y", box.y))


class ByHandler(Box):
    pass


@register_collection(ByHandler)
class BoxHandler(Handler[ByHandler]):
    def children(self, box):
        return {"x": box.x, "y": box.y}

    def rebuild(self, box, children):
        return ByHandler(**children)


@register_attributes
class ByAttributes(Box):
    pass


def _by_keyword(cls):
    return lambda x, y: cls(x=x, y=y)


# Each makes a container of two children.
MAKERS = {
    "list": lambda x, y: [x, y],
    "tuple": lambda x, y: (x, y),
    "deque": lambda x, y: deque([x, y], 5),
    "namedtuple": Point,
    "namedtuple subclass": lambda x, y: CheckedPoint(x, y, unit="m"),
    "list subclass": lambda x, y: TaggedList("tag", [x, y]),
    "tuple subclass": lambda x, y: TaggedTuple("tag", x, y),
    "deque subclass": lambda x, y: Window(3, [x, y]),
    "frozen list": lambda x, y: FrozenList([x, y]),
    "UserList": lambda x, y: UserList([x, y]),
    "Sequence": Row,
    "dict": lambda x, y: {"z": x, 3: y},
    "defaultdict": lambda x, y: defaultdict(list, x=x, y=y),
    "dict subclass": lambda x, y: NamedDict("name", x=x, y=y),
    "mapping proxy": lambda x, y: MappingProxyType({"x": x, "y": y}),
    "Mapping": lambda x, y: Wrapped("tag", {"x": x, "y": y}),
    "Mapping of a proxy": lambda x, y: Wrapped("tag", MappingProxyType({"x": x, "y": y})),
    "ChainMap": lambda x, y: ChainMap({"y": y}, {"x": x}),
    "Derived": Derived,
    **{
        cls.__name__: _by_keyword(cls)
        for cls in (
            *(OrderedDict, UserDict, Counter, Lists, FrozenOrderedDict, SelfDict, MirrorDict),
            *(
                ForwardingDict,
                AttributeMapping,
                Caseless,
                Parallel,
                Plain,
                Frozen,
                Slotted,
                Hybrid,
                Private,
            ),
            *(Hashed, Unslotted, SimpleNamespace, argparse.Namespace),
            *(Graph, ByFunction, ByHandler, ByAttributes),
        )
    },
}
