"""The nodes of NumPy's arrays and scalars. Their elements lie among the file's tensors."""

import re
from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor

from transferable._arrays import is_numpy
from transferable._messages.errors import StructureError
from transferable._messages.formatting import instance_of
from transferable._rows.columns.arrays import ARRAYS
from transferable._storage.files.nodes import Node, expect

# Gives the value of a node that lies within an array's own.
Read: TypeAlias = Callable[[Node], Any]

# Dtypes, as `dtype.str` spells them. A tensor can hold those of `_OF_TENSORS`. Those of `_OF_BYTES`
# are stored as their bytes: the other byte order, text of a fixed width, dates and durations.
_OF_TENSORS = re.compile(r"\|[biu]1|<([iuf][248]|c8|c16)")
_OF_BYTES = re.compile(r">([iuf][248]|c8|c16)|[<>|][SU]\d{1,9}|[<>][mM]8(\[\d{0,9}[a-zA-Z]+\])?")
# The classes of the scalars that `item()` gives without loss, by their names in NumPy.
_SCALARS = (
    *("bool_", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128", "str_", "bytes_"),
)


def write_numpy(value: Any, write: Callable[[object], Node]) -> Node:
    """The node of an array or a scalar. `write` gives the node of a value that stands in for it."""
    import numpy as np

    if is_numpy(type(value), "generic"):
        for name in _SCALARS:
            if value.dtype.char == np.dtype(getattr(np, name)).char:
                return {"numpy_scalar": {"type": name, "value": write(value.item())}}
        return {"numpy_element": _write_array(np.asarray(value), write)}
    if type(value) not in (np.ndarray, np.memmap):
        raise StructureError(
            f"a file holds plain arrays, and this is {instance_of(type(value))}. Save "
            "numpy.asarray of it, and what else it knows, such as a mask, in fields of their own."
        )
    return _write_array(value, write)


def _write_array(array: Any, write: Callable[[object], Node]) -> Node:
    import numpy as np

    if array.dtype == object:
        return {"object_array": {"shape": list(array.shape), "items": write(list(array.flat))}}
    if _OF_TENSORS.fullmatch(array.dtype.str):
        # NumPy has two names for some dtypes, and torch knows only the one that this view has.
        return {"array": write(ARRAYS.as_tensor(array.view(array.dtype.str)))}
    if _OF_BYTES.fullmatch(array.dtype.str):
        data = write(ARRAYS.as_tensor(array.flatten().view(np.uint8)))
        return {"byte_array": {"dtype": array.dtype.str, "shape": list(array.shape), "data": data}}
    raise StructureError(
        f"a file cannot hold an array of {array.dtype}. Cast it to a more common dtype, or save "
        "its .tolist()."
    )


def _read_array(content: Node, read: Read) -> Any:
    return expect(Tensor, read(content)).numpy()


def _read_byte_array(content: Any, read: Read) -> Any:
    if not _OF_BYTES.fullmatch(content["dtype"]):
        raise ValueError("an array has an unknown dtype")
    data = _read_array(content["data"], read)
    return data.view(content["dtype"]).reshape(expect(list, content["shape"]))


def _read_object_array(content: Any, read: Read) -> Any:
    import numpy as np

    items = read(expect(list, content["items"]))
    return np.fromiter(items, object, len(items)).reshape(expect(list, content["shape"]))


def _read_scalar(content: Any, read: Read) -> Any:
    import numpy as np

    if content["type"] not in _SCALARS:
        raise ValueError("a scalar has an unknown type")
    cls, value = getattr(np, content["type"]), read(content["value"])
    with np.errstate(over="raise"):
        return cls(expect(type(cls().item()), value))


def _read_element(content: Node, read: Read) -> Any:
    import numpy as np

    return expect(np.ndarray, read(content))[()]


READERS: dict[str, Callable[..., Any]] = {
    "array": _read_array,
    "byte_array": _read_byte_array,
    "object_array": _read_object_array,
    "numpy_scalar": _read_scalar,
    "numpy_element": _read_element,
}
