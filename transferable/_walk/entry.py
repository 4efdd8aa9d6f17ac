"""What each public function does around its walk."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from torch.compiler import is_dynamo_compiling

from transferable._dispatch.cache import refresh
from transferable._messages.trail import locate

P = ParamSpec("P")
R = TypeVar("R")


def entry_point(function: Callable[P, R]) -> Callable[P, R]:
    """Start from fresh plans, and give any error its path.

    `apply`, `transfer` and the drop-in functions do the same inline, to save a call.
    """

    @wraps(function)
    def walk(*args: P.args, **kwargs: P.kwargs) -> R:
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        refresh()
        try:
            return function(*args, **kwargs)
        except Exception as error:
            locate(error)
            raise

    return walk
