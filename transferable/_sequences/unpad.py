"""`unpad`, and the `Sequences` that put the padding back."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from transferable._devices.accelerator import HOST
from transferable._messages.errors import StructureError
from transferable._messages.formatting import plural
from transferable._rows.data import is_array, kind_of
from transferable._rows.indexing.index import Picks
from transferable._rows.joining.numbers import as_tensor
from transferable._rows.joining.padding import check_fits, claim_bare_value
from transferable._rules.arguments import rules_for
from transferable._rules.keep import KeepRules
from transferable._rules.rules import Rules
from transferable._sequences.fields import Keys, TokenFields, described, is_dense, tokens_at
from transferable._sequences.layout import Layout, layout_of
from transferable._sequences.walk import change_all_data
from transferable._walk.keys import check_keys
from transferable._walk.walk import entry_point

T = TypeVar("T")


@entry_point
def unpad(
    batch: "T", mask: "Any", fields: "Keys | None" = None, *, keep: "KeepRules | None" = None
) -> "tuple[T, Sequences]":
    """Remove a batch's padding and lay its tokens end to end: ``[B, S]`` becomes ``[total]``.

    `batch`, `mask` and `fields` are as for :func:`trim`. For `keep`, see
    :class:`transferable.Keep`. On an accelerator it waits once.

    Returns:
        The new batch, and the :class:`Sequences` that say where its tokens came from.

    Example:
        >>> import torch, transferable as tr
        >>> batch = {"ids": torch.tensor([[5, 6, 0], [7, 0, 0]]), "name": ["a", "b"]}
        >>> flat, sequences = tr.unpad(batch, batch["ids"] != 0, fields=["ids"])
        >>> flat["ids"], sequences.lengths, sequences.position_ids
        (tensor([5, 6, 7]), tensor([2, 1]), tensor([0, 1, 0]))
    """
    selected = TokenFields(batch, mask, fields, keep)
    used = selected.used
    ones = used.long()  # On XLA, a sum of bools can be a bool.
    lengths = ones.sum(1)
    counts = selected.read_checked(lengths, lambda: used)
    if used.is_cpu:
        places = used.flatten().nonzero().flatten()
    else:  # `nonzero` would wait again, to learn the total.
        ordinals = torch.arange(1, sum(counts) + 1, device=used.device)
        places = torch.searchsorted(ones.flatten().cumsum(0), ordinals)
    picks = Picks(places, used.numel())

    def pick(grid: Any, layout: Layout) -> Any:
        return layout.flat_in_place(tokens_at(picks, grid))

    width = used.shape[1]
    offsets, position_ids = _offsets_and_positions(ones, lengths, places)
    longest = max(counts, default=0)
    flat, _, passed_over = selected.change(pick)
    lookalikes = tuple(passed_over) if len(places) == len(counts) else ()
    return flat, Sequences(lengths, offsets, position_ids, longest, places, width, lookalikes)


def _offsets_and_positions(ones: Tensor, lengths: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """The `offsets` and `position_ids` of a `Sequences`. `ones` is the mask as int64."""
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    return offsets.int(), ones.cumsum(1).flatten().index_select(0, places) - 1


@dataclass(frozen=True, eq=False)  # torch.compile cannot construct a frozen attrs class.
class Sequences:
    """Where the tokens of a batch came from. :func:`unpad` makes one, on the mask's device.

    Attributes:
        lengths: The number of tokens in each row.
        offsets: Where each row's tokens start, and then the total. They are int32, as attention
            kernels want their ``cu_seqlens``.
        position_ids: For each token, the number of tokens before it in its row.
        max_length: The greatest length, as an int.

    Example:
        >>> import torch, transferable as tr
        >>> ids = torch.tensor([[5, 6, 0], [7, 0, 0]])
        >>> flat, sequences = tr.unpad(ids, ids != 0)
        >>> sequences.offsets.tolist(), sequences.pad(flat * 10).tolist()
        ([0, 2, 3], [[50, 60, 0], [70, 0, 0]])
    """

    lengths: Tensor
    offsets: Tensor
    position_ids: Tensor
    max_length: int
    # The place of each token in the flattened mask, and the number of columns in the mask.
    _places: Tensor = field(repr=False)
    _width: int = field(repr=False)
    # With as many tokens as rows, no size tells `pad` that a field has an item for each row. So in
    # that case alone, these are the tensors and arrays that `unpad` left as they were.
    _lookalikes: tuple[Any, ...] = field(default=(), repr=False)

    @entry_point
    def pad(self, flat: T, value: complex = 0, *, keep: "KeepRules | None" = None) -> T:
        """Put each token back in its place, so that ``[total, ...]`` is ``[B, S, ...]`` again.

        Args:
            flat: Any nesting of tensors and arrays that have an item for each token.
            value: What to fill the other places with. A :class:`Pad` annotation wins over it.
            keep: Rules for single fields. See :class:`transferable.Keep`. A field under
                ``Keep.WHOLE`` stays as it is.
        """
        shape = (len(self.lengths), self._width)
        picks, memo = Picks(self._places, shape[0] * shape[1]), dict[Any, Any]()

        def spread(field: Any, rules: Rules) -> Any:
            layout = self._checked_layout(field, rules)
            if value and rules.fill is None:
                claim_bare_value(value, memo, "Pad each in a call of its own, or give it a Pad.")
            fill = value if rules.fill is None else rules.fill.value
            tokens = layout.flat_in_front(field)
            if fill:
                check_fits(fill, as_tensor(tokens[:0], like=tokens).dtype)
            places = picks.on(HOST if is_array(tokens) else tokens.device)
            canvas = kind_of(tokens).spread(tokens, places, picks.total, fill)
            return layout.padded_in_place(canvas.reshape(*shape, *tokens.shape[1:]))

        padded: T = change_all_data(spread, flat, check_keys(flat, rules_for(keep)))
        return padded

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from 0.3 may lack the offsets and the position ids."""
        vars(self).update(state)
        if not {"offsets", "position_ids"} <= state.keys():
            ones = self._places.new_zeros(len(self.lengths), self._width)
            ones.view(-1)[self._places] = 1
            found = _offsets_and_positions(ones, self.lengths, self._places)
            vars(self).update(offsets=found[0], position_ids=found[1])

    def _checked_layout(self, field: Any, rules: Rules) -> Layout:
        if any([field is each for each in self._lookalikes]):  # noqa: C419 - It has to compile.
            raise StructureError(
                "unpad left this field as it was, so it has an item for each row, and pad takes "
                "one for each token. Leave it out, or mark it Keep.WHOLE in keep=."
            )
        total = len(self._places)
        layout = layout_of(rules, field.ndim + 1) if is_dense(field) else None
        if layout is None or field.shape[layout.tokens] != total:
            where = f" in dimension {layout.tokens}" if layout else ""
            raise StructureError(
                f"this is {described(field)}, and pad takes {plural(total, 'token')}{where}. "
                "Reshape it, or give it the Axis of its tokens in keep=. If it has no tokens, "
                "leave it out, or mark it Keep.WHOLE."
            )
        return layout
