"""A batch as a table: a column for each value that is no container, and a branch for each that is.

A row function asks each column for its part of the result, and closes the branches around those.
"""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import compress, repeat
from operator import setitem
from typing import Any, TypeAlias, TypeVar

from torch.compiler import is_dynamo_compiling

from transferable._dispatch.form import SEQUENCE, Children
from transferable._messages.errors import StructureError, show
from transferable._messages.formatting import plural
from transferable._rows.columns.column import Column, Memory
from transferable._rows.contents import as_read
from transferable._rows.indexing.grid import Choice
from transferable._rows.indexing.index import Cuts, Picks, Shape, Span
from transferable._rows.joining.pairing import paired_children
from transferable._rows.places import Branch, ComputedMapping, Counts, Place, Top, Twins
from transferable._rows.rule import Reading
from transferable._rows.unclear import unclear
from transferable._rows.writing.parts import is_of_a_part, note_part
from transferable._rows.writing.writes import Writes
from transferable._tree.apply import leaves
from transferable._tree.equality import check_frames
from transferable._types.rows import Rows
from transferable._walk.pairing import different_kinds, opposites

R = TypeVar("R")
# `(branches, is_sample, *values)` -> what `Table.build` gives.
UnrolledBuild: TypeAlias = Callable[..., Any]

# Runs an iterator to its end, and keeps nothing.
_run_all = deque[None](maxlen=0).extend


