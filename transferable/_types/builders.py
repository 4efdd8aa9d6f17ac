"""`record`, `mapping` and `sequence`: forms that rebuild without running a constructor.

A form opens an object into its *children* and a *frame*, which is whatever else it takes to close
the children into a new object. *Other instance state* is any attribute that is neither a field nor
an item. Walks search it for tensors, and select nothing else in it.
"""

from __future__ import annotations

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
from transferable._types.wrappers import UnregisteredWrapper, Wrapper

_CONTAINER_FOR_BASE: dict[type, type[Container]] = {
    dict: Dict,
    ChainMap: Chain,
    MappingProxyType: MappingProxy,
    list: List,
    deque: Deque,
    tuple: Tuple,
}


def record(cls: type, fields: Iterable[str] | None = None) -> Form:
    """Return the form of a class that keeps its values in attributes, or in slots.

    Args:
        cls: The class. Its constructor never runs, and its cached properties are dropped.
        fields: The names of its fields, in order. Any other attribute is other instance state,
            which is searched for tensors only. By default, every attribute is a field.

    Example:
        >>> import torch, transferable as tr
        >>> class Boxes:
        ...     def __init__(self, corners):
        ...         self.corners = corners
        >>> @tr.register_collection(Boxes)
        ... class BoxesHandler(tr.Handler[Boxes]):
        ...     def form(self, cls):
        ...         return tr.forms.record(cls, ["corners"])
        >>> tr.transfer(Boxes(torch.rand(2, 4)), torch.half).corners.dtype
        torch.float16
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
    return _safe_for_del(cls, Form(Kind.RECORD, storage.open, storage.close, is_transparent=True))


def mapping(cls: type) -> Form:
    """Return the form of a dict, or of a class with ``__getitem__``, ``__iter__`` and ``__len__``.

    A class that is not built on ``dict`` is rebuilt through the attribute that holds its items.
    Its other attributes are other instance state. One that computes its items is refused.

    Example:
        >>> import torch, transferable as tr
        >>> from dataclasses import replace
        >>> class Frame(dict): ...
        >>> @tr.register_collection(Frame)
        ... class FrameHandler(tr.Handler[Frame]):
        ...     def form(self, cls):
        ...         return replace(tr.forms.mapping(cls), rules={"time": tr.Keep.DTYPE})
        >>> tr.transfer(Frame(x=torch.ones(1), time=torch.ones(1)), torch.half)
        {'x': tensor([1.], dtype=torch.float16), 'time': tensor([1.])}
    """
    return collection(cls, Kind.MAPPING, Wrapper)


def sequence(cls: type) -> Form:
    """Return the form of a list, tuple, namedtuple or deque, or of a class that acts like one.

    A class that is built on none of those is rebuilt as for :func:`mapping`.

    Example:
        >>> import torch, transferable as tr
        >>> class Layers:
        ...     def __init__(self, items):
        ...         self.items = items
        ...     def __len__(self):
        ...         return len(self.items)
        ...     def __getitem__(self, index):
        ...         return self.items[index]
        ...     def __iter__(self):
        ...         return iter(self.items)
        >>> @tr.register_collection(Layers)
        ... class LayersHandler(tr.Handler[Layers]):
        ...     def form(self, cls):
        ...         return tr.forms.sequence(cls)
        >>> list(tr.apply(torch.neg, Layers([torch.tensor(1), torch.tensor(2)])))
        [tensor(-1), tensor(-2)]
    """
    return collection(cls, Kind.SEQUENCE, Wrapper)


def by_attributes(cls: type) -> Form:
    """The form in which every attribute is a field. A dict or a list keeps its items too."""
    if issubclass(cls, (dict, list, tuple, deque)):
        return _safe_for_del(cls, _container_for(cls)(cls, attributes_are_fields=True).form())
    if Layout(cls).base not in (object, SimpleNamespace):
        raise RegistrationError(
            f"{cls.__qualname__} keeps its contents in C, where its attributes do not reach. "
            "Describe it with register_collection."
        )
    return record(cls)


def why_items_are_out_of_reach(cls: type, kind: Kind) -> str | None:
    """Why `collection` cannot describe `cls`, as a clause for an error, or None if it can."""
    if issubclass(cls, tuple(_CONTAINER_FOR_BASE)):
        return None
    for method in ("__getitem__", "__len__", *(["__iter__"] if kind is Kind.MAPPING else [])):
        if not hasattr(cls, method):
            return f"it has no {method}"
    layout = Layout(cls)
    if layout.base is not object:
        return "it keeps its contents in C, where its attributes do not reach"
    return (
        "its instances have no attributes to hold the items" if layout.has_no_attributes else None
    )


def collection(cls: type, kind: Kind, wrapper: type[Wrapper] = UnregisteredWrapper) -> Form:
    """The form of a mapping or a sequence. `wrapper` serves one with no built-in base."""
    name = str(kind.name).lower()
    _check_class(cls, name)
    if reason := why_items_are_out_of_reach(cls, kind):
        raise RegistrationError(
            f"forms.{name} cannot describe {cls.__qualname__}: {reason}. Write its Form."
        )
    is_builtin = issubclass(cls, tuple(_CONTAINER_FOR_BASE))
    container = _container_for(cls)(cls) if is_builtin else wrapper(cls, kind)
    if not container.kind & kind:
        raise RegistrationError(f"{cls.__qualname__} is built on a type that is no {name}.")
    return _safe_for_del(cls, container.form())


def _container_for(cls: type) -> type[Container]:
    if cls is OrderedDict:
        return Ordered
    # The records that C modules make, such as torch's return types, have no `_fields`.
    if issubclass(cls, tuple) and (hasattr(cls, "_fields") or hasattr(cls, "n_sequence_fields")):
        return TupleWithNames
    return next(
        container for base, container in _CONTAINER_FOR_BASE.items() if issubclass(cls, base)
    )


def _safe_for_del(cls: type, form: Form) -> Form:
    """Avoid needless copies if `cls` has a `__del__`, which could close the original's file."""
    return _reusing_unchanged(form) if hasattr(cls, "__del__") else form


def _check_class(cls: object, function: str) -> None:
    if not isinstance(cls, type):
        raise RegistrationError(f"forms.{function} takes a class, not {cls!r}.")


_MAX_COMPARED_DEPTH = 8


class _Original(NamedTuple):
    """The frame of an object that holds no tensors: the object itself, and what it opened into."""

    obj: object
    children: Children
    frame: object

    def __reduce__(self) -> tuple[object, ...]:
        return next, (iter([self.frame]),)  # A stored structure holds the frame alone.


def _reusing_unchanged(form: Form) -> Form:
    """`form`, except that an object without tensors comes back itself if no child has changed."""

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
    """Whether `new` is `old`, or a rebuilt container that holds the very same leaves."""
    plan = plan_of(type(old))
    if old is new or type(old) is not type(new) or plan.is_leaf or depth > _MAX_COMPARED_DEPTH:
        return old is new
    mine, theirs = plan.form.open(old)[0], plan.form.open(new)[0]
    return mine.keys() == theirs.keys() and all(
        _is_unchanged(child, theirs[key], depth + 1) for key, child in mine.items()
    )
