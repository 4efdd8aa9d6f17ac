"""`gather_rows`: an `all_gather`, then a `concat`, and then one row for each id."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from transferable._arrays import array_classes
from transferable._distributed.collectives import gather
from transferable._distributed.world import World
from transferable._messages.errors import StructureError
from transferable._rows.operations import batch_size, concat, take
from transferable._rules.arguments import Padding, rules_for
from transferable._rules.keep import AS_IS, WHOLE, KeepRules
from transferable._rules.rules import Rules
from transferable._tree.apply import Map, apply, leaves
from transferable._walk.selector import TENSORS
from transferable._walk.walk import Step, call, entry_point, leave

T = TypeVar("T")


@entry_point
def gather_rows(
    batch: T | None,
    *,
    ids: Any = None,
    pad: Padding | None = None,
    keep: KeepRules | None = None,
    sync_grads: bool = False,
    group: dist.ProcessGroup | None = None,
) -> T:
    """Join every rank's rows into one batch, in rank order, as :func:`~transferable.concat` does.

    Args:
        batch: This rank's batch, which may have no rows. It is not changed. A rank with no batch
            passes ``None``. If all ranks do, the result is ``None``.
        ids: One integer for each row. The result is sorted by them, and has only the lowest rank's
            copy of a repeat. A rank with no batch may leave them out.
        pad: What to fill tensors of unequal sizes with. See :class:`transferable.Pad`.
        keep: Rules for single fields. See :class:`transferable.Keep`.
        sync_grads: Whether this rank's rows get the sum of all ranks' gradients. Every rank must
            then call backward. Without it, the result is detached.
        group: The process group, by default the world.

    Raises:
        StructureError: The batches cannot be joined, or the ranks disagree on the other arguments
            or on which tensors require grad. If one rank raises, all do.

    Example:
        >>> import torch, transferable as tr
        >>> outputs = {"score": torch.tensor([0.9, 0.1]), "name": ["b", "a"]}  # of this rank
        >>> tr.distributed.gather_rows(outputs, ids=[1, 0])  # each id once, and in order
        {'score': tensor([0.1000, 0.9000]), 'name': ['a', 'b']}
    """

    def check() -> tuple[Rules, Tensor | None]:
        rules_for(keep, pad)  # Called only to refuse a malformed `keep` or `pad`.
        checked = None if ids is None else _checked_ids(ids, batch, keep)
        return rules_for(keep), None if batch is None else checked

    world = World(group)
    name = "gather_rows" + _argument_text("pad", pad) + _argument_text("keep", keep)
    gathered, ids_by_rank = gather(name, batch, world, sync_grads, check)
    # From here on the ranks have the same values, so all raise or none does.
    batches = [each for each in gathered if each is not None]
    if not batches:
        return cast(T, None)
    joined = _join(batches, pad, keep)
    if not ids_by_rank:
        return joined
    _require_ids_of_all(dict(zip(world.ranks, gathered, strict=True)), ids_by_rank)
    ordered, order = torch.cat(list(ids_by_rank.values())).sort(stable=True)
    if not len(order):
        return joined
    is_first = torch.ones_like(order, dtype=torch.bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    return take(joined, order[is_first], keep=keep)


def _join(batches: list[T], pad: Padding | None, keep: KeepRules | None) -> T:
    """`concat`, with advice for a rank that sent `{}` or `[]` for want of a batch."""
    _compare_constants(batches, pad, keep)
    try:
        return concat(batches, pad=pad, keep=keep)
    except StructureError as error:
        if any(type(each) in (dict, list, tuple) and not each for each in batches):
            error.add_note("A rank with no batch passes None to gather_rows, and not {} or [].")
        raise


def _require_ids_of_all(batches: dict[int, Any], ids: dict[int, Tensor]) -> None:
    """Refuse a rank that sent a batch without ids, though another sent ids. Both are by rank."""
    for rank, batch in batches.items():
        if batch is not None and rank not in ids:
            raise StructureError(
                f"the ranks disagree: rank {min(ids)} called gather_rows with ids, and rank {rank} "
                "without. Pass ids= on every rank that has a batch."
            )


def _argument_text(name: str, argument: object) -> str:
    """An argument as the ranks compare it, such as ", pad={'x': 0}", or "" for None.

    A mapping's keys are sorted, since their order may differ between ranks.
    """
    if isinstance(argument, Mapping):
        argument = {key: argument[key] for key in sorted(argument, key=repr)}
    return "" if argument is None else f", {name}={argument!r}"


def _checked_ids(ids: Any, batch: object, keep: KeepRules | None) -> Tensor:
    """`ids` as a host tensor. Refuses anything but one integer for each row of `batch`."""
    listed = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(listed, Sequence) or not _are_integers(listed):
        raise StructureError(f"ids= takes one integer for each row, but got {reprlib.repr(ids)}.")
    numbers = list(map(int, listed))
    try:
        size = 0 if batch is None else batch_size(batch, keep=keep)
    except StructureError:
        if numbers:
            raise
        size = 0  # A batch with no rows may be readable only together with the other ranks'.
    if size != len(numbers):
        raise StructureError(f"ids= has {len(numbers)} integers, but the batch has {size} rows.")
    if size:
        _refuse_single_values(batch, keep)
    return torch.tensor(numbers, dtype=torch.long, device="cpu")


def _are_integers(values: Sequence[object]) -> bool:
    return all(type(value) is int or _is_integer(value) for value in values)


def _is_integer(value: object) -> bool:
    """Whether `value` is Python's or NumPy's integer, or a 0-dim tensor of one, but no bool."""
    value = value.tolist() if isinstance(value, Tensor) else value
    return isinstance(value, Integral) and not isinstance(value, bool)


def _refuse_single_values(batch: object, keep: KeepRules | None) -> None:
    """Refuse a value that stands for all of a rank's rows, such as a mean loss.

    Repeated rows are counted in such a value, and cannot be taken out. `concat` stacks these
    values, so a join of no rows shows which they are: they gain a dimension.
    """

    def refuse_stacked(before: Any, after: Any) -> Any:
        if after.ndim > before.ndim:
            raise StructureError(
                "this has one value for all the rows, so ids= cannot drop the repeats from it. "
                "Give it a value for each row, as reduction='none' does, or send it apart."
            )
        return before

    data = (Tensor, *array_classes())
    if any(not each.ndim for each in leaves(batch, on=data)):
        rowless = take(batch, slice(0), keep=keep)
        apply(refuse_stacked, rowless, concat([rowless], keep=keep), on=data)


def _compare_constants(batches: list[Any], pad: Padding | None, keep: KeepRules | None) -> None:
    """Refuse tensors under `Keep.WHOLE` whose values differ between the ranks.

    On an accelerator `concat` compares only their shapes, so a trial join is made with those
    tensors on the host.
    """
    moved: list[Tensor] = []

    def to_host(tensor: Tensor) -> Tensor:
        if tensor.is_cpu or tensor.is_meta:
            return tensor
        moved.append(tensor)
        return tensor.cpu()

    walk = _Constants.of(TENSORS).under(rules_for(keep))
    on_host = [walk.walk(batch, to_host) for batch in batches]
    if moved:
        concat(on_host, pad=pad, keep=keep)


class _Constants(Map):
    """Maps only the tensors that are under `Keep.WHOLE`."""

    obeys = AS_IS | WHOLE

    def at_leaf(self) -> Step:
        return call if self.rules.flags & WHOLE else leave

    def usual(self) -> None:
        return None
