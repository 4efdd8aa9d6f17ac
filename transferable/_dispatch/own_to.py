"""Calling an object's own `.to`, with the arguments that its signature takes.

Such a method may itself call `transfer(self, ...)`, which must then not call the method again. A
user who calls `obj.to` does not pass through this library first, so only the call stack shows that
the method is already running.
"""

import inspect
import sys
from inspect import Parameter
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_dynamo_compiling

from transferable._dispatch.form import Target
from transferable._rules.keep import DEVICE, DTYPE


class Bodies:
    """The code of every definition of one method in a class's MRO, inside decorators too."""

    def __init__(self, cls: type, name: str) -> None:
        self._codes: dict[int, CodeType] = {}
        for base in cls.__mro__:
            method: Any = vars(base).get(name)
            while hasattr(method, "__code__"):
                self._codes[id(method.__code__)] = method.__code__
                method = getattr(method, "__wrapped__", None)

    def is_running_on(self, obj: object) -> bool:
        """Whether the call stack has a call of the method with `obj` as its `self`."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if id(frame.f_code) in self._codes and _first_argument(frame) is obj:
                return True
            frame = frame.f_back
        return False


def _first_argument(frame: FrameType) -> object:
    """The `self` of a stack frame, which a decorator's wrapper may hold in `*args`."""
    code = frame.f_code
    if code.co_argcount:
        return frame.f_locals.get(code.co_varnames[0])
    if code.co_flags & inspect.CO_VARARGS:
        return next(iter(frame.f_locals.get(code.co_varnames[code.co_kwonlyargcount], ())), None)
    return None


_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD, Parameter.VAR_POSITIONAL)
# The objects whose `.to` is running in traced code, which has no call stack to look at.
_TRACED_CALLS: list[object] = []


class _Argument(NamedTuple):
    """How one field of a `Target` is passed to a `.to` method."""

    index_in_target: int
    # None if the field is passed by position.
    keyword: str | None
    # Whether the field is passed even when it is None.
    is_required: bool


class OwnTo:
    """A class's own `.to`, and which fields of a `Target` its signature takes."""

    def __init__(self, cls: type) -> None:
        parameters = _parameters(cls)
        by_field = _parameters_by_field(cls, parameters)
        # Whether the method can be given a device and a dtype, as the Keep flags of those names.
        self.takes = (DEVICE if "device" in by_field else 0) | (DTYPE if "dtype" in by_field else 0)
        self.is_inherited = "to" not in vars(cls)
        self._arguments = tuple(
            _argument_for(field, parameter, parameters) for field, parameter in by_field.items()
        )
        self._bodies = Bodies(cls, "to")

    def call(self, obj: Any, target: Target) -> Any:
        """The result of `obj.to`, or `obj` if the method works in place and returns None."""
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


def _parameters_by_field(cls: type, parameters: list[Parameter]) -> dict[str, Parameter]:
    """The parameter that receives each field of a `Target`, for the fields that have one.

    A parameter with a field's name receives that field. Failing that, a first positional parameter
    receives the device, as in `to(self, where)`, and `**kwargs` receives what torch implies.
    """
    by_field = {each.name: each for each in parameters if each.name in Target._fields}
    others = [each for each in parameters if each.name not in by_field]
    if others and _leads(others[0], parameters):
        by_field.setdefault("device", others[0])
    if any(each.kind is Parameter.VAR_KEYWORD for each in others):
        # Modules follow torch's convention, in which `**kwargs` takes a dtype too.
        implied = Target._fields if issubclass(cls, nn.Module) else ("device", "non_blocking")
        for field in implied:
            by_field.setdefault(field, Parameter(field, Parameter.KEYWORD_ONLY, default=None))
    return by_field


def _leads(parameter: Parameter, parameters: list[Parameter]) -> bool:
    """Whether `parameter` receives the first positional argument."""
    return parameter.kind in _POSITIONAL and parameter is parameters[0]


def _argument_for(field: str, parameter: Parameter, parameters: list[Parameter]) -> _Argument:
    has_no_keyword = parameter.kind is Parameter.POSITIONAL_ONLY
    is_positional = has_no_keyword or (field == "device" and _leads(parameter, parameters))
    has_default = (
        parameter.default is not Parameter.empty or parameter.kind is Parameter.VAR_POSITIONAL
    )
    return _Argument(
        Target._fields.index(field),
        keyword=None if is_positional else parameter.name,
        is_required=has_no_keyword or not has_default,
    )


def _parameters(cls: Any) -> list[Parameter]:
    """The parameters of `cls.to`, without `self`."""
    try:
        parameters = list(inspect.signature(cls.to).parameters.values())
    except (TypeError, ValueError):  # An extension method can have no signature.
        return [Parameter("device", Parameter.POSITIONAL_ONLY)]
    is_bound = isinstance(inspect.getattr_static(cls, "to"), staticmethod | classmethod)
    if is_bound or not parameters or parameters[0].kind is Parameter.VAR_POSITIONAL:
        return parameters
    return parameters[1:]
