"""What one call of a row function carries, and how it reports a doubt."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

from transferable._core.errors import TransferableError, warn_of_ambiguity
from transferable._core.trail import locate

R = TypeVar("R")

_MAX_WARNINGS = 3


class Doubts:
    """A walk builds a path only for an error, so a doubt is raised, and the walk starts again."""

    __slots__ = ("to_pass",)

    def __init__(self, to_pass: float) -> None:
        self.to_pass = to_pass

    def meet(self, message: str) -> None:
        if is_dynamo_compiling():
            return
        if not self.to_pass:
            raise Doubt(message)
        self.to_pass -= 1


class Doubt(TransferableError):
    pass


QUIET, _AT_ONCE = Doubts(float("inf")), Doubts(0)


def warning_of_doubts(attempt: Callable[[Doubts], R]) -> R:
    """`attempt` must change nothing, since it runs again after each warning."""
    for passed in range(_MAX_WARNINGS):
        try:
            return attempt(Doubts(passed) if passed else _AT_ONCE)
        except Doubt as doubt:
            locate(doubt)
            message = str(doubt)
        warn_of_ambiguity(message)
    return attempt(QUIET)


class Run:
    doubts = QUIET
    # The arguments of the step for the nearest container that has a field with counts.
    parent: tuple[Any, ...] = ()


class Tripwire(list[Any]):
    """For a second walk. It raises `error` where the first walk appended its item `index`."""

    def __init__(self, index: int, error: Exception) -> None:
        self.limit = index
        self.errors = [error]

    def append(self, item: object) -> None:
        if len(self) == self.limit:
            raise self.errors.pop()  # To hold on to it would be a reference cycle.
        super().append(item)
