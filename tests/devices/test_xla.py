"""What only XLA can show: it checks no index, and counts the kernels left to the host."""

import pytest
import torch
from torch_xla.debug import metrics

import transferable as tr
from tests.core.devices.test_copy import train, trained
from tests.devices.test_every_function import CASES
from tests.support import t


def fallbacks(function):
    """The operators that XLA ran on the host during `function()`."""
    metrics.clear_all()
    function()
    return [name for name in metrics.counter_names() if name.startswith("aten::")]


def test_a_fallback_is_noticed(device):
    x = t(1, 2).to(device)
    assert "aten::searchsorted.Tensor" in fallbacks(lambda: torch.searchsorted(x, x))


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("put", "take"))])
def test_an_index_needs_no_kernel_of_the_hosts(device, name):
    assert fallbacks(lambda: CASES[name](lambda batch: tr.transfer(batch, device))) == []


@pytest.mark.parametrize("outside", [2, -3])
@pytest.mark.parametrize("as_index", [lambda x: x, lambda x: (x, x * 0), lambda x: x[None]])
def test_an_index_that_is_out_of_range_is_refused(device, outside, as_index):
    buffer, index = torch.zeros(2, 2, device=device), as_index(t(0, outside).to(device))
    with pytest.raises(IndexError, match=f"index {outside} is out of range"):
        tr.take(buffer, index)
    with pytest.raises(IndexError, match=f"index {outside} is out of range"):
        tr.put(buffer, index, torch.ones(2, 2))
    assert not buffer.any()


def test_a_model_is_not_parted_from_its_optimizer(device):
    model, optimizer = trained()
    with pytest.raises(tr.LeftBehindError, match="Move the module first"):
        tr.transfer((model, optimizer), device)
    assert model.weight.is_cpu
    before = tr.transfer(model, device).weight.detach().cpu()
    train(model, torch.optim.Adam(model.parameters()))
    assert (model.weight.device.type, model.weight.cpu().equal(before)) == (device, False)
