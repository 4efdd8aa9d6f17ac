"""What a type's own batching operations must obey."""

from collections.abc import Callable
from typing import Any

from transferable._core.cache import plan_of
from transferable._core.errors import StructureError
from transferable._core.registry import BATCHING
from transferable._ops.equality import same_value
from transferable._ops.leaves import leaves
from transferable._ops.rows.collate import collate
from transferable._ops.rows.operations import batch_size, concat, split, uncollate


def broken_batching(sample: object, other: object) -> str | None:
    """How they are wrong, if they are. `other` is like `sample`, with other values."""
    own = plan_of(type(sample)).operations

    def works(name: str, *arguments: object) -> bool:
        """A type may refuse an operation of its own. A derived one must fit with the rest."""
        return name not in own or _unless_refused(own[name], sample, *arguments) is not _REFUSED

    size = None
    has_size = "batch_size" not in own or _unless_refused(own["batch_size"], sample) not in _NO_SIZE
    if own.keys() & set(BATCHING) - {"collate"} and has_size:
        size = batch_size(sample)
    if "collate" in own and works("collate", [other, other]):
        found = _unless_refused(batch_size, collate([sample, other, other]))
        if found not in (_REFUSED, 3, 3 * (size or 1)):
            return f"three samples were collated into a batch of {found}"
    if not size:
        return None

    sizes = [size - size // 2, size // 2] if size > 1 else [1]
    can_split = works("split", sizes)
    if can_split and (found := list(map(batch_size, split(sample, sizes)))) != sizes:
        return f"a split into {sizes} gave batches of {found}"
    if "uncollate" in own and works("uncollate"):
        uncollate(sample)  # It checks their number.
    if not works("concat", [other]) or type(joined := concat([sample, other])) is not type(sample):
        return None
    if (found := batch_size(joined)) != 2 * size:
        return f"two batches of {size} were joined into one of {found}"
    # Each goes through `split`, which may spell out what was only broadcast.
    halves = [split(each, size)[0] for each in (sample, other)] if can_split else None
    if halves and not same_value(_floats(split(joined, size)), _floats(halves)):
        return "`split` does not undo `concat`"
    return None


_REFUSED = object()
_NO_SIZE = (_REFUSED, NotImplemented)


def _unless_refused(function: Callable[..., object], *arguments: object) -> object:
    try:
        return function(*arguments)
    except StructureError:
        return _REFUSED


def _floats(batches: list[Any]) -> list[Any]:
    """Integer tensors can be bookkeeping, which need not come back as it was."""
    return [[leaf for leaf in leaves(batch) if leaf.is_floating_point()] for batch in batches]
