"""Memory that `put` must not write to, such as that of a buffer whose files are read-only.

torch has no read-only tensors. So this goes by address, which serves views and arrays too.
"""

import weakref
from bisect import bisect_right
from collections.abc import Callable

from transferable._rows.writing.overlap import Extent

# What `put` says when it refuses, for each read-only extent. No two of them overlap.
READ_ONLY: dict[Extent, str] = {}


def mark_read_only(owner: object, extent: Extent, complaint: str) -> None:
    """Make `put` refuse to write within `extent`, for as long as `owner` holds that memory."""
    READ_ONLY[extent] = complaint
    weakref.finalize(owner, READ_ONLY.pop, extent, None)


def complaint_finder() -> Callable[[int], str | None]:
    """A function that gives the complaint for a read-only address, and None for any other."""
    complaints = READ_ONLY.copy()  # An owner may be collected at any moment.
    extents = sorted(complaints)
    starts = [start for start, _ in extents]

    def find(address: int) -> str | None:
        at = bisect_right(starts, address) - 1
        return complaints[extents[at]] if at >= 0 and address < extents[at][1] else None

    return find
