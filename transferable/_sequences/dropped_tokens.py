"""Finding the tokens that `trim` or `unpad` would drop. A token is any value but the padding.

A field may have the mask's shape by chance, as the targets of a translation do beside its sources.
The search runs on each field's device, and its answers reach the host in one copy.
"""

from typing import Any

import torch
from torch import Tensor

from transferable._devices.accelerator import HOST
from transferable._rows.data import is_array, kind_of
from transferable._rows.indexing.index import sent


class DroppedTokenSearch:
    """Searches fields for tokens outside `kept`, a boolean `[B, S]` or `[1, S]` tensor."""

    def __init__(self, kept: Tensor) -> None:
        self._dropped = ~kept
        self._dropped_on: dict[torch.device, Tensor] = {}
        # For each field so far, whether it would lose a token. An answer may lie on a device.
        self._answers: list[Any] = []

    def add(self, field: Any, padding: complex) -> None:
        """Search a `[B, S, ...]` tensor or array, without waiting. NaN is never a token."""
        device = HOST if is_array(field) else field.device
        if device.type == "meta":
            self._answers.append(False)
            return
        if device not in self._dropped_on:
            self._dropped_on[device] = sent(self._dropped, device)
        dropped = self._dropped_on[device].reshape(*self._dropped.shape, *[1] * (field.ndim - 2))
        is_token = (field != padding) & (field == field)
        self._answers.append((is_token & kind_of(field).from_tensor(dropped)).any())

    def read_with(self, numbers: Tensor) -> tuple[list[int], list[bool]]:
        """A 1-D int64 tensor as a list, and the answer for each field. Each device is read once."""
        answers = [each for each in self._answers if isinstance(each, Tensor)]
        read = {}
        for device in {numbers.device, *[each.device for each in answers]}:
            parts = [each.long()[None] for each in answers if each.device == device]
            parts += [numbers] if numbers.device == device else []
            read[device] = iter(torch.cat(parts).tolist())
        found = [bool(next(read[x.device]) if isinstance(x, Tensor) else x) for x in self._answers]
        return list(read[numbers.device]), found
