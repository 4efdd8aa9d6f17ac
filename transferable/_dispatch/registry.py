"""What has been registered, by whom, and for which classes."""

import importlib
import itertools
import os
import sys
import threading
from abc import ABCMeta
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from transferable._dispatch.inlining import inline_only
from transferable._messages.errors import RegistrationError

BATCHING = ("batch_size", "collate", "split", "concat", "uncollate", "take", "put")
OPERATIONS = ("form", "children", "rebuild", "map", "zip", "transfer", *BATCHING)

Predicate: TypeAlias = Callable[[type], object]
Subject: TypeAlias = type | str | Predicate


class Registration(NamedTuple):
    operations: Mapping[str, Any]
    owner: str
    shipped: bool
    # The operation that it overrides, or None for a whole handler.
    single: str | None
    serial: int


_Registrations: TypeAlias = list[Registration]

_by_class: WeakKeyDictionary[type, _Registrations] = WeakKeyDictionary()
_by_name: dict[str, _Registrations] = {}
_by_family: dict[Predicate, _Registrations] = {}
_answers: dict[Predicate, WeakKeyDictionary[type, bool]] = {}
_adapters: dict[str, str] = {}
_serials = itertools.count()

listeners: list[Callable[[], None]] = []
# Guards the registry and the caches. Walks never take it once they know their types.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # Else a DataLoader worker could be born with the lock held by a thread that it lacks.
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )


def add(
    subject: Subject,
    operations: Mapping[str, Any],
    *,
    owner: str,
    shipped: bool = False,
    single: str | None = None,
    replace: bool = False,
) -> None:
    with lock:
        rivals = [
            (entries, entry)
            for entries in _lists_for(subject)
            for entry in entries
            if (entry.shipped, entry.single) == (shipped, single)
        ]
        for _, rival in rivals:
            if rival.owner != owner and not replace:
                raise RegistrationError(
                    f"{getattr(subject, '__qualname__', subject)} is already registered by "
                    f"{rival.owner}. Pass replace=True to put {owner} in its place."
                )
        for entries, rival in rivals:
            entries.remove(rival)
        _home_of(subject).append(Registration(operations, owner, shipped, single, next(_serials)))
        _changed()


def now() -> int:
    """A serial above those of all registrations so far, and below those to come."""
    return next(_serials)


def remove(subject: Subject) -> None:
    """Forget what users registered for `subject`."""
    with lock:
        for entries in _lists_for(subject):
            entries[:] = [entry for entry in entries if entry.shipped]
        _changed()


def defer(library: str, adapter: str) -> None:
    """Import the module `adapter` once someone else has imported `library`."""
    _adapters[library] = adapter


def load_adapters() -> None:
    for library, adapter in list(_adapters.items()):
        if sys.modules.get(library) is not None:
            importlib.import_module(adapter)
            inline_only(adapter)
            _adapters.pop(library, None)


def entries_for(cls: type) -> _Registrations:
    """What is registered for `cls` itself, strongest first."""
    with lock:
        found = [entry for entries in _lists_for(cls) for entry in entries]
    # Single operations rank by name, so that the order of registering them does not matter.
    ranking = (*reversed(OPERATIONS), None)
    return sorted(found, key=lambda e: (e.shipped, ranking.index(e.single), -e.serial))


def families_of(cls: type) -> _Registrations:
    """The families that `cls` belongs to: users' before shipped ones, then newest first."""
    with lock:
        families = [(test, list(entries)) for test, entries in _by_family.items() if entries]
        abstract = [(base, list(e)) for base, e in _by_class.items() if isinstance(base, ABCMeta)]
    found = [entry for test, entries in families if _ask(test, cls) for entry in entries]
    found += [entry for base, entries in abstract if _is_virtual(cls, base) for entry in entries]
    return sorted(found, key=lambda entry: (entry.shipped, -entry.serial))


def find_class(name: str, *, ask_lazy_modules: bool = False) -> object:
    """What a dotted name stands for among the modules imported so far, else None."""
    module, attributes = name, list[str]()
    while module and sys.modules.get(module) is None:
        module, _, last = module.rpartition(".")
        attributes.insert(0, last)
    found = sys.modules.get(module)
    for attribute in attributes:
        if ask_lazy_modules and len(attributes) == 1:
            found = getattr(found, attribute, None)
        else:
            found = getattr(found, "__dict__", {}).get(attribute)
    return found


def _names(name: str, cls: type) -> bool:
    if name == f"{cls.__module__}.{cls.__qualname__}":
        return True
    # A lazy module imports what it is asked for, so only ask it for a class that exists already.
    exists = name.endswith(f".{cls.__name__}") and (
        name.partition(".")[0] == str(cls.__module__).partition(".")[0]
    )
    return find_class(name, ask_lazy_modules=exists) is cls


def _lists_for(subject: Subject) -> Iterator[_Registrations]:
    """A class can be registered as itself and under any number of names."""
    if isinstance(subject, str):
        cls = find_class(subject)
        if isinstance(cls, type):
            yield from _lists_for(cls)
        else:
            yield _by_name.get(subject, [])
    elif isinstance(subject, type):
        yield _by_class.get(subject, [])
        yield from [entries for name, entries in list(_by_name.items()) if _names(name, subject)]
    else:
        yield _by_family.get(subject, [])


def _home_of(subject: Subject) -> _Registrations:
    if isinstance(subject, str):
        return _by_name.setdefault(subject, [])
    if isinstance(subject, type):
        return _by_class.setdefault(subject, [])
    return _by_family.setdefault(subject, [])


def _ask(test: Predicate, cls: type) -> bool:
    answers = _answers.setdefault(test, WeakKeyDictionary())
    if cls not in answers:
        answers[cls] = bool(test(cls))
    return answers[cls]


def _is_virtual(cls: type, base: type) -> bool:
    try:
        return base not in cls.__mro__ and issubclass(cls, base)
    except TypeError:  # A protocol that does not support issubclass has no virtual members.
        return False


def _changed() -> None:
    for listener in listeners:
        listener()
