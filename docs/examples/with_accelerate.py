"""A custom batch type under accelerate, which moves it through the mixin's `.to`."""

from dataclasses import dataclass

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

from transferable import BatchMixin, collate


@dataclass(frozen=True)
class Batch(BatchMixin):
    x: torch.Tensor
    y: torch.Tensor
    source: str | list[str]


torch.manual_seed(0)
samples = [Batch(x, 3 * x, "synthetic") for x in torch.rand(64, 1)]
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)

# Only an IterableDataset needs this setting.
accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=False))
model, optimizer, loader = accelerator.prepare(
    model, optimizer, DataLoader(samples, batch_size=4, collate_fn=collate)
)
for batch in loader:
    loss = torch.nn.functional.mse_loss(model(batch.x), batch.y)
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()
    print(f"loss {loss.item():.3f} on {batch.x.device}")
