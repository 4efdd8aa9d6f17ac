"""`put`."""

from collections.abc import MutableSequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from transferable._core.cache import holds_tensors, plan_of
from transferable._core.depth import Depth
from transferable._core.errors import StructureError
from transferable._core.form import SEQUENCE
from transferable._core.formatting import instance_of
from transferable._core.keep import LIST, Axis, KeepRules
from transferable._core.plan import Plan
from transferable._core.rules import Rules
from transferable._engine.entry import entry_point
from transferable._engine.pairing import different_kinds, opposites, shared_kinds
from transferable._engine.walk import Lanes, Step
from transferable._engine.zip_loops import zip_folding
from transferable._ops.apply import apply
from transferable._ops.arrays import is_numpy
from transferable._ops.devices.transfer import transfer
from transferable._ops.equality import same_value
from transferable._ops.leaves import leaves
from transferable._ops.rows.collate import collate
from transferable._ops.rows.concat import concat
from transferable._ops.rows.counts import counts_in
from transferable._ops.rows.doubts import is_per_sample
from transferable._ops.rows.index import Index, One, Picks, picks_for
from transferable._ops.rows.items import (
    items_of,
    looks_collated,
    refuse_unknown_tensors,
    sure_items_of,
)
from transferable._ops.rows.numbers import from_array, holds_numbers
from transferable._ops.rows.own import OwnCall, are_related, enclosing
from transferable._ops.rows.roles import RowWalk
from transferable._ops.rows.runs import QUIET, Doubts, warning_of_doubts
from transferable._ops.rows.size import measure, size_of
from transferable._ops.rows.split import Cuts, Split, split
from transferable._ops.rows.take import Take, take
from transferable._ops.rows.writes import Write, Writes
from transferable._ops.structure import flatten
from transferable._types.rows import Rows


@entry_point
def put(buffer: Any, index: Index, batch: Any, *, keep: KeepRules | None = None) -> None:
    """Write the samples of `batch` into those rows of `buffer`, in place.

    Device and dtype are converted as by ``Tensor.copy_``, and nothing is broadcast. Per-sample
    lists get the new items, and constants are left as they are. Everything is checked before the
    first write, so a call that is refused changes nothing.

    Args:
        buffer: The batch to write into.
        index: As for :func:`take`. With an int, `batch` is one sample.
        batch: As many samples as `index` picks, of the same structure as `buffer`.
        keep: Rules, as for :func:`transfer`.
    """
    size, rules = measure(buffer, keep)
    step, picks = _Put.of(False, rules).step(type(buffer)), picks_for(index, size)
    writes = warning_of_doubts(lambda doubts: _planned(step, buffer, batch, picks, doubts))
    _commit(writes, step, buffer, batch)


def derived_put(obj: object, indices: Index, other: object) -> None:
    call = enclosing(obj, _Put)
    picks = picks_for(indices, call.run.picks.total if call.run else size_of(obj, call.rules))
    step = _Put.of(False, call.rules).cached(_Put.without_own_put, type(obj))
    _commit(_planned(step, obj, other, picks, QUIET), step, obj, other)


def _planned(step: Step, buffer: object, batch: object, picks: Picks, doubts: Doubts) -> Writes:
    writes = Writes(picks)
    writes.doubts = doubts
    step(buffer, batch, writes, 0)
    return writes


def _commit(writes: Writes, step: Step, buffer: object, batch: object) -> None:
    try:
        writes.commit()
    except Exception as error:
        if writes.own_at is not None:
            step(buffer, batch, writes.raising(writes.own_at, error), 0)
        raise


