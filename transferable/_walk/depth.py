"""Stopping a walk that would not end.

Near the top of a batch, a depth is an int. Further down it is a `Descent`, which knows the
containers above it. A loop pays one comparison for both.
"""

from typing import TypeAlias

from attrs import define, field
from torch.compiler import is_dynamo_compiling

from transferable._messages.errors import MAX_DEPTH, DepthError, passed

SHALLOW = 6
# Containers that hold one another several times over can take exponential time to walk.
_REPEATS_COUNT_FROM, _MAX_REPEATS = 16, 100_000


@define
class _Tally:
    """The deep containers of one walk, by id, and how often one of them came again."""

    seen: dict[int, object] = field(factory=dict)
    repeats: int = 0


@define(eq=False)
class Descent:
    level: int
    # The ids of the containers above.
    above: frozenset[int]
    tally: _Tally

    def __ge__(self, other: int) -> bool:
        return True

    def __add__(self, other: int) -> "Descent":
        return self  # `deeper` has counted the level already.


Depth: TypeAlias = int | Descent


def deeper(container: object, depth: Depth) -> Depth:
    """What a loop calls on entering `container` at a depth of `SHALLOW` or more."""
    if isinstance(depth, int):
        if is_dynamo_compiling():  # It would compile again for every batch if it saw ids.
            _check_level(depth)
            return depth
        depth = Descent(depth, frozenset(), _Tally())
    if id(container) in depth.above:
        raise _cycle(container)
    _check_level(depth.level)
    if depth.level >= _REPEATS_COUNT_FROM:
        _count_repeat(container, depth.tally)
    return Descent(depth.level + 1, depth.above | {id(container)}, depth.tally)


def _cycle(container: object) -> DepthError:
    error = DepthError("the batch has a cycle.")
    passed(error, container, None, "")  # From this, `locate` finds where the cycle begins.
    return error


def _check_level(level: int) -> None:
    if level >= MAX_DEPTH:
        raise DepthError(
            f"the batch is nested more than {MAX_DEPTH} levels deep. Flatten it, or mark the deep "
            "field Keep.AS_IS."
        )


def _count_repeat(container: object, tally: _Tally) -> None:
    tally.repeats += id(container) in tally.seen
    tally.seen[id(container)] = container
    if tally.repeats > _MAX_REPEATS:
        raise DepthError(
            f"the batch repeats containers more than {_MAX_REPEATS:,} times over, at more than "
            f"{_REPEATS_COUNT_FROM} levels deep. A walk enters a container wherever it occurs: "
            "mark the field that shares them Keep.AS_IS."
        )
