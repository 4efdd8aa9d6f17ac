"""What has been registered, by whom, and for which classes.

The *subject* of a registration is a class, a class's dotted name, or a predicate on classes. The
classes that pass a predicate are a *family*, and so are the virtual subclasses of an ABC. Each
registration is kept as a `Source`.
"""

import itertools
import os
import sys
import threading
from abc import ABCMeta
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from attrs import frozen

from transferable._messages.errors import RegistrationError

# The operations on the rows of a batch.
BATCHING = ("batch_size", "collate", "split", "concat", "uncollate", "take", "put", "sample")
# The operations for which `sample` is a shortcut. A class that overrides one of them loses its
# inherited `sample`, which would bypass the override.
BEHIND_SAMPLE = ("split", "uncollate", "take")
OPERATIONS = ("form", "children", "rebuild", "map", "zip", "transfer", *BATCHING)
# Registered and inherited as an operation is, but private: see `leaf_kind.py`.
LEAF_KIND = "leaf_kind"

Predicate: TypeAlias = Callable[[type], object]
Subject: TypeAlias = type | str | Predicate


@frozen
class Source:
    """Some operations for a class: a registration, or what the class or torch says of it."""

    operations: Mapping[str, Any]
    # The base class that the operations come from, or None for a family.
    base: type | None = None
    # The qualified name of the handler, which stays the same when its definition runs again.
    owner: str = ""
    # Whether this library registered it. A user's source outranks it, but never removes it.
    shipped: bool = False
    # The one operation that is overridden, or None for a whole handler.
    single: str | None = None
    # Later registrations have higher serials.
    serial: int = -1


_Sources: TypeAlias = list[Source]

_by_class: WeakKeyDictionary[type, _Sources] = WeakKeyDictionary()
_by_name: dict[str, _Sources] = {}
_by_family: dict[Predicate, _Sources] = {}
# What each predicate said of each class, so that no predicate is asked twice.
_answers: dict[Predicate, WeakKeyDictionary[type, bool]] = {}
serials = itertools.count()

# Called after each change to the registry, with the lock held.
change_callbacks: list[Callable[[], None]] = []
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
    """Register `operations` for `subject`. The keywords but `replace` are the fields of `Source`.

    The new source takes the place of its *rivals*: the subject's sources with the same `shipped`
    and `single`. A rival of another owner is an error, unless `replace` is true.
    """
    with lock:
        rivals = [
            (sources, source)
            for sources in _lists_for(subject)
            for source in sources
            if (source.shipped, source.single) == (shipped, single)
        ]
        for _, rival in rivals:
            if rival.owner != owner and not replace:
                raise RegistrationError(
                    f"{getattr(subject, '__qualname__', subject)} is already registered by "
                    f"{rival.owner}. Pass replace=True to put {owner} in its place."
                )
        for sources, rival in rivals:
            sources.remove(rival)
        _list_to_add_to(subject).append(
            Source(operations, None, owner, shipped, single, next(serials))
        )
        _changed()


def remove(subject: Subject) -> None:
    """Forget what users registered for `subject`."""
    with lock:
        for sources in _lists_for(subject):
            sources[:] = [source for source in sources if source.shipped]
        _changed()


def registered_for(cls: type) -> _Sources:
    """What is registered for `cls` itself, strongest first."""
    with lock:
        found = [source for sources in _lists_for(cls) for source in sources]
    # Single operations rank by name, so that the order of registering them does not matter.
    ranking = (LEAF_KIND, *reversed(OPERATIONS), None)
    return sorted(found, key=lambda each: (each.shipped, ranking.index(each.single), -each.serial))


def families_of(cls: type) -> _Sources:
    """The sources of the families of `cls`: users' before shipped ones, then newest first."""
    with lock:
        families = [(test, list(sources)) for test, sources in _by_family.items() if sources]
        abstract = [(base, list(e)) for base, e in _by_class.items() if isinstance(base, ABCMeta)]
    found = [source for test, sources in families if _is_in_family(test, cls) for source in sources]
    found += [
        source
        for base, sources in abstract
        if _is_virtual_subclass(cls, base)
        for source in sources
    ]
    return sorted(found, key=lambda source: (source.shipped, -source.serial))


def find_class(name: str, *, ask_lazy_modules: bool = False) -> object:
    """What a dotted name stands for among the modules imported so far, else None.

    With `ask_lazy_modules`, a module's `__getattr__` is asked too, which may import more.
    """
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


def _is_name_of(name: str, cls: type) -> bool:
    """Whether the dotted `name` leads to `cls`, where `cls` is defined or where it is exported."""
    if name == f"{cls.__module__}.{cls.__qualname__}":
        return True
    # A lazy module imports what it is asked for, so ask only if the class's name and its
    # top package both fit. Then the class has most likely been imported already.
    is_likely = name.endswith(f".{cls.__name__}") and (
        name.partition(".")[0] == str(cls.__module__).partition(".")[0]
    )
    return find_class(name, ask_lazy_modules=is_likely) is cls


def _lists_for(subject: Subject) -> Iterator[_Sources]:
    """The lists that hold `subject`'s sources. A class has its own, and one for each name."""
    if isinstance(subject, str):
        cls = find_class(subject)
        if isinstance(cls, type):
            yield from _lists_for(cls)
        else:
            yield _by_name.get(subject, [])
    elif isinstance(subject, type):
        yield _by_class.get(subject, [])
        yield from [
            sources for name, sources in list(_by_name.items()) if _is_name_of(name, subject)
        ]
    else:
        yield _by_family.get(subject, [])


def _list_to_add_to(subject: Subject) -> _Sources:
    if isinstance(subject, str):
        return _by_name.setdefault(subject, [])
    if isinstance(subject, type):
        return _by_class.setdefault(subject, [])
    return _by_family.setdefault(subject, [])


def _is_in_family(test: Predicate, cls: type) -> bool:
    answers = _answers.setdefault(test, WeakKeyDictionary())
    if cls not in answers:
        answers[cls] = bool(test(cls))
    return answers[cls]


def _is_virtual_subclass(cls: type, base: type) -> bool:
    try:
        return base not in cls.__mro__ and issubclass(cls, base)
    except TypeError:  # A protocol that does not support issubclass has no virtual members.
        return False


def _changed() -> None:
    for callback in change_callbacks:
        callback()
