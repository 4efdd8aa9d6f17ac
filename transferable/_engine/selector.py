"""Which objects a walk treats as its leaves: the `on` and `exclude` arguments."""

import weakref
from abc import ABCMeta
from collections.abc import Hashable, Iterator
from types import FunctionType, UnionType
from typing import Any, Self, Union, get_args, get_origin

from torch import Tensor

from transferable._core.keep import AS_IS
from transferable._core.paths import name_of
from transferable._core.plan import Plan

_DECIDE_BY_CLASS = (type.__instancecheck__, ABCMeta.__instancecheck__)


class Selector:
    def __init__(self, on: Any, exclude: Any, *, tensors_only: bool = False) -> None:
        self.on = on
        self.exclude = exclude
        self.tensors_only = tensors_only

    def check(self) -> Self:
        for name, classes in (("on", self.on), ("exclude", self.exclude)):
            try:
                for member in _members(classes):
                    isinstance(None, member)
            except TypeError as problem:
                raise TypeError(
                    f"{name}= takes what isinstance takes, such as a class or a tuple of classes, "
                    f"but got {classes!r}: {problem}"
                ) from None
        return self

    def takes(self, obj: object) -> bool:
        if self.tensors_only and not isinstance(obj, Tensor):
            return False
        return isinstance(obj, self.on) and not isinstance(obj, self.exclude)

    def takes_class(self, cls: type) -> bool | None:
        """The answer of `takes` for every instance of `cls`, or None if it depends on which."""
        members = [*_members(self.on), *_members(self.exclude)]
        if _can_disguise(cls) or not all(_decides_by_class(member) for member in members):
            return None
        return issubclass(cls, self.on) and not issubclass(cls, self.exclude)

    def usual_class(self) -> type | None:
        """The class that most leaves are likely to have."""
        return next(
            (m for m in _members(self.on) if isinstance(m, type) and self.takes_class(m)), None
        )

    def below(self, plan: Plan, key: Hashable) -> "Selector | None":
        """The selector for a child, or None if the child must be left as it is."""
        if plan.rules and plan.rules.get(name_of(key), 0) & AS_IS:
            return None
        if not self.tensors_only and self.narrows(plan, key):
            return type(self)(self.on, self.exclude, tensors_only=True)
        return self

    def narrows(self, plan: Plan, key: Hashable) -> bool:
        return plan.is_state(key)

    def treats_fields_alike(self, plan: Plan) -> bool:
        """Whether `below` is the same for all declared fields, as the fast loops assume."""
        return not any(flags & AS_IS for flags in plan.rules.values())


TENSORS = Selector(Tensor, ())


def selector_for(on: Any, exclude: Any) -> Selector:
    return TENSORS if on is Tensor and exclude == () else Selector(on, exclude).check()


def _members(classes: Any) -> Iterator[Any]:
    if isinstance(classes, tuple) or get_origin(classes) in (Union, UnionType):
        for member in classes if isinstance(classes, tuple) else get_args(classes):
            yield from _members(member)
    else:
        yield classes


def _decides_by_class(member: Any) -> bool:
    metaclass: Any = type(member)
    return (
        isinstance(member, type)
        and metaclass.__instancecheck__ in _DECIDE_BY_CLASS
        and metaclass.__subclasscheck__ in (type.__subclasscheck__, ABCMeta.__subclasscheck__)
    )


def _can_disguise(cls: type) -> bool:
    """isinstance believes `obj.__class__`, which proxies override."""
    return (
        cls in weakref.ProxyTypes
        or isinstance(cls.__getattribute__, FunctionType)
        or any("__class__" in vars(base) for base in cls.__mro__[:-1])
    )
