"""The public functions of a batch's rows. Each reads the batch into a table, and asks that."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, TypeVar, overload

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._messages.errors import StructureError
from transferable._rows.absent import allows_absence, with_absent_fields
from transferable._rows.advice.offers import offer_readings
from transferable._rows.collate import collate, listed
from transferable._rows.indexing.grid import picks_in
from transferable._rows.indexing.index import Index, Picks, cuts_for, even_cuts, picks_for
from transferable._rows.places import Top
from transferable._rows.reader import Reader
from transferable._rows.table import Table, join_batches
from transferable._rows.writing.writes import Writes
from transferable._rules.arguments import Padding, rules_for
from transferable._rules.keep import Axis, KeepRules
from transferable._rules.rules import Rules
from transferable._signatures import Key, PlainDict, Record
from transferable._walk.keys import check_keys
from transferable._walk.walk import entry_point

T = TypeVar("T")

_PLAIN = Reader.of(None)


def table_of(batch: object, keep: KeepRules | None) -> Table:
    """The batch as a table whose columns agree in their rows."""
    reader = reader_for([batch], keep)
    try:
        table = reader.read(batch, Top())
        table.count()
    except StructureError as error:
        offer_readings(error, [batch], keep)
        raise
    return table


@entry_point
def size_without_offers(batch: object) -> int:
    """`batch_size` for a caller that expects refusals, and has no `keep=` to offer its user."""
    return reader_for([batch], None).read(batch, Top()).size()


def reader_for(
    batches: Sequence[Any], keep: KeepRules | None, pad: Padding | None = None
) -> Reader:
    """The reader under those rules, whose keys must name fields of the batches."""
    if pad is None and not is_dynamo_compiling():
        if keep is None:
            return _PLAIN
        if type(keep) is Axis:
            return _reader_along(keep.dim, keep.counts)
    return Reader.of(None, check_keys(batches[0], rules_for(keep, pad), batches))


@lru_cache(maxsize=16)
def _reader_along(dim: int, counts: str | None) -> Reader:
    """The reader for a bare Axis, as in each reset of a recurrent state. It has no key to check."""
    return Reader.of(None, rules_for(Axis(dim, counts=counts)))


def _picks(index: Index, table: Table) -> Picks:
    is_flat = type(index) in (int, slice) or (type(index) is Tensor and index.ndim == 1)
    return picks_for(index, table.size()) if is_flat else picks_in(index, table.shape)


@entry_point
def batch_size(batch: Any, *, keep: KeepRules | None = None) -> int:
    """Return the number of samples in a batch.

    That is the number of rows in each tensor and array, and of items in each list of samples. A
    type that counts its own samples, such as a batch of graphs, is asked.

    Args:
        batch: Any nesting of supported types.
        keep: Rules for single fields. See :class:`transferable.Keep`.

    Raises:
        StructureError: Two parts disagree, nothing has rows, or a value can be read in two ways.

    Example:
        >>> import torch, transferable as tr
        >>> tr.batch_size({"image": torch.rand(2, 3, 8, 8), "name": ["a", "b"], "epoch": 7})
        2
    """
    return table_of(batch, keep).size()


@entry_point
def take(batch: T, index: Index, *, keep: KeepRules | None = None) -> T:
    """Select samples from every field of a batch, to shuffle, sort, filter or repeat them.

    Args:
        batch: Any nesting of supported types. It is not changed.
        index: A list, array or tensor of ints, or a boolean mask, gives tensors with memory of
            their own. A slice gives views. An int gives one sample, as :func:`uncollate` would. A
            tuple of those indexes several batch dimensions, as in torch.
        keep: Rules for single fields. See :class:`transferable.Keep`.

    Raises:
        IndexError: An index is out of range, or a mask has another length. CUDA checks an index
            that lies on it by itself.

    Example:
        >>> import torch, transferable as tr
        >>> batch = {"x": torch.tensor([10, 20, 30]), "name": ["a", "b", "c"]}
        >>> tr.take(batch, [2, 0])
        {'x': tensor([30, 10]), 'name': ['c', 'a']}
        >>> tr.take(batch, batch["x"] > 10)
        {'x': tensor([20, 30]), 'name': ['b', 'c']}
        >>> tr.take(batch, 0)
        {'x': tensor(10), 'name': 'a'}
    """
    table = table_of(batch, keep)
    taken: T = table.take(_picks(index, table))
    return taken


@entry_point
def put(buffer: Any, index: Index, batch: Any, *, keep: KeepRules | None = None) -> None:
    """Write the samples of `batch` into the rows of `buffer` that `index` picks, in place.

    Values go to the buffer's devices, floats round to its dtypes, and lists get copies. Nothing is
    broadcast. A batch that does not fit is refused before the first write.

    Args:
        buffer: The batch to write into.
        index: As for :func:`take`. With an int, `batch` is one sample. If it repeats a row, the
            last sample wins.
        batch: As many samples as `index` picks, of the same structure as `buffer`.
        keep: Rules for single fields. See :class:`transferable.Keep`.

    Example:
        >>> import torch, transferable as tr
        >>> buffer = {"x": torch.zeros(3), "name": ["", "", ""]}
        >>> tr.put(buffer, [0, 2], {"x": torch.tensor([1.0, 2.0]), "name": ["a", "b"]})
        >>> buffer
        {'x': tensor([1., 0., 2.]), 'name': ['a', '', 'b']}
    """
    table, writes = table_of(buffer, keep), Writes(collate)
    picks = _picks(index, table)
    table.put(picks, batch, writes)
    writes.commit(picks)


@entry_point
def split(
    batch: T,
    sizes: int | Sequence[int] | Tensor | None = None,
    *,
    parts: int | None = None,
    keep: KeepRules | None = None,
) -> list[T]:
    """Cut a batch into smaller ones.

    Tensors and arrays become views, lists of samples are sliced with them, and a value that belongs
    to the whole batch, such as one string, is in every part.

    Args:
        batch: Any nesting of supported types. It is not changed.
        sizes: The size of each part, or a list of their sizes, as for ``torch.split``.
        parts: Instead of `sizes`, exactly how many parts to make, as for ``torch.tensor_split``.
        keep: Rules for single fields. See :class:`transferable.Keep`.

    Example:
        >>> import torch, transferable as tr
        >>> batch = {"x": torch.tensor([10, 20, 30]), "name": ["a", "b", "c"]}
        >>> tr.split(batch, 2)
        [{'x': tensor([10, 20]), 'name': ['a', 'b']}, {'x': tensor([30]), 'name': ['c']}]
    """
    if (sizes is None) == (parts is None):
        raise TypeError("split takes either sizes or parts=.")
    table = table_of(batch, keep)
    size = table.size()
    return table.split(cuts_for(sizes, size) if parts is None else even_cuts(parts, size))


@overload
def uncollate(batch: Record, *, keep: KeepRules | None = None) -> list[Record]: ...
@overload
def uncollate(batch: PlainDict[Key], *, keep: KeepRules | None = None) -> list[dict[Key, Any]]: ...
@overload
def uncollate(batch: object, *, keep: KeepRules | None = None) -> list[Any]: ...
@entry_point
def uncollate(batch: Any, *, keep: KeepRules | None = None) -> list[Any]:
    """Take a batch apart into a list of its samples. This undoes :func:`collate`.

    Args:
        batch: Any nesting of supported types. Its tensors lose the dimension of the rows.
        keep: Rules for single fields. See :class:`transferable.Keep`.

    Example:
        >>> import torch, transferable as tr
        >>> tr.uncollate({"x": torch.tensor([[1, 2], [3, 4]]), "name": ["a", "b"]})
        [{'x': tensor([1, 2]), 'name': 'a'}, {'x': tensor([3, 4]), 'name': 'b'}]
    """
    table = table_of(batch, keep)
    return table.unbind(table.size())


@entry_point
def concat(batches: Iterable[T], *, pad: Padding | None = None, keep: KeepRules | None = None) -> T:
    """Join several batches into one that has all their rows, as ``torch.cat`` joins tensors.

    Lists of samples are chained, 0-dim tensors such as losses are stacked, and other values of
    the whole batch must be equal. So this undoes :func:`split`, except that a 0-dim tensor comes
    back once for each part.

    Args:
        batches: One or more batches of the same structure.
        pad: What to fill tensors of unequal sizes with. See :class:`transferable.Pad`.
        keep: Rules for single fields. See :class:`transferable.Keep`.

    Example:
        >>> import torch, transferable as tr
        >>> first = {"x": torch.tensor([10, 20]), "name": ["a", "b"]}
        >>> second = {"x": torch.tensor([30]), "name": ["c"]}
        >>> tr.concat([first, second])
        {'x': tensor([10, 20, 30]), 'name': ['a', 'b', 'c']}
    """
    given = listed(batches, "concat", "batches")
    reader = reader_for(given, keep, pad)
    try:
        if allows_absence(reader.rules):
            given = with_absent_fields(
                given, reader.rules, partial(_rows_of_padding, given, reader)
            )
        joined: T = join_batches(given, reader.read, Top())[0]
    except StructureError as error:
        offer_readings(error, given, keep)
        raise
    return joined


def _rows_of_padding(
    batches: Sequence[Any], reader: Reader, present: Sequence[Any], rules: Rules, number: int
) -> Any:
    """What the batch of that `number` gets in place of a field, given the others' values."""
    size = reader.read(batches[number], Top()).size()
    return Reader.of(None, rules).read(present[0], Top(1)).padding(size)
