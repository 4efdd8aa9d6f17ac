"""Extending an object that a framework made, by subclassing whatever class it has."""

from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


@cache
def subclass(mixin: type, base: type) -> type:
    """The class `(mixin, base)`, made once.

    It keeps the name of `base`, under which Lightning stores a plugin's state in checkpoints.
    """

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        # Pickle cannot find a class that was made at run time.
        return _blank, (mixin, base), self.__getstate__()

    namespace = {"__qualname__": base.__qualname__, "__reduce_ex__": reduce}
    return type(base)(base.__name__, (mixin, base), namespace)


def extended(obj: T, mixin: type) -> T:
    """An object with `mixin`'s methods that shares its state with `obj`."""
    if isinstance(obj, mixin):
        return obj
    new: T = _blank(mixin, type(obj))
    object.__setattr__(new, "__dict__", obj.__dict__)
    return new


def extend_in_place(obj: Any, mixin: type) -> Any:
    """Give `obj` itself the methods of `mixin`, for when others hold a reference to it already."""
    if not isinstance(obj, mixin):
        object.__setattr__(obj, "__class__", subclass(mixin, obj.__class__))
    return obj


def _blank(mixin: type, base: type) -> Any:
    """An instance of the subclass, with no state yet. Pickles name this function and the mixin."""
    return object.__new__(subclass(mixin, base))
