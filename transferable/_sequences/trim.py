"""`trim`."""

from typing import Any, TypeVar

from transferable._rows.data import kind_of
from transferable._sequences.fields import Keys, change_fields, used_places
from transferable._walk.walk import entry_point

T = TypeVar("T")


@entry_point
def trim(batch: T, mask: Any, fields: Keys | None = None) -> T:
    """Drop the leading and trailing columns that no row uses. The results are contiguous.

    Args:
        batch: Any nesting of supported types. It is not changed.
        mask: A ``[B, S]`` tensor or array, in which nonzero means used.
        fields: The ``[B, S, ...]`` fields to cut, by keys as in ``keep=``. By default they are
            those with a :class:`Pad` annotation. Other fields stay as they are.
    """
    used = used_places(mask)
    columns = used.any(0).cpu().nonzero()
    span = slice(int(columns[0]), int(columns[-1]) + 1) if len(columns) else slice(0)

    def cut(value: Any) -> Any:
        return kind_of(value).compact(value[:, span])

    return change_fields(cut, batch, fields, used)
