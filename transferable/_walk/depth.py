"""Stopping a walk that would not end: at a cycle, at great depth, or at exponential sharing.

Each loop passes `depth + 1` to its children, and calls `deeper` if `depth >= SHALLOW`. Near the top
of a batch the depth is an int, so an ordinary batch pays one comparison for each container. From
`SHALLOW` on it is a `Descent`, which knows the containers above it.
"""

from typing import TypeAlias

from attrs import define, field
from torch.compiler import is_dynamo_compiling

from transferable._messages.errors import MAX_DEPTH, DepthError, passed

SHALLOW = 6
# A walk enters a container wherever it occurs, so containers that hold one another several times
# over can take exponential time. From this level on, a walk gives up after this many repeats.
_REPEATS_COUNT_FROM, _MAX_REPEATS = 16, 100_000


@define
class _Tally:
    """The deep containers of one walk, by id, and how often one of them came again."""

    seen: dict[int, object] = field(factory=dict)
    repeats: int = 0


@define(eq=False)
class Descent:
    """A depth of `SHALLOW` or more. It allows the `>=` and `+` that loops apply to an int."""

    level: int
    # The ids of the containers above.
    above: frozenset[int]
    tally: _Tally

    def __ge__(self, other: int) -> bool:
        return True  # Loops compare only with `SHALLOW`.

    def __add__(self, other: int) -> "Descent":
        return self  # `deeper` has counted the level already.


Depth: TypeAlias = int | Descent


def deeper(container: object, depth: Depth) -> Depth:
    """The depth inside `container`, which a loop is entering. Raises if the walk must stop."""
    if isinstance(depth, int):
        if is_dynamo_compiling():  # Code that read ids would be compiled again for every batch.
            _check_level(depth)
            return depth
        depth = Descent(depth, frozenset(), _Tally())
    if id(container) in depth.above:
        raise _cycle_error(container)
    _check_level(depth.level)
    if depth.level >= _REPEATS_COUNT_FROM:
        _count_repeat(container, depth.tally)
    return Descent(depth.level + 1, depth.above | {id(container)}, depth.tally)


def _cycle_error(container: object) -> DepthError:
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
