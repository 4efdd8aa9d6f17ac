"""Where a value lies in its batch. A table has a branch for each container, above its columns."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from transferable._dispatch.form import SEQUENCE, Children, Close, Open
from transferable._dispatch.plan import Plan
from transferable._messages.errors import StructureError, passed
from transferable._messages.paths import ROOT, Path, extend
from transferable._rows.marks import marked, marked_in_sample
from transferable._rows.rule import Reading, reading_of, refusal
from transferable._rules.rules import Rules
from transferable._types.rows import Rows
from transferable._walk.depth import Depth
from transferable._walk.pairing import different_kinds
from transferable._walk.walk import Step

# What another batch has opposite each child of a branch, by key. In a join, each of those is a
# tuple with one value for every batch, the first included.
Twins: TypeAlias = Mapping[Any, Any]
# The number of rows that a column has in each batch of a join, or None if it has no rows.
Counts: TypeAlias = Sequence[int] | None

_SETTLED = (Reading.ROWS, Reading.ITEMS, Reading.FIELDS, Reading.WHOLE)


class Place:
    """A value, the branch and the key under which it lies, and the rules that hold there."""

    __slots__ = ("key", "parent", "rules", "value")

    def __init__(self, value: Any, parent: "Branch", key: Hashable, rules: Rules) -> None:
        self.value = value
        self.parent = parent
        self.key = key
        self.rules = rules

    @property
    def is_outermost(self) -> bool:
        """Whether the value is the batch that the caller gave."""
        return type(self.parent) is Top and self.parent.depth == 0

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
        """Give `error` the path to this place.

        By default the path starts at the top of this table. If the table lies within a column, the
        outer table adds the rest as the error passes. `to_the_batch` is for an error that will not.
        """
        for place in self._lineage(to_the_batch=to_the_batch):
            passed(error, place.parent.value, place.key, place.parent.plan.label(place.key))

    def refusal(self, message: str) -> StructureError:
        self.blame(error := StructureError(message))
        return error

    def check_reading(self, twin: object, expected: Reading) -> None:
        """Refuse what stands here in another batch, unless it is read in the same way."""
        reading = reading_of(twin, self.rules, is_outermost=self.is_outermost)
        if reading not in _SETTLED:
            raise refusal(twin, reading)
        if reading is not expected:
            raise different_kinds(type(self.value), twin)

    def _lineage(self, *, to_the_batch: bool) -> Iterator["Place"]:
        """This place and those above it, less each that is the whole value of its table."""
        place: Place | None = self
        while place is not None:
            if isinstance(place.parent, Top):
                place = place.parent.owner if to_the_batch else None
            else:
                yield place
                place = place.parent


class Opener(NamedTuple):
    """How the reader enters the containers of one class, and how a table makes one like them."""

    # None for a dict, which is its own children.
    open: Open | None
    close: Close
    # `(key, child)` -> the reader's step for that child.
    find: Callable[[Hashable, object], Step]


class Branch(Place):
    """A container of fields, as its form opened it. `index` is its number within its table."""

    __slots__ = ("children", "frame", "index", "opener", "plan")

    def __init__(
        self,
        value: Any,
        parent: "Branch",
        key: Hashable,
        rules: Rules,
        plan: Plan,
        children: Children,
        frame: Any,
        opener: Opener,
    ) -> None:
        # Not through `super()`, whose call would be a good part of the time to read a small batch.
        self.value = value
        self.parent = parent
        self.key = key
        self.rules = rules
        self.plan = plan
        self.children = children
        self.frame = frame
        self.opener = opener
        self.index = 0

    def close(self, children: Children, *, is_sample: bool) -> Any:
        """A container like this one around new children."""
        new = self.opener.close(children, self.frame)
        return self.marked(new, is_sample) if self.plan.kind == SEQUENCE else new

    def marked(self, new: Any, is_sample: bool) -> Any:
        """A new sequence for this place, as `Fields` if it would not be read as fields again."""
        # `collate` always takes a sample's tuple for fields.
        if (is_sample and type(new) is tuple) or isinstance(new, Rows):
            return new
        if is_sample:
            return marked_in_sample(new, is_outermost=self.is_outermost)
        return marked(new, Reading.FIELDS, self.rules, is_outermost=self.is_outermost)


class ComputedMapping(Branch):
    """A dict that stands in for a mapping which computes its items."""

    __slots__ = ()


class Top(Branch):
    """The branch above a table's whole value, which lies in it under the key None.

    Attributes:
        depth: How deep the table's value lies in the caller's batch.
        owner: For a table within a column, such as a counted field, the place of that column.
        shared: The memo of the call.
        sizes: In a join, the size of each batch.
    """

    __slots__ = ("depth", "owner", "shared", "sizes")

    sizes: Counts

    def __init__(self, depth: Depth = 0, owner: Place | None = None) -> None:
        self.index = 0
        self.depth = depth
        # A copy, since the column itself may hold on to this table, which would make a cycle.
        self.owner = owner and Place(owner.value, owner.parent, owner.key, owner.rules)
        self.shared: dict[Any, Any] = {} if owner is None else owner.memo
