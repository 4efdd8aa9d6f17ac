"""What must hold on every accelerator."""

import pytest
import torch
from torch.utils.data import DataLoader

import transferable as tr
from tests.core.test_batch_mixin import MIXED_IN, make
from tests.core.test_module_mixin import Noisy
from tests.core.test_pack import assorted
from tests.samples import MAKERS, Box, Frozen, Graph
from tests.support import same, t
from transferable import leaves, pin_memory, transfer

needs_streams = pytest.mark.skipif(torch.backends.mps.is_available(), reason="unified memory")


def devices(batch):
    return {leaf.device.type for leaf in leaves(batch)}


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_round_trip_can_be_read_at_once(device, make, non_blocking):
    batch = make(torch.rand(1000), [torch.arange(5), "text"])
    there = transfer(pin_memory(batch), device, non_blocking=non_blocking, strict=True)
    assert devices(there) == {device}
    assert same(transfer(there, "cpu", non_blocking=non_blocking), batch)


def test_a_tensor_on_the_current_device_is_not_copied(device):
    x = t().to(device)
    for spelling in (device, x.device, 0):
        assert transfer([x], spelling)[0] is x
    assert transfer(x, "cpu", torch.half, non_blocking=True).tolist() == [1, 2]


@needs_streams
def test_pinning(device):
    x, there = t(), t().to(device)
    pinned = pin_memory(Frozen([x, x], Graph(x.expand(3, 2), there)))
    assert pinned.x[0] is pinned.x[1]
    assert (pinned.x[0].is_pinned(), pinned.y.x.is_pinned(), x.is_pinned()) == (True, True, False)
    assert pinned.y.y is there
    assert pin_memory(pinned).x[0] is pinned.x[0]


@needs_streams
def test_own_methods_are_honoured_and_may_call_back(device):
    calls = []

    class Own(dict):
        def pin_memory(self):
            calls.append("pin")
            return pin_memory(self)

        def record_stream(self, stream):
            calls.append("record")
            tr.record_stream(self, stream)

    own = Own(x=t())
    assert pin_memory([own, own])[1]["x"].is_pinned()
    assert own.pin_memory()["x"].is_pinned()
    tr.record_stream([own, own], torch.Stream(device))
    assert calls == ["pin", "pin", "record"]


@needs_streams
@pytest.mark.parametrize("cls", MIXED_IN)
def test_dataloader_pins_a_mixin(device, cls):
    (batch,) = DataLoader([make(cls)] * 2, 2, collate_fn=tr.collate, pin_memory=True)
    assert [leaf.is_pinned() for leaf in leaves(batch)] == [True, True]
    batch.to(device).record_stream(torch.Stream(device))


def test_packed(device):
    batch = Frozen([x for x in assorted() if not x.is_complex()], Box(1, 2))
    there = tr.pack(batch).pin_memory().to(device, non_blocking=True)
    assert devices(there.unpack()) == {device}
    assert same(transfer(there.unpack(), "cpu"), batch)
    assert same(tr.pack(there.unpack()).to("cpu", non_blocking=True).unpack(), batch)


@pytest.mark.parametrize("prepare", [lambda b: b, pin_memory, tr.pack, lambda b: {"k": tr.pack(b)}])
def test_prefetch(device, prepare):
    batches = [Frozen(torch.rand(100), Graph(torch.arange(n + 1), n)) for n in range(5)]
    loader = tr.prefetch([prepare(batch) for batch in batches], device)
    for _ in range(2):
        got = [transfer(tr.apply(torch.clone, batch), "cpu") for batch in loader]
        assert same([each["k"] if isinstance(each, dict) else each for each in got], batches)


def test_prefetch_raises_after_the_good_batches(device):
    def source():
        yield from (t(1.0), t(2.0))
        raise OSError("disk")

    batches = iter(tr.prefetch(source(), device, depth=4))
    assert [next(batches).item(), next(batches).item()] == [1, 2]
    with pytest.raises(OSError, match="disk"):
        next(batches)


def test_module_mixin(device):
    net = Noisy()
    expected = net(t())
    torch.nn.Sequential(net).to(device)
    assert net.device.type == device
    torch.testing.assert_close(net(t().to(device)).cpu(), expected)
