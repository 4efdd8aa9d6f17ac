"""`DeviceDtypeModuleMixin`: its device and dtype, and the batches that follow it."""

import copy
import importlib
import pickle
from dataclasses import dataclass
from typing import Annotated

import pytest
import torch
from torch import nn

from tests.support import TRACES_WHOLE, t
from transferable import DeviceDtypeModuleMixin, Keep, leaves, transfer


@dataclass(frozen=True)
class Tables:
    exact: Annotated[torch.Tensor, Keep.DTYPE]
    host: Annotated[torch.Tensor, Keep.DEVICE]


class Opaque:
    def __init__(self, x):
        self.x = x

    def to(self, device=None, dtype=None):
        return Opaque(self.x.to(device, dtype))


class Net(DeviceDtypeModuleMixin):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.register_batch("anchors", [t(), t(1, 2)])
        self.register_batch("prior", torch.distributions.Normal(t(), t(), validate_args=False))

    def forward(self, x):
        return self.layer(x)


class Noisy(Net):
    def forward(self, x):
        return self.layer(x) + self.anchors[0] + torch.ones(2, device=self.device, dtype=self.dtype)


def kinds(batch):
    return [(leaf.device.type, leaf.dtype) for leaf in leaves(batch)]


def test_adds_nothing_to_the_state():
    assert list(Net().state_dict()) == ["layer.weight", "layer.bias"]
    assert not list(Net().buffers())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_batches_follow_the_module(clone):
    original = nn.Sequential(Net())
    parent = clone(original).to("meta", torch.half)
    assert kinds(parent[0].anchors) == [("meta", torch.half), ("meta", torch.long)]
    parent.to_empty(device="cpu")
    assert kinds(parent[0].prior) == [("cpu", torch.half)] * 2
    assert kinds(original[0].prior) == [("cpu", torch.float)] * 2


def test_rules_and_own_to_are_obeyed():
    net = Net()
    net.register_batch("tables", Tables(t(1001.0), t()))
    net.register_batch("opaque", Opaque(t()))
    assert net.bfloat16().tables.exact.item() == 1001
    net.to("meta")
    assert kinds(net.tables) == [("meta", torch.float), ("cpu", torch.bfloat16)]
    assert kinds(net.opaque.x) == [("meta", torch.bfloat16)]


def test_a_cast_does_not_move_and_a_parameter_stays_tied():
    net = Net().to("meta")
    net.register_batch("opaque", Opaque(t()))
    net.register_batch("tied", [net.layer.bias])
    net.register_buffer("mean", t())
    net.register_batch("statistics", {"mean": net.mean})
    net.half()
    assert net.statistics["mean"] is net.mean
    assert kinds(net.opaque.x) == [("cpu", torch.half)]
    assert net.tied[0] is net.layer.bias


def test_assigning_and_deleting():
    net = Net()
    net.anchors = {"new": t()}
    del net.prior
    assert net.double().anchors["new"].dtype == torch.double
    assert not hasattr(net, "prior")


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [("layer", [], KeyError), ("a.b", [], KeyError), ("head", nn.ReLU(), TypeError)],
)
def test_bad_registrations(name, value, error):
    with pytest.raises(error, match=name):
        Net().register_batch(name, value)


def test_a_data_parallel_replica():
    replica = Net()._replicate_for_data_parallel()
    replica._former_parameters = {"weight": torch.empty(1, device="meta")}
    assert replica.device.type == "meta"


def test_batches_follow_each_data_parallel_replica(monkeypatch):
    def broadcast(tensors, devices, detach=False):
        """The one step of `replicate` that needs two GPUs."""
        return [[tensor.to(device) * 1 for tensor in tensors] for device in ("cpu", "meta")]

    replicate = importlib.import_module("torch.nn.parallel.replicate")
    monkeypatch.setattr(replicate, "_broadcast_coalesced_reshape", broadcast)
    net = Net()
    net.register_batch("tables", Tables(t(), t()))
    first, second = (each[0] for each in replicate.replicate(nn.Sequential(net), [0, 1]))
    assert first.anchors[0].is_cpu
    assert (second.anchors[0].is_meta, second.prior.loc.is_meta) == (True, True)
    assert (second.tables.exact.is_meta, second.tables.host.is_cpu) == (True, True)
    assert second(t().to("meta")).is_meta
    assert (type(net), net.anchors[0].is_cpu) == (Net, True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no TorchScript")
def test_jit_script():
    net = Net()
    assert torch.equal(torch.jit.script(net)(t()), net(t()))


def test_compile():
    net = Noisy()
    compiled = torch.compile(net, fullgraph=TRACES_WHOLE, backend="eager")
    assert torch.equal(compiled(t()), net(t()))
    compiled.double()
    assert compiled.dtype == compiled(t().double()).dtype == torch.double


@pytest.mark.parametrize("narrow", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_the_dtype_is_never_one_that_only_stores_weights(narrow):
    net = Net().half()
    net.layer.weight.data = net.layer.weight.data.to(narrow)
    assert transfer(t(1000.0), net.dtype).tolist() == [1000]
    assert net.dtype == torch.half
    assert net.to(narrow).dtype == net.to("meta").dtype == torch.half
    assert net.layer.bias.dtype == narrow
    assert net.double().dtype == torch.double
