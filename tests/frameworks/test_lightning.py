"""`LightningMixin` in one process: moves, casts, and the weights in logged means."""

import copy
import importlib
import pickle
import sys
import warnings
from dataclasses import dataclass
from typing import Annotated

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.plugins import HalfPrecision
from torch.utils.data import DataLoader
from torch_geometric.data import Data

from tests.frameworks.batches import Attrs, Frozen, Output, samples, with_a_cycle
from tests.frameworks.modules import Net, Steps, trainer
from transferable import DepthError, Keep, RegistrationError, Rows, StructureError, collate
from transferable.integrations.lightning import LightningMixin

pytestmark = pytest.mark.filterwarnings("ignore")


class StandaloneNet(Steps, LightningMixin, pytorch_lightning.LightningModule):
    pass


def loader(cls=Frozen):
    graphs = [Data(x=torch.rand(n * n + 1, 2), y=torch.tensor([float(n)])) for n in range(5)]
    return DataLoader(graphs if cls is Data else samples(cls), 4, collate_fn=collate)


PRECISIONS = {
    "32-true": torch.float,
    "bf16-true": torch.bfloat16,
    "bf16-mixed": torch.float,
    "64-true": torch.double,
}


@pytest.mark.parametrize("cls", [Frozen, Attrs, Data])
@pytest.mark.parametrize(("precision", "dtype"), PRECISIONS.items())
@pytest.mark.parametrize(("package", "net"), [(pl, Net), (pytorch_lightning, StandaloneNet)])
def test_every_stage(package, net, cls, precision, dtype):
    model, run, data = net(), trainer(package, precision=precision), loader(cls)
    run.fit(model, data, data)
    means = [run.callback_metrics["train"], run.callback_metrics["val"]]
    means += [run.validate(model, data, verbose=False)[0]["val"]]
    means += [run.test(model, data, verbose=False)[0]["test"]]
    assert [type(each) for each in run.predict(model, data)] == [Output, Output]
    assert means == pytest.approx([2] * 4)
    assert set(model.seen) == {(dtype, dtype if cls is Data else torch.float)}


def test_the_hook_moves_the_batch():
    assert Net().transfer_batch_to_device(samples()[0], torch.device("meta"), 0).x.is_meta


def test_a_users_own_hooks_have_the_last_word():
    class Base(pl.LightningModule):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return "mine"

    class Custom(HalfPrecision):
        def convert_input(self, data):
            return Frozen(data.x.bfloat16(), data.y.double())

    assert type("Net", (LightningMixin, Base), {})().transfer_batch_to_device(0, "cpu", 0) == "mine"
    model = Net()
    trainer(plugins=Custom("bf16-true")).validate(model, loader(), verbose=False)
    assert set(model.seen) == {(torch.bfloat16, torch.double)}


@dataclass(frozen=True)
class Doubling(Frozen):
    def to(self, device, dtype, non_blocking=False):
        return Doubling(self.x.to(device, dtype), self.y * (1 if dtype is None else 2))


def test_an_own_to_performs_the_cast():
    result = trainer(precision="bf16-true").validate(Net(), loader(Doubling), verbose=False)
    assert result[0]["val"] == pytest.approx(4)


def test_an_explicit_batch_size_wins_and_log_dict_is_covered():
    class Logging(Net):
        def validation_step(self, batch, index):
            mean = batch.y.mean()
            self.log("given", mean, batch_size=1)
            self.log("positional", mean, False, None, False, True)
            self.log_dict({"dict": mean})

    result = trainer().validate(Logging(), loader(Attrs), verbose=False)
    assert result == [pytest.approx({"given": 2.75, "positional": 2, "dict": 2})]


class Weighing(Net):
    """Logs each batch's index, so that the mean of two batches shows their weights."""

    def __init__(self, **options):
        super().__init__()
        self.options = options

    def training_step(self, batch, index):
        self.seen.append(batch)
        self.log("index", float(index), **{"on_step": not self.options, **self.options})
        return self.layer.weight.sum()


def fitted(batches, precision="32-true", **options):
    model = Weighing(**options)
    run = trainer(precision=precision)
    run.fit(model, DataLoader(batches, None, collate_fn=lambda batch: batch))
    return model.seen, run.callback_metrics.get("index")


def images(n):
    return [torch.rand(3, 4, 4 + index) for index in range(n)]


