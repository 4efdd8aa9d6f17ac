"""The functions that make and use several batch dimensions."""

import operator
import reprlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from math import prod
from typing import Any, TypeVar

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
        keep: Rules, as for :func:`transfer`.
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
    with suppress(StructureError):
        collate(given, keep=keep)
        hint = "If these are single samples, and not batches, use collate."
        error.args = (f"{error.args[0]}\n{hint}",)


@entry_point
def reshape(
    batch: T, shape: int | Sequence[int], *, ndim: int = 1, keep: KeepRules | None = None
) -> T:
    """Give the first `ndim` batch dimensions another shape, with views where torch gives them.

    ``reshape(rollout, -1, ndim=2)`` makes ``[T, N]`` one dimension. One size may be -1.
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


@entry_point
def where(mask: Any, a: Any, b: Any, *, keep: KeepRules | None = None) -> Any:
    """Each row from `a` where `mask` is true, and otherwise from `b`.

    Args:
        mask: A boolean tensor, array or list. It has as many dimensions as it spans.
        a: A batch, whose devices the result has. Two dtypes are promoted, as in torch.
        b: A batch of the same structure. Either may be a number instead, if the other has only
            tensors and arrays: ``where(done, 0, state)``.
        keep: Rules, as for :func:`transfer`.
    """
    mask = as_index(mask)
    if not mask.ndim or (mask.dtype is not torch.bool and mask.numel()):
        raise TypeError(
            f"the mask must be boolean and have a dimension, but is {mask.dtype} of the shape "
            f"{list(mask.shape)}. Pass mask.bool(), or compare it."
        )
    if mask.dtype is not torch.bool:
        mask = mask.bool()
    if is_number(type(a)):
        mask, a, b = mask.logical_not(), b, a
    table, choice = table_of(a, keep), Choice(mask)
    if (shape := table.shape(mask.ndim)) != choice.shape:
        raise IndexError(
            f"a mask of {list(mask.shape)} does not fit a batch of {list(shape)}. Give the mask "
            "the batch dimensions alone, and give an Axis to a field whose rows do not come first."
        )
    return table.fill(choice, b) if is_number(type(b)) else table.where(choice, b)


def as_shape(shape: Any) -> Shape:
    if type(shape) is int:  # To ask whether it is a tensor takes longer than all the rest.
        return (shape,)
    sizes = shape.tolist() if isinstance(shape, Tensor) else shape
    return tuple(map(operator.index, sizes if isinstance(sizes, (tuple, list)) else [sizes]))
