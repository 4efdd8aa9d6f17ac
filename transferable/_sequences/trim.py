"""`trim`."""

from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from transferable._rows.data import kind_of
from transferable._rules.keep import KeepRules
from transferable._sequences.fields import Keys, TokenFields
from transferable._sequences.layout import Layout
from transferable._walk.walk import entry_point

T = TypeVar("T")


@entry_point
def trim(batch: T, mask: Any, fields: Keys | None = None, *, keep: KeepRules | None = None) -> T:
    """Drop the leading and trailing columns that no row uses. The results are contiguous.

    Args:
        batch: Any nesting of supported types. It is not changed.
        mask: A ``[B, S]`` tensor or array, in which nonzero means used.
        fields: The ``[B, S, ...]`` fields to cut, by keys as in ``keep=``. By default they are
            those with a :class:`Pad` annotation. Other fields stay as they are.
        keep: Rules, as for :func:`transfer`. A field's :class:`Axis` has its rows, and its columns
            come next, as in ``[3, B, S]``, unless its ``Pad(dim=)`` names another dimension.
    """
    selected = TokenFields(batch, mask, fields, keep)
    starts, stops = _spans(selected.used.any(0, keepdim=True))
    kept = partial(_within, starts, stops, selected.used.shape[1])
    span = slice(*selected.read_checked(torch.cat([starts, stops]), kept))

    def cut(grid: Any, layout: Layout) -> Any:
        return layout.padded_in_place(kind_of(grid).compact(grid[:, span]))

    trimmed: T = selected.change(cut).batch
    return trimmed


def _spans(used: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's first used column, and the column after its last. An unused row has `S` and 0."""
    counts = used.long().cumsum(1)  # On XLA, a sum of bools can be a bool.
    before_first, before_last = counts == 0, counts < counts[:, -1:]
    return before_first.long().sum(1), before_last.long().sum(1) + used.any(1).long()


def _within(starts: Tensor, stops: Tensor, width: int) -> Tensor:
    """The mask of the places from each row's start up to its stop."""
    columns = torch.arange(width, device=starts.device)
    return (starts[:, None] <= columns) & (columns < stops[:, None])
