"""Telling whether an object's own method is what called us.

Only the stack knows, since a user who calls `obj.to` does not pass through this library first.
"""

import inspect
import sys
from types import CodeType, FrameType
from typing import Any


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
