"""Calling a type's own batching operation, and checking what it returns.

An override may call the derived implementation. That must then do what the enclosing call would
have done, so the enclosing call is left here for it to find.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._core.cache import plan_of
from transferable._core.derive import check_rebuilt
from transferable._core.errors import RebuildError, StructureError
from transferable._core.formatting import instance_of
from transferable._core.registry import BATCHING
from transferable._core.rules import NO_RULES, Rules
from transferable._engine.walk import Walk


class OwnCall:
    """One call of an operation on `obj`, made by `walk` during `run`."""

    def __init__(self, obj: object, walk: Walk[Any] | None, run: Any = None) -> None:
        self.obj = obj
        self.walk = walk
        self.run = run
        self.was_derived = False

    def __call__(self, operation: Callable[..., Any], *arguments: object) -> Any:
        if is_dynamo_compiling():
            result = operation(self.obj, *arguments)
        else:
            token = _current.set(self)
            try:
                result = operation(self.obj, *arguments)
            finally:
                _current.reset(token)
        if self.walk and self.walk.rules.dim and not self.was_derived:
            raise StructureError(
                f"Axis({self.walk.rules.dim}) covers this {type(self.obj).__qualname__}, whose own "
                "operations know where its samples lie. Give its field Axis(0)."
            )
        return result

    @property
    def rules(self) -> Rules:
        if self.walk is None:
            return NO_RULES
        # A tensor has no inside, so what was said of it holds.
        return (
            self.walk.rules if isinstance(self.obj, Tensor) else self.walk.rules.without_arguments()
        )


_current: ContextVar[OwnCall | None] = ContextVar("transferable", default=None)


def enclosing(obj: object, walk: type[Walk[Any]]) -> OwnCall:
    """For a derived implementation: the call by such a walk that led to it, or else a blank."""
    call = None if is_dynamo_compiling() else _current.get()
    if call is None or not isinstance(call.walk, walk):
        return OwnCall(obj, None)
    # The operation of a tensor subclass goes on with the same data as a plain tensor.
    if call.obj is not obj and not (isinstance(call.obj, Tensor) and type(obj) is Tensor):
        return OwnCall(obj, None)
    call.was_derived = True
    return call


def checked_batch(name: str, obj: object, new: Any) -> Any:
    """`new` must be of `obj`'s class, or of a related one."""
    if isinstance(obj, Tensor) and isinstance(new, Tensor):
        return new
    check_rebuilt(obj, new)
    if are_related(obj, new):
        return new
    raise RebuildError(
        f"the `{name}` of {type(obj).__qualname__} returned {instance_of(type(new))}. Return an "
        "object of the class that it was given."
    )


def checked_parts(name: str, obj: object, parts: object, count: int) -> list[Any]:
    found = list(parts) if hasattr(parts, "__iter__") else None
    if found is None or len(found) != count:
        raise StructureError(
            f"the `{name}` of {type(obj).__qualname__} must return one part for each of the "
            f"{count} {'sizes' if name == 'split' else 'samples'}, but returned "
            f"{repr(parts) if found is None else len(found)}."
        )
    return found


def checked_size(obj: object, size: Any) -> int:
    if not hasattr(size, "__index__") or size < 0:
        raise StructureError(
            f"the `batch_size` of {type(obj).__qualname__} must return a number of samples, but "
            f"returned {size!r}."
        )
    return int(size)


def are_related(obj: object, other: object) -> bool:
    """Whether `other` is of `obj`'s class, or of one that shares a batching operation with it."""

    def functions(each: object) -> set[int]:
        own = plan_of(type(each)).operations
        return {id(getattr(own[name], "__func__", own[name])) for name in own.keys() & BATCHING}

    return isinstance(other, type(obj)) or bool(functions(obj) & functions(other))
