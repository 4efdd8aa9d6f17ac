"""When a structure is unrolled, and for how long that is kept."""

from attrs import define

from transferable._rows.places import Top
from transferable._rows.table import Read, Table
from transferable._rows.unrolled.outline import can_unroll
from transferable._rows.unrolled.reading import UnrolledRead, unrolled_read

# How many batches the reader reads before it unrolls the next. Unrolling costs about as much as
# 200 reads, so the wait doubles each time that the last try was of no use.
SHORTEST_WAIT, LONGEST_WAIT = 100, 2_000
MOST_STRUCTURES = 8


@define
class _Known:
    read: UnrolledRead
    # Whether it has read a batch since the last structure was unrolled.
    is_used: bool = False


class Structures:
    """The unrolled structures of the batches that have one outermost class, under one set of rules.

    It is kept among the reader's steps, so a registration drops it together with the plans.
    """

    def __init__(self, by_reader: Read) -> None:
        self._by_reader = by_reader
        # A tuple, since another thread may be going through it when it is replaced.
        self._known: tuple[_Known, ...] = ()
        self._misses, self._wait = 0, SHORTEST_WAIT

    def read(self, batch: object, top: Top) -> Table:
        for known in self._known:
            if (table := known.read(batch, top)) is not None:
                known.is_used = True
                return table
        table = self._by_reader(batch, top)
        self._misses += 1
        read = self._unroll(table) if self._misses >= self._wait else None
        # The new function reads this batch too, so with no wait, tests meet only unrolled tables.
        return (read and read(batch, top)) or table

    def _unroll(self, table: Table) -> UnrolledRead | None:
        """Drop the structures that are not in use, and add that of `table` if it can be."""
        used = [_Known(each.read) for each in self._known if each.is_used]
        read = unrolled_read(table) if len(used) < MOST_STRUCTURES and can_unroll(table) else None
        if read is None or len(used) < len(self._known):
            self._wait = min(2 * self._wait, LONGEST_WAIT)
        self._known = tuple(used) if read is None else (_Known(read), *used)
        self._misses = 0
        return read
