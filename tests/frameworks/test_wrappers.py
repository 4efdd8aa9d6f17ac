"""What `forward` receives under torch's real DDP and FSDP, in a gloo world of one."""

import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning import fabric as lf
from lightning import pytorch as pl
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.utils.data import DataLoader

from tests.frameworks.test_lightning import trainer
from tests.ranks import LOOPBACK
from tests.support import run_python
from transferable import Keep, leaves
from transferable.integrations.fabric import Fabric
from transferable.integrations.lightning import LightningMixin

CPU = torch.device("cpu")
KEPT, LOW, MOVED = "cpu float32", "cpu bfloat16", "meta float32"


class Batch(NamedTuple):
    x: Tensor
    times: Annotated[Tensor, Keep.DTYPE]
    lengths: Annotated[Tensor, Keep.DEVICE]
    raw: Annotated[list, Keep.AS_IS]


@dataclass(frozen=True)
class Record:
    x: Tensor
    times: Annotated[Tensor, Keep.DTYPE]

    def __post_init__(self):
        assert self.x.shape == self.times.shape


class SelfMoving(NamedTuple):
    x: Tensor
    stays: Tensor

    def to(self, device=None, dtype=None):
        return SelfMoving(self.x.to(device, dtype), self.stays)


def batch():
    x, times = torch.rand(2), torch.tensor([1001.0, 1003.0])
    return {
        "tuple": Batch(x, times, torch.ones(2), [torch.ones(2)]),
        "record": Record(x, times),
        "own": SelfMoving(x, times),
        "plain": x,
    }


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(2, 1), []

    def forward(self, batch):
        self.seen.append({key: [place(x) for x in tensors(part)] for key, part in batch.items()})
        return self.layer(torch.ones(2, dtype=self.layer.weight.dtype)).sum()


def tensors(part):
    return leaves(tuple(part) if isinstance(part, tuple) else part)


def place(tensor):
    return f"{tensor.device.type} {str(tensor.dtype).removeprefix('torch.')}"


class Module(LightningMixin, pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch, index):
        return self.net(batch)

    validation_step = test_step = predict_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.trainer.model.parameters(), 0.1)


class OnHost:
    """Lightning's FSDP strategy wants a GPU only to name its device."""

    def _wrap(self, module):
        return FullyShardedDataParallel(
            module, mixed_precision=self.mixed_precision_config, device_id=CPU
        )

    def setup_module(self, module):
        return self._wrap(module)

    def _setup_model(self, model):
        return model if isinstance(model, FullyShardedDataParallel) else self._wrap(model)


class TrainerFSDP(OnHost, pl.strategies.FSDPStrategy):
    pass


class FabricFSDP(OnHost, lf.strategies.FSDPStrategy):
    pass


class Outer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.scale = Net(), torch.nn.Parameter(torch.ones(1))
        self.seen = self.net.seen

    def forward(self, batch):
        return self.scale * self.net(batch)


class BlockwiseFSDP(FabricFSDP):
    """The block casts its inputs too."""

    def setup_module(self, module):
        policy = MixedPrecision(param_dtype=torch.bfloat16, cast_forward_inputs=True)
        module.net = FullyShardedDataParallel(module.net, mixed_precision=policy, device_id=CPU)
        return super().setup_module(module)


def with_device_ids(ddp):
    """As on a GPU. Only the inputs go to the device, since gloo needs the weights on the host."""
    ddp.device_type, ddp.device_ids = "meta", [0]
    ddp.use_side_stream_for_tensor_copies = False
    return ddp


class TrainerDDP(pl.strategies.DDPStrategy):
    def _setup_model(self, model):
        return with_device_ids(super()._setup_model(model))


class FabricDDP(lf.strategies.DDPStrategy):
    def setup_module(self, module):
        return with_device_ids(super().setup_module(module))


def under_trainer(strategy, precision, stages=("fit",), module=Module):
    seen = []
    for stage in stages:
        model = module()
        run = trainer(strategy=strategy(), precision=precision, use_distributed_sampler=False)
        getattr(run, stage)(model, DataLoader([batch()] * 2, None, collate_fn=lambda each: each))
        seen += model.net.seen
    return seen


def launched(strategy, precision="32-true", cls=Fabric):
    fabric = cls(accelerator="cpu", strategy=strategy, precision=precision)
    fabric._launched = True  # The process group is there already.
    return fabric


def under_fabric(strategy, precision, net=None, cls=Fabric):
    fabric = launched(strategy, precision, cls)
    model = fabric.setup_module(net or Net())
    fabric.backward(model(batch()))
    fabric.backward(model(batch=batch()))
    assert all(parameter.grad is not None for parameter in model.parameters())
    return model.seen


