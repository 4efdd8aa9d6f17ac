"""Copying the frames, series and arrays of pandas, together with the objects in their cells.

pandas' own deep copy shares those objects, such as a tensor in a column of dtype `object`.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from transferable._dispatch.search import PLAIN

# Given the objects in the cells of one column, returns their copies.
CopyObjects: TypeAlias = Callable[[list[Any]], list[Any]]


def pandas_classes() -> tuple[type, ...]:
    """The classes of pandas that hold data. Until pandas is imported there are none."""
    if (pandas := sys.modules.get("pandas")) is None:
        return ()
    return pandas.DataFrame, pandas.Series, pandas.api.extensions.ExtensionArray


def copy_pandas(obj: Any, copies: dict[int, Any], copy_objects: CopyObjects) -> object:
    """A copy of `obj`, made only once: `copies` holds each copy under its original's id."""
    if id(obj) in copies:
        return copies[id(obj)]
    new = copies[id(obj)] = obj.copy()
    if obj.ndim == 1:
        _copy_cells(getattr(new, "array", new), copy_objects)
        return new
    for at in [at for at, dtype in enumerate(obj.dtypes) if dtype == "object"]:
        column = obj.iloc[:, at].copy()
        if _copy_cells(column.array, copy_objects):
            new.isetitem(at, column)
    return new


def _copy_cells(column: Any, copy_objects: CopyObjects) -> bool:
    """Replace each object in a pandas array with its copy. Returns whether there were any."""
    if str(column.dtype) != "object":
        return False
    cells = column.to_numpy()
    if PLAIN.issuperset(map(type, cells)):
        return False
    for at, cell in enumerate(copy_objects(list(cells))):
        cells[at] = cell
    return True
