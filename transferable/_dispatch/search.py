"""Finding tensors inside objects that no walk enters, without running any of their code."""

import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from enum import Enum
from functools import lru_cache, partial
from itertools import count, islice
from logging import Logger
from pathlib import PurePath
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

from attrs import frozen
from torch import Tensor

from transferable._messages.paths import field_label, item_label

# How many values a search may look at.
QUICK, THOROUGH, UNLIMITED = 1_000, 100_000, sys.maxsize - 1
PLAIN = frozenset([type(None), bool, int, float, str, bytes])
_NEVER_SEARCHED = (*PLAIN, type, ModuleType, FunctionType, Enum, PurePath, Logger)
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_ITERABLES = (list, tuple, deque, set, frozenset, *_VIEWS)

Steps = tuple[tuple[Hashable, str], ...]
# Gives some of what an object holds: the keys, the values, and how a key reads in a path.
_Reader = Callable[[Any], tuple[Iterable[Any], Iterable[Any], Callable[[Hashable], str]]]


@frozen
class Finds:
    # Each tensor, with the keys and labels that lead to it.
    tensors: list[tuple[Steps, Tensor]]
    is_complete: bool
    # The instances of the classes that were asked for besides.
    others: list[Any]


def search(
    obj: object,
    known: Iterable[int] = (),
    barren: dict[Any, object] | None = None,
    *,
    budget: int = THOROUGH,
    besides: tuple[type, ...] = (),
) -> Finds:
    """Search breadth first, leaving out the objects whose ids are `known`.

    Searches that share `barren` note in it what leads to no find, and look at that only once.
    """
    tensors, others, is_complete = list[tuple[Steps, Tensor]](), list[Any](), True
    # `seen` holds the objects, since a dict's view of its items makes a new tuple for each.
    seen: dict[int, object] = {**dict.fromkeys(known), id(obj): obj}
    barren = {} if barren is None else barren
    fruitless: dict[int, object] = {}
    # A trail is `(trail above, key, label, id of the owner)`, so a long chain costs linear time.
    pending: deque[tuple[Any, Any]] = deque([] if id(obj) in barren else [(obj, None)])
    while pending and budget > 0:
        owner, trail = pending.popleft()
        fruitless[id(owner)] = owner
        # Not isinstance, which would ask the object for its `__class__`.
        if issubclass(type(owner), besides):
            others.append(owner)
            _strike_out((trail, None, None, id(owner)), fruitless)
        for read in _readers(type(owner)):
            keys, contents, label = read(owner)
            values = list(islice(contents, max(budget, 0) + 1))
            if len(values) > budget:  # A vocabulary must not use up what its neighbours need.
                values, is_complete = values[: budget // 10 + 1], False
            budget -= len(values)
            if PLAIN.issuperset(map(type, values)) or (not besides and _are_blank(values)):
                continue
            for key, value in zip(keys, values, strict=False):
                if type(value) in PLAIN or id(value) in barren:
                    continue
                link, is_tensor = (trail, key, label, id(owner)), issubclass(type(value), Tensor)
                if is_tensor or id(value) in seen:
                    _strike_out(link, fruitless)
                elif _readers(type(value)):
                    pending.append((value, link))
                else:
                    continue
                if is_tensor and id(value) not in seen:
                    tensors.append((_steps(link), value))
                seen[id(value)] = value
    for _, trail in pending:
        _strike_out(trail, fruitless)
    barren.update(fruitless)
    return Finds(tensors, is_complete and not pending, others)


def _are_blank(values: list[Any]) -> bool:
    """Whether the values are of one class and have no attributes, like a tokenizer's encodings."""
    readers = _readers(cls := type(values[0]))
    if len(readers) != 1 or type(readers[0]) is not _Attributes or issubclass(cls, Tensor):
        return False
    states = map(readers[0].get, values)
    return len({*map(type, values)}) == 1 and all(type(s) is dict and not s for s in states)


def _strike_out(trail: Any, fruitless: dict[int, object]) -> None:
    """Note that every owner on the trail leads to a find."""
    while trail is not None:
        trail, _, _, owner_id = trail
        if fruitless.pop(owner_id, None) is None:
            return


def may_hide_tensors(cls: type) -> bool:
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
    if not may_hide_tensors(cls):
        return []
    members = [each for base in cls.__mro__ for each in vars(base).items()]
    slots = [(n, d) for n, d in members if type(d) is MemberDescriptorType and n[:2] != "__"]
    in_c = (MemberDescriptorType, GetSetDescriptorType)
    dicts = [d for name, d in members if name == "__dict__" and type(d) in in_c]
    readers: list[_Reader] = [partial(_read_slots, slots)] if slots else []
    if dicts:
        readers.append(_Attributes(dicts[0]))
    if issubclass(cls, dict):
        readers.append(lambda obj: (dict.keys(obj), dict.values(obj), item_label))
    elif issubclass(cls, _ITERABLES):
        builtin: Any = next(base for base in _ITERABLES if issubclass(cls, base))
        readers.append(lambda obj: (count(), builtin.__iter__(obj), item_label))
    elif "numpy" in sys.modules and issubclass(cls, sys.modules["numpy"].ndarray):
        readers.append(_read_array)
    return readers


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
    array = sys.modules["numpy"].asarray(obj)
    return count(), array.flat if array.dtype.kind == "O" else (), item_label
