"""Train a small character model on Python's own documentation, on the best device present."""

from dataclasses import dataclass
from functools import cached_property
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler

from transferable import (
    DeviceDtypeModuleMixin,
    collate,
    describe,
    register_collection,
    transfer,
)

CONTEXT, STEPS, BATCH_SIZE = 8, 400, 64
TEXT = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")


class Window:
    """A class of our own: it describes itself."""

    def __init__(self, ids: Tensor):
        self.ids = ids

    def __transfer__(self, visit):
        return Window(visit("ids", self.ids))


class Label:
    """Stands for a class from another library: it is described from outside."""

    def __init__(self, value: Tensor):
        self.value = value


@register_collection(Label)
def _(label, visit):
    return Label(visit("value", label.value))


@dataclass(frozen=True)
class Batch:
    window: Window
    label: Label

    @cached_property
    def is_space(self) -> Tensor:
        return self.window.ids == ord(" ")


class Characters(Dataset):
    def __init__(self):
        self.ids = torch.tensor(list(TEXT))

    def __len__(self):
        return len(self.ids) - CONTEXT

    def __getitem__(self, start):
        end = start + CONTEXT
        return Batch(Window(self.ids[start:end]), Label(self.ids[end]))


class Model(DeviceDtypeModuleMixin):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(128, 16)
        self.head = nn.Sequential(nn.Linear(CONTEXT * 17, 256), nn.ReLU(), nn.Linear(256, 128))

    def forward(self, batch: Batch) -> Tensor:
        features = [self.embed(batch.window.ids).flatten(1), batch.is_space.to(self.dtype)]
        return self.head(torch.cat(features, dim=1))


def main():
    torch.manual_seed(0)
    has_accelerator = torch.accelerator.is_available()
    model = Model().to(torch.accelerator.current_accelerator() if has_accelerator else "cpu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    data = Characters()
    sampler = RandomSampler(data, num_samples=STEPS * BATCH_SIZE)

    for step, loaded in enumerate(
        DataLoader(data, BATCH_SIZE, sampler=sampler, collate_fn=collate)
    ):
        # This fills the cache on the host. After the move it is computed again, on the device.
        spaces = loaded.is_space.float().mean()
        batch = transfer(loaded, model.device, non_blocking=True)
        if step == 0:
            print(describe(batch), f"{spaces:.0%} of the characters are spaces\n", sep="\n")

        loss = nn.functional.cross_entropy(model(batch), batch.label.value)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0 or step == STEPS - 1:
            print(f"step {step:3}  loss {loss.item():.2f}")


if __name__ == "__main__":
    main()
