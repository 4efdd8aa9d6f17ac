"""What must hold on every accelerator."""

import gc
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.utils.data import DataLoader

import transferable as tr
from tests.core.devices.test_batch_mixin import MIXED_IN, make
from tests.core.devices.test_copy import train, trained
from tests.core.devices.test_module_mixin import Noisy
from tests.core.loading.test_pack import Stopping, assorted
from tests.devices.conftest import IS_XLA
from tests.ranks import LOOPBACK
from tests.samples import MAKERS, Box, Frozen, Graph
from tests.support import same, t
from transferable import Keep, distributed, leaves, pin_memory, transfer
from transferable.testing import assert_close

needs_streams = pytest.mark.skipif(
    IS_XLA or torch.backends.mps.is_available(), reason="the device has no streams"
)


def pinned_if_possible(batch):
    return pin_memory(batch) if torch.accelerator.is_available() else batch


def devices(batch):
    return {leaf.device.type for leaf in leaves(batch)}


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_round_trip_can_be_read_at_once(device, make, non_blocking):
    batch = make(torch.rand(1000), [torch.arange(5), "text"])
    there = transfer(pinned_if_possible(batch), device, non_blocking=non_blocking, strict=True)
    assert devices(there) == {device}
    assert same(transfer(there, "cpu", non_blocking=non_blocking), batch)


def test_a_tensor_on_the_current_device_is_not_copied(device):
    x = t().to(device)
    for spelling in (device, x.device, *([] if IS_XLA else [0])):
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
def test_an_override_of_the_mixin_runs_once(device):
    calls = []

    class Own(MIXED_IN[0]):
        def pin_memory(self):
            calls.append("pin")
            return super().pin_memory()

        def record_stream(self, stream):
            calls.append("record")
            super().record_stream(stream)

    own = make(Own)
    assert (own.pin_memory().x.is_pinned(), pin_memory([own])[0].x.is_pinned()) == (True, True)
    own.to(device).record_stream(torch.Stream(device))
    assert calls == ["pin", "pin", "record"]


@needs_streams
@pytest.mark.parametrize("cls", MIXED_IN)
def test_dataloader_pins_a_mixin(device, cls):
    (batch,) = DataLoader([make(cls)] * 2, 2, collate_fn=tr.collate, pin_memory=True)
    assert [leaf.is_pinned() for leaf in leaves(batch)] == [True, True]
    batch.to(device).record_stream(torch.Stream(device))


def test_packed(device):
    batch = Frozen([x for x in assorted() if not x.is_complex()], Box(1, 2))
    there = pinned_if_possible(tr.pack(batch)).to(device, non_blocking=True)
    assert devices(there.unpack()) == {device}
    assert same(transfer(there.unpack(), "cpu"), batch)
    assert same(tr.pack(there.unpack()).to("cpu", non_blocking=True).unpack(), batch)


@pytest.mark.parametrize(
    "prepare", [lambda b: b, pinned_if_possible, tr.pack, lambda b: {"k": tr.pack(b)}]
)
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


@pytest.mark.parametrize("target", ["cpu", torch.device("cpu"), "cpu:0"])
def test_the_drop_in_move_to_the_host_pins_nothing(device, target):
    (result,) = tr.move_data_to_device([t().to(device)], target)
    assert (result.tolist(), result.is_pinned()) == ([1, 2], False)


@pytest.mark.parametrize("dtype", [torch.float, torch.half])
def test_attention_takes_unpacked_tensors(device, dtype):
    query, mask = torch.rand(2, 2, 16, 16), torch.rand(2, 2, 16, 16)
    packed = tr.pack({"odd": torch.rand(3), "query": query, "mask": mask})
    batch = packed.to(device, dtype).unpack()
    result = attention(*[batch["query"]] * 3, batch["mask"])
    expected = attention(query, query, query, mask)
    torch.testing.assert_close(result.cpu().float(), expected, atol=0.01, rtol=0)


@pytest.mark.skipif(IS_XLA, reason="a module gets new parameters there: see test_xla.py")
@pytest.mark.parametrize("optimizer_class", ["Adam", "NAdam", "ASGD", "RMSprop", "Adagrad"])
def test_training_goes_on_after_a_move(device, optimizer_class):
    model, optimizer = trained(getattr(torch.optim, optimizer_class))
    twin = transfer((model, optimizer), copy=True)
    for target in (device, "cpu"):
        gc.collect()  # Where torch swaps parameters, no garbage may hold them.
        transfer((model, optimizer), target, strict=True)
        assert optimizer.state[model.weight]["step"].is_cpu
        train(model, optimizer)
        train(*twin)
    assert_close(model.state_dict(), twin[0].state_dict())


