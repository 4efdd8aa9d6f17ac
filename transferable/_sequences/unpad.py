"""`unpad`, and the `Sequences` that put the padding back."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from transferable._devices.accelerator import HOST
from transferable._messages.errors import StructureError
from transferable._rows.data import is_array, kind_of
from transferable._rows.indexing.index import Picks
from transferable._rows.joining.numbers import as_tensor
from transferable._rows.joining.padding import check_fits, claim_bare_value
from transferable._rules.rules import Rules
from transferable._sequences.fields import Keys, TokenFields, described, is_dense
from transferable._sequences.walk import change_all_data
from transferable._walk.walk import entry_point

T = TypeVar("T")


@entry_point
def unpad(batch: T, mask: Any, fields: Keys | None = None) -> "tuple[T, Sequences]":
    """Lay the used tokens of all rows end to end, so that ``[B, S, ...]`` is ``[total, ...]``.

    The arguments are those of :func:`trim`. On an accelerator it waits once.

    Returns:
        The new batch, and where its sequences lie. That has ``lengths``, int32 ``offsets`` and
        ``position_ids`` on the mask's device, the int ``max_length``, and ``pad(flat, value=0)``,
        which turns any nest of ``[total, ...]`` tensors back into ``[B, S, ...]``.
    """
    selected = TokenFields(batch, mask, fields)
    used = selected.used
    lengths = used.long().sum(1)  # On XLA, a sum of bools can be a bool.
    counts = selected.read_checked(lengths, lambda: used)
    if used.is_cpu:
        places = used.flatten().nonzero().flatten()
    else:  # `nonzero` would wait again, to learn the total.
        ordinals = torch.arange(1, sum(counts) + 1, device=used.device)
        places = torch.searchsorted(used.flatten().long().cumsum(0), ordinals)
    picks = Picks(places, used.numel())

    def pick(value: Any, rules: Rules) -> Any:
        tokens = value.reshape(used.numel(), *value.shape[2:])
        return picks.of_array(tokens, 0) if is_array(value) else picks.of_tensor(tokens, 0)

    width = used.shape[1]
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    starts = offsets.index_select(0, places // width)
    position_ids = torch.arange(len(places), device=used.device) - starts
    longest = max(counts, default=0)
    sequences = Sequences(lengths, offsets.int(), position_ids, longest, places, width)
    return selected.change(pick), sequences


@dataclass(frozen=True, eq=False)  # torch.compile cannot construct a frozen attrs class.
class Sequences:
    """Where the tokens of an unpadded batch came from."""

    lengths: Tensor
    # Where each sequence starts, and then the total.
    offsets: Tensor
    # The number of tokens before each one in its sequence.
    position_ids: Tensor
    max_length: int
    # The place of each token in the flattened mask, and the number of columns in the mask.
    _places: Tensor = field(repr=False)
    _width: int = field(repr=False)

    @entry_point
    def pad(self, flat: T, value: complex = 0) -> T:
        """Put each token back in its place. A :class:`Pad` annotation wins over `value`."""
        shape, total = (len(self.lengths), self._width), len(self._places)
        picks, memo = Picks(self._places, shape[0] * shape[1]), dict[Any, Any]()

        def spread(tokens: Any, rules: Rules) -> Any:
            if not is_dense(tokens) or tokens.shape[:1] != (total,) or rules.dim:
                raise StructureError(
                    f"this is {described(tokens)}, and pad takes [{total}, ...], with a row for "
                    "each token. Reshape it, or leave it out."
                )
            if value and rules.fill is None:
                claim_bare_value(value, memo, "Pad each in a call of its own, or give it a Pad.")
            fill = value if rules.fill is None else rules.fill.value
            kind = kind_of(tokens)
            if fill:
                check_fits(fill, as_tensor(tokens[:0], like=tokens).dtype)
            places = picks.on(HOST if is_array(tokens) else tokens.device)
            canvas = kind.spread(tokens, places, picks.total, fill)
            return canvas.reshape(*shape, *tokens.shape[1:])

        padded: T = change_all_data(spread, flat)
        return padded
