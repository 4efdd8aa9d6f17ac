"""Calling an object's own `.to`, as its signature asks.

Only the stack knows whether that method is what called us, since a user who calls `obj.to` does not
pass through this library first.
"""

import inspect
import sys
from inspect import Parameter
from types import CodeType, FrameType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from transferable._dispatch.form import Target
from transferable._rules.keep import DEVICE, DTYPE


class Bodies:
    """The code of a method throughout a class's MRO, and of the functions that it decorates."""

    def __init__(self, cls: type, name: str) -> None:
        self._codes: dict[int, CodeType] = {}
        for base in cls.__mro__:
            method: Any = vars(base).get(name)
            while hasattr(method, "__code__"):
                self._codes[id(method.__code__)] = method.__code__
                method = getattr(method, "__wrapped__", None)

    def is_running_on(self, obj: object) -> bool:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if id(frame.f_code) in self._codes and _first_argument(frame) is obj:
                return True
            frame = frame.f_back
        return False


def _first_argument(frame: FrameType) -> object:
    code = frame.f_code
    if code.co_argcount:
        return frame.f_locals.get(code.co_varnames[0])
    if code.co_flags & inspect.CO_VARARGS:
        return next(iter(frame.f_locals.get(code.co_varnames[code.co_kwonlyargcount], ())), None)
    return None


_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD, Parameter.VAR_POSITIONAL)
# Traced code has no stack to look at, so it keeps count of the calls that it makes.
_TRACED_CALLS: list[object] = []


class OwnTo:
    """A class's own `.to`, and which parts of a target its signature takes."""

    def __init__(self, cls: type) -> None:
        parameters = _parameters(cls)
        by_role = {p.name: p for p in parameters if p.name in Target._fields}
        others = [p for p in parameters if p.name not in by_role]
        first = parameters[0] if parameters else None
        if first in others and first is not None and first.kind in _POSITIONAL:
            by_role.setdefault("device", first)
        if any(p.kind is Parameter.VAR_KEYWORD for p in others):
            # Modules follow torch's convention, in which `**kwargs` takes a dtype too.
            implied = Target._fields if issubclass(cls, nn.Module) else ("device", "non_blocking")
            for role in implied:
                by_role.setdefault(role, Parameter(role, Parameter.KEYWORD_ONLY, default=None))

        # The parts of a target that the method can be given, as Keep flags.
        self.takes = (DEVICE if "device" in by_role else 0) | (DTYPE if "dtype" in by_role else 0)
        self.is_inherited = "to" not in vars(cls)
        # (index in a Target, keyword or None if positional, whether it must be passed)
        self._arguments = tuple(
            (
                Target._fields.index(role),
                None if _is_positional(p, role, first) else p.name,
                p.kind is Parameter.POSITIONAL_ONLY
                or (p.default is p.empty and p.kind is not Parameter.VAR_POSITIONAL),
            )
            for role, p in by_role.items()
        )
        self._bodies = Bodies(cls, "to")

    def call(self, obj: Any, target: Target) -> Any:
        positional, keywords = [], {}
        for index, keyword, required in self._arguments:
            if required or target[index] is not None:
                if keyword is None:
                    positional.append(target[index])
                else:
                    keywords[keyword] = target[index]
        if is_dynamo_compiling():
            _TRACED_CALLS.append(obj)
        moved = obj.to(*positional, **keywords)
        if is_dynamo_compiling():
            _TRACED_CALLS.pop()
        return obj if moved is None else moved

    def is_running_on(self, obj: object) -> bool:
        if is_dynamo_compiling():
            return any(running is obj for running in _TRACED_CALLS)
        return self._bodies.is_running_on(obj)


def _is_positional(parameter: Parameter, role: str, first: Parameter | None) -> bool:
    leads = role == "device" and parameter is first and parameter.kind in _POSITIONAL
    return leads or parameter.kind is Parameter.POSITIONAL_ONLY


def _parameters(cls: Any) -> list[Parameter]:
    try:
        parameters = list(inspect.signature(cls.to).parameters.values())
    except (TypeError, ValueError):  # An extension method can have no signature.
        return [Parameter("device", Parameter.POSITIONAL_ONLY)]
    is_bound = isinstance(inspect.getattr_static(cls, "to"), staticmethod | classmethod)
    if is_bound or not parameters or parameters[0].kind is Parameter.VAR_POSITIONAL:
        return parameters
    return parameters[1:]
