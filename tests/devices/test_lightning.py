"""Lightning on one accelerator, to which DDP and FSDP move their inputs again."""

import contextlib
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import _create_fake_pg
from torch.utils.data import DataLoader

from tests.devices.conftest import IS_SIMULATED
from tests.frameworks.modules import trainer
from tests.ranks import LOOPBACK
from transferable import Keep, RegistrationError, collate
from transferable.integrations.fabric import Fabric
from transferable.integrations.lightning import LightningMixin

__test__ = IS_SIMULATED or torch.cuda.is_available()
pytestmark = pytest.mark.filterwarnings("ignore")


@dataclass(frozen=True)
class Record:
    x: Tensor
    times: Annotated[Tensor, Keep.DTYPE]
    lengths: Annotated[Tensor, Keep.DEVICE]


class Triple(NamedTuple):
    x: Tensor
    times: Annotated[Tensor, Keep.DTYPE]
    lengths: Annotated[Tensor, Keep.DEVICE]


class Net(LightningMixin, pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(2, 1), []

    def training_step(self, batch, index):
        x, times, lengths = batch.x, batch.times, batch.lengths
        self.seen.append(
            (x.device.type, x.dtype, times.device.type, times.tolist(), lengths.is_cpu)
        )
        return self.layer(x).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.trainer.model.parameters(), 0.1, foreach=False)


class Simulated(pl.accelerators.CPUAccelerator):
    def setup_device(self, device):
        pass

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device(torch.accelerator.current_accelerator().type, 0)]


class AnyDDP(pl.strategies.DDPStrategy):
    def _register_ddp_hooks(self):
        if IS_SIMULATED:  # The idle backend returns no gradients.
            self.model.register_comm_hook(None, noop_hook)


class AnyFSDP(pl.strategies.FSDPStrategy):
    """Lightning lets only a subclass run without CUDA."""


@pytest.fixture
def fit(device, monkeypatch, tmp_path):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", LOOPBACK)
    if IS_SIMULATED:
        complete_the_simulation(device, monkeypatch)
        # gloo does not know the device, and one rank has nothing to exchange.
        dist.Backend.register_backend("idle", _create_fake_pg, True, devices=["cpu", device])
    backend = "idle" if IS_SIMULATED else dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, (tmp_path / "store").as_uri(), world_size=1, rank=0)

    def fit(strategy, precision, cls):
        model, accelerator = Net().to(device), Simulated() if IS_SIMULATED else device
        samples = [cls(torch.rand(2), torch.tensor(1001.0), torch.tensor(2))] * 4
        options = {"accelerator": accelerator, "devices": 1, "use_distributed_sampler": False}
        run = trainer(strategy=strategy, precision=precision, **options)
        run.fit(model, DataLoader(samples, 2, collate_fn=collate))
        return model.seen

    yield fit
    dist.destroy_process_group()


def complete_the_simulation(device, monkeypatch):
    # Modules move back to the host at the end, while DDP still holds their parameters.
    torch.__future__.set_swap_module_params_on_conversion(False)
    # FSDP frees memory by resizing it, which the simulation cannot do.
    monkeypatch.setattr(torch.UntypedStorage, "resize_", lambda storage, size: storage)
    # FSDP asks the device's module for streams, and Lightning's DDP asks CUDA.
    module = torch.get_device_module(device)
    for name in ("Stream", "Event", "current_stream"):
        monkeypatch.setattr(module, name, getattr(torch.cpu, name), raising=False)
    for owner in (module, torch.cuda):
        monkeypatch.setattr(owner, "stream", contextlib.nullcontext, raising=False)
    monkeypatch.setattr(torch.cuda, "Stream", torch.cpu.Stream)


@pytest.mark.parametrize("cls", [Record, Triple])
def test_ddp_obeys_the_rules(fit, device, cls):
    seen = fit(AnyDDP(), "bf16-true", cls)
    assert seen == [(device, torch.bfloat16, device, [1001, 1001], True)] * 2


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed"])
def test_fsdp_obeys_the_rules(fit, device, precision):
    seen = fit(AnyFSDP(), precision, Record)
    assert seen == [(device, torch.bfloat16, device, [1001, 1001], True)] * 2


def test_fsdp_refuses_to_move_what_is_meant_to_stay(fit):
    with pytest.raises(RegistrationError, match=r"At batch.lengths: FSDP would move.*dataclass"):
        fit(AnyFSDP(), "32-true", Triple)


@pytest.mark.usefixtures("fit")
def test_fully_shard_refuses_it_too(device):
    class Layer(torch.nn.Linear):
        def forward(self, batch):
            return super().forward(batch.x), batch.lengths

    fabric = Fabric(accelerator=Simulated() if IS_SIMULATED else device, devices=1)
    layer = fully_shard(Layer(2, 1, device=device), mesh=init_device_mesh(device, (1,)))
    model = fabric.setup(layer, move_to_device=False)
    fields = torch.rand(2, device=device), torch.ones(2, device=device), torch.ones(2)
    with pytest.raises(RegistrationError, match=r"At batch.lengths: FSDP would move"):
        model(Triple(*fields))
    assert model(Record(*fields))[1].is_cpu
