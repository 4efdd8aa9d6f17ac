"""For types whose tensors are not simply one row per sample."""

from collections.abc import Sequence
from typing import Any

from transferable._core.errors import StructureError


class Indivisible:
    """Mixed into a handler, it refuses the batching operations."""

    def split(self, obj: Any, _: Any, /) -> Any:
        raise StructureError(
            f"a {type(obj).__qualname__} cannot be split or joined by sample. Mark its field "
            "Keep.WHOLE or Keep.LIST, or batch the tensors that it is made from."
        )

    collate = concat = split


def refuse_empty_parts(obj: object, sizes: Sequence[int]) -> None:
    if 0 in sizes:
        raise StructureError(
            f"a {type(obj).__qualname__} cannot be empty. Split into sizes of at least 1."
        )
