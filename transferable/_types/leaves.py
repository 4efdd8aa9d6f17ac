"""Types that are leaves, although some of them look like containers."""

from collections import UserString
from enum import Enum
from typing import Any

from torch import Size, Tensor

from transferable._dispatch.form import LEAF, Form
from transferable._dispatch.handler import Handler
from transferable._dispatch.register import register_collection


# The records of Python's C modules, such as `time.struct_time`, have hidden fields.
@register_collection(when=lambda cls: issubclass(cls, tuple) and hasattr(cls, "n_sequence_fields"))
class Leaves(Handler[Any]):
    def form(self, cls: type) -> Form:
        return LEAF


for _cls in (
    *(Tensor, Size, type(None), int, float, complex, type, Enum),
    *(str, bytes, bytearray, memoryview, UserString, range, set, frozenset),
):
    register_collection(_cls)(Leaves)
for _name in ("array.array", "numpy.ndarray", "numpy.generic"):
    register_collection(_name)(Leaves)