@pytest.mark.parametrize(
    "make",
    [
        lambda n: [torch.rand(n, 3, 4, 4), torch.arange(n)],
        lambda n: (Rows(images(n)), ["name"] * n),
        lambda n: {"x": torch.rand(n, 5, 2), "size": (224, 224), "scale": torch.tensor(1.0)},
        lambda n: {"x": torch.rand(n, 5, 2), "stop_tokens": [7, 8, 9]},
        lambda n: [torch.rand(n, 2), torch.rand(n, 2), torch.rand(n, 2)],
        lambda n: {"views": [torch.rand(n, 3, 4, 4)] * 2, "y": torch.arange(n)},
        lambda n: {"x": torch.rand(n, 2), "loop": with_a_cycle()},
    ],
    ids=["pair", "rows", "size", "constant", "triple", "views", "cycle"],
)
def test_a_mean_is_weighted_by_a_size_that_is_beyond_doubt(make):
    _, mean = fitted([make(4), make(1)], on_epoch=True)
    assert mean == pytest.approx(1 / 5)


def test_a_batch_of_scalars_is_one_sample():
    assert fitted([torch.tensor(5), torch.tensor(6)], on_epoch=True)[1] == 0.5


@pytest.mark.parametrize("n", [1, 2, 3, 4])
@pytest.mark.parametrize(
    "make",
    [images, lambda n: {"images": images(n)}, lambda n: [{"image": x} for x in images(n)]],
    ids=["bare", "field", "dicts"],
)
def test_a_list_of_images_is_never_weighted_by_its_channels(make, n):
    with pytest.raises(StructureError, match=r"self.log needs batch_size="):
        fitted([make(n)], on_epoch=True)


def test_an_unclear_size_is_asked_for_only_if_needed():
    batches = [{"x": torch.rand(3, 2), "other": torch.rand(7)}] * 2
    with pytest.raises(StructureError, match=r"needs batch_size=.*batch\['other'\]"):
        fitted(batches, on_epoch=True)
    assert fitted(batches, on_epoch=True, batch_size=3)[1] == 0.5
    assert fitted(batches, on_epoch=True, reduce_fx="sum")[1] == 1
    assert len(fitted(batches)[0]) == 2


class Unknown:
    def __init__(self):
        self.x = torch.ones(2)


@dataclass
class DeviceOnly:
    x: torch.Tensor

    def to(self, *args, **kwargs):
        if torch.double in (*args, *kwargs.values()):
            raise TypeError("It takes a device only.")
        return self


def test_a_part_that_only_lightning_can_handle_costs_the_rest_no_rule():
    loop, unknown = with_a_cycle(), Unknown()
    batch = {"parts": [samples()[0], loop, unknown, DeviceOnly(torch.ones(2))]}
    (seen,), _ = fitted([batch], "64-true")
    record, same_loop, same_unknown, own = seen["parts"]
    assert (record.x.dtype, record.y.dtype) == (torch.double, torch.float)
    assert own.x.dtype == torch.double
    assert same_loop is loop
    assert same_unknown is unknown


def test_a_rule_is_never_left_to_lightning():
    with pytest.raises(DepthError):
        fitted([Attrs(with_a_cycle(), torch.ones(2))], "64-true")


@pytest.mark.parametrize("precision", ["32-true", "64-true"])
def test_an_unreadable_rule_is_an_error(precision):
    @dataclass
    class Misspelt:
        x: Annotated[torch.Tensor, Keep]

    with pytest.raises(RegistrationError, match=r"Misspelt.x"):
        fitted([{"part": Misspelt(torch.ones(2))}], precision)


def test_a_datamodule_with_several_loaders():
    class Module(pl.LightningDataModule):
        def val_dataloader(self):
            return [loader(Attrs), loader(Data)]

    run = trainer(precision="bf16-true")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*transfer")
        run.validate(Net(), datamodule=Module(), verbose=False)
    assert list(run.callback_metrics.values()) == pytest.approx([2, 2])


def test_pickling_and_resuming(tmp_path):
    model, run = Net(), trainer(precision="bf16-true")
    run.fit(model, loader())
    run.save_checkpoint(tmp_path / "last.ckpt")
    assert b"transferable" not in (tmp_path / "last.ckpt").read_bytes()
    plugin = pickle.loads(pickle.dumps(run.strategy.precision_plugin))
    assert isinstance(plugin, HalfPrecision)
    assert plugin.convert_input(samples()[0]).x.dtype == torch.bfloat16
    for clone in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        resumed = trainer(precision="bf16-true", max_epochs=2)
        resumed.fit(clone, loader(), ckpt_path=tmp_path / "last.ckpt")
        assert resumed.global_step == 4


def test_the_mixin_must_come_first():
    with pytest.raises(TypeError, match="must come first"):
        type("Net", (pl.LightningModule, LightningMixin), {})


@pytest.mark.parametrize("name", ["lightning", "fabric"])
def test_a_missing_library_says_what_to_install(name, monkeypatch):
    for package in ("lightning", "pytorch_lightning", "lightning_fabric"):
        monkeypatch.setitem(sys.modules, package, None)
    for module in (name, f"_{name}"):
        monkeypatch.delitem(sys.modules, f"transferable.integrations.{module}", raising=False)
    with pytest.raises(ImportError, match="pip install lightning"):
        importlib.import_module(f"transferable.integrations.{name}")
