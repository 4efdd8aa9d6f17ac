"""Lightning's own launcher, which pickles the Trainer or the Fabric, and finds a free port."""

import json
import multiprocessing
import os

import lightning.fabric as lf
import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader

from tests.frameworks.batches import Attrs, Frozen, samples
from tests.frameworks.modules import Net, trainer
from tests.ranks import LOOPBACK
from tests.support import run_python
from transferable import collate
from transferable.integrations.fabric import Fabric

OPTIONS = {"accelerator": "cpu", "devices": 2, "precision": "bf16-true"}


class Passing(torch.nn.Linear):
    def forward(self, batch):
        return Frozen(super().forward(batch.x), batch.y)


def on_each_rank(fabric):
    model = fabric.setup(Passing(2, 1))
    fabric.backward(model(samples()[0]).x.sum())
    batch = Frozen(torch.tensor([fabric.global_rank]), fabric.global_rank + 0.5)
    gathered, total = fabric.all_gather(batch), fabric.all_reduce(batch, reduce_op="sum")
    return gathered.x.tolist(), gathered.y.tolist(), total.y.item()


def main():
    # This start method pickles as "spawn" does, but the ranks do not each import Lightning.
    multiprocessing.set_forkserver_preload([__spec__.name])
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, OMP_NUM_THREADS="1")
    strategy = pl.strategies.DDPStrategy(start_method="forkserver")
    run = trainer(**OPTIONS, strategy=strategy, use_distributed_sampler=False)
    run.fit(Net(), DataLoader(samples(Attrs), 4, collate_fn=collate))
    del os.environ["MASTER_PORT"]  # So that Fabric finds a free port too.
    fabric = Fabric(**OPTIONS, strategy=lf.strategies.DDPStrategy(start_method="forkserver"))
    return {"trainer": float(run.callback_metrics["train"]), "fabric": fabric.launch(on_each_rank)}


@pytest.fixture(scope="module")
def results():
    return json.loads(run_python("-m", __name__).splitlines()[-1])


def test_a_trainer(results):
    assert results["trainer"] == 2


def test_a_fabric(results):
    assert results["fabric"] == [[[0], [1]], [0.5, 1.5], 2.0]


if __name__ == "__main__":
    print(json.dumps(main()))
