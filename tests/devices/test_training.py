"""The demo's model trains on the device as it does on the host."""

import runpy

import pytest
import torch
from torch.utils.data import DataLoader, Subset

import transferable as tr
from tests.support import ROOT


def losses(demo, device):
    torch.manual_seed(0)
    model = demo["Model"]().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    loader = DataLoader(Subset(demo["Characters"](), [*range(32)] * 6), 32, collate_fn=tr.collate)
    found = []
    for batch in tr.prefetch(loader, model.device):
        assert (type(batch), batch.is_space.device.type) == (demo["Batch"], device)
        loss = torch.nn.functional.cross_entropy(model(batch), batch.label.value)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return found


def test_the_demo_trains_through_prefetch(device):
    demo = runpy.run_path(ROOT / "docs/examples/char_model.py")
    found = losses(demo, device)
    assert found == pytest.approx(losses(demo, "cpu"), rel=0.01)
    assert found[-1] < found[0] / 2
