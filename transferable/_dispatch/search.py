"""Finding tensors inside objects that no walk enters, without running any of their code.

A search reads slots, `__dict__` and the items of built-in containers directly. It always looks
at every value, since one that stopped early would leave a tensor behind in silence. An object is
*barren* if a search has looked into it and found nothing beneath it.

Closures, bound methods, weak references, iterators and other objects that are written in C have no
slots or `__dict__` to read, so a search does not see what they hold.
"""

import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from enum import Enum
from functools import lru_cache, partial, reduce
from itertools import count
from logging import Logger
from operator import iadd
from pathlib import PurePath
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from transferable._arrays import is_numpy
from transferable._messages.paths import field_label, item_label

# The classes whose instances can hold nothing.
PLAIN = frozenset([type(None), bool, int, float, str, bytes])
_NEVER_SEARCHED = (*PLAIN, type, ModuleType, FunctionType, Enum, PurePath, Logger)
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_ITERABLES = (list, tuple, deque, set, frozenset, *_VIEWS)
_SEQUENCES = frozenset([list, tuple])
_PLAIN_OR_CONTAINER = PLAIN | _SEQUENCES | {dict, set, frozenset}
# From this many values on, it pays to test them all together before looking into each.
_MANY = 8
# The limits of that test: the levels of containers, and the items on a level for each value.
_BULK_LEVELS, _BULK_WIDTH = 4, 32

# The way from the searched object to a value: each key, and how that key reads in a path.
Steps = tuple[tuple[Hashable, str], ...]
_Label = Callable[[Hashable], str]
# Gives one part of what an object holds, such as its slots: the keys, the values, and their label.
_Reader = Callable[[Any], tuple[Iterable[Any], Iterable[Any], _Label]]
# The way to a value, backwards: `(the owner's trail, key, label, id of the owner)`, or None for the
# searched object. Trails share their tails, so a long chain of objects costs linear time.
_Trail = tuple[Any, Hashable, _Label | None, int] | None


class Finds(NamedTuple):
    """The result of a search."""

    # Each tensor, with the keys and labels that lead to it.
    tensors: list[tuple[Steps, Tensor]]
    # The instances of the classes in `besides`.
    others: list[Any]


def search(
    obj: object,
    known: Iterable[int] = (),
    barren: dict[Any, object] | None = None,
    *,
    besides: tuple[type, ...] = (),
) -> Finds:
    """Find the tensors in `obj`, nearest first.

    Args:
        obj: Any object.
        known: The ids of objects to leave out, with all that they hold.
        barren: The barren objects of earlier searches, by id. This search skips them and adds its
            own, so a vocabulary that many objects share is searched once.
        besides: Classes whose instances are wanted too.
    """
    return _Search(known, {} if barren is None else barren, besides).run(obj)


class _Search:
    """The state of one breadth-first search. The arguments are those of `search`."""

    def __init__(
        self, known: Iterable[int], barren: dict[Any, object], besides: tuple[type, ...]
    ) -> None:
        self.barren, self.besides = barren, besides
        self.tensors: list[tuple[Steps, Tensor]] = []
        self.others: list[Any] = []
        self.pending: deque[tuple[object, _Trail]] = deque()
        # Holds the objects, so that no id is reused: `dict.items` makes a new tuple for each item.
        self.seen: dict[int, object] = dict.fromkeys(known)
        # The objects that have been looked into, and have led to no find so far.
        self.maybe_barren: dict[int, object] = {}

    def run(self, obj: object) -> Finds:
        leaves_out_objects = bool(self.seen)
        self.seen[id(obj)] = obj
        if id(obj) not in self.barren:
            self.pending.append((obj, None))
        while self.pending:
            self._look_into(*self.pending.popleft())
        # With no find at all, even the objects that refer to each other are barren.
        is_all_barren = not (self.tensors or self.others or leaves_out_objects)
        self.barren.update(self.seen if is_all_barren else self.maybe_barren)
        return Finds(self.tensors, self.others)

    def _look_into(self, owner: object, trail: _Trail) -> None:
        self.maybe_barren[id(owner)] = owner
        # Not isinstance, which would ask the object for its `__class__`.
        if issubclass(type(owner), self.besides):
            self.others.append(owner)
            self._note_not_barren((trail, None, None, id(owner)))
        for read in _readers(type(owner)):
            keys, contents, label = read(owner)
            values = list(contents)
            if PLAIN.issuperset(map(type, values)) or self._are_barren_in_bulk(values):
                continue
            for key, value in zip(keys, values, strict=False):
                if type(value) not in PLAIN and id(value) not in self.barren:
                    self._meet(value, (trail, key, label, id(owner)))

    def _are_barren_in_bulk(self, values: list[Any]) -> bool:
        """Whether one quick test of many values shows that none needs to be looked into."""
        if len(values) < _MANY:
            return False
        return _are_plain_data(values) or (not self.besides and _are_blank(values))

    def _meet(self, value: Any, trail: _Trail) -> None:
        """Record a tensor, or queue an object that could hold one."""
        if id(value) in self.seen:  # It may lead to a find, which is then this owner's too.
            self._note_not_barren(trail)
        elif issubclass(type(value), Tensor):
            self._note_not_barren(trail)
            self.tensors.append((_steps(trail), value))
        elif _readers(type(value)):
            self.pending.append((value, trail))
        else:
            return
        self.seen[id(value)] = value

    def _note_not_barren(self, trail: _Trail) -> None:
        """Note that every owner on `trail` leads to a find, or may."""
        while trail is not None:
            trail, _, _, owner_id = trail
            if self.maybe_barren.pop(owner_id, None) is None:
                return  # The owners above this one have been noted before.


