"""A cached value that was read before a move is on the new device after it."""

from dataclasses import dataclass
from functools import cached_property

import pytest
import torch

from transferable import transfer


class Masked:
    @cached_property
    def mask(self):
        return self.ids != 0


@pytest.mark.parametrize("frozen", [False, True])
def test_it_is_recomputed_and_the_original_keeps_its_own(frozen):
    @dataclass(frozen=frozen)
    class Batch(Masked):
        ids: torch.Tensor

        @cached_property
        def device(self):
            return self.ids.device

    batch = Batch(torch.tensor([5, 0]))
    mask, device = batch.mask, batch.device
    moved = transfer(batch, "meta")
    assert moved.mask.is_meta
    assert moved.device.type == "meta"
    assert (batch.mask is mask, batch.device is device) == (True, True)
