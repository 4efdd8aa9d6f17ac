"""A type with batching operations of its own, as a column.

An operation that the type lacks is made from those that it has: `take` from `split` and `concat`,
for example. With none to make it from, the column reads the type's structure, as for any record.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from transferable._dispatch.cache import holds_tensors, plan_of
from transferable._dispatch.derive import check_rebuilt
from transferable._dispatch.form import SEQUENCE
from transferable._messages.errors import RebuildError, StructureError
from transferable._messages.formatting import instance_of
from transferable._rows.columns.column import Column, Memory, is_blank, with_rows
from transferable._rows.columns.items import placed_like
from transferable._rows.columns.own_calls import (
    Call,
    Operations,
    are_related,
    is_batch_of_one,
    is_librarys_choice,
)
from transferable._rows.columns.whole import agreed
from transferable._rows.contents import items_of
from transferable._rows.indexing.grid import Choice, Grid
from transferable._rows.indexing.index import Cuts, One, Picks, Shape, Span
from transferable._rows.joining.children import evened_out
from transferable._rows.joining.dtypes import number_like
from transferable._rows.places import Branch, Counts, Top, Twins
from transferable._rows.table import Read, Table, join_batches
from transferable._rows.writing.parts import is_view_of
from transferable._rows.writing.refill import Refill
from transferable._rows.writing.tensors import check_detached
from transferable._rows.writing.writes import Writes
from transferable._rules.keep import Axis
from transferable._rules.rules import Rules
from transferable._tree.apply import apply
from transferable._types.rows import Fields, Rows
from transferable._walk.depth import Depth
from transferable._walk.pairing import different_kinds, shared_kinds


class Own(Column):
    """An object that is cut and joined by the operations of its type, such as a batch of graphs.

    Attributes:
        count: None if the type's `batch_size` says that the object fits a batch of any size.
        operations: The type's own batching operations.
        read: Reads another object of the type into a table, with its operations.
        read_inside: Reads one by its structure, as if it had no operations.
    """

    __slots__ = ("depth", "operations", "read", "read_inside")

    def __init__(
        self,
        value: Any,
        parent: Branch,
        key: Hashable,
        rules: Rules,
        operations: Operations,
        readers: tuple[Read, Read],
        depth: Depth,
    ) -> None:
        super().__init__(value, parent, key, rules)
        self.operations, self.depth = operations, depth
        self.read, self.read_inside = readers
        self.count = self._size_of(value)

    def take(self, picks: Picks) -> Any:
        if self.count is None and isinstance(picks, Grid):
            return self.value
        if type(picks) is One and "sample" in self.operations:
            return self._call("sample", picks.total, picks.start)
        has_take, has_split = "take" in self.operations, "split" in self.operations
        if not (has_take or has_split):
            return self._inside(picks.total).take(picks)
        if has_split and isinstance(picks, Span) and picks.step == 1:  # `split` can give a view.
            taken = self._parts([(picks.start, picks.stop)], picks.total)[0]
        elif has_take:
            taken = self._checked("take", self._call("take", picks.total, picks.indices()))
        else:
            parts = self._parts([(at, at + 1) for at in picks.positions()] or [(0, 0)], picks.total)
            taken = self._concatenated(parts, [min(picks.count, 1)] * len(parts))
        self._check_size(taken, picks.count)
        return self._as_sample(taken) if type(picks) is One else taken

    def split(self, cuts: Cuts) -> Sequence[Any]:
        total = sum(cuts.sizes)
        if "split" not in self.operations:
            has_take = "take" in self.operations
            return super().split(cuts) if has_take else self._inside(total).split(cuts)
        parts = self._counted(
            "split", self._call("split", total, list(cuts.sizes)), len(cuts.sizes)
        )
        return [self._checked("split", part) for part in parts]

    def unbind(self, total: int) -> Sequence[Any]:
        if "uncollate" in self.operations:
            return self._counted("uncollate", self._call("uncollate", total), total)
        if "take" in self.operations or "split" in self.operations:
            return list(map(self._as_sample, self.split(Cuts([1] * total)) if total else ()))
        return self._inside(total).unbind(total)

    def is_viewed_by(self, part: Any) -> bool:
        return self.count is None or is_view_of(self.value, part)

    def counts(self, twins: Twins) -> Counts:
        counts = []
        for value in twins[self.key]:
            if value is None:
                raise different_kinds(type(self.value), value)
            counts.append(0 if is_blank(value) else self.read(value, self._top()).count())
        return None if None in counts else counts  # type: ignore[return-value]

    def join(self, twins: Twins, counts: Counts) -> Any:
        if counts is not None and not any(counts):
            return self._concatenated([self.value], [0])
        parts = with_rows(twins[self.key], counts)
        for part in parts:
            self._check_kind(part)
        joined = self._concatenated(parts, counts and [*filter(None, counts)])
        if counts is not None:
            self._check_size(joined, sum(counts))
        return joined

    def put(self, picks: Picks, twins: Twins, writes: Writes) -> None:
        source, operations = twins[self.key], self.operations
        is_cut = "take" in operations or "split" in operations
        if "put" not in operations and (not is_cut or self._has_rows_in_children()):
            self._inside(picks.total).put(picks, source, writes)
        elif self.count is None and "put" not in operations:
            if picks.count:
                Refill(writes, may_differ=picks.covers_all()).add(self.value, source)
        elif picks.count:
            self._put_rows(picks, source, writes)

    def where(self, choice: Choice, twins: Twins) -> Any:
        if self.count is None:
            return agreed([self.value, twins[self.key]])
        return self._picked(choice, self.value, twins[self.key])

    def fill(self, choice: Choice, number: complex) -> Any:
        if self.count is None:
            return self.value
        if self._has_rows_in_children():
            return self._inside(self.count).fill(choice, number)
        if not isinstance(self.value, Tensor):
            return super().fill(choice, number)
        # What an in-place method returns may be a plain tensor, as for torchvision's classes.
        (full := self.value.clone()).fill_(number_like(number, self.value.dtype))
        return self.where(choice.opposite(), {self.key: full})

    def allocate(self, shape: Shape, memory: Memory) -> Any:
        """Zeros need not make a sound object, so most types get copies of the sample."""
        if self.count is None:
            return memory.constant(self)
        if self._has_rows_in_children():
            return self._inside(self.count).allocate(shape, memory)
        memory.require_ram(self)
        copies = self.take(Picks(torch.zeros(shape, dtype=torch.long, device="cpu"), self.count))
        if isinstance(copies, Tensor):
            copies.zero_()  # Its result may be a plain tensor, as in `fill`.
        return copies

    def _picked(self, choice: Choice, mine: Any, theirs: Any) -> Any:
        """`where`, as a `take` from the two batches joined."""
        picks = choice.picks()
        if theirs is None or self.read(theirs, self._top()).count() != picks.count:
            raise StructureError("the two batches differ in their number of rows here.")
        theirs = placed_like(theirs, mine, casts=False)
        both = self._concatenated([mine, theirs], [picks.count] * 2)
        return self.read(both, self._top()).take(picks)

    def _call(self, name: str, total: int | None, *arguments: object, on: object = None) -> Any:
        """Call an own operation, on this column's value unless `on` is another object."""
        obj = self.value if on is None else on
        return Call(obj, self.operations, self.rules, self._top(), total).run(name, *arguments)

    def _top(self) -> Top:
        return Top(self.depth, self)

    def _inside(self, total: int) -> Table:
        """The table of the value's structure, whose columns must have `total` rows."""
        table = self.read_inside(self.value, self._top())
        name = type(self.value).__qualname__
        table.require(total, f"the batch has {total}. Register a `take` for {name}.")
        return table

    def _size_of(self, obj: object) -> int | None:
        if "batch_size" not in self.operations:
            return self.read_inside(obj, self._top()).count()
        size = self._call("batch_size", None, on=obj)
        if size is not NotImplemented and (not hasattr(size, "__index__") or size < 0):
            raise StructureError(
                f"the `batch_size` of {type(obj).__qualname__} must return a number of samples, "
                f"but returned {size!r}."
            )
        return None if size is NotImplemented else int(size)

    def _check_size(self, result: object, expected: int) -> None:
        size = None if self.count is None else self.read(result, self._top()).count()
        if size not in (None, expected):
            raise StructureError(
                f"the operations of {type(self.value).__qualname__} gave {size} samples where "
                f"{expected} were due. Give it a `batch_size`, `take` and `concat` that agree."
            )

    def _parts(self, spans: list[tuple[int, int]], total: int) -> list[Any]:
        """A part for each `(start, stop)`, from one `split`. Spans are equal or do not overlap."""
        if spans[0][0] == spans[0][1]:
            return list(self.split(Cuts([0, total] if total else [0]))[:1])
        edges = sorted({0, total, *[edge for span in spans for edge in span]})
        sizes = [stop - start for start, stop in pairwise(edges)]
        parts = dict(zip(edges, self.split(Cuts(sizes)), strict=False))
        return [parts[start] for start, _ in spans]

    def _concatenated(self, parts: Sequence[Any], counts: Counts) -> Any:
        if "concat" in self.operations:
            parts = evened_out(parts, self.rules, self.rules.dim, self.memo)
            joined = self._checked(
                "concat", self._call("concat", None, list(parts[1:]), on=parts[0])
            )
        else:
            joined, sizes = join_batches(parts, self.read_inside, self._top())
            if counts is not None and sizes not in (None, counts):
                raise StructureError(
                    f"{type(self.value).__qualname__} has its own batch size, so it needs its own "
                    "`concat`. Register one."
                )
        return joined

    def _as_sample(self, part: Any) -> Any:
        """The one sample of a part that has one row."""
        if "uncollate" in self.operations:
            return self._counted("uncollate", self._call("uncollate", 1, on=part), 1)[0]
        if is_batch_of_one(self.operations):
            return part
        return self.read_inside(part, self._top()).unbind(1)[0]

    def _has_rows_in_children(self) -> bool:
        return plan_of(type(self.value)).children_have_rows and not self.rules.dim

    def _as_batch(self, source: Any, picks: Picks, writes: Writes) -> Any:
        """What a `put` was given, as a batch with a row for each pick."""
        target, plan = self.value, plan_of(type(self.value))
        is_nested = not isinstance(self.parent, Top) and self.parent.plan.children_have_rows
        is_plain_source = is_nested and plan.kind == SEQUENCE and not are_related(target, source)
        # A TensorDict's stack has a string for each row, where the source may have one for all.
        if is_plain_source and (
            type(picks) is One or not (items_of(source) or holds_tensors(source))
        ):
            return Rows([source] * picks.count)
        if type(picks) is One and not is_batch_of_one(self.operations):
            source = writes.collate([source], keep=Axis(self.rules.dim))
        self._check_kind(source)
        if (size := self.read(source, self._top()).count()) not in (None, picks.count):
            raise StructureError(f"the index picks {picks.count} rows, but this has {size}.")
        return source

    def _check_kind(self, other: object) -> None:
        """Refuse an object of another kind, which an own operation need not expect."""
        plan = plan_of(type(self.value))
        if not (are_related(self.value, other) or (plan.is_tensor and isinstance(other, Tensor))):
            shared_kinds(plan, other)

    def _put_rows(self, picks: Picks, source: Any, writes: Writes) -> None:
        """Write by the type's own `put`, or else refill the object with its rows replaced."""
        batch = self._as_batch(source, picks, writes)
        writes.claim(self.value, source, picks)
        check_detached(batch, self.value)
        if "put" in self.operations:
            self._add_own_put(picks, apply(Tensor.clone, batch), writes)
        elif plan_of(type(self.value)).is_leaf and not isinstance(self.value, Tensor):
            raise StructureError(
                f"a put cannot reach into this {type(self.value).__qualname__}. Give its "
                "handler a `form` or a `put`."
            )
        else:
            refill = Refill(writes, may_differ=True, has_rows=True)
            refill.add(self.value, self._replaced(picks, batch))

    def _add_own_put(self, picks: Picks, batch: object, writes: Writes) -> None:
        # The first own `put` of a call runs before any write, so it may still refuse. A later one
        # is rehearsed on a copy of its rows. The copy has one row more, since a type may accept a
        # source that replaces all its rows, and refuse it for only some.
        if writes.own:
            with_one_more = Picks(pad(picks.indices(), (0, 1)), picks.total)
            rows, new = apply(Tensor.clone, self.take(with_one_more)), Span(0, picks.count, 1, 0)
            self._call("put", with_one_more.count, new.indices(), batch, on=rows)
        writes.own.append(partial(self._put, picks.total, picks.indices().clone(), batch))

    def _put(self, total: int, indices: Tensor, batch: object) -> None:
        try:
            self._call("put", total, indices, batch)
        except Exception as error:
            self.blame(error, to_the_batch=True)
            raise

    def _replaced(self, picks: Picks, batch: object) -> Any:
        """What a put makes of the value, by way of `concat` and `take`."""
        order = torch.arange(picks.total, device="cpu")
        for source, position in enumerate(picks.positions(), picks.total):
            order[position] = source
        parts = [self.value, placed_like(batch, self.value)]
        both = self._concatenated(parts, [picks.total, picks.count])
        return self.read(both, self._top()).take(Picks(order, picks.total + picks.count))

    def _checked(self, name: str, new: Any) -> Any:
        """What the operation `name` returned, unless it has lost the value's class."""
        obj = self.value
        if isinstance(new, Rows | Fields) or (isinstance(obj, Tensor) and isinstance(new, Tensor)):
            return new
        if is_librarys_choice(self.operations[name], obj, new):
            return new
        if are_related(obj, check_rebuilt(obj, new)):
            return new
        raise RebuildError(
            f"the `{name}` of {type(obj).__qualname__} returned {instance_of(type(new))}. Return "
            "an object of the class that it was given."
        )

    def _counted(self, name: str, parts: Any, count: int) -> list[Any]:
        """The parts that the operation `name` returned, of which there must be `count`."""
        found = list(parts) if hasattr(parts, "__iter__") else None
        if found is None or len(found) != count:
            raise StructureError(
                f"the `{name}` of {type(self.value).__qualname__} must return one part for each "
                f"of the {count} {'sizes' if name == 'split' else 'samples'}, but returned "
                f"{repr(parts) if found is None else len(found)}."
            )
        return found