def _are_plain_data(values: list[Any]) -> bool:
    """Whether the values are short built-in containers of plain values, like a tokenizer's merges.

    The test takes a level at a time, which keeps its loops in C. It does not notice a container
    that occurs twice, so it answers False for what is long or deep, which is then searched.
    """
    most_items = _BULK_WIDTH * len(values)
    classes = set(map(type, values))
    for _ in range(_BULK_LEVELS):
        if not classes <= _PLAIN_OR_CONTAINER:
            return False
        if not classes <= _SEQUENCES:
            values = [x.values() if type(x) is dict else x for x in values if type(x) not in PLAIN]
        if sum(map(len, values)) > most_items:
            return False
        values = reduce(iadd, values, [])
        if (classes := set(map(type, values))) <= PLAIN:
            return True
    return False


def _are_blank(values: list[Any]) -> bool:
    """Whether the values are of one class and have no attributes, like a tokenizer's encodings."""
    readers = _readers(cls := type(values[0]))
    if len(readers) != 1 or type(readers[0]) is not _Attributes or issubclass(cls, Tensor):
        return False
    states = map(readers[0].get, values)
    return len({*map(type, values)}) == 1 and all(type(s) is dict and not s for s in states)


def may_hide_tensors(cls: type) -> bool:
    """False for plain values, and for classes, modules and the like, which are not data."""
    return not issubclass(cls, _NEVER_SEARCHED)


def is_searchable(cls: type) -> bool:
    """Whether a search can see anything in the instances of `cls`."""
    return bool(_readers(cls))


def _steps(trail: Any) -> Steps:
    steps = []
    while trail is not None:
        trail, key, label, _ = trail
        steps.append((key, label(key)))
    return tuple(reversed(steps))


def _find_readers(cls: type) -> list[_Reader]:
    """The readers for `cls`, which use only descriptors and methods that are written in C."""
    return [*_attribute_readers(cls), *_item_readers(cls)] if may_hide_tensors(cls) else []


def _attribute_readers(cls: type) -> Iterator[_Reader]:
    """A reader for the slots of `cls` and one for its `__dict__`, if it has them."""
    members = [each for base in cls.__mro__ for each in vars(base).items()]
    slots = [(name, member) for name, member in members if _is_slot(name, member)]
    if slots:
        yield partial(_read_slots, slots)
    for name, member in members:
        if name == "__dict__" and type(member) in (MemberDescriptorType, GetSetDescriptorType):
            yield _Attributes(member)
            return


def _is_slot(name: str, member: object) -> bool:
    """Whether a class's `member` only reads a stored value.

    Cython's fields look like its properties, which run code. So only those fields count that lead
    from a pandas object to its arrays.
    """
    if type(member) is GetSetDescriptorType and name in ("blocks", "values", "_ndarray"):
        return member.__objclass__.__module__.startswith("pandas._libs.")
    return type(member) is MemberDescriptorType and name[:2] != "__"


def _item_readers(cls: type) -> Iterator[_Reader]:
    """A reader for the items of `cls`, if it derives from a built-in container or an array."""
    if issubclass(cls, dict):
        yield lambda obj: (dict.keys(obj), dict.values(obj), item_label)
    elif issubclass(cls, _ITERABLES):
        builtin: Any = next(base for base in _ITERABLES if issubclass(cls, base))
        yield lambda obj: (count(), builtin.__iter__(obj), item_label)
    elif is_numpy(cls, "ndarray", "void"):
        yield _read_array


_readers: Callable[[type], list[_Reader]] = lru_cache(maxsize=256)(_find_readers)


def _read_slots(slots: list[tuple[str, Any]], obj: object) -> Any:
    state = {}
    for name, descriptor in slots:
        try:
            state[name] = descriptor.__get__(obj)
        except AttributeError:
            continue
    return state, state.values(), field_label


class _Attributes:
    """The reader of an instance's `__dict__`."""

    def __init__(self, descriptor: Any) -> None:
        self.get = descriptor.__get__

    def __call__(self, obj: object) -> Any:
        state = self.get(obj)
        if state is obj or not isinstance(state, dict):
            state = {}
        return dict.keys(state), dict.values(state), field_label


def _read_array(obj: object) -> Any:
    """The reader of a NumPy array or a structured one's row. Only objects can hold a tensor."""
    array = sys.modules["numpy"].asarray(obj)
    if array.dtype.names:
        names = [name for name in array.dtype.names if array.dtype[name].hasobject]
        return names, [array[name] for name in names], item_label
    return count(), array.flat if array.dtype.kind == "O" else (), item_label