def sharded(net):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    fully_shard(net, mesh=init_device_mesh("cpu", (1,)), mp_policy=policy)
    return net


class ShardedInside(Module):
    def configure_model(self):
        sharded(self.net)


def compiled_ddp():
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    class Quiet(Net):
        def forward(self, batch):
            return self.layer(torch.ones(2)), batch["tuple"].x, batch["tuple"].lengths

    graphs, counts = [], []
    model = launched(FabricDDP()).setup(torch.compile(Quiet(), backend=backend))
    for _ in range(4):
        outputs = model(batch())
        counts.append(len(graphs))
    return {"places": [place(each) for each in outputs[1:]], "graphs": counts}


def with_a_cycle():
    @dataclass
    class Node:
        parent: object = None

    class Ignoring(torch.nn.Linear):
        def forward(self, node):
            return super().forward(torch.ones(1)), node.parent is node

    node = Node()
    node.parent = node
    return launched(FabricDDP()).setup(Ignoring(1, 1))(node)[1]


def hooks_left_behind():
    net = Net()
    under_fabric(FabricDDP(), "32-true", net)
    return len(net._forward_pre_hooks)


def main():
    stages = ("fit", "validate", "test", "predict")
    return {
        "trainer fsdp mixed": under_trainer(TrainerFSDP, "bf16-mixed", stages),
        "trainer fsdp true": under_trainer(TrainerFSDP, "bf16-true"),
        "trainer fsdp2": under_trainer(lambda: "auto", "32-true", module=ShardedInside),
        "fabric fsdp mixed": under_fabric(FabricFSDP(), "bf16-mixed"),
        "fabric fsdp true": under_fabric(FabricFSDP(), "bf16-true"),
        "fabric fsdp2": under_fabric("auto", "32-true", sharded(Net())),
        "fabric fsdp blocks": under_fabric(BlockwiseFSDP(), "bf16-mixed", Outer()),
        "fabric fsdp full": under_fabric(FabricFSDP(), "32-true"),
        "trainer ddp": under_trainer(TrainerDDP, "32-true"),
        "fabric ddp": under_fabric(FabricDDP(), "32-true"),
        "stock ddp": under_fabric(FabricDDP(), "32-true", cls=lightning.Fabric),
        "compiled ddp": compiled_ddp(),
        "cycle": with_a_cycle(),
        "hooks": hooks_left_behind(),
    }


@pytest.fixture(scope="module")
def seen():
    return json.loads(run_python("-m", __name__).splitlines()[-1])


@pytest.mark.parametrize(
    "case",
    [
        *("trainer fsdp mixed", "trainer fsdp true", "trainer fsdp2"),
        *("fabric fsdp mixed", "fabric fsdp true", "fabric fsdp2", "fabric fsdp blocks"),
    ],
)
def test_fsdp_casts_only_what_the_rules_allow(seen, case):
    right = {"tuple": [LOW, KEPT, LOW, KEPT], "record": [LOW, KEPT], "own": [LOW, KEPT]}
    assert seen[case] == [{**right, "plain": [LOW]}] * (8 if case == "trainer fsdp mixed" else 2)


def test_fsdp_in_full_precision_casts_nothing(seen):
    assert {x for call in seen["fabric fsdp full"] for part in call.values() for x in part} == {
        KEPT
    }


@pytest.mark.parametrize("case", ["trainer ddp", "fabric ddp"])
def test_ddp_moves_only_what_the_rules_allow(seen, case):
    # DDP enters no dataclass, and moving the batch is otherwise left to the framework.
    right = {"tuple": [MOVED, MOVED, KEPT, KEPT], "record": [KEPT, KEPT], "own": [MOVED, KEPT]}
    assert seen[case] == [{**right, "plain": [MOVED]}] * 2
    assert seen["stock ddp"][0]["tuple"] == [MOVED] * 4


def test_a_compiled_ddp_obeys_and_does_not_keep_compiling(seen):
    places, graphs = seen["compiled ddp"].values()
    assert places == [MOVED, KEPT]
    assert 0 < graphs[1] == graphs[-1]


def test_a_cycle_that_ddp_ignores_still_passes(seen):
    assert seen["cycle"] is True


def test_no_hook_stays_on_the_users_module(seen):
    assert seen["hooks"] == 0


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", Path(folder, "store").as_uri(), world_size=1, rank=0)
        print(json.dumps(main()))
        dist.destroy_process_group()
