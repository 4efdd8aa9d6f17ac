"""For types whose tensors are not simply one row per sample."""

from typing import Any

from transferable._errors import StructureError


class Indivisible:
    """Mixed into a handler, it refuses the batching operations."""

    def split(self, obj: Any, _: Any, /) -> Any:
        raise StructureError(
            f"a {type(obj).__qualname__} cannot be split or joined by sample. Mark its field "
            "Keep.WHOLE or Keep.LIST, or batch the tensors that it is made from."
        )

    collate = concat = split
