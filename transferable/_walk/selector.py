"""Walks whose leaves are chosen by the `on` and `exclude` arguments, as in `apply`.

A value is *selected* if it is an instance of `on` and not of `exclude`. Usually its class decides
that once and for all. Where it does not, as for a proxy, each instance is tested. `walk.py` defines
walks and steps.
"""

import weakref
from abc import ABCMeta
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import FunctionType, UnionType
from typing import Any, Self, TypeAlias, Union, get_args, get_origin

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._dispatch.cache import refresh
from transferable._dispatch.plan import Plan
from transferable._walk.walk import Step, Walk, call, leave

# `(on, exclude)`
Selection: TypeAlias = tuple[Any, Any]
TENSORS: Selection = (Tensor, ())

# The implementations of isinstance that look only at the object's class.
_DECIDE_BY_CLASS = (type.__instancecheck__, ABCMeta.__instancecheck__)


class Selecting(Walk[Selection]):
    """A walk over selected leaves. A subclass defines `enter`, and may change the leaves' steps."""

    @classmethod
    def selecting(cls, on: Any, exclude: Any) -> Self:
        """The walk for a public function's `on` and `exclude`, after forgetting any stale plans."""
        if is_dynamo_compiling():
            return cls.of((on, exclude))
        refresh()
        try:
            walk: Self = _checked_walk(cls, on, exclude)  # type: ignore[arg-type]
        except TypeError:  # Perhaps an unhashable argument, which the check explains better.
            _check_selection(on, exclude)
            raise
        return walk

    def at_leaf(self) -> Step:
        """The step for a selected value."""
        return call

    def at_other_leaf(self) -> Step:
        """The step for a leaf that is not selected."""
        return leave

    def enter(self, plan: Plan) -> Step:
        """The step for a container that is not selected."""
        raise NotImplementedError

    def takes(self, obj: object) -> bool:
        """Whether `obj` is selected. In an attribute that is no field, only a tensor can be."""
        on, exclude = self.setting
        if self.rules.in_state and not isinstance(obj, Tensor):
            return False
        return isinstance(obj, on) and not isinstance(obj, exclude)

    def test_for(self, plan: Plan) -> bool | Callable[[Any], bool]:
        """What `takes` says of every instance of a class, or `takes` itself if that can vary."""
        is_taken = None if is_dynamo_compiling() else self._takes_class(plan.cls)
        return self.takes if is_taken is None else is_taken

    def derive(self, plan: Plan) -> Step:
        test, at_leaf = self.test_for(plan), self.at_leaf()
        if test is True:
            return at_leaf
        otherwise = self.at_other_leaf() if plan.is_leaf else self.enter(plan)
        if isinstance(test, bool):
            return otherwise
        return lambda obj, *rest: (at_leaf if test(obj) else otherwise)(obj, *rest)

    def usual(self) -> type | None:
        classes = [each for each in _members(self.setting[0]) if isinstance(each, type)]
        return next((each for each in classes if self._takes_class(each)), None)

    def _takes_class(self, cls: type) -> bool | None:
        """What `takes` says of every instance of `cls`, or None if that can vary."""
        on, exclude = self.setting
        if _can_disguise(cls) or not all(map(_decides_by_class, _members((on, exclude)))):
            return None
        is_eligible = not self.rules.in_state or issubclass(cls, Tensor)
        return is_eligible and issubclass(cls, on) and not issubclass(cls, exclude)


@lru_cache(maxsize=64)
def _checked_walk(cls: Any, on: Any, exclude: Any) -> Any:
    _check_selection(on, exclude)
    return cls.of((on, exclude))


def _check_selection(on: Any, exclude: Any) -> None:
    for name, classes in (("on", on), ("exclude", exclude)):
        try:
            for member in _members(classes):
                isinstance(None, member)
        except TypeError as problem:
            raise TypeError(
                f"{name}= takes what isinstance takes, such as a class or a tuple of classes, "
                f"but got {classes!r}: {problem}"
            ) from None


def _members(classes: Any) -> Iterator[Any]:
    """The single classes in a second argument of isinstance, which may nest tuples and unions."""
    if isinstance(classes, tuple) or get_origin(classes) in (Union, UnionType):
        for member in classes if isinstance(classes, tuple) else get_args(classes):
            yield from _members(member)
    else:
        yield classes


def _decides_by_class(member: Any) -> bool:
    """Whether `isinstance(obj, member)` is always `issubclass(obj.__class__, member)`."""
    metaclass: Any = type(member)
    return (
        isinstance(member, type)
        and metaclass.__instancecheck__ in _DECIDE_BY_CLASS
        and metaclass.__subclasscheck__ in (type.__subclasscheck__, ABCMeta.__subclasscheck__)
    )


def _can_disguise(cls: type) -> bool:
    """Whether an instance's `__class__`, which isinstance believes, may not be `cls`: a proxy."""
    return (
        cls in weakref.ProxyTypes
        or isinstance(cls.__getattribute__, FunctionType)
        or any("__class__" in vars(base) for base in cls.__mro__[:-1])
    )
