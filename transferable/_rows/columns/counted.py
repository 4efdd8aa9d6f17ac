"""A field under `Axis(counts=...)`: a sibling says how many of its rows each sample owns.

The "edges" of such a field are the running total of its counts, from 0.
"""

import reprlib
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from transferable._dispatch.plan import Plan
from transferable._messages.errors import StructureError
from transferable._messages.paths import name_of
from transferable._rows.columns.column import Column, is_blank
from transferable._rows.indexing.grid import Choice
from transferable._rows.indexing.index import Cuts, One, Picks
from transferable._rows.joining.numbers import as_tensor
from transferable._rows.places import Branch, Counts, Top, Twins
from transferable._rows.table import Read, join_batches
from transferable._rows.writing.parts import is_view_of
from transferable._rows.writing.writes import Writes
from transferable._rules.keep import SIZED_FOR_ALL, Axis
from transferable._rules.rules import Rules
from transferable._walk.depth import Depth
from transferable._walk.pairing import different_kinds


def within_counts(rules: Rules) -> Rules:
    """The rules inside a counted field. `counts=""` says that its rows are counted already."""
    fill = rules.fill
    # A bare size is meant for a sample's first dimension, which here holds the counted rows.
    if fill is not None and fill.dim is None and rules.flags & SIZED_FOR_ALL:
        fill = replace(fill, multiple_of=1, length=None)
    return rules._replace(axis=Axis(rules.dim, counts=""), fill=fill)


def join_counted(values: Sequence[Any], totals: Sequence[int], read: Read, top: Top) -> Any:
    """The values end to end. Each must have as many rows as its total, and None has no rows."""
    present = [(x, total) for x, total in zip(values, totals, strict=True) if x is not None]
    if not present:
        return None
    if any(x is None and total for x, total in zip(values, totals, strict=True)):
        raise different_kinds(type(present[0][0]), None)
    # The first value gives the layout if none has rows, and `[]` says less than an empty tensor.
    present.sort(key=lambda each: type(each[0]) is list and not each[0])
    joined, sizes = join_batches([value for value, _ in present], read, top)
    for size, (_, total) in zip(sizes or (), present, strict=False):
        if size != total:
            raise StructureError(f"this has {size} rows, but its counts add up to {total}.")
    return joined


def counts_in(siblings: Mapping[Any, Any], name: str, *, is_one_row: bool = False) -> Tensor:
    """The counts in the field `name`, as a 1-D host tensor.

    Each row of the field is a count, or a grid such as `[t, h, w]` whose product is the count. With
    `is_one_row`, the field is that of a sample, and so has no dimension of rows.
    """
    key = next((key for key in siblings if name_of(key) == name), siblings)
    if key is siblings:
        raise StructureError(f"Axis(counts={name!r}) needs a field {name!r} beside this one.")
    value = siblings[key]
    if getattr(value, "is_meta", False):
        raise StructureError(
            f"the counts in {name!r} are on the meta device. Mark them Keep.DEVICE."
        )
    with suppress(StructureError):
        found = list(value) if isinstance(value, tuple) else [] if value is None else value
        counts = as_tensor(found, like=value).cpu()
        is_integer = not (counts.is_floating_point() or counts.dtype is torch.bool)
        if not counts.numel():
            return counts.long().reshape(-1)
        counts = counts.long()[None] if is_one_row else counts.long()
        if is_integer and counts.ndim <= 2 and counts.min() >= 0:
            return counts.prod(1) if counts.ndim == 2 else counts.reshape(-1)
    raise StructureError(
        f"the field {name!r} must hold one count, or one grid, for each sample, but holds "
        f"{reprlib.repr(value)}. If a sample has several, give that field an Axis(counts=...) too."
    )