class Table:
    """The reader fills the two lists. In `branches`, a container comes before those inside it.

    Attributes:
        may_copy_parts: Whether a column may give a copy where a slice of a tensor is a view.
        empty_lists: The empty lists under Keep.LIST, which the reader settles at its end.
        unrolled_build: The loops of `build` as generated source, if the structure has repeated.
    """

    may_copy_parts = False
    empty_lists: tuple[Column, ...] = ()
    unrolled_build: UnrolledBuild | None = None
    # The result of `count`, once it is known to be a number.
    _count: int | None = None
    # Whether `_check_dimensions` has passed.
    _allows_dimensions = False

    def __init__(self, top: Top) -> None:
        self.top = top
        self.branches: list[Branch] = []
        self.columns: list[Column] = []

    def count(self) -> int | None:
        """The number of rows, on which the columns must agree. None if none has rows."""
        if self._count is not None:
            return self._count
        first, count = None, None
        for column in self.columns:
            if column.count != count and column.count is not None:
                if first is not None:
                    raise _disagreement(first, count, column, column.count)
                first, count = column, column.count
        self._count = count
        return count

    def size(self) -> int:
        if (count := self.count()) is None:
            raise unknown_size()
        return count

    def shape(self, ndim: int) -> Shape:
        """The sizes of the first batch dimensions, on which the columns must agree."""
        size = self.size()
        if ndim == 1:
            return (size,)
        self._check_dimensions()
        shapes = self._each(lambda column: column.shape(ndim))
        if (common := _common(shapes)) is not None:
            return common
        first, agreed = None, (size,) * ndim
        for column, shape in zip(self.columns, shapes, strict=True):
            if first is None and shape is not None:
                first, agreed = column, shape
            elif first is not None and shape is not None and shape != agreed:
                raise _disagreement(first, list(agreed), column, list(shape))
        return agreed

    def require(self, rows: int, reason: str) -> None:
        """Refuse a column that lacks that many rows. `reason` says where the number is from."""
        for column in self.columns:
            if column.count is not None and column.count != rows:
                raise column.refusal(f"this has {plural(column.count, 'row')}, but {reason}")

    def take(self, picks: Picks) -> Any:
        if len(picks.shape) > 1:
            self._check_dimensions()
        taken = []
        try:  # Not through `_each`, whose calls would be a good part of the time to read a row.
            for column in self.columns:
                taken.append(column.take(picks))
        except Exception as error:
            column.blame(error)
            raise
        if self.may_copy_parts and picks.is_basic and picks.shape:
            self._note_parts([[value] for value in taken])
        return self.build(taken, is_sample=not picks.shape)

    def split(self, cuts: Cuts) -> list[Any]:
        parts = self._each(lambda column: column.split(cuts))
        if self.may_copy_parts and cuts.sizes:
            self._note_parts(parts)
        return self._build_each(parts, len(cuts.sizes), is_sample=False)

    def unbind(self, total: int) -> list[Any]:
        samples = self._each(lambda column: column.unbind(total))
        return self._build_each(samples, total, is_sample=True)

    def put(self, picks: Picks, batch: object, writes: Writes) -> None:
        if len(picks.shape) > 1:
            self._check_dimensions()
        if self.may_copy_parts:
            self._refuse_part()
        twins = self._pair(batch, _children_opposite)
        try:
            for column in self.columns:
                writes.place = column
                column.put(picks, twins[column.parent.index], writes)
        except Exception as error:
            column.blame(error)
            raise
        for branch in self.branches:
            if type(branch) is ComputedMapping:
                raise branch.refusal("this mapping computes its items. Make it a dict.")
            if branch.plan.cls is not dict:
                writes.drop_cached(branch.value)

    def join(self, batches: Sequence[Any]) -> tuple[Any, Counts]:
        """The batches as one, each read by this table's layout, and their sizes."""
        twins, counts, sizes = self._checked(batches)
        joined = []
        try:
            for column, found in zip(self.columns, counts):  # noqa: B905 - The keyword is slow.
                joined.append(column.join(twins[column.parent.index], found))
        except Exception as error:
            column.blame(error)
            raise
        return self.build(joined), sizes

    def stack(self, batches: Sequence[Any], dim: int) -> Any:
        self._check_dimensions()
        twins, _, sizes = self._checked(batches)
        if sizes and min(sizes) != max(sizes):
            raise StructureError(
                f"the batches differ in size, from {min(sizes)} to {max(sizes)}. Use concat."
            )
        if dim > 1:
            self.shape(dim)
        return self.build(self._each(lambda column: column.stack(twins[column.parent.index], dim)))

    def reshape(self, old: Shape, new: Shape) -> Any:
        if len(old) == len(new) == 1:
            return self.take(Span(0, old[0], 1, old[0]))
        if len(old) == 1:
            self._check_dimensions()
        reshaped = self._each(lambda column: column.reshape(old, new))
        if self.may_copy_parts:
            self._note_parts([[value] for value in reshaped])
        return self.build(reshaped, is_sample=not new)

    def where(self, choice: Choice, other: object) -> Any:
        twins = self._pair(other, _children_opposite)
        return self.build(self._each(lambda x: x.where(choice, twins[x.parent.index])))

    def fill(self, choice: Choice, number: complex) -> Any:
        return self.build(self._each(lambda column: column.fill(choice, number)))

    def allocate(self, shape: Shape, memory: Memory) -> Any:
        return self.build(self._each(lambda column: column.allocate(shape, memory)))

    def padding(self, count: int) -> Any:
        return self.build(self._each(lambda column: column.padding(count)))

    def build(self, values: Sequence[Any], *, is_sample: bool = False) -> Any:
        """A batch of this layout, with a value for each column."""
        if self.unrolled_build is not None:
            return self.unrolled_build(self.branches, is_sample, *values)
        made: list[Children] = [{}]  # The new children of each branch, by its index. 0 is the top.
        for branch in self.branches:
            made.append(branch.children.copy())
        for column, value in zip(self.columns, values):  # noqa: B905 - The keyword is slow.
            made[column.parent.index][column.key] = value
        try:
            for branch in self.branches[::-1]:
                new = made[branch.index]
                if branch.plan.cls is not dict:
                    new = branch.close(new, is_sample=is_sample)
                made[branch.parent.index][branch.key] = new
        except Exception as error:
            branch.blame(error)
            raise
        return made[0][None]

    def _build_each(self, parts: list[Sequence[Any]], count: int, *, is_sample: bool) -> list[Any]:
        """`build` for `count` batches, from each column's `parts`, with the loops run in C."""
        if is_dynamo_compiling():
            return [self.build([x[at] for x in parts], is_sample=is_sample) for at in range(count)]
        if self.unrolled_build is not None:
            same = repeat(self.branches, count), repeat(is_sample)
            return list(map(self.unrolled_build, *same, *parts))
        if not self.branches:
            return list(parts[0])
        made: list[list[Any]] = [[]]
        for branch in self.branches:
            made.append(list(map(type(branch.children).copy, repeat(branch.children, count))))
        for column, values in zip(self.columns, parts):  # noqa: B905 - The keyword is slow.
            _run_all(map(setitem, made[column.parent.index], repeat(column.key), values))
        try:
            for branch in self.branches[::-1]:
                new = made[branch.index]
                if branch.plan.cls is not dict:
                    new = [branch.close(each, is_sample=is_sample) for each in new]
                _run_all(map(setitem, made[branch.parent.index], repeat(branch.key), new))
        except Exception as error:
            branch.blame(error)
            raise
        return new  # The last branch to be closed is the outermost.

    def _note_parts(self, views: Sequence[Sequence[Any]]) -> None:
        """Remember the parts of a cut that are only partly views. `views` has each column's."""
        pairs = list(zip(self.columns, views, strict=True))
        if is_dynamo_compiling() or all(column.is_viewed_by(parts[0]) for column, parts in pairs):
            return
        for view in next((parts for column, parts in pairs if column.has_dimensions), ()):
            note_part(view)

    def _refuse_part(self) -> None:
        for column in self.columns:
            if column.has_dimensions and is_of_a_part(column.value):
                raise column.refusal(
                    "this is a view of another batch, but another field here is a copy, so that "
                    "batch would get only part of each new row. Write to that batch, or to a copy: "
                    "transfer(part, copy=True)."
                )

    def _each(self, do: Callable[[Column], R]) -> list[R]:
        """The result for each column. An error gets the path of the column that raised it."""
        results = []
        try:
            for column in self.columns:
                results.append(do(column))
        except Exception as error:
            column.blame(error)
            raise
        return results

    def _pair(self, other: Any, open_: Callable[[Branch, Any], Twins]) -> list[Twins]:
        """For each branch, by its index, the children that `other` has opposite its own."""
        twins: list[Twins] = [{None: other}]
        try:
            for branch in self.branches:
                twins.append(open_(branch, twins[branch.parent.index][branch.key]))
        except Exception as error:
            branch.blame(error)
            raise
        return twins

    def _check_dimensions(self) -> None:
        if self._allows_dimensions:
            return
        for column in self.columns:
            axis = column.rules.axis
            if not column.has_dimensions or (axis is not None and axis.dim < 0):
                _blaming(column, column.check_dimensions)
        self._allows_dimensions = True

    def _checked(self, batches: Sequence[Any]) -> tuple[list[Twins], list[Counts], Counts]:
        """The twins of each branch, the counts of each column, and the size of each batch."""
        twins = self._pair(batches, _columns_opposite)
        counts = self._each(lambda column: column.counts(twins[column.parent.index]))
        self.top.sizes = sizes = self._agreed(counts)
        for branch in self.branches:
            if branch.plan.kind == SEQUENCE:
                others = twins[branch.parent.index][branch.key]
                _blaming(branch, _check_fields, branch, others, sizes)
        return twins, counts, sizes

    def _agreed(self, counts: list[Counts]) -> Counts:
        """The size of each batch, on which all columns that have rows must agree."""
        if (common := _common(counts)) is not None:
            return common
        first, sizes = None, None
        for column, found in zip(self.columns, counts, strict=True):
            if first is None or sizes is None:
                first, sizes = column, found
            elif found is not None and found != sizes:
                at = next(at for at, size in enumerate(sizes) if size != found[at])
                raise _disagreement(first, sizes[at], column, found[at], f" in batch {at}")
        return sizes