def test_a_snapshot_of_a_model_leaves_it_where_it_is(device):
    model = Noisy().to(device)
    assert (transfer(model, "cpu", copy=True).device.type, model.device.type) == ("cpu", device)


@pytest.mark.parametrize("index", [[2, 0], [-1, 1], [True, False, True]])
@pytest.mark.parametrize("is_there", list(product([False, True], repeat=3)), ids=str)
def test_take_and_put_across_devices(device, index, is_there):
    def make(*values):
        names = [str(value) for value in values]
        return {"x": t(*values), "host": t(*values), "text": names, "array": np.array(values)}

    def placed(value, which):
        return transfer(value, device if is_there[which] else "cpu", keep={"host?": Keep.DEVICE})

    buffer, expected = placed(make(0.0, 1.0, 2.0), 0), make(0.0, 1.0, 2.0)
    taken = tr.take(buffer, placed(torch.tensor(index), 1))
    assert taken["x"].device == buffer["x"].device
    assert_close(taken, tr.take(expected, index), check_device=False)
    tr.put(buffer, placed(torch.tensor(index), 1), placed(make(8.0, 9.0), 2))
    tr.put(expected, index, make(8.0, 9.0))
    assert_close(buffer, expected, check_device=False)


@pytest.mark.parametrize("is_index_there", [False, True])
@pytest.mark.parametrize(("rows", "writes"), [(64, 20_000), (1000, 256)])
def test_the_last_sample_wins_in_every_field(device, rows, writes, is_index_there):
    def fields(values):
        return {"flat": values.clone(), "wide": values[:, None].repeat(1, 300)}

    index = torch.randint(-rows, rows, (writes,), generator=torch.Generator().manual_seed(0))
    expected = [-1.0] * rows
    for sample, row in enumerate(index.tolist()):
        expected[row] = float(sample)
    buffer = transfer(fields(torch.full((rows,), -1.0)), device)
    samples = transfer(fields(torch.arange(writes).float()), device)
    tr.put(buffer, index.to(device) if is_index_there else index, samples)
    assert same(transfer(buffer, "cpu"), fields(torch.tensor(expected)))


def test_a_write_to_all_rows_refills_a_scalar(device):
    static = transfer({"x": t(), "step": torch.tensor(1.0)}, device)
    step = static["step"]
    tr.put(static, slice(None), {"x": t(), "step": torch.tensor(2.0)})
    assert step.item() == 2


def test_a_pageable_source_may_be_refilled_at_once(device):
    source = torch.ones(1 << 20)
    (moved,) = transfer([source], device, non_blocking=True)
    source.zero_()
    assert moved.min().item() == 1


@pytest.mark.parametrize("outside", [2, -3])
@pytest.mark.parametrize("last", [t(), ["a", "b"]], ids=["tensor", "list"])
def test_an_index_that_is_read_is_checked(device, outside, last):
    buffer, index = {"x": t(), "last": tr.transfer(last, copy=True)}, t(0, outside)
    with pytest.raises(IndexError, match=f"index {outside} is out of range"):
        tr.put(buffer, index.to(device), {"x": t(8.0, 9.0), "last": last})
    assert same(buffer, {"x": t(), "last": last})


@pytest.fixture
def world_of_one(device, tmp_path, monkeypatch):
    """NCCL on CUDA, and gloo on an accelerator that has no backend of its own."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, LOOPBACK)
    backend = {"cuda": "nccl", "xpu": "xccl"}.get(device, "gloo")
    dist.init_process_group(backend, (tmp_path / "store").as_uri(), world_size=1, rank=0)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("world_of_one")
def test_collectives(device):
    there = transfer([t(), t().half(), t(3, 4), "text"], device)
    batch = Frozen(there, t(5.0))
    average = partial(distributed.all_reduce, op=dist.ReduceOp.AVG)
    assert_close(distributed.all_gather(batch), [batch])
    assert_close(distributed.broadcast(batch), batch)
    assert_close(distributed.all_reduce(batch), batch)
    assert_close(average(there[:2]), there[:2])


def test_prefetch_reports_a_stop_iteration_in_a_users_method(device):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(tr.prefetch([t(), Stopping(), t()], device))


def test_prefetch_does_not_enter_what_is_kept_as_is(device):
    raw = [tr.pack([t()])]
    raw.append(raw)
    (batch,) = tr.prefetch([{"x": t(), "raw": raw}], device, keep={"raw": Keep.AS_IS})
    assert batch["raw"] is raw


def test_a_tensordict_on_the_host_takes_an_index_from_the_device(device):
    from tensordict import TensorDict

    batch = TensorDict(x=torch.arange(4), batch_size=[4])
    assert tr.take(batch, torch.tensor([2, 1]).to(device))["x"].tolist() == [2, 1]
