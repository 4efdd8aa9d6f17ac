import copy
import pickle
import warnings
from dataclasses import dataclass
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.plugins import HalfPrecision
from torch.utils.data import DataLoader
from torch_geometric.data import Data

import transferable
from tests.frameworks.batches import Attrs, Frozen, Output, samples
from tests.support import run_code, run_python
from transferable import collate
from transferable.integrations.lightning import LightningMixin

pytestmark = pytest.mark.filterwarnings("ignore")


class Steps:
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(2, 1), []

    def setup(self, stage):
        """It does not call super()."""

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


class StandaloneNet(Steps, LightningMixin, pytorch_lightning.LightningModule):
    pass


def loader(cls=Frozen):
    graphs = [Data(x=torch.rand(n * n + 1, 2), y=torch.tensor([float(n)])) for n in range(5)]
    return DataLoader(graphs if cls is Data else samples(cls), 4, collate_fn=collate)


def trainer(package=pl, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"accelerator": "cpu", "max_epochs": 1, "enable_checkpointing": False}
    return package.Trainer(**{**quiet, **defaults, **options})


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


def our_warnings(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return [
        str(w.message) for w in caught if "guess" in str(w.message) or "transfer" in str(w.message)
    ]


class Ambiguous(Net):
    options = None

    def training_step(self, batch, index):
        self.log("loss", 1.0, **self.options)
        return self.layer(batch["x"]).sum()


@pytest.mark.parametrize(
    ("options", "count"),
    [({"on_epoch": True}, 1), ({}, 0), ({"on_epoch": True, "reduce_fx": "sum"}, 0)],
)
def test_an_unclear_size_warns_once_and_only_if_needed(options, count):
    model = Ambiguous()
    model.options = options
    data = DataLoader([{"x": torch.rand(3, 2), "other": torch.rand(7)}] * 3, None)
    assert len(our_warnings(lambda: trainer().fit(model, data))) == count


def test_a_doubtful_size_warns_as_batch_size_does():
    class FirstImage(Ambiguous):
        def training_step(self, batch, index):
            return super().training_step({"x": batch[0][0]}, index)

    model = FirstImage()
    model.options = {"on_epoch": True}
    images, names = [torch.rand(3, 2) for _ in range(4)], list("abcd")
    with pytest.warns(transferable.AmbiguityWarning, match="could be 4 samples"):
        trainer().fit(model, DataLoader([(images, names)], None, collate_fn=tuple))
    trainer().fit(model, DataLoader([(transferable.Rows(images), names)], None, collate_fn=tuple))


def test_a_batch_that_only_lightning_can_handle_still_runs():
    loop = SimpleNamespace()
    loop.again = loop
    model = Ambiguous()
    model.options = {}
    data = DataLoader([{"x": torch.rand(3, 2), "loop": loop}], None)
    run = trainer(precision="64-true")
    assert all("cycle" in text for text in our_warnings(lambda: run.fit(model, data)))
    assert run.global_step == 1


def test_a_datamodule_with_several_loaders():
    class Module(pl.LightningDataModule):
        def val_dataloader(self):
            return [loader(Attrs), loader(Data)]

    run = trainer(precision="bf16-true")
    assert our_warnings(lambda: run.validate(Net(), datamodule=Module(), verbose=False)) == []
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


def test_two_process_ddp():
    assert run_python("-m", __name__).splitlines()[-1] == "2.0"


@pytest.mark.parametrize("name", ["lightning", "fabric"])
def test_a_missing_library_says_what_to_install(name):
    code = f"""
        import sys
        sys.modules.update(lightning=None, pytorch_lightning=None, lightning_fabric=None)
        try:
            import transferable.integrations.{name}
        except ImportError as error:
            print(error)
    """
    assert "pip install lightning" in run_code(code)


if __name__ == "__main__":
    run = trainer(
        precision="bf16-true", strategy="ddp_spawn", devices=2, use_distributed_sampler=False
    )
    run.fit(Net(), loader(Attrs))
    print(float(run.callback_metrics["train"]))
