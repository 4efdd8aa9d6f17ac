"""Finding tensors inside objects that no walk enters, without running any of their code."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from functools import lru_cache
from itertools import islice
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from transferable._core.paths import field_label, item_label

# How many values one search may look at, and how many of them in any one container.
_BUDGET = 100_000
_PER_CONTAINER = 20_000
_NEVER_SEARCHED = (type(None), int, float, str, bytes, type, ModuleType, FunctionType)
_BUILTINS = (dict, list, tuple, deque, set, frozenset)

Steps = tuple[tuple[Hashable, str], ...]


class Finds(NamedTuple):
    # Each tensor, with the keys and labels that lead to it.
    tensors: list[tuple[Steps, Tensor]]
    is_complete: bool


def search(
    obj: object, known: Iterable[int] = (), barren: dict[int, object] | None = None
) -> Finds:
    """Search breadth first, leaving out the objects whose ids are `known`.

    Searches that share `barren` note in it what leads to no tensor, and look at that only once.
    """
    found: list[tuple[Steps, Tensor]] = []
    seen, budget, is_complete = {id(obj), *known}, _BUDGET, True
    barren = {} if barren is None else barren
    fruitless: dict[int, object] = {}
    # A trail is a linked list, so that a long chain of objects costs linear time.
    pending: deque[tuple[Any, Any]] = deque([] if id(obj) in barren else [(obj, None)])
    while pending and budget > 0:
        owner, trail = pending.popleft()
        fruitless[id(owner)] = owner
        contents = list(islice(_contents(owner), _PER_CONTAINER + 1))
        is_complete &= len(contents) <= _PER_CONTAINER
        budget -= len(contents)
        for key, label, value in contents:
            # Not isinstance, which would ask the object for its `__class__`.
            if issubclass(type(value), _NEVER_SEARCHED) or id(value) in barren:
                continue
            link, is_tensor = (trail, key, label, id(owner)), issubclass(type(value), Tensor)
            if is_tensor or id(value) in seen:
                _strike_out(link, fruitless)
            else:
                pending.append((value, link))
            if is_tensor and id(value) not in seen:
                found.append((_steps(link), value))
            seen.add(id(value))
    for _, trail in pending:
        _strike_out(trail, fruitless)
    barren.update(fruitless)
    return Finds(found, is_complete and not pending)


def _strike_out(trail: Any, fruitless: dict[int, object]) -> None:
    while trail is not None and fruitless.pop(trail[3], None) is not None:
        trail = trail[0]


def may_hide_tensors(cls: type) -> bool:
    return not issubclass(cls, _NEVER_SEARCHED)


def _steps(trail: Any) -> Steps:
    steps = []
    while trail is not None:
        trail, key, label, _ = trail
        steps.append((key, label(key)))
    return tuple(reversed(steps))


def _contents(obj: Any) -> Iterator[tuple[Hashable, Any, Any]]:
    cls: Any = type(obj)
    for name, descriptor in () if cls in _BUILTINS else _storage_of(cls):
        try:
            value = descriptor.__get__(obj)
        except AttributeError:
            continue
        if name != "__dict__":
            yield name, field_label, value
        elif value is not obj and isinstance(value, dict):
            yield from ((key, field_label, item) for key, item in dict.items(value))
    if issubclass(cls, dict):
        yield from ((key, item_label, item) for key, item in dict.items(obj))
    elif issubclass(cls, _BUILTINS):
        builtin: Any = next(base for base in _BUILTINS if issubclass(cls, base))
        yield from ((index, item_label, item) for index, item in enumerate(builtin.__iter__(obj)))


@lru_cache(maxsize=64)
def _storage_of(cls: type) -> list[tuple[str, Any]]:
    """The descriptors of an instance's slots and `__dict__`, which are written in C."""
    return [
        (name, descriptor)
        for base in cls.__mro__
        for name, descriptor in vars(base).items()
        if (name == "__dict__" or not name.startswith("__"))
        and (
            type(descriptor) is MemberDescriptorType
            or (name == "__dict__" and type(descriptor) is GetSetDescriptorType)
        )
    ]
