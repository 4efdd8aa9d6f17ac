"""`record`, `mapping` and `sequence`: forms that rebuild without running a constructor."""

from collections import ChainMap, OrderedDict, deque
from collections.abc import Iterable
from dataclasses import replace
from types import MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple

from transferable._dispatch.cache import holds_tensors, plan_of
from transferable._dispatch.form import Children, Form, Kind
from transferable._messages.errors import RegistrationError
from transferable._types.container import Container
from transferable._types.layout import Layout
from transferable._types.mappings import Chain, Dict, MappingProxy, Ordered
from transferable._types.records import Attributes, Record
from transferable._types.sequences import Deque, List, Tuple, TupleWithNames
from transferable._types.wrappers import Undescribed, Wrapper

_BUILT_ON: dict[type, type[Container]] = {
    dict: Dict,
    ChainMap: Chain,
    MappingProxyType: MappingProxy,
    list: List,
    deque: Deque,
    tuple: Tuple,
}


def record(cls: type, fields: Iterable[str] | None = None) -> Form:
    """The form of a class whose children are attributes, in its ``__dict__`` or its slots.

    Args:
        cls: The class. Its constructor never runs, and its cached properties are dropped.
        fields: The names of its fields, in order. Any other attribute is other instance state,
            which is searched for tensors only. By default, every attribute is a field.
    """
    _check_class(cls, "record")
    names = None if fields is None else tuple(fields)
    if isinstance(fields, str) or not all(isinstance(name, str) for name in names or ()):
        raise RegistrationError(f"fields takes names, as in ('x', 'y'), but got {fields!r}.")
    if issubclass(cls, (dict, list, tuple, deque, set, frozenset)):
        raise RegistrationError(
            f"{cls.__qualname__} keeps its contents in C, where its attributes do not reach. "
            "Describe it with forms.mapping, forms.sequence or register_collection."
        )
    storage = Attributes(cls) if names is None else Record(cls, names).storage()
    return _finished(cls, Form(Kind.RECORD, storage.open, storage.close, is_transparent=True))


def mapping(cls: type) -> Form:
    """The form of a dict, or of any class with ``__getitem__``, ``__iter__`` and ``__len__``.

    A class that is not built on ``dict`` is rebuilt through the attribute that holds its items.
    Its other attributes are other instance state. One that computes its items is refused.
    """
    return collection(cls, Kind.MAPPING, Wrapper)


def sequence(cls: type) -> Form:
    """The form of a list, tuple, namedtuple or deque, or else as for :func:`mapping`."""
    return collection(cls, Kind.SEQUENCE, Wrapper)


def by_attributes(cls: type) -> Form:
    """Every attribute is a field. The items of a built-in container are in none, and stay too."""
    if issubclass(cls, (dict, list, tuple, deque)):
        return _finished(cls, _container_for(cls)(cls, attributes_are_fields=True).form())
    if Layout(cls).base not in (object, SimpleNamespace):
        raise RegistrationError(
            f"{cls.__qualname__} keeps its contents in C, where its attributes do not reach. "
            "Describe it with register_collection."
        )
    return record(cls)


def why_closed(cls: type, kind: Kind) -> str | None:
    """Why the items of a collection are out of reach, if they are."""
    if issubclass(cls, tuple(_BUILT_ON)):
        return None
    for method in ("__getitem__", "__len__", *(["__iter__"] if kind is Kind.MAPPING else [])):
        if not hasattr(cls, method):
            return f"it has no {method}"
    layout = Layout(cls)
    if layout.base is not object:
        return "it keeps its contents in C, where its attributes do not reach"
    return "its instances have no attributes to hold the items" if layout.is_bare else None


def collection(cls: type, kind: Kind, wrapper: type[Wrapper] = Undescribed) -> Form:
    name = str(kind.name).lower()
    _check_class(cls, name)
    if reason := why_closed(cls, kind):
        raise RegistrationError(
            f"forms.{name} cannot describe {cls.__qualname__}: {reason}. Write its Form."
        )
    is_builtin = issubclass(cls, tuple(_BUILT_ON))
    container = _container_for(cls)(cls) if is_builtin else wrapper(cls, kind)
    if not container.kind & kind:
        raise RegistrationError(f"{cls.__qualname__} is built on a type that is no {name}.")
    return _finished(cls, container.form())


def _container_for(cls: type) -> type[Container]:
    if cls is OrderedDict:
        return Ordered
    # The records that C modules make, such as torch's return types, have no `_fields`.
    if issubclass(cls, tuple) and (hasattr(cls, "_fields") or hasattr(cls, "n_sequence_fields")):
        return TupleWithNames
    return next(container for base, container in _BUILT_ON.items() if issubclass(cls, base))


def _finished(cls: type, form: Form) -> Form:
    return sparing(form) if hasattr(cls, "__del__") else form


def _check_class(cls: object, function: str) -> None:
    if not isinstance(cls, type):
        raise RegistrationError(f"forms.{function} takes a class, not {cls!r}.")


_DEEPEST = 8


class _Original(NamedTuple):
    obj: object
    children: Children
    frame: object

    def __reduce__(self) -> tuple[object, ...]:
        return next, (iter([self.frame]),)  # A stored structure holds the frame alone.


def sparing(form: Form) -> Form:
    """`form`, but an unchanged object is not copied: the copy's `__del__` could close a file."""

    def open_(obj: object) -> tuple[Children, Any]:
        children, frame = form.open(obj)
        return children, frame if holds_tensors(children) else _Original(obj, children, frame)

    def close(children: Children, frame: Any) -> object:
        if type(frame) is not _Original:
            return form.close(children, frame)
        is_unchanged = _is_unchanged(frame.children, children, 0)
        return frame.obj if is_unchanged else form.close(children, frame.frame)

    return replace(form, open=open_, close=close)


def _is_unchanged(old: object, new: object, depth: int) -> bool:
    plan = plan_of(type(old))
    if old is new or type(old) is not type(new) or plan.is_leaf or depth > _DEEPEST:
        return old is new
    mine, theirs = plan.form.open(old)[0], plan.form.open(new)[0]
    return mine.keys() == theirs.keys() and all(
        _is_unchanged(child, theirs[key], depth + 1) for key, child in mine.items()
    )
