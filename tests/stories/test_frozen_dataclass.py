"""A frozen dataclass is cast and moved, by its own `.to` if it has one."""

from dataclasses import dataclass

import torch

from transferable import transfer


@dataclass(frozen=True)
class Batch:
    features: torch.Tensor
    ids: torch.Tensor


def test_without_its_own_to():
    batch = Batch(torch.rand(2), torch.tensor([30521]))
    assert transfer(batch, torch.bfloat16).ids.item() == 30521
    moved = transfer(batch, "meta", torch.bfloat16)
    assert (moved.features.is_meta, moved.features.dtype) == (True, torch.bfloat16)
    assert (moved.ids.is_meta, moved.ids.dtype) == (True, torch.long)
    assert (batch.features.is_cpu, batch.features.dtype) == (True, torch.float)


def test_its_own_to_does_the_work():
    calls = []

    class Custom(Batch):
        def to(self, device, dtype, non_blocking=False, dataset_idx=0):
            calls.append((device, dtype, non_blocking, dataset_idx))
            return Custom(self.features.to(device, dtype), self.ids)

    batch = {"batch": Custom(torch.rand(2), torch.tensor([1]))}
    moved = transfer(batch, "meta", torch.bfloat16, non_blocking=True)["batch"]
    assert calls == [(torch.device("meta"), torch.bfloat16, True, 0)]
    assert (moved.features.dtype, moved.ids.is_cpu) == (torch.bfloat16, True)
