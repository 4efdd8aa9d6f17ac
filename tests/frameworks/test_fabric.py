"""Our `Fabric` in one process: its modules, loaders and moves."""

import pytest
import torch
from torch.utils.data import DataLoader
from transformers import DynamicCache, GPT2LMHeadModel

from tests.frameworks.batches import Attrs, Frozen, samples, with_a_cycle
from tests.libraries.test_transformers import CONFIG
from transferable import collate
from transferable.integrations.fabric import Fabric


class Net(torch.nn.Linear):
    def forward(self, batch, helper=None):
        self.seen = (batch.x.dtype, batch.y.dtype)
        return type(batch)(super().forward(batch.x), batch.y)


@pytest.mark.parametrize("cls", [Frozen, Attrs])
@pytest.mark.parametrize(
    ("precision", "dtype"),
    [
        ("32-true", torch.float),
        ("bf16-true", torch.bfloat16),
        ("bf16-mixed", torch.bfloat16),
        ("64-true", torch.double),
    ],
)
def test_inputs_outputs_and_loaders(cls, precision, dtype):
    fabric, net, helper = Fabric(accelerator="cpu", precision=precision), Net(2, 1), Net(1, 1)
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 0.1))
    loader = fabric.setup_dataloaders(DataLoader(samples(cls), 4, collate_fn=collate))
    assert len(loader) == 2
    for batch in loader:
        for output in (model(batch, helper), model.forward(batch=batch)):
            assert (type(output), output.x.dtype, net.seen) == (
                cls,
                torch.float,
                (dtype, torch.float),
            )
            fabric.backward(output.x.sum())
        optimizer.step()
    assert helper.weight.dtype == torch.float
    assert type(fabric.strategy.precision.convert_output(batch)) is cls


def test_fabric_still_hooks_the_outputs():
    fabric = Fabric(accelerator="cpu", precision="bf16-mixed")
    output = fabric.setup_module(Net(2, 1))(samples()[0])
    with pytest.raises(RuntimeError, match=r"fabric.backward"):
        output.x.sum().backward()


def test_a_cache_is_updated_in_place():
    model = Fabric(accelerator="cpu", precision="bf16-mixed").setup(GPT2LMHeadModel(CONFIG))
    cache = DynamicCache()
    for token in range(3):
        model(input_ids=torch.tensor([[token]]), past_key_values=cache, use_cache=True)
    assert cache.get_seq_length() == 3


def test_moves():
    class OnMeta(Fabric):
        device = torch.device("meta")

    fabric, data = OnMeta(accelerator="cpu"), DataLoader(samples(), 4, collate_fn=collate)
    assert fabric.to_device(samples()[0]).x.is_meta
    assert isinstance(Fabric(accelerator="cpu").to_device(Net(1, 1)), Net)
    for loader in fabric.setup_dataloaders(data, data):
        assert (next(iter(loader)).x.is_meta, loader.device.type) == (True, "meta")
    assert next(iter(fabric.setup_dataloaders(data, move_to_device=False))).x.is_cpu


def test_a_part_with_a_cycle_is_passed_on_as_fabric_does():
    class Passing(Net):
        def forward(self, batch):
            return {**batch, "record": super().forward(batch["record"])}

    fabric, loop = Fabric(accelerator="cpu", precision="bf16-true"), with_a_cycle()
    net, batch = Passing(2, 1), fabric.to_device({"record": samples()[0], "loop": loop})
    assert fabric.setup(net)(batch)["loop"] is loop
    assert net.seen == (torch.bfloat16, torch.float)
