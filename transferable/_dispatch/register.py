"""The public ways to register a type, and the checks of what they are given.

A *handler* is a function `(obj, visit)` or a `Handler`. Either becomes a dict of operations by
name, which goes into the registry.
"""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Protocol, TypeVar, overload

from transferable._dispatch import derive, registry
from transferable._dispatch.cache import plan_of
from transferable._dispatch.form import LEAF, Form, Handler, Visitor
from transferable._dispatch.inlining import inline_only_function
from transferable._dispatch.registry import OPERATIONS
from transferable._messages.errors import RegistrationError

T = TypeVar("T")
Named = TypeVar("Named", bound=type | str)

# How many arguments each operation takes, where that is not two.
_ARGUMENT_COUNTS = {"form": 1, "children": 1, "batch_size": 1, "uncollate": 1, "zip": 3, "put": 3}


class Registrar(Protocol[T]):
    """The decorator that `register_collection` returns, for type checkers."""

    @overload
    def __call__(self, handler: type[Handler[T]], /) -> type[Handler[T]]: ...
    @overload
    def __call__(self, handler: Callable[[T, Visitor], T], /) -> Callable[[T, Visitor], T]: ...


@overload
def register_collection(cls: type[T], *, replace: bool = False) -> Registrar[T]: ...
@overload
def register_collection(cls: str, *, replace: bool = False) -> Registrar[Any]: ...
@overload
def register_collection(
    *, when: Callable[[type], object], replace: bool = False
) -> Registrar[Any]: ...
def register_collection(
    cls: type | str | None = None,
    *,
    when: Callable[[type], object] | None = None,
    replace: bool = False,
) -> Registrar[Any]:
    """Teach every function to open a class, by decorating a function or a :class:`Handler`.

    The function ``(obj, visit)`` returns a new object like `obj`, with ``visit(key, child)`` in
    place of each value that may be or hold tensors.

    Args:
        cls: The class, or its dotted name. A name takes effect once its library is imported.
        when: Instead of `cls`, a predicate that picks a family of classes. It is asked once
            for each class.
        replace: Take over from a handler that someone else registered.

    Example:
        >>> import torch, transferable as tr
        >>> class Boxes:
        ...     def __init__(self, corners):
        ...         self.corners = corners
        >>> @tr.register_collection(Boxes)
        ... def visit_boxes(boxes, visit):
        ...     return Boxes(visit("corners", boxes.corners))
        >>> tr.transfer(Boxes(torch.rand(2, 4)), torch.half).corners.dtype
        torch.float16
    """
    if (cls is None) == (when is None):
        raise RegistrationError("register_collection takes either a class or when=predicate.")
    if when is not None and (isinstance(when, type) or not callable(when)):
        raise RegistrationError(f"when= takes a function from a class to a bool, not {when!r}.")
    subject = when or check_class(cls)

    def register(handler: Any) -> Any:
        operations = _operations_of(handler)
        halves = operations.keys() & {"children", "rebuild"}
        is_half = len(halves) == 1 and not operations.keys() & {"form", "map"}
        if is_half and isinstance(subject, type) and plan_of(subject).is_leaf:
            raise derive.incomplete_handler_error(subject, ({"children", "rebuild"} - halves).pop())
        owner = _owner(handler)
        is_shipped = owner.startswith("transferable.")
        if is_shipped:
            inline_only_function(when)
        registry.add(subject, operations, owner=owner, shipped=is_shipped, replace=replace)
        return handler

    return register


def register_leaf(cls: Named, *, replace: bool = False) -> Named:
    """Make every function leave the instances of `cls` as they are.

    They are never opened, and their ``.to`` is never called. Returns `cls`, so it also decorates.

    Example:
        >>> import torch, transferable as tr
        >>> from dataclasses import dataclass
        >>> @tr.register_leaf
        ... @dataclass
        ... class Vocabulary:
        ...     counts: torch.Tensor
        >>> batch = {"x": torch.rand(2), "words": Vocabulary(torch.rand(1000))}
        >>> tr.transfer(batch, torch.half)["words"] is batch["words"]
        True
    """
    registry.add(check_class(cls), {"form": lambda _: LEAF}, owner="register_leaf", replace=replace)
    return cls


def unregister(cls: type | str | Callable[[type], object]) -> None:
    """Undo the registrations for a class, a dotted name or a family's predicate.

    A shipped handler that was overridden applies again. With nothing to undo, it does nothing.

    Example:
        >>> import torch, transferable as tr
        >>> from dataclasses import dataclass
        >>> @tr.register_leaf
        ... @dataclass
        ... class Point:
        ...     x: torch.Tensor
        >>> tr.leaves(Point(torch.tensor(1)))
        []
        >>> tr.unregister(Point)
        >>> tr.leaves(Point(torch.tensor(1)))
        [tensor(1)]
    """
    registry.remove(cls if callable(cls) else check_class(cls))


