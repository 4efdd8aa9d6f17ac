"""Finding rules under which a refused batch can be read.

The search fixes a number of rows, and settles each place on its own: it looks for a rule that gives
the value there that many rows. Whether the rules fit together is for the real reader to say later.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from transferable._dispatch.cache import plan_of
from transferable._dispatch.form import SEQUENCE
from transferable._messages.errors import StructureError, TransferableError
from transferable._messages.paths import name_of
from transferable._rows.columns.counted import counts_in
from transferable._rows.contents import A_LIST, items_of, most_held
from transferable._rows.data import has_dimension, kind_of
from transferable._rows.places import Top
from transferable._rows.reader import Reader
from transferable._rows.rule import Reading, reading_of
from transferable._rules.keep import AS_IS, FIELDS, LIST, WHOLE, Axis, Keep, Mark
from transferable._types.likeness import are_alike, judged_items
from transferable._types.rows import Fields, Rows

# The bounds of the search: the places that it looks at, the items of a sequence that it takes for
# fields with rules of their own, the numbers of rows that it tries, and the readings for each.
_MOST_PLACES, _MOST_FIELDS, _MOST_SIZES, _MOST_READINGS = 2000, 32, 8, 3
# Nobody pastes a line with more rules, and trying one takes time by the square of their number.
_MOST_RULES = 64
# In place of a number of rows: the reader refuses the value.
_REFUSED = -1


class Setting(NamedTuple):
    """A rule for one place."""

    place: "Site"
    rule: Keep | Axis


# The rules that together settle a place and all beneath it. With none, it is settled as it is.
Settlement: TypeAlias = tuple[Setting, ...]


def settlements(batch: object, reader: Reader) -> Iterator[tuple[int, Settlement]]:
    """Ways to settle the batch, each with the number of rows that it gives."""
    root = Site(batch, reader, None, None, [_MOST_PLACES])
    sizes = Counter(size for size in root.sizes() if size > 0)
    for size, _ in sizes.most_common(_MOST_SIZES):
        for settlement in root.settle(size):
            if len(settlement) <= _MOST_RULES:
                yield size, settlement


class Site:
    """A place in the batch, and the reader for the rules that hold there already."""

    def __init__(
        self, value: Any, reader: Reader, parent: "Site | None", key: Hashable, budget: list[int]
    ) -> None:
        self.value, self.reader, self.parent, self.key = value, reader, parent, key
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.plan = plan_of(type(value))
        self.items = items_of(value)
        # How many more places the whole search may look at.
        self._budget = budget

    def sizes(self) -> Iterator[int]:
        """Each number of rows that some reading of a place from here down would give."""
        if self._count != _REFUSED:
            yield self._count or 0
            yield len(self.value) if self._lies_in_zipped_tuple else 0
            return
        if self.items is not None:
            yield from (len(self.items), self._count_as_fields or 0)
        for child in self._children:
            yield from child.sizes()

    def settle(self, size: int) -> list[Settlement]:
        """The ways to give this place `size` rows, with the likeliest first."""
        if self._count is None or self._count == size:
            return self._ways_when_it_fits(size)
        found: list[Settlement] = [(Setting(self, rule),) for rule in self._rules_for(size)]
        # Tensors that agree with each other get one rule for their sequence, and not one each.
        if not (self._has_only_tensors and (found or self._count_as_fields != _REFUSED)):
            # Keep.FIELDS on this place says all that the same rule on its children would.
            covered = {Keep.FIELDS} if self._count_as_fields == size and found else set()
            ways = self._settle_children(size)
            found += [way for way in ways if {setting.rule for setting in way} - covered]
        return sorted(found, key=doubt)[:_MOST_READINGS]

    def _ways_when_it_fits(self, size: int) -> list[Settlement]:
        """A place that fits needs no rule. Two kinds fit by chance, and may get one as well."""
        # Three zipped images of one size pass for fields of three rows, by their channels.
        if self._lies_in_zipped_tuple and len(self.items or ()) == size:
            return [(Setting(self, Keep.LIST),), ()]
        # Two images in one prompt and none in another pass for one image in each.
        axes = self._counted_by_siblings() if self._is_a_siblings_grid else ()
        return [(), *((Setting(self, axis),) for axis in axes)]

    def _rules_for(self, size: int) -> Iterator[Keep | Axis]:
        if self.reader.rules.flags & (WHOLE | AS_IS):
            return
        if self._may_be_samples and len(self.items or ()) == size:
            yield Keep.LIST
        if self.items is not None and self._count_as_fields == size:
            yield Keep.FIELDS
        if self._may_be_constant:
            yield Keep.WHOLE
        if self._may_have_an_axis and self._count_under(Mark(axis=Axis(1))) == size:
            yield Axis(1)
        yield from self._counted_by_siblings()

    def _settle_children(self, size: int) -> list[Settlement]:
        """The likeliest way for each child, and then those that differ from it in one child."""
        ways = [child.settle(size) for child in self._children]
        if not ways or not all(ways):
            return []
        picks = [[each[0] for each in ways]]
        others = ((at, way) for at, each in enumerate(ways) for way in each[1:])
        for at, way in islice(others, _MOST_READINGS):
            picks.append([*picks[0][:at], way, *picks[0][at + 1 :]])
        merged = [tuple(setting for way in pick for setting in way) for pick in picks]
        # A rule for one of its positions already says that the outermost sequence holds fields.
        if self._needs_to_be_fields and self.parent is not None:
            return [(Setting(self, Keep.FIELDS), *each) for each in merged if each]
        return merged

    @cached_property
    def _children(self) -> list["Site"]:
        """The places inside a container of fields, or none if the search does not go there."""
        is_closed = self.reader.rules.flags & (LIST | WHOLE | AS_IS) or isinstance(self.value, Rows)
        if self.plan.is_leaf or is_closed or self.plan.batches_itself:
            return []
        children = self.plan.form.open(self.value)[0]
        most = _MOST_FIELDS if self.plan.kind == SEQUENCE else _MOST_PLACES
        if len(children) > min(most, self._budget[0]):
            return []
        self._budget[0] -= len(children)
        below = self.reader.rules_below
        return [
            Site(child, self.reader.under(below(self.plan, key)), self, key, self._budget)
            for key, child in children.items()
        ]

    @cached_property
    def _count(self) -> int | None:
        """The rows here with no new rule: a number, None if any number fits, or `_REFUSED`."""
        axis = self.reader.rules.axis
        # A field that is counted already cannot be read apart from its siblings.
        return None if axis is not None and axis.counts else self._count_under(self._list_mark)

    @property
    def _list_mark(self) -> Mark:
        """What a function among the `rules` of the parent's form says of this list, if anything."""
        functions = {} if self.parent is None else self.parent.plan.list_rules
        is_asked = type(self.value) is list and not self.reader.rules.flags & (LIST | FIELDS)
        if not (is_asked and isinstance(self.key, str) and self.key in functions):
            return Mark()
        said = functions[self.key](self.value)
        return Mark() if said is None else Mark(said.value)

    @cached_property
    def _count_as_fields(self) -> int | None:
        return self._count_under(Mark(FIELDS))

    def _count_under(self, mark: Mark) -> int | None:
        """The number of rows that the real reader finds here, with `mark` over the other rules."""
        rules = self.reader.rules
        flags, axis, _ = mark.over(Mark(rules.flags, rules.axis))
        reader = self.reader.under(rules._replace(flags=flags, axis=axis))
        try:
            return reader.read(self.value, Top(self.depth)).count()
        except TransferableError:
            return _REFUSED

    @cached_property
    def _reading(self) -> Reading:
        return reading_of(self.value, self.reader.rules, is_outermost=self.parent is None)

    @property
    def _needs_to_be_fields(self) -> bool:
        return self.items is not None and self._reading is not Reading.FIELDS

    @property
    def _lies_in_zipped_tuple(self) -> bool:
        """Whether it is a tuple of like tensors, in a tuple that may come from `zip(*samples)`."""
        parent = self.parent
        is_zipped = parent and type(parent.value) is tuple and parent._needs_to_be_fields
        return bool(is_zipped) and self._has_only_tensors and self._may_be_samples

    @cached_property
    def _has_only_tensors(self) -> bool:
        return bool(self.items) and all(map(has_dimension, judged_items(self.items or ())))

    @cached_property
    def _may_be_samples(self) -> bool:
        """Items that are unlike, such as images and their labels, are no samples."""
        if (
            self.items is None
            or isinstance(self.value, Rows | Fields)
            or self._is_said_to_be_fields
        ):
            return False
        return self._reading is not Reading.FIELDS or are_alike(judged_items(self.items))

    @property
    def _is_said_to_be_fields(self) -> bool:
        """Whether Keep.FIELDS is the rule of this very place, and not of a container above it."""
        above = 0 if self.parent is None else self.parent.reader.rules.flags
        return bool(self.reader.rules.flags & ~above & FIELDS)

    @cached_property
    def _may_be_constant(self) -> bool:
        """Keep.WHOLE gives each part the whole value, so only plain values and losses get it."""
        if self.reader.rules.flags & LIST:
            return False
        is_plain = self.items is not None and most_held([self.value]) <= A_LIST
        return is_plain or self.may_be_stacked_losses

    @property
    def may_be_stacked_losses(self) -> bool:
        """Whether it looks like what `concat` makes of the 0-dim losses of several outputs."""
        is_named = isinstance(self.key, str) and "loss" in self.key.split("_")
        return is_named and has_dimension(self.value) and self.value.ndim == 1

    @property
    def _may_have_an_axis(self) -> bool:
        """Whether it is a tensor or an array, or a sequence of them such as an LSTM's `(h, c)`."""
        if self.reader.rules.axis is not None or self.parent is None:
            return False
        return self._has_only_tensors or has_dimension(self.value)

    @property
    def _is_a_siblings_grid(self) -> bool:
        """Whether this place is a grid whose products add up to the rows of a field beside it."""
        if self.parent is None or not is_grid(self.value) or self.key not in self.parent._totals:
            return False
        total = self.parent._totals[self.key]
        return any(each._count == total for each in self.parent._children if each is not self)

    def sibling(self, name: str) -> "Site":
        """The place beside this one that has the key `name`."""
        assert self.parent is not None
        return next(child for child in self.parent._children if child.key == name)

    def _counted_by_siblings(self) -> Iterator[Axis]:
        is_flat = has_dimension(self.value) or self._reading is Reading.ITEMS
        if self.parent is None or self.reader.rules.axis is not None or not is_flat:
            return
        for name, total in self.parent._totals.items():
            if total == self._count and name != name_of(self.key):
                yield Axis(counts=name)

    @cached_property
    def _totals(self) -> dict[Any, int]:
        """For each child that could be counts, by its name, the number of rows that it counts."""
        totals = {}
        for child in self._children:
            if isinstance(child.key, str) and _could_be_counts(child.value):
                try:
                    totals[child.key] = int(counts_in({"counts": child.value}, "counts").sum())
                except StructureError:
                    continue
        return totals


def is_grid(value: Any) -> bool:
    """Whether each row may be a grid's time, height and width. Token ids have more columns."""
    is_dense = has_dimension(value) and kind_of(value).is_dense(value)
    return bool(is_dense and value.ndim == 2 and value.shape[1] <= 3)


def _could_be_counts(value: Any) -> bool:
    if has_dimension(value):
        return value.ndim == 1 or is_grid(value)
    return isinstance(value, list) and all(type(item) is int for item in judged_items(value))


def doubt(settlement: Sequence[Setting]) -> tuple[int, int]:
    """Sizes agree by chance more often with an Axis or a constant, so those readings come last."""
    return count_axes(settlement), sum(setting.rule is Keep.WHOLE for setting in settlement)


def count_axes(settlement: Sequence[Setting]) -> int:
    return sum(isinstance(setting.rule, Axis) for setting in settlement)
