"""The generic functions in `transferable.ops`."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Generic, ParamSpec, TypeVar, overload

from transferable._dispatch.cache import holds_tensors, plan_of
from transferable._dispatch.plan import Plan
from transferable._dispatch.precedence import sources_as_for
from transferable._dispatch.register import check_class, register_operation
from transferable._dispatch.registry import BATCHING, now
from transferable._walk.entry import entry_point

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


class Operation(Generic[P, R]):
    """A generic function that dispatches on the class of its first argument."""

    def __init__(
        self, function: Callable[P, R], pick: Callable[[Plan], Callable[..., Any]]
    ) -> None:
        self._function = entry_point(function)
        self._pick = pick
        self.__name__ = function.__name__
        self.__doc__ = function.__doc__
        self.__wrapped__ = function

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<operation transferable.ops.{self.__name__}>"

    @entry_point
    def dispatch(self, cls: type) -> Callable[..., R]:
        """The implementation for `cls`. One taken before an override can be called from it."""
        serial, own = now(), self._pick(plan_of(cls))
        is_registered = any(
            each.operations.get(self.__name__) is own for each in plan_of(cls).sources
        )
        if is_registered or self.__name__ in BATCHING:
            return own

        # An override serves the subclasses too, and what is derived differs from class to class.
        @lru_cache(maxsize=64)
        def for_subclass(subclass: type) -> Callable[..., R]:
            return self._pick(Plan(subclass, sources_as_for(subclass, cls, serial), holds_tensors))

        def implementation(obj: object, *arguments: object) -> R:
            found: Any = type(obj)
            is_subclass = found is not cls and issubclass(found, cls)
            return (for_subclass(found) if is_subclass else own)(obj, *arguments)

        return implementation

    def _call(self, obj: object, *arguments: object) -> R:
        result: R = self._pick(plan_of(type(obj)))(obj, *arguments)
        return result

    @overload
    def register(self, cls: type | str, *, replace: bool = False) -> Callable[[F], F]: ...
    @overload
    def register(self, cls: type | str, function: F, *, replace: bool = False) -> F: ...
    def register(self, cls: type | str, function: Any = None, *, replace: bool = False) -> Any:
        """Override this operation for a class or a dotted name, and keep the others."""
        subject = check_class(cls)

        def decorate(function: F) -> F:
            register_operation(self.__name__, subject, function, replace=replace)
            return function

        return decorate if function is None else decorate(function)


def operation(pick: Callable[[Plan], Any]) -> Callable[[Callable[P, R]], Operation[P, R]]:
    return lambda function: Operation(function, pick)