def register_operation(name: str, cls: type | str, function: Any, *, replace: bool) -> None:
    """Override the one operation `name` for `cls`, as `ops.<name>.register` does."""
    _check_arguments(name, function)
    registry.add(cls, {name: function}, owner=_owner(function), single=name, replace=replace)


def check_class(cls: object) -> type | str:
    """Return `cls` if it is a class, or a dotted name that is or may become a class's."""
    if isinstance(cls, type):
        return cls
    if isinstance(cls, str) and "." in cls and all(word.isidentifier() for word in cls.split(".")):
        found = registry.find_class(cls)
        if found is None or isinstance(found, type):
            return cls
    raise RegistrationError(
        f"expected a class, or its dotted name such as 'package.module.Batch', but got {cls!r}."
    )


def _operations_of(handler: Any) -> dict[str, Any]:
    """The operations that a function, a Handler class or a Handler instance defines, by name."""
    if isinstance(handler, Form):
        raise RegistrationError(
            "a Form is not registered itself. Return it from a Handler's `form`."
        )
    if not isinstance(handler, type | Handler):
        _check_arguments("map", handler)
        return {"map": handler}

    cls = handler if isinstance(handler, type) else type(handler)
    _check_spelling(cls)
    if not any(hasattr(cls, name) for name in OPERATIONS):
        raise RegistrationError(
            f"{cls.__qualname__} defines no operation. A handler needs `form`, or `map`, or "
            "`children` and `rebuild`. To describe a class by its attributes, use "
            "register_attributes."
        )
    instance = handler() if handler is cls else handler
    operations = {name: getattr(instance, name) for name in OPERATIONS if hasattr(cls, name)}
    operations = _without_outdated_loops(cls, operations)
    if _distance(cls, "sample") > min(_distance(cls, name) for name in registry.BEHIND_SAMPLE):
        operations.pop("sample", None)  # It is inherited, and would bypass the nearer method.
    for name, operation in operations.items():
        _check_arguments(name, operation)
    return operations


def _without_outdated_loops(handler: type, operations: dict[str, Any]) -> dict[str, Any]:
    """Drop a `map` or `zip` that a handler inherits from above its `children` or `rebuild`.

    Such a loop would bypass the nearer method. A dropped `map` still gives the missing one of
    `children` and `rebuild`.
    """
    nearest_half = min(_distance(handler, "children"), _distance(handler, "rebuild"))
    outdated = [name for name in ("map", "zip") if _distance(handler, name) > nearest_half]
    kept = {name: operation for name, operation in operations.items() if name not in outdated}
    if "map" in outdated and operations.get("map") is not None:
        children, rebuild, _ = derive.from_map(operations["map"])
        return {"children": children, "rebuild": rebuild, **kept}
    return kept


def _distance(handler: type, name: str) -> int:
    """How far up its MRO a handler's class defines `name`."""
    bases = handler.__mro__
    return next((index for index, base in enumerate(bases) if name in vars(base)), len(bases))


@lru_cache(maxsize=16)  # One handler is often registered for many classes in a row.
def _check_spelling(handler: type) -> None:
    """Refuse a public method that is no operation, since a misspelt one would never be called."""
    for name in dir(handler):
        is_method = inspect.isroutine(getattr(handler, name, None))
        if is_method and not name.startswith("_") and name not in OPERATIONS:
            close = difflib.get_close_matches(name, OPERATIONS, n=1)
            hint = f"Did you mean `{close[0]}`?" if close else f"Choose from {OPERATIONS}."
            raise RegistrationError(
                f"{handler.__qualname__}.{name} is not an operation. {hint} The name of a helper "
                "method starts with an underscore."
            )


def _check_arguments(name: str, function: Any) -> None:
    """Refuse a function that cannot be called with the arguments of the operation `name`."""
    count = _ARGUMENT_COUNTS.get(name, 2)
    try:
        inspect.signature(function).bind(*range(count))
    except ValueError:  # A built-in can have no signature.
        return
    except TypeError as problem:
        model = "`form(self, cls)`" if name == "form" else f"transferable.ops.{name}"
        raise RegistrationError(
            f"`{name}` must be a function of {count} argument(s), as in {model}, "
            f"but {_owner(function)} is not: {problem}."
        ) from None


def _owner(definition: Any) -> str:
    """The qualified name of a handler.

    A second registration under the same name, as when a notebook's cell runs again, is no clash.
    """
    named = definition if hasattr(definition, "__qualname__") else type(definition)
    return f"{getattr(named, '__module__', None)}.{named.__qualname__}"
