"""The functions that make and use several batch dimensions."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from math import prod
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from transferable._messages.errors import StructureError
from transferable._rows.advice.offers import offer_readings
from transferable._rows.collate import collate, listed
from transferable._rows.data import is_number
from transferable._rows.indexing.grid import Choice
from transferable._rows.indexing.index import Shape, as_index
from transferable._rows.operations import reader_for, table_of
from transferable._rows.places import Top
from transferable._rules.keep import KeepRules
from transferable._walk.walk import entry_point

T = TypeVar("T")

MOST_ROWS = 1 << 40


@entry_point
def stack(batches: Iterable[T], dim: int = 0, *, keep: KeepRules | None = None) -> T:
    """Join batches of one size along a new batch dimension, such as the steps of a rollout.

    Each list of samples becomes ``Rows`` of ``Rows``. 0-dim tensors are stacked, and other values
    of the whole batch must be equal. To join single samples, use :func:`collate`.

    Args:
        batches: One or more batches of the same structure and size.
        dim: The place of the new dimension among the batch dimensions, counted from the first.
        keep: Rules for single fields. See :class:`transferable.Keep`.

    Example:
        >>> import torch, transferable as tr
        >>> steps = [{"obs": torch.rand(4, 8), "reward": torch.rand(4)} for _ in range(16)]
        >>> rollout = tr.stack(steps)
        >>> rollout["obs"].shape, rollout["reward"].shape
        (torch.Size([16, 4, 8]), torch.Size([16, 4]))
    """
    if operator.index(dim) < 0:
        raise ValueError("dim counts from the first batch dimension, since a batch has no last.")
    given = listed(batches, "stack", "batches")
    reader = reader_for(given, keep)
    try:
        stacked: T = reader.read(given[0], Top()).stack(given, dim)
    except StructureError as error:
        offer_readings(error, given, keep)
        _suggest_collate(error, given, keep)
        raise
    return stacked


def _suggest_collate(error: StructureError, given: Sequence[Any], keep: KeepRules | None) -> None:
    """`torch.stack` joins samples, so a user may well expect that of `stack`."""
    with suppress(Exception):  # A failure of this trial must not hide the error of the call.
        collate(given, keep=keep)
        hint = "If these are single samples, and not batches, use collate."
        error.args = (f"{error.args[0]}\n{hint}",)


@entry_point
def reshape(
    batch: T, shape: int | Sequence[int], *, ndim: int = 1, keep: KeepRules | None = None
) -> T:
    """Give a batch's leading dimensions another shape, with views where torch gives them.

    Args:
        batch: Any nesting of supported types. It is not changed.
        shape: The new sizes of those dimensions. One size may be -1.
        ndim: How many dimensions of `batch` to replace: 2 for a rollout of ``[T, N]``.
        keep: Rules for single fields. See :class:`transferable.Keep`.

    Example:
        >>> import torch, transferable as tr
        >>> rollout = {"obs": torch.rand(16, 4, 8), "reward": torch.rand(16, 4)}
        >>> flat = tr.reshape(rollout, -1, ndim=2)
        >>> flat["obs"].shape, flat["reward"].shape
        (torch.Size([64, 8]), torch.Size([64]))
    """
    if operator.index(ndim) < 1:
        raise ValueError(f"ndim must be at least 1, not {ndim}.")
    table, new = table_of(batch, keep), as_shape(shape)
    old = table.shape(ndim)
    total, known = prod(old), -prod(new)
    if new.count(-1) == 1 and known > 0:
        new = tuple([total // known if size == -1 else size for size in new])
    if prod(new) != total or min((0, *new)) < 0 or max((0, *new)) > MOST_ROWS:
        raise StructureError(f"a batch of {list(old)} cannot take the shape {reprlib.repr(shape)}.")
    reshaped: T = table.reshape(old, new)
    return reshaped


@overload
def where(mask: Any, a: complex, b: T, *, keep: KeepRules | None = None) -> T: ...
@overload
def where(mask: Any, a: T, b: Any, *, keep: KeepRules | None = None) -> T: ...
@entry_point
def where(mask: Any, a: Any, b: Any, *, keep: KeepRules | None = None) -> Any:
    """Return a batch with each row from `a` where `mask` is true, and otherwise from `b`.

    Args:
        mask: A boolean tensor, array or list. It has as many dimensions as it spans.
        a: A batch, whose devices the result has. Two dtypes are promoted, as in torch.
        b: A batch of the same structure. Either may be a number instead, if the other has only
            tensors and arrays: ``where(done, 0, state)``.
        keep: Rules for single fields. See :class:`transferable.Keep`.

    Example:
        >>> import torch, transferable as tr
        >>> state = {"hidden": torch.ones(3, 2), "steps": torch.tensor([5, 9, 2])}
        >>> done = torch.tensor([False, True, False])
        >>> state = tr.where(done, 0, state)
        >>> state["hidden"].tolist(), state["steps"].tolist()
        ([[1.0, 1.0], [0.0, 0.0], [1.0, 1.0]], [5, 0, 2])
    """
    mask = as_index(mask)
    if not mask.ndim or (mask.dtype is not torch.bool and mask.numel()):
        raise TypeError(
            f"the mask must be boolean and have a dimension, but is {mask.dtype} of the shape "
            f"{list(mask.shape)}. Pass mask.bool(), or compare it."
        )
    if mask.dtype is not torch.bool:
        mask = mask.bool()
    is_filled = is_number(type(a))
    table, choice = table_of(b if is_filled else a, keep), Choice(mask)
    if (shape := table.shape(mask.ndim)) != choice.shape:
        raise IndexError(
            f"a mask of {list(mask.shape)} does not fit a batch of {list(shape)}. Give the mask "
            "the batch dimensions alone, and give an Axis to a field whose rows do not come first."
        )
    if is_filled:
        return table.fill(choice, a)
    return table.fill(choice.opposite(), b) if is_number(type(b)) else table.where(choice, b)


def as_shape(shape: Any) -> Shape:
    if type(shape) is int:  # To ask whether it is a tensor takes longer than all the rest.
        return (shape,)
    sizes = shape.tolist() if isinstance(shape, Tensor) else shape
    return tuple(map(operator.index, sizes if isinstance(sizes, (tuple, list)) else [sizes]))