class _Put(RowWalk[bool]):
    """It writes nothing itself. It checks each pair, and adds to the `Writes`.

    Its setting is whether it is within a type that counts even a single value as one for each row.
    """

    operations = ("put", "split")

    def tensor(self, plan: Plan) -> Step:
        dim = self.rules.dim

        def step(target: Tensor, source: Any, writes: Writes, depth: Depth) -> None:
            if target.ndim:
                source = (
                    source if isinstance(source, Tensor) else _as_tensor(source, target, writes)
                )
                writes.add_tensor(target, source, dim)
            elif getattr(source, "ndim", 0):
                raise StructureError(
                    "the buffer has a 0-dim tensor here, and so no rows for these."
                )

        return step

    def items(self, plan: Plan) -> Step:
        dim, is_marked = self.rules.dim, self.rules.flags & LIST or issubclass(plan.cls, Rows)

        def step(target: Any, source: Any, writes: Writes, depth: Depth) -> None:
            rows = sure_items_of(target, dim, writes.picks.total)
            if plan.is_leaf and isinstance(source, Tensor):
                source = source.numpy(force=True)
            new = [source] if type(writes.picks) is One else items_of(source, dim)
            if new is None:
                raise different_kinds(plan.cls, source)
            if plan.is_leaf:
                writes.add_array(rows, new)
            elif not is_marked and (holds_tensors(list(new)) or looks_collated(new)):
                raise StructureError(
                    "these items would make this list read as fields. Make it Rows, or mark it "
                    "Keep.LIST."
                )
            elif isinstance(target, MutableSequence):
                writes.add_items(target, new)
            else:
                raise StructureError(
                    f"{instance_of(plan.cls)} cannot be changed in place. Make it a list."
                )

        return step

    def plain(self, plan: Plan) -> Step:
        def step(target: object, source: object, writes: Writes, depth: Depth) -> None:
            refuse_unknown_tensors(target, plan)
            if (target is None) != (source is None) or (
                type(source) is not plan.cls
                and (items_of(source) is not None or any(leaf.ndim for leaf in leaves(source)))
            ):
                raise different_kinds(plan.cls, source)
            if self.setting and writes.count and not same_value(target, source, loosely=True):
                writes.doubts.meet(
                    "this was read as a constant of the whole buffer and left as it is, but the "
                    "new rows have another value. Give the buffer one for each sample, as collate "
                    "does. For a constant, mark it Keep.WHOLE."
                )

        return step

    def fields(self, plan: Plan, lanes: Lanes) -> Step:
        loop = zip_folding(plan, lanes, opposites, is_two_way=True)

        def with_row_state(target: object, source: object, writes: Writes, depth: Depth) -> None:
            loop(target, source, writes, depth)
            for name in plan.form.row_state:
                old, new = vars(target).get(name), getattr(source, name, None)
                if old and new and (len(old), len(new)) == (writes.picks.total, writes.count):
                    writes.add_items(old, new)
                elif old:
                    writes.add(lambda name=name: vars(target).update({name: None}))  # type: ignore[misc]

        return with_row_state if plan.form.row_state else loop

    def counted(self, plan: Plan, name: str, rules: Rules) -> Step:
        inner = self.under(rules).step(plan.cls)

        def step(target: object, source: object, writes: Writes, depth: Depth) -> None:
            counts, new = counts_in(writes.parent, name), counts_in(writes.parent, name, 1)
            if (old := [counts[at] for at in writes.picks.positions]) != new:
                raise StructureError(
                    f"the samples that would be replaced own {old} rows, and the new ones {new}. "
                    "A put cannot resize a buffer: use take and concat."
                )
            inner(target, source, writes.for_rows(writes.picks.within(counts)), depth)

        return step

    def has_rows(self, obj: object, *context: Any) -> bool:
        return is_per_sample(obj, context[1].picks.total, self.rules, context[1])

    def by_own_operation(self, plan: Plan) -> Step:
        def step(target: object, source: object, writes: Writes, depth: Depth) -> None:
            if self.setting and plan.kind == SEQUENCE and _is_one_value(target, source, writes):
                batch: object = Rows([source] * writes.count)
            else:
                batch = _as_batch(target, source, writes, self.rules)
            if plan.is_tensor:  # Its shapes can be checked now, while nothing is written.
                trial = Writes(Picks(writes.picks.indices, writes.picks.total))
                self.tensor(plan)(target, batch, trial, depth)
            indices, total = writes.picks.indices, writes.picks.total
            write = partial(OwnCall(target, self, writes), plan.operations["put"], indices)

            def save() -> Write:
                try:
                    return partial(
                        write, Take.of(None, self.rules).walk(target, Picks(indices, total))
                    )
                except StructureError:  # The type has no way to give its rows.
                    return lambda: None

            writes.add_own(partial(write, batch), save)

        return step if "put" in plan.operations else self.without_own_put(plan)

    def without_own_put(self, plan: Plan) -> Step:
        """A type with its own `split` is made anew with the rows replaced, and then copied over."""
        if plan.form.pads_children and not self.rules.dim:  # Its children have its rows.
            return self.of(True, self.rules).derive(plan)
        derived = self.derive(plan)

        def step(target: object, source: object, writes: Writes, depth: Depth) -> None:
            picks = writes.picks
            call = OwnCall(target, Split.of(None, self.rules), Cuts([picks.total]))
            Split.own_parts(plan, call)
            if call.was_derived:
                derived(target, source, writes, depth)
            elif writes.count and _has_rows(target, plan):
                _put_by_taking(target, _as_batch(target, source, writes, self.rules), writes)

        return step if "split" in plan.operations else derived


