"""Deriving the ways to describe a type's structure from whichever one the type gave.

There are three ways:

- A *form*, whose `open` gives the children and a *frame* (the rest of the object), and whose
  `close` makes an object from those two.
- A `map`, which calls a *visitor* on each child and returns a new object of the results.
- The two *halves* of a map: `children` and `rebuild`.

`children`, `rebuild` and `map` together are the *primitives*. Walks use the form, and
`transferable.ops` offers the primitives, so every class needs both.
"""

from collections.abc import Callable, Hashable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from torch.compiler import is_dynamo_compiling

from transferable._dispatch.form import LEAF, RECORD, Children, Form, Target, Visitor
from transferable._dispatch.storage import storage_of
from transferable._messages.errors import RebuildError, RegistrationError
from transferable._messages.formatting import instance_of
from transferable._messages.paths import StateName, is_state, name_of

GetChildren: TypeAlias = Callable[[Any], Mapping[Any, Any]]
Rebuild: TypeAlias = Callable[[Any, Mapping[Any, Any]], Any]
Map: TypeAlias = Callable[[Any, Visitor], Any]


class Primitives(NamedTuple):
    """A type's `children`, `rebuild` and `map`.

    Unlike a form, they show an attribute that is no field only if that attribute holds tensors.
    """

    children: GetChildren
    rebuild: Rebuild
    map: Map


# The primitives of a leaf.
NO_PRIMITIVES = Primitives(lambda obj: {}, lambda obj, children: obj, lambda obj, visit: obj)


def as_visitor(visit: Any, target: object = None) -> Visitor:
    """Make the function `visit` a `Visitor`, by setting its `target` attribute."""
    visit.target = target
    visitor: Visitor = visit
    return visitor


# The object that a derived `map` is rebuilding, and that map's visitor. `rebuild` has no parameter
# for a transfer's target, so a derived `rebuild` reads the target from this visitor.
_running_map: ContextVar[tuple[object, Visitor] | None] = ContextVar("running_map", default=None)
_NO_TARGET = as_visitor(lambda key, child: child)


def _visitor_of(obj: object) -> Visitor:
    """The visitor of the derived `map` that is rebuilding `obj`, or one with no target."""
    current = None if is_dynamo_compiling() else _running_map.get()
    return current[1] if current is not None and current[0] is obj else _NO_TARGET


class _Relay:
    """A visitor that calls `visit`, and has the target of `outer`.

    The target is read only on demand, since `Plan.follows_target` watches for that read.
    """

    def __init__(self, visit: Callable[[Hashable, Any], Any], outer: Visitor) -> None:
        self._visit = visit
        self._outer = outer

    @property
    def target(self) -> Target | None:
        return self._outer.target

    def __call__(self, key: Hashable, child: Any, /, *others: Any) -> Any:
        return self._visit(key, child)


def check_rebuilt(old: object, new: Any) -> Any:
    """Return `new`, which user code made from `old`. Refuse None, or a base of `old`'s class."""
    cls = type(old)
    if new is None:
        raise RebuildError(f"rebuilding {instance_of(cls)} gave None. Return the new object.")
    if type(new) is not cls and type(new) in cls.__mro__:
        raise RebuildError(
            f"{instance_of(cls)} came back as its parent class {type(new).__qualname__}. Build the "
            f"result with type(obj)(...), or give {cls.__qualname__} its own __transfer__ or "
            "handler."
        )
    return new


def repeated_key_error(obj: object, key: Hashable) -> RegistrationError:
    return RegistrationError(
        f"{type(obj).__qualname__} visits two children under the key {key!r}. Give each child a "
        "key of its own."
    )


def incomplete_handler_error(cls: type, operation: str) -> RegistrationError:
    return RegistrationError(
        f"the handler for {cls.__qualname__} is incomplete: it has no `{operation}`. Define "
        "`form`, or `map`, or both `children` and `rebuild`."
    )


def to_form(primitives: Primitives, like: Form) -> Form:
    """The form `like`, opening and closing through `primitives`.

    The frame is the object itself, since `rebuild` needs the old object.
    """
    children, rebuild, _ = primitives

    def open_(obj: Any) -> tuple[Children, Any]:
        return dict(children(obj)), obj

    def close(new: Children, obj: Any) -> Any:
        return check_rebuilt(obj, rebuild(obj, new))

    return replace(like, open=open_, close=close, is_transparent=False)


def with_checks(form: Form, cls: type) -> Form:
    """A user's `form`, made to explain the usual mistakes in its `open` and `close`."""
    storage = storage_of(form)
    if storage is not None and getattr(storage, "cls", cls) is not cls:
        raise RegistrationError(
            f"the handler for {cls.__qualname__} returned the form of another class. Make it from "
            "the class that `form` is given."
        )

    def open_(obj: object) -> tuple[Children, Any]:
        opened = form.open(obj)
        if type(opened) is tuple and len(opened) == 2 and isinstance(opened[0], Mapping):
            return dict(opened[0]), opened[1]
        raise RegistrationError(
            f"the `open` of {cls.__qualname__} must return a dict of children and then a frame."
        )

    def close(children: Children, frame: object) -> object:
        if isinstance(new := form.close(children, frame), cls):
            return new
        raise RebuildError(
            f"the `close` of {cls.__qualname__} returned {instance_of(type(new))}. Return a new "
            "object of the class that `form` is given."
        )

    return form if form is LEAF or storage is not None else replace(form, open=open_, close=close)


