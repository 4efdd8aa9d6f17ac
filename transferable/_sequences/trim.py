"""`trim`. A row's *span* runs from its first used column to its last."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any, Literal, SupportsIndex, TypeVar

import torch
from torch import Tensor

from transferable._rows.data import kind_of
from transferable._rows.indexing.index import Picks
from transferable._rules.keep import KeepRules
from transferable._sequences.fields import Keys, TokenFields, tokens_at
from transferable._sequences.layout import Layout
from transferable._walk.walk import entry_point

T = TypeVar("T")


@entry_point
def trim(
    batch: T,
    mask: Any,
    fields: Keys | None = None,
    *,
    align: Literal["left", "right"] | None = None,
    length: int | None = None,
    keep: KeepRules | None = None,
) -> T:
    """Drop the leading and trailing columns of a padded batch that no row uses.

    The results are contiguous. On an accelerator it waits once.

    Args:
        batch: Any nesting of supported types. It is not changed.
        mask: A ``[B, S]`` tensor or array, in which nonzero means used.
        fields: The ``[B, S, ...]`` fields to cut, by keys as in ``keep=``. By default they are
            those with a :class:`Pad` annotation. Other fields stay as they are. A mapping
            may give a field its ``Pad``, as in ``{"audio": Pad(dim=1)}``.
        align: First roll each row, so that its tokens start at the ``"left"`` edge, or end at the
            ``"right"`` one. Gaps between a row's tokens stay.
        length: With `align`, keep at most this many columns, from that side.
        keep: Rules for single fields. See :class:`transferable.Keep`. A field's :class:`Axis` has
            its rows, and its columns come next, as in ``[3, B, S]``, unless its ``Pad(dim=)`` names
            another dimension.

    Example:
        >>> import torch, transferable as tr
        >>> ids = torch.tensor([[0, 0, 5, 6, 0], [0, 1, 2, 3, 0]])
        >>> batch = {"ids": ids, "label": torch.tensor([1, 0])}
        >>> tr.trim(batch, ids != 0, fields=["ids"])["ids"].tolist()
        [[0, 5, 6], [1, 2, 3]]
        >>> tr.trim(ids, ids != 0, align="left", length=2).tolist()
        [[5, 6], [1, 2]]
    """
    _check_options(align, length)
    selected = TokenFields(batch, mask, fields, keep)
    trimmed: T = _sliced(selected) if align is None else _aligned(selected, align, length)
    return trimmed


def _check_options(align: object, length: object) -> None:
    if align not in (None, "left", "right"):
        raise ValueError(f"align must be 'left' or 'right', not {align!r}.")
    if length is None:
        return
    if align is None:
        raise TypeError(
            "length= needs a side. Add align='left' to keep the first tokens of each row, or "
            "align='right' to keep the last."
        )
    if not isinstance(length, SupportsIndex) or operator.index(length) < 0:
        raise ValueError(f"length must be an int of at least 0, not {length!r}.")


def _sliced(selected: TokenFields) -> Any:
    """The batch, cut to the one span that covers all its rows."""
    starts, stops = _spans(selected.used.any(0, keepdim=True))
    kept = partial(_within, starts, stops, selected.used.shape[1])
    span = slice(*selected.read_checked(torch.cat([starts, stops]), kept))

    def cut(grid: Any, layout: Layout) -> Any:
        return layout.padded_in_place(kind_of(grid).compact(grid[:, span]))

    return selected.change(cut).batch


def _aligned(selected: TokenFields, side: str, length: int | None) -> Any:
    """The batch, with each row's span at one side, and as wide as the longest span or `length`.

    A roll fills the other side with the row's own padding, so a field needs no value to fill with.
    """
    (rows, old_width), device = selected.used.shape, selected.used.device
    starts, stops = _spans(selected.used)
    sizes = selected.read_checked(stops - starts, partial(_within, starts, stops, old_width))
    longest = max([0, *sizes])
    width = longest if length is None else min(longest, int(length))

    firsts = starts if side == "left" else stops - width
    places = firsts[:, None] + torch.arange(width, device=device)
    places %= old_width
    places += old_width * torch.arange(rows, device=device)[:, None]
    picks = Picks(places.flatten(), rows * old_width)

    def roll(grid: Any, layout: Layout) -> Any:
        return layout.padded_in_place(tokens_at(picks, grid).reshape(rows, width, *grid.shape[2:]))

    return selected.change(roll).batch


def _spans(used: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's first used column, and the column after its last. An unused row has `S` and 0."""
    rows, width = used.shape
    if not width:  # `amax` refuses an empty dimension.
        return (used.new_zeros(rows, dtype=torch.long),) * 2
    ordinals = torch.arange(1, width + 1, dtype=torch.int32, device=used.device)
    return width - (used * ordinals.flip(0)).amax(1).long(), (used * ordinals).amax(1).long()


def _within(starts: Tensor, stops: Tensor, width: int) -> Tensor:
    """The mask of the places from each row's start up to its stop."""
    columns = torch.arange(width, device=starts.device)
    return (starts[:, None] <= columns) & (columns < stops[:, None])
