"""The generic functions in `transferable.ops`."""

from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar, overload

from transferable._core.cache import plan_of
from transferable._core.plan import Plan
from transferable._core.register import check_class, register_operation
from transferable._engine.entry import entry_point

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
        return self._pick(plan_of(cls))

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
