"""A custom batch type under Hugging Face's Trainer."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from transformers import Trainer, TrainingArguments

from transferable import BatchMixin, collate


@dataclass(frozen=True)
class Features(BatchMixin):
    x: torch.Tensor
    source: Sequence[str]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(1, 1)

    def forward(self, features: Features, labels: torch.Tensor):
        logits = self.linear(features.x)
        return {"loss": torch.nn.functional.mse_loss(logits, labels), "logits": logits}


torch.manual_seed(0)
# The Trainer wants a mapping on top, whose keys are the model's arguments.
samples = [{"features": Features(x, "synthetic"), "labels": 3 * x} for x in torch.rand(64, 1)]

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder, learning_rate=0.2, report_to="none", save_strategy="no", disable_tqdm=True
    )
    trainer = Trainer(Model(), arguments, collate, samples, eval_dataset=samples)
    print(f"loss {trainer.evaluate()['eval_loss']:.3f} before")
    trainer.train()
    print(f"loss {trainer.evaluate()['eval_loss']:.3f} after")