# Reads a batch into a table. A column that holds tables of its own is given one by the reader.
Read: TypeAlias = Callable[[Any, Top], Table]


def join_batches(batches: Sequence[Any], read: Read, top: Top) -> tuple[Any, Counts]:
    """The batches as one, and their sizes. The first that has rows gives the layout."""
    for batch in batches:
        try:
            table = read(batch, top)
        except StructureError:
            # A batch with no rows may be unreadable by itself, as a dict of empty tuples is.
            if any(tensor.numel() for tensor in leaves(batch)):
                raise
        else:
            counts = {column.count for column in table.columns}
            if 0 not in counts and any(counts):
                return table.join(batches)
    return read(batches[0], top).join(batches)


def unknown_size() -> StructureError:
    return StructureError("the batch size is unknown, since no tensor, array or list has rows.")


def _children_opposite(branch: Branch, other: Any) -> Twins:
    if type(other) is dict and other.keys() == branch.children.keys() and branch.plan.cls is dict:
        return other
    if isinstance(other, Rows) and not isinstance(branch.value, Rows):
        raise different_kinds(branch.plan.cls, other)
    if branch.plan.has_unknown_frame:
        check_frames(branch.plan, branch.value, [other])
    return opposites(branch.plan, branch.children, as_read(other), by_attribute=True)


def _columns_opposite(branch: Branch, others: Sequence[Any]) -> Twins:
    if type(branch) is ComputedMapping:
        others = list(map(as_read, others))
    elif branch.plan.has_unknown_frame:
        check_frames(branch.plan, branch.value, others)
    return paired_children("batch", branch.plan, branch.children, others)


def _check_fields(branch: Branch, others: Sequence[Any], sizes: Counts) -> None:
    """A sequence of fields must be read as fields in every batch that has rows."""
    for other in others if sizes is None else compress(others, sizes):
        branch.check_reading(other, Reading.FIELDS)


def _common(answers: list[R]) -> R | None:
    """What every column has answered, if all agree. They usually do, and this needs no loop."""
    return answers[0] if answers and answers == [answers[0]] * len(answers) else None


def _blaming(place: Place, function: Callable[..., R], *arguments: Any) -> R:
    try:
        return function(*arguments)
    except Exception as error:
        place.blame(error)
        raise


def _disagreement(
    first: Place, rows: object, other: Place, other_rows: object, where: str = ""
) -> StructureError:
    problem = (
        f"the batch size is unclear{where}: {show(first.path())} has {rows} "
        f"{'row' if rows == 1 else 'rows'} and "
        f"{show(other.path())} has {other_rows}."
    )
    cure = (
        "If a field has several rows for each sample, give it Axis(counts=...) and a field that "
        "counts them. If its rows lie in another dimension, give it that Axis. Only for a "
        "constant, of which every sample needs all, use Keep.WHOLE."
    )
    losses = " Join losses that were stacked before apart from the rest." if where else ""
    return unclear(problem, cure + losses)
