"""NumPy's arrays and numbers. NumPy is loaded by the time that one of them is met."""

from copy import deepcopy
from typing import Any

from transferable._dispatch.leaf_kind import LeafKind, register_kind


class ArrayKind(LeafKind):
    def holds_objects(self, value: Any) -> bool:
        return bool(value.dtype.hasobject)

    def copy(self, value: Any) -> Any:
        # An array of objects is how NumPy holds ragged arrays, which its `copy` would share.
        return deepcopy(value)


class _NumpyNumberKind(LeafKind):
    has_shape = False


register_kind("numpy.ndarray", ArrayKind())
register_kind("numpy.bool_", _NumpyNumberKind())