def _is_one_value(target: object, source: object, writes: Writes) -> bool:
    """Whether `source` is a bare item for the sequence `target`, and not a batch of items."""
    if are_related(target, source):
        return False
    return type(writes.picks) is One or (items_of(source) is None and not holds_tensors(source))


def _has_rows(obj: object, plan: Plan) -> bool:
    own = plan.operations.get("batch_size")
    return own is None or own(obj) is not NotImplemented


def _as_tensor(source: object, target: Tensor, writes: Writes) -> Tensor:
    """A sample may hold numbers, lists of them and arrays, as for `collate`."""
    if isinstance(source, int | float | complex):
        return torch.tensor(source, dtype=torch.double if isinstance(source, float) else None)
    if is_numpy(type(source), "ndarray", "number", "bool_"):
        return from_array(source)
    if type(source) is list and type(writes.picks) is One and holds_numbers(source):
        with suppress(ValueError, TypeError):
            found = torch.tensor(source)
            return torch.tensor(source, dtype=torch.double) if found.is_floating_point() else found
    raise different_kinds(type(target), source)


def _as_batch(target: object, source: object, writes: Writes, rules: Rules) -> object:
    """`source` as a batch for a type's own operation."""
    operations = plan_of(type(target)).operations
    # The samples of a type with only its own `split` are batches already.
    is_sample = type(writes.picks) is One and (
        "uncollate" in operations or "split" not in operations
    )
    batch = collate([source], keep=Axis(rules.dim)) if is_sample else source
    if not (
        are_related(target, batch) or (isinstance(target, Tensor) and isinstance(batch, Tensor))
    ):
        shared_kinds(plan_of(type(target)), batch)
    if (size := size_of(batch, rules._replace(keep=()))) != writes.count:
        raise StructureError(f"the index picks {writes.count} rows, but this has {size}.")
    return batch


def _put_by_taking(target: object, batch: object, writes: Writes) -> None:
    picks = writes.picks
    replaced = split(take(target, picks.indices), 1)
    if list(map(_outline, replaced)) != list(map(_outline, split(batch, 1))):
        raise StructureError(
            f"{instance_of(type(target))} can be written in place only with samples of the same "
            "shapes and plain values. Register a `put` operation for it, or use take and concat."
        )
    order = list(range(picks.total))
    for source, position in enumerate(picks.positions, picks.total):
        order[position] = source
    new = take(concat([target, transfer(batch, leaves(target)[0].device)]), order)
    apply(writes.add_whole, target, new)


def _outline(sample: object) -> object:
    found, structure = flatten(sample)
    return [leaf.shape for leaf in found], structure