def from_form(form: Form, holds_tensors: Callable[[Any], bool]) -> Primitives:
    """The primitives that `form` implies."""
    is_record = form.kind == RECORD
    never_loses_children = bool(form.kind & RECORD)

    def shown(key: Hashable) -> Hashable:
        """The key that users see. All of a record's attributes go by their plain names."""
        return StateName(name_of(key)) if is_record and is_state(key) else key

    def children(obj: Any) -> Mapping[Any, Any]:
        parts = form.open(obj)[0]
        return {
            shown(k): part for k, part in parts.items() if not is_state(k) or holds_tensors(part)
        }

    def rebuild(obj: Any, children: Mapping[Any, Any]) -> Any:
        parts, frame = form.open(obj)
        keys = {shown(key): key for key in parts}
        new = {
            key: part
            for key, part in parts.items()
            if never_loses_children or key in children or is_state(key)
        }
        for key, child in children.items():
            new[keys.get(key, key)] = child
        if form.on_transfer is not None and (target := _visitor_of(obj).target) is not None:
            frame = form.on_transfer(frame, target)
        return form.close(new, frame)

    def map_(obj: Any, visit: Visitor) -> Any:
        parts, frame = form.open(obj)
        new = {}
        for key, part in parts.items():
            new[key] = visit(shown(key), part) if not is_state(key) or holds_tensors(part) else part
        if form.on_transfer is not None and visit.target is not None:
            frame = form.on_transfer(frame, visit.target)
        return form.close(new, frame)

    return Primitives(children, rebuild, map_)


def from_map(map_: Map, collection: Primitives | None = None) -> Primitives:
    """The primitives that `map_` implies.

    A map cannot add or drop items. If `map_` overrides the primitives of a mapping or a sequence,
    those are given as `collection`, and `rebuild` adds and drops items through them.
    """

    def children(obj: Any) -> Mapping[Any, Any]:
        found = {}

        def collect(key: Hashable, child: Any) -> Any:
            if key in found:
                raise repeated_key_error(obj, key)
            found[key] = child
            return child

        map_(obj, as_visitor(collect))
        return found

    def rebuild(obj: Any, children: Mapping[Any, Any]) -> Any:
        visited = set()

        def put(key: Hashable, child: Any) -> Any:
            visited.add(key)
            return children.get(key, child)

        new = map_(obj, as_visitor(put) if is_dynamo_compiling() else _Relay(put, _visitor_of(obj)))
        if collection is None or new is None or visited == children.keys():
            return new
        items = collection.children(new)
        if not visited <= items.keys():  # The map visits something other than the items.
            return new
        unvisited = {key: item for key, item in items.items() if key not in visited}
        return collection.rebuild(new, {**unvisited, **children})

    return Primitives(children, rebuild, map_)


def from_halves(children: GetChildren, rebuild: Rebuild) -> Primitives:
    """The primitives that `children` and `rebuild` imply."""

    def map_(obj: Any, visit: Visitor) -> Any:
        new = {}
        for key, child in children(obj).items():
            new[key] = visit(key, child)
        if is_dynamo_compiling():
            return rebuild(obj, new)
        token = _running_map.set((obj, visit))
        try:
            return rebuild(obj, new)
        finally:
            _running_map.reset(token)

    return Primitives(children, rebuild, map_)


def replace_half(
    cls: type, inherited: Primitives, children: GetChildren | None, rebuild: Rebuild | None
) -> Primitives:
    """`inherited`, with one of `children` and `rebuild` replaced.

    A new `children` may show fewer children than the inherited `rebuild` needs, so the hidden ones
    are added back. With nothing to inherit, the missing half raises when it is called.
    """
    if inherited is NO_PRIMITIVES:

        def complain(*_: object) -> Any:
            raise incomplete_handler_error(cls, "rebuild" if rebuild is None else "children")

        return from_halves(children or complain, rebuild or complain)
    if children is None:
        return from_halves(inherited.children, rebuild or inherited.rebuild)

    def rebuild_with_the_rest(obj: Any, new: Mapping[Any, Any]) -> Any:
        shown = children(obj)
        rest = {key: child for key, child in inherited.children(obj).items() if key not in shown}
        if new.keys() == shown.keys():  # With no key added or dropped, keep the old order.
            rest = dict(inherited.children(obj))
        return inherited.rebuild(obj, {**rest, **new})

    return from_halves(children, rebuild_with_the_rest)
