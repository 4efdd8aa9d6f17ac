"""What each batching member of `transferable.ops` does for a type that does not override it."""

from collections.abc import Sequence
from typing import Any

from transferable._dispatch.cache import plan_of
from transferable._rows.collate import collate
from transferable._rows.columns.own import Own
from transferable._rows.columns.own_calls import Call, batching_without, enclosing
from transferable._rows.indexing.index import Cuts, Index, picks_for
from transferable._rows.places import Top
from transferable._rows.reader import Reader
from transferable._rows.table import unknown_size
from transferable._rows.writing.writes import Writes
from transferable._rules.rules import NO_RULES


def derived_batch_size(obj: object) -> Any:
    count = _column(obj, "batch_size").count
    if count is None and enclosing(obj) is None:
        raise unknown_size()
    return NotImplemented if count is None else count  # The rest of the batch may know.


def derived_take(obj: object, indices: Index) -> Any:
    column = _column(obj, "take")
    return column.take(picks_for(indices, _total(column)))


def derived_sample(obj: object, index: int) -> Any:
    column = _column(obj, "sample")
    return column.take(picks_for(index, _total(column)))


def derived_put(obj: object, indices: Index, other: object) -> None:
    column, writes = _column(obj, "put"), Writes(collate)
    writes.place = column
    column.put(picks := picks_for(indices, _total(column)), {None: other}, writes)
    writes.commit(picks)


def derived_split(obj: object, sizes: Sequence[int]) -> list[Any]:
    return list(_column(obj, "split").split(Cuts(list(sizes))))


def derived_uncollate(obj: object) -> list[Any]:
    column = _column(obj, "uncollate")
    return list(column.unbind(_total(column)))


def derived_concat(obj: object, others: Sequence[Any]) -> Any:
    column, twins = _column(obj, "concat"), {None: [obj, *others]}
    return column.join(twins, column.counts(twins))


def _column(obj: object, name: str) -> Own:
    """`obj` as a column that has its type's own operations, less the one that is being derived."""
    call = enclosing(obj) or Call(obj, plan_of(type(obj)).operations, NO_RULES, Top())
    reader, operations = Reader.of(None, call.rules), batching_without(name, call.operations)
    readers = reader.read, reader.read_inside
    return Own(obj, call.top, None, call.rules, operations, readers, call.top.depth)


def _total(column: Own) -> int:
    """The number of rows, which the enclosing call may know where the column does not."""
    call = enclosing(column.value)
    total = column.count if call is None or call.total is None else call.total
    if total is None:
        raise unknown_size()
    return total
