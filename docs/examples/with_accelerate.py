"""A custom batch type under accelerate, which moves it through the mixin's `.to`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader, Dataset

from transferable import BatchMixin, collate


@dataclass(frozen=True)
class Batch(BatchMixin):
    x: torch.Tensor
    y: torch.Tensor
    source: Sequence[str]


class Line(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        x = torch.rand(1)
        return Batch(x, 3 * x, "synthetic")


torch.manual_seed(0)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)

# Only an IterableDataset needs this setting.
accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=False))
model, optimizer, loader = accelerator.prepare(
    model, optimizer, DataLoader(Line(), batch_size=4, collate_fn=collate)
)
for batch in loader:
    loss = torch.nn.functional.mse_loss(model(batch.x), batch.y)
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()
    print(f"loss {loss.item():.3f} on {batch.x.device}")
