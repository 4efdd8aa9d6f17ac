"""The parts of a table: a column, and the containers above it."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from transferable._arrays import array_classes, is_array
from transferable._dispatch.form import SEQUENCE, Children
from transferable._dispatch.plan import Plan
from transferable._dispatch.search import may_hide_tensors
from transferable._messages.errors import StructureError, passed
from transferable._messages.formatting import instance_of
from transferable._messages.paths import ROOT, Path, extend
from transferable._rows.indexing.grid import Choice
from transferable._rows.indexing.index import Cuts, One, Picks, Shape
from transferable._rows.rule import (
    Reading,
    holds_data,
    marked,
    marked_in_sample,
    reading_of,
    refusal,
)
from transferable._rows.writing.writes import Writes
from transferable._rules.keep import AS_IS
from transferable._rules.rules import Rules
from transferable._tree.apply import apply
from transferable._types.rows import Rows
from transferable._walk.depth import Depth
from transferable._walk.pairing import different_kinds

# The children of a container in another batch. In a join, each is a tuple with one for each batch.
Twins: TypeAlias = Mapping[Any, Any]
# The number of rows that a column has in each batch of a join, if it has rows.
Counts: TypeAlias = Sequence[int] | None


class Place:
    """Where a value lies in its batch, and the rules that it is under."""

    __slots__ = ("key", "parent", "rules", "value")

    def __init__(self, value: Any, parent: "Branch", key: Hashable, rules: Rules) -> None:
        self.value = value
        self.parent = parent
        self.key = key
        self.rules = rules

    @property
    def is_outermost(self) -> bool:
        return isinstance(self.parent, Top) and self.parent.depth == 0

    @property
    def top(self) -> "Top":
        branch = self.parent
        while not isinstance(branch, Top):
            branch = branch.parent
        return branch

    @property
    def memo(self) -> dict[Any, Any]:
        """What the columns of one call must know of each other."""
        return self.top.shared

    def path(self) -> Path:
        path = ROOT
        for place in reversed(list(self._lineage(to_the_batch=True))):
            path = extend(path, place.key, place.parent.plan.label(place.key))
        return path

    def blame(self, error: Exception, *, to_the_batch: bool = False) -> None:
        """Give `error` the steps from the top of this table, or of the one that holds it."""
        for place in self._lineage(to_the_batch=to_the_batch):
            passed(error, place.parent.value, place.key, place.parent.plan.label(place.key))

    def refusal(self, message: str) -> StructureError:
        self.blame(error := StructureError(message))
        return error

    def check_reading(self, other: object, expected: Reading) -> None:
        """Refuse what stands here in another batch, unless it is read in the same way."""
        reading = reading_of(other, self.rules, is_outermost=self.is_outermost)
        if reading in (Reading.ROWS, Reading.ITEMS, Reading.FIELDS, Reading.WHOLE):
            if reading is not expected:
                raise different_kinds(type(self.value), other)
        else:
            raise refusal(other, reading)

    def _lineage(self, *, to_the_batch: bool) -> Iterator["Place"]:
        place: Place | None = self
        while place is not None:
            if isinstance(place.parent, Top):
                place = place.parent.owner if to_the_batch else None
            else:
                yield place
                place = place.parent


class Branch(Place):
    """A container of fields. `index` is its place among its table's branches."""

    __slots__ = ("children", "frame", "index", "plan")

    def __init__(
        self,
        value: Any,
        parent: "Branch",
        key: Hashable,
        rules: Rules,
        plan: Plan,
        children: Children,
        frame: Any,
    ) -> None:
        self.value = value
        self.parent = parent
        self.key = key
        self.rules = rules
        self.plan = plan
        self.children = children
        self.frame = frame
        self.index = 0

    def close(self, children: Children, *, is_sample: bool) -> Any:
        new = self.plan.form.close(children, self.frame)
        if self.plan.kind != SEQUENCE or isinstance(new, Rows):
            return new
        if is_sample:
            return marked_in_sample(new, is_outermost=self.is_outermost)
        return marked(new, Reading.FIELDS, self.rules, is_outermost=self.is_outermost)


class Computed(Branch):
    """A dict that stands in for a mapping which computes its items."""

    __slots__ = ()


class Top(Branch):
    """What a batch itself lies in, under the key None. A table within a column has an `owner`."""

    __slots__ = ("depth", "owner", "shared", "sizes")

    # In a join, the size of each batch.
    sizes: Counts

    def __init__(self, depth: Depth = 0, owner: Place | None = None) -> None:
        self.index = 0
        self.depth = depth
        # Not the column itself, which may hold on to this table.
        self.owner = owner and Place(owner.value, owner.parent, owner.key, owner.rules)
        self.shared: dict[Any, Any] = {} if owner is None else owner.memo


class Column(Place):
    """A kind of column says how it is counted, cut, joined and written."""

    __slots__ = ("count",)

    # Whether it can always have several batch dimensions. Otherwise `check_dimensions` says.
    has_dimensions = False

    def __init__(
        self, value: Any, parent: Branch, key: Hashable, rules: Rules, count: int | None = None
    ) -> None:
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
        return [self.take(One(row, total)) for row in range(total)]

    def counts(self, twins: Twins) -> Counts:
        return None

    def join(self, twins: Twins, counts: Counts) -> Any:
        raise NotImplementedError

    def put(self, picks: Picks, twins: Twins, writes: Writes) -> None:
        """Check the new rows, and add to `writes`."""
        raise NotImplementedError

    def where(self, choice: Choice, twins: Twins) -> Any:
        raise NotImplementedError

    def fill(self, choice: Choice, number: complex) -> Any:
        """`where`, with a number in place of the other batch."""
        raise StructureError(
            f"a number cannot stand in for {instance_of(type(self.value))}. Pass a whole batch."
        )

    def allocate(self, shape: Shape, memory: "Memory") -> Any:
        """A blank column. This one has a size of 1 in each of the dimensions."""
        raise StructureError(
            "no put could fill this. Pad it to a fixed shape, or mark it Keep.LIST."
        )

    def check_dimensions(self) -> None:
        """Refuse a second batch dimension, or else implement the methods below."""
        if self.count is not None:
            is_counted = self.rules.axis is not None and self.rules.axis.counts
            what = "a counted field" if is_counted else f"this {type(self.value).__qualname__}"
            raise StructureError(
                f"{what} has one batch dimension. Join such batches with concat, or hold the "
                "samples in a Keep.LIST field."
            )

    def shape(self, ndim: int) -> Shape | None:
        return None

    def reshape(self, old: Shape, new: Shape) -> Any:
        return self.value

    def stack(self, twins: Twins, dim: int) -> Any:
        return self.join(twins, None)


class Memory:
    """Where `allocate` gets a buffer's parts."""

    def tensor(self, column: Column, shape: Shape) -> Tensor:
        zeros: Tensor = column.value.new_zeros(shape)
        return zeros

    def constant(self, column: Column) -> Any:
        return column.value if column.rules.flags & AS_IS else with_own_data(column.value)

    def require_ram(self, column: Column) -> None:
        """For a column that is no plain tensor."""


def with_own_data(value: Any) -> Any:
    """A value of the whole batch, for a result with memory of its own. A put may refill it."""
    if not (may_hide_tensors(type(value)) and holds_data([value])):
        return value
    data = (Tensor, *array_classes())
    return apply(lambda x: x.copy() if is_array(x) else x.clone(), value, on=data)
