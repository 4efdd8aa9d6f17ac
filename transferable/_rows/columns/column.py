"""What a table asks of each of its columns."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from transferable._dispatch.search import may_hide_tensors
from transferable._messages.errors import StructureError
from transferable._messages.formatting import instance_of
from transferable._rows.contents import holds_data
from transferable._rows.data import is_data, kind_of, map_data
from transferable._rows.indexing.grid import Choice
from transferable._rows.indexing.index import Cuts, One, Picks, Shape
from transferable._rows.joining.shapes import row_count
from transferable._rows.places import Branch, Counts, Place, Twins
from transferable._rows.writing.writes import Writes
from transferable._rules.keep import AS_IS
from transferable._rules.rules import Rules
from transferable._types.rows import Rows


class Column(Place):
    """One value of a batch that is no container of fields, and how it is cut, joined and written.

    A method that is given `twins` finds the other batches' values in them under `self.key`.

    Attributes:
        count: The number of rows, or None for a value of the whole batch.
    """

    __slots__ = ("count",)

    # Whether it can always have several batch dimensions. Otherwise `check_dimensions` decides.
    has_dimensions = False

    def __init__(
        self, value: Any, parent: Branch, key: Hashable, rules: Rules, count: int | None = None
    ) -> None:
        # Not through `super()`, whose call would be a good part of the time to read a small batch.
        self.value = value
        self.parent = parent
        self.key = key
        self.rules = rules
        self.count = count

    def take(self, picks: Picks) -> Any:
        raise NotImplementedError

    def split(self, cuts: Cuts) -> Sequence[Any]:
        return [self.take(span) for span in cuts.spans()]

    def unbind(self, total: int) -> Sequence[Any]:
        """The value that each of the `total` samples has here."""
        return [self.take(One(row, total)) for row in range(total)]

    def is_viewed_by(self, part: Any) -> bool:
        """Whether a `put` into `part`, which a slice or a split gave, would reach this value."""
        return True

    def counts(self, twins: Twins) -> Counts:
        """The number of rows in each batch of a join, if the column can tell."""
        return None

    def join(self, twins: Twins, counts: Counts) -> Any:
        """The rows of all batches, end to end. `counts` is what the method `counts` returned."""
        raise NotImplementedError

    def put(self, picks: Picks, twins: Twins, writes: Writes) -> None:
        """Check the new rows, and add their write to `writes`. Nothing changes yet."""
        raise NotImplementedError

    def where(self, choice: Choice, twins: Twins) -> Any:
        raise NotImplementedError

    def fill(self, choice: Choice, number: complex) -> Any:
        """The value with a number in each row where the choice is true."""
        raise StructureError(
            f"a number cannot stand in for {instance_of(type(self.value))}. Pass a whole batch, "
            "such as a blank one. allocate makes one, unless a field is counted, sparse or nested."
        )

    def padding(self, count: int) -> Any:
        """`count` rows that stand for a batch which lacks this field."""
        raise StructureError(
            f"no padding can stand in for {instance_of(type(self.value))}. Give the field to "
            "every sample. Or in collate, mark it Keep.LIST, and in a batch, make it Rows."
        )

    def allocate(self, shape: Shape, memory: "Memory") -> Any:
        """A blank value with those batch dimensions, in each of which this one has one row."""
        raise StructureError(
            "no put could fill this. Make it a dense tensor of a fixed shape, or mark it "
            "Keep.LIST. Either way, take off any Axis(counts=...)."
        )

    def check_dimensions(self) -> None:
        """Refuse a second batch dimension. A column that allows one has the three methods below."""
        if self.count is not None:
            is_counted = self.rules.axis is not None and self.rules.axis.counts
            what = "a counted field" if is_counted else f"this {type(self.value).__qualname__}"
            raise StructureError(
                f"{what} has one batch dimension. Join such batches with concat, or hold the "
                "samples in a Keep.LIST field."
            )

    def shape(self, ndim: int) -> Shape | None:
        """The sizes of the first `ndim` batch dimensions, if the column can tell."""
        return None

    def reshape(self, old: Shape, new: Shape) -> Any:
        return self.value

    def stack(self, twins: Twins, dim: int) -> Any:
        return self.join(twins, None)


class Memory:
    """Where `allocate` gets the parts of a buffer. This base class takes them from RAM."""

    def tensor(self, column: Column, shape: Shape) -> Tensor:
        zeros: Tensor = column.value.new_zeros(shape)
        return zeros

    def constant(self, column: Column) -> Any:
        """The buffer's own copy of a value of the whole batch."""
        return column.value if column.rules.flags & AS_IS else with_own_data(column.value)

    def require_ram(self, column: Column) -> None:
        """Refuse a column that is no plain tensor, if this memory can hold only those."""


def with_own_data(value: Any) -> Any:
    """A value of the whole batch, with copies of its tensors and arrays.

    A `put` of all rows refills such tensors, which must not change the batch that they came from.
    """
    if not (may_hide_tensors(type(value)) and holds_data([value])):
        return value
    return map_data(lambda x: kind_of(x).copy(x) if is_data(x) else x.clone(), value)


def is_blank(value: Any) -> bool:
    """Whether it is `[]` or `tensor([])`, which a batch with no rows may have for any column."""
    if is_data(value):
        return value.ndim == 1 and not row_count(value, 0)
    return type(value) in (list, tuple, Rows) and not value


def with_rows(values: Sequence[Any], counts: Counts) -> Sequence[Any]:
    """The values that have rows, if any has. A batch with none has no say in a dtype or a shape."""
    if counts is None or all(counts) or not any(counts):
        return values
    return [value for value, count in zip(values, counts, strict=True) if count]
