"""Types that are leaves, although some of them look like containers."""

from collections import UserString
from enum import Enum

from transferable._core.register import Leaf, register_collection

for _cls in (
    *(type(None), int, float, complex, type, Enum),
    *(str, bytes, bytearray, memoryview, UserString, range, set, frozenset),
):
    register_collection(_cls)(Leaf)
for _name in ("array.array", "numpy.ndarray", "numpy.generic"):
    register_collection(_name)(Leaf)


@register_collection(when=lambda cls: issubclass(cls, tuple) and hasattr(cls, "n_sequence_fields"))
class StructSequence(Leaf):
    """The records of Python's C modules, such as `time.struct_time`, have hidden fields."""