class Counted(Column):
    """Sample `i` owns the rows from `edges[i]` to `edges[i + 1]` of the inner table `rows`."""

    __slots__ = ("depth", "edges", "read", "rows")

    def __init__(
        self, value: Any, parent: Branch, key: Hashable, rules: Rules, read: Read, depth: Depth
    ) -> None:
        super().__init__(value, parent, key, rules)
        self.read, self.depth = read, depth
        if value is not None:
            if isinstance(parent, Top):
                counts_in({}, self._name())  # For its error: a whole batch has no siblings.
            self.edges = self._edges_in(parent.children)
            self.count, total = len(self.edges) - 1, int(self.edges[-1])
            self.rows = read(value, Top(depth, self))
            self.rows.require(total, f"the counts in {self._name()!r} add up to {total}.")

    def take(self, picks: Picks) -> Any:
        return None if self.value is None else self.rows.take(picks.within(self.edges))

    def split(self, cuts: Cuts) -> Sequence[Any]:
        if self.value is None:
            return [None] * len(cuts.sizes)
        ends = torch.tensor([0, *cuts.sizes], device="cpu").cumsum(0)
        return self.rows.split(Cuts(self.edges[ends].diff().tolist()))

    def unbind(self, total: int) -> Sequence[Any]:
        return self.split(Cuts([1] * total))

    def is_viewed_by(self, part: Any) -> bool:
        return self.value is None or (not self.rows.may_copy_parts and is_view_of(self.value, part))

    def join(self, twins: Twins, counts: Counts) -> Any:
        values = twins[self.key]
        if all(value is None for value in values):
            return None
        siblings = [{key: each[at] for key, each in twins.items()} for at in range(len(values))]
        totals = [int(self._edges_in(each)[-1]) for each in siblings]
        return join_counted(values, totals, self.read, Top(self.depth, self))

    def put(self, picks: Picks, twins: Twins, writes: Writes) -> None:
        source = twins[self.key]
        if self.value is None and source is None:
            return
        new = self._edges_in(twins, is_sample=type(picks) is One).diff()
        if self.value is None or source is None:  # None will do for samples that own no rows.
            old = self._edges_in(self.parent.children).diff()[picks.on(new.device)]
            if old.any() or new.any():
                raise different_kinds(type(self.value), source)
            return
        picked = picks.on(new.device)
        old = self.edges[picked + 1] - self.edges[picked]
        if not torch.equal(old, new):
            raise StructureError(
                f"the samples that would be replaced own {reprlib.repr(old.tolist())} rows, and "
                f"the new ones {reprlib.repr(new.tolist())}. A put cannot resize a buffer: use "
                "take and concat."
            )
        if new.any() or not is_blank(source):
            self.rows.put(picks.within(self.edges), source, writes)

    def where(self, choice: Choice, twins: Twins) -> Any:
        values = [self.value, twins[self.key]]
        if values[0] is None and values[1] is None:
            return None
        mine, theirs = self._edges_in(self.parent.children), self._edges_in(twins)
        if len(mine) != len(theirs):
            raise StructureError("the two batches differ in their number of counts here.")
        top, totals = Top(self.depth, self), [int(mine[-1]), int(theirs[-1])]
        both = self.read(join_counted(values, totals, self.read, top), top)
        return both.take(choice.picks().within(torch.cat([mine, theirs[1:] + mine[-1]])))

    def _name(self) -> str:
        """The name of the field that has the counts."""
        return (self.rules.axis and self.rules.axis.counts) or ""

    def _edges_in(self, siblings: Mapping[Any, Any], *, is_sample: bool = False) -> Tensor:
        names = counting_fields(self._name(), self.parent.plan, self.parent.rules)
        return edges_by_sample(siblings, names, is_sample=is_sample)


def counting_fields(name: str, parent: Plan, rules: Rules) -> list[str]:
    """`name`, the field that counts its rows in turn, and so on: patches, images, samples.

    `rules` are those of the container that holds the fields.
    """
    names = [name]
    while (axis := rules.below(parent, names[-1]).axis) and axis.counts:
        if axis.counts in names:
            raise StructureError(f"{axis.counts!r} cannot count its own rows. Give it Axis(0).")
        names.append(axis.counts)
    return names


def edges_by_sample(siblings: Mapping[Any, Any], names: list[str], *, is_sample: bool) -> Tensor:
    """Where each sample's rows begin in the field that `names[0]` counts, and then the total."""
    edges = _edges_of(counts_in(siblings, names[0], is_one_row=is_sample and len(names) == 1))
    for inner, name in pairwise(names):
        outer = _edges_of(counts_in(siblings, name, is_one_row=is_sample and name == names[-1]))
        if outer[-1] != len(edges) - 1:
            raise StructureError(
                f"{inner!r} has {len(edges) - 1} counts, but those in {name!r} add up to "
                f"{int(outer[-1])}."
            )
        edges = edges[outer]
    return edges


def _edges_of(counts: Tensor) -> Tensor:
    edges = counts.new_zeros(len(counts) + 1)
    torch.cumsum(counts, 0, out=edges[1:])
    return edges
