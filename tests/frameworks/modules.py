"""A LightningModule and a quiet Trainer. Spawned processes import this, so it imports little."""

import lightning.pytorch as pl
import torch

from tests.frameworks.batches import Output
from transferable.integrations.lightning import LightningMixin


class Steps:
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(2, 1), []

    def setup(self, stage):
        """Leaves out `super().setup()`, as users do, so the mixin must work without it."""

    def step(self, batch, name):
        self.seen.append((batch.x.dtype, batch.y.dtype))
        self.log(name, batch.y.float().mean(), on_step=False, on_epoch=True)
        return self.layer(batch.x).sum()

    def training_step(self, batch, index):
        return self.step(batch, "train")

    def validation_step(self, batch, index, dataloader_idx=0):
        self.step(batch, "val")

    def test_step(self, batch, index):
        self.step(batch, "test")

    def predict_step(self, batch, index):
        self.seen.append((batch.x.dtype, batch.y.dtype))
        return Output(self.layer(batch.x))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Net(Steps, LightningMixin, pl.LightningModule):
    pass


def trainer(package=pl, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"accelerator": "cpu", "max_epochs": 1, "enable_checkpointing": False}
    return package.Trainer(**{**quiet, **defaults, **options})
