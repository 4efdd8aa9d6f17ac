"""What a file says of a class, and which of the classes given to `load` that means."""

from collections import ChainMap, Counter, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Sequence
from enum import Enum
from types import MappingProxyType, SimpleNamespace
from typing import Any, Self

from attrs import frozen

from transferable._dispatch.cache import plan_of
from transferable._messages.errors import RebuildError
from transferable._storage.files.nodes import expect
from transferable._types.layout import declared_fields, layout_of

# The built-in containers that keep their items where no attribute reaches them.
BUILT_IN_BASES = {cls.__name__: cls for cls in (dict, list, tuple, deque, MappingProxyType)}
_BASES: dict[str, type] = {"enum": Enum, **BUILT_IN_BASES, "object": object}
# Python's own containers, which `load` rebuilds without being given them.
_ALWAYS_GIVEN = (
    *(ChainMap, Counter, OrderedDict, UserDict, UserList, defaultdict, deque),
    *(MappingProxyType, SimpleNamespace),
)
_NO_DEFAULT = object()
LOAD_WITHOUT = "Load the file without this class, and build it from the plain values that you get."


@frozen
class StoredClass:
    """A class as a file lists it. Its name is only ever compared, and never imported.

    Attributes:
        name: The module and the qualified name, such as `data.Batch`.
        base: What the class is built on: "enum", a key of `BUILT_IN_BASES`, or "object".
        fields: The fields that the class declares, if it is a record.
    """

    name: str
    base: str
    fields: frozenset[str]

    @classmethod
    def of(cls, subject: type) -> Self:
        base = next(name for name, base in _BASES.items() if issubclass(subject, base))
        return cls(_name_of(subject), base, frozenset(_fields_of(subject)))

    @classmethod
    def from_json(cls, content: Any) -> Self:
        if content["base"] not in _BASES:
            raise ValueError("a class has an unknown base")
        fields = frozenset(expect(str, name) for name in expect(list, content["fields"]))
        return cls(expect(str, content["name"]), content["base"], fields)

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "base": self.base, "fields": sorted(self.fields)}


def _name_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _fields_of(cls: type) -> tuple[str, ...]:
    # pydantic and msgspec declare fields too, which their forms do not tell without an instance.
    others = getattr(cls, "__pydantic_fields__", None) or getattr(cls, "__struct_fields__", ())
    return declared_fields(cls) or plan_of(cls).form.fields or tuple(others)


_OWN_CONTAINERS = {_name_of(cls): cls for cls in _ALWAYS_GIVEN}


def match_classes(stored: Sequence[StoredClass], given: Sequence[type]) -> list[type | None]:
    """For each class of a file, the one to rebuild it as, or None if the caller gave none.

    A given class stands for the stored one of its full name. If the file has none, the class may
    have moved, as out of `__main__`, and stands for the stored one of its last name.
    """
    names, chosen = {each.name for each in stored}, dict[str, type]()
    unclaimed = names - {*map(_name_of, given), *_OWN_CONTAINERS}
    for cls in given:
        name = _name_of(cls) if _name_of(cls) in names else _former_name(cls, unclaimed)
        if name is not None and chosen.setdefault(name, cls) is not cls:
            raise RebuildError(f"two of the classes could be the file's {name}. Give only one.")
    matches = [chosen.get(each.name) or _OWN_CONTAINERS.get(each.name) for each in stored]
    for each, match in zip(stored, matches, strict=True):
        if match is not None:
            _check_unchanged(each, match)
    return matches


def _former_name(cls: type, names: set[str]) -> str | None:
    found = sorted(name for name in names if name.rpartition(".")[2] == cls.__name__)
    if len(found) > 1:
        raise RebuildError(
            f"{_name_of(cls)} could be the file's {found[0]} or its {found[1]}. {LOAD_WITHOUT}"
        )
    return found[0] if found else None


def _check_unchanged(stored: StoredClass, cls: type) -> None:
    """No constructor runs, so a class that has changed would give objects that lack a part."""
    now = StoredClass.of(cls)
    lost = sorted(stored.fields - now.fields)
    gained = sorted(name for name in now.fields - stored.fields if not _has_default(cls, name))
    if now.base != stored.base:
        problem = f"is built on {now.base}, and the file's on {stored.base}"
    elif lost:
        problem = f"lacks the file's field {lost[0]!r}"
    elif gained:
        problem = f"has the field {gained[0]!r}, which the file lacks"
    else:
        return
    raise RebuildError(f"{cls.__qualname__} {problem}. {LOAD_WITHOUT}")


def _has_default(cls: Any, field: str) -> bool:
    """Whether an instance that lacks `field` finds a value on its class, as for `x: int = 0`."""
    default = layout_of(cls).class_attributes.get(field, _NO_DEFAULT)
    return default is not _NO_DEFAULT and not hasattr(type(default), "__get__")
