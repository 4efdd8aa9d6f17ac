"""A module makes tensors with `self.device` and `self.dtype`, which stay right."""

import io

import pytest
import torch
from torch import nn

from transferable import DeviceDtypeModuleMixin


class Noisy(DeviceDtypeModuleMixin):
    def __init__(self, holds):
        super().__init__()
        self.register_buffer("steps", torch.tensor(0) if holds else None)
        if holds == "parameters":
            self.layers = nn.Sequential(nn.ReLU(), nn.Linear(2, 2))
        elif holds == "buffers":
            self.register_buffer("scale", torch.ones(2))

    def noise(self):
        noise = torch.rand(2, device=self.device, dtype=self.dtype)
        return noise.device.type, noise.dtype


any_module = pytest.mark.parametrize("holds", ["parameters", "buffers", None])


@pytest.mark.parametrize("name", ["device", "dtype"])
def test_read_only(name):
    with pytest.raises(AttributeError):
        setattr(Noisy(None), name, "cpu")


@any_module
def test_under_plain_parents(holds):
    module = Noisy(holds)
    parent = nn.Sequential(nn.ModuleDict({"a": module}))
    assert module.noise() == ("cpu", torch.float)
    parent.bfloat16()
    assert module.noise() == ("cpu", torch.bfloat16)
    parent.to("meta")
    assert module.noise() == ("meta", torch.bfloat16)
    parent.to_empty(device="cpu")
    assert module.noise() == ("cpu", torch.bfloat16)


@any_module
def test_assigned_state(holds):
    with torch.device("meta"):
        module = Noisy(holds)
    assert module.noise() == ("meta", torch.float)
    module.load_state_dict(Noisy(holds).double().state_dict(), assign=True)
    if holds:
        assert module.noise() == ("cpu", torch.double)
    assert module.to("cpu", torch.half).noise() == ("cpu", torch.half)


@any_module
def test_map_location(holds):
    file = io.BytesIO()
    torch.save(Noisy(holds).half(), file)
    file.seek(0)
    assert torch.load(file, map_location="meta", weights_only=False).noise() == ("meta", torch.half)


@any_module
@pytest.mark.parametrize("target", ["cuda:99", torch.long])
def test_a_failed_move(holds, target):
    module = Noisy(holds)
    with pytest.raises((AssertionError, RuntimeError, TypeError)):
        module.to(target)
    assert module.noise() == ("cpu", torch.float)
