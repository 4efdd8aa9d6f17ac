"""Counts of copies, waits and streams, which only the simulated accelerator can show."""

import gc
import weakref
from collections import UserDict

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torch_geometric import EdgeIndex
from torch_geometric.data import Data

import transferable as tr
from tests.benchmarks import accelerator
from tests.devices.scheduling import DEFAULT, RECORDED, STREAMS
from tests.devices.simulated import COPIES, Copy
from tests.samples import Box, Frozen, Graph
from tests.support import same, t
from transferable import Keep, prefetch, transfer


def test_the_simulation_exposes_a_missing_wait(device):
    assert t().to(device).to("cpu", non_blocking=True).isnan().all()


def test_the_simulation_exposes_a_write_to_a_repeated_row(device):
    index, values = transfer([t(0, 0), t(1.0, 2.0)], device)
    flat = torch.zeros(1).to(device).index_copy_(0, index, values)
    wide = torch.zeros(1, 1).to(device).index_copy_(0, index, values[:, None])
    assert flat.item() != wide.item()


@pytest.mark.parametrize("keep", [None, {"x": Keep.DTYPE}])
def test_copies_to_the_host_share_one_wait(device, keep):
    batch = Frozen([t(), (t(),)], UserDict(a=t()))
    there = transfer(batch, device)
    COPIES.clear()
    assert same(transfer(there, "cpu", non_blocking=True, keep=keep), batch)
    assert [(copy.kind, copy.non_blocking) for copy in COPIES] == [("d2h", True)] * 3
    assert DEFAULT.waits == 1


@pytest.mark.parametrize("keep", [None, {"x": Keep.DTYPE}])
def test_user_code_receives_finished_copies(device, keep):
    class Reader(Graph):
        def __init__(self, x, y, name=None):
            super().__init__(x, y, name=(x.tolist(), y[0].tolist()))

    shared = t(3.0).to(device)
    batch = [shared, Reader(shared, [t(4.0).to(device)])]
    assert transfer(batch, "cpu", non_blocking=True, keep=keep)[1].name == ([3], [4])


def test_a_conjugate_view_comes_to_the_host_by_a_blocking_copy(device, monkeypatch):
    def note(tensor, device, dtype, non_blocking):
        """Stands in for `Tensor.to`, since the simulation cannot copy a conjugate view."""
        asked.append(non_blocking)
        return torch.empty(tensor.shape, dtype=tensor.dtype)

    asked, plain = [], torch.ones(2, dtype=torch.cfloat).to(device)
    monkeypatch.setattr(torch.Tensor, "to", note)
    transfer([plain, plain.conj(), plain.conj().imag], "cpu", non_blocking=True)
    assert asked == [True, False, False]


def test_own_transfers_to_the_host_block(device):
    class Own(Box):
        def to(self, device, non_blocking):
            return Own(self.x.to(device, non_blocking=non_blocking), 0)

    class Registered(Box):
        pass

    tr.ops.transfer.register(Registered)(lambda box, target: Registered(box.x.to(*target), 0))
    batch = [cls(t().to(device), 0) for cls in (Own, Registered)]
    assert [box.x.tolist() for box in transfer(batch, "cpu", non_blocking=True)] == [[1, 2]] * 2


def test_copies_to_the_device_overlap_only_on_request_and_happen_once(device):
    x = t()
    transfer(transfer([x, x], device, non_blocking=True), device)
    transfer([x], device)
    assert [Copy("h2d", True, False), Copy("h2d", False, False)] == COPIES
    assert DEFAULT.waits == 0


def test_a_packed_batch_takes_one_copy_per_dtype(device):
    batch = [{"boxes": torch.rand(n % 7, 4), "ids": torch.arange(n % 5)} for n in range(264)]
    there = tr.pack(batch).pin_memory().to(device, non_blocking=True).unpack()
    assert [copy for copy in COPIES if copy.kind != "d2d"] == [Copy("h2d", True, True)] * 2
    assert same(transfer(there, "cpu"), batch)


def pointer(tensor):
    return tensor.untyped_storage().data_ptr()


def test_record_stream_reaches_what_user_code_made(device):
    class Own(Box):
        def to(self, device):
            return self

    tensors = [t().to(device) for _ in range(3)]
    tr.record_stream([Graph(tensors[0], t(), name=tensors[1]), Own(tensors[2], 0)], "stream")
    assert sorted(RECORDED) == sorted((pointer(tensor), "stream") for tensor in tensors)


@pytest.mark.parametrize("depth", [1, 3])
def test_prefetch_runs_ahead_on_a_side_stream(device, depth):
    for index, batch in enumerate(prefetch([[t()] for _ in range(6)], device, depth=depth)):
        assert batch[0].sum().item() == 3
        assert len(COPIES) == min(index + 1 + depth, 6)
        assert RECORDED[-1] == (pointer(batch[0]), DEFAULT)
    assert all(copy.non_blocking for copy in COPIES)
    assert DEFAULT.waits == 0


class Opaque(Box):
    def to(self, device, non_blocking):
        return Opaque(self.x.to(device, non_blocking=non_blocking), 0)


@pytest.mark.parametrize("cls", [Frozen, Opaque])
def test_prefetch_survives_a_source_that_reuses_its_pinned_buffer(device, cls):
    buffer = torch.zeros(1).pin_memory()
    source = (cls(buffer.fill_(n), 0) for n in range(4))
    assert [batch.x.item() for batch in prefetch(source, device)] == [0, 1, 2, 3]


def test_prefetch_waits_for_a_source_that_is_still_on_its_way(device):
    source = (t(float(n)).to(device, non_blocking=True) for n in range(3))
    assert [batch.item() for batch in prefetch(source, device, torch.half)] == [0, 1, 2]
    assert len({stream for _, stream in RECORDED}) == 2


def test_leaving_prefetch_early_frees_what_was_ahead(device):
    watched = []

    class Watched(Graph):
        def __init__(self, x, y, name=None):
            super().__init__(x, y)
            watched.append(weakref.ref(x))

    gc.disable()
    try:
        batches = iter(prefetch((Watched(t(), 0) for _ in range(9)), device))
        next(batches)
        assert any(ref() is not None for ref in watched)
        del batches
        assert all(ref() is None for ref in watched)
    finally:
        gc.enable()


def test_every_epoch_of_every_prefetch_uses_one_stream(device):
    list(prefetch([t()], device))
    made, loader = len(STREAMS), prefetch([t()], device)
    for each in (loader, loader, prefetch([t()], device)):
        list(each)
    assert len(STREAMS) == made


@pytest.mark.parametrize("move", [transfer, tr.move_data_to_device])
def test_a_device_without_an_index_is_the_current_one_at_each_call(device, monkeypatch, move):
    class Asking:
        def __transfer__(self, visit):
            seen.append(visit.target.device.index)
            return self

    seen = []
    for index in (0, 1, 0, 1):
        monkeypatch.setattr(torch.accelerator, "current_device_index", lambda index=index: index)
        move(Asking(), device)
    assert seen == [0, 1, 0, 1]


def test_prefetch_chooses_no_device_until_it_is_iterated(device, monkeypatch):
    asked = []
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: asked.append(1) or 0)
    loader = prefetch([t()], device)
    assert (len(loader), asked) == (1, [])
    assert next(iter(loader)).device.index == 0
    assert asked


@pytest.mark.parametrize("workers", [0, 1])
def test_prefetch_never_waits_for_a_loaders_own_pinned_memory(device, workers):
    class Loader(DataLoader):
        """The simulation has no pinning thread, so this pins what the workers send."""

        def __iter__(self):
            return map(tr.pin_memory, super().__iter__())

    data = [{"x": t(float(n))} for n in range(6)]
    loader = Loader(data, num_workers=1) if workers else DataLoader(data, pin_memory=True)
    batches = iter(prefetch(loader, device, depth=3))
    first = next(batches)
    assert [Copy("h2d", True, True)] * 4 == COPIES
    assert [batch["x"].item() for batch in (first, *batches)] == list(range(6))
    assert sum(stream.waits for stream in STREAMS) == 0


def test_record_stream_reaches_the_tensors_inside_a_subclass(device):
    inner = torch.tensor([[0, 1], [1, 0]]).to(device)
    edges = EdgeIndex(inner, sparse_size=(2, 2), sort_order="row")
    edges._indptr = torch.arange(3).to(device)
    tr.record_stream({"edges": edges}, "stream")
    assert {each for each, _ in RECORDED} == {pointer(inner), pointer(edges._indptr)}


def test_prefetch_records_what_a_method_would_fail_on(device):
    class Own(Frozen):
        def record_stream(self, stream):
            for tensor in (self.x, self.y):
                tensor.record_stream(stream)

    for keep, count in [(None, 2), ({"y": Keep.DEVICE}, 1), (Keep.DEVICE, 0)]:
        RECORDED.clear()
        list(prefetch([Own(t(), t())], device, keep=keep))
        assert len(RECORDED) == count
    (graph,) = prefetch([Data(x=t(), y=t().to(device))], device, keep={"x": Keep.DEVICE})
    assert graph.x.is_cpu


def test_to_numpy_waits_once_and_leaves_nothing_pinned(device):
    batch = transfer({"a": [t(), t().bfloat16()], "graph": Graph(t(), t())}, device)
    arrays = tr.leaves(tr.to_numpy(batch), on=np.ndarray)
    assert [array.tolist() for array in arrays] == [[1, 2]] * 4
    assert DEFAULT.waits == 1
    assert not any(array.base.is_pinned() for array in arrays)


def test_an_index_causes_no_wait(device):
    batch = transfer({"a": t(), "b": t()}, device)
    on_device = torch.tensor([1, -2]).to(device)
    COPIES.clear()
    tr.put(batch, on_device, tr.take(batch, on_device))
    tr.take(batch, [1, 0])
    assert [copy for copy in COPIES if copy.kind != "d2d"] == [Copy("h2d", True, False)]


def test_the_benchmark_for_a_gpu_runs(device):
    """Each part of the benchmark checks its own results. The times mean nothing here."""
    wait = torch.accelerator.current_stream().synchronize
    options = {"wait": wait, "rounds": 1}
    small = accelerator.small_tensors_to(device, count=2, **options)
    large = accelerator.with_compute(device, width=8, reserved=lambda: 1 << 20, **options)
    assert "| `pack` and `prefetch` |" in small
    assert "| 1, 1 |" in large
    assert "| `pin_memory` |" in accelerator.pinning(rounds=1)


@pytest.mark.parametrize("order", [1, -1])
def test_a_copy_to_the_host_makes_none_on_the_device(device, order):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.rand(3, 2)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    expected = transfer(model.state_dict(), copy=True)
    transfer((model, optimizer), device)
    COPIES.clear()
    twin, twins_optimizer = transfer((model, optimizer)[::order], "cpu", copy=True)[::order]
    assert {copy.kind for copy in COPIES} == {"d2h"}
    assert same(twin.state_dict(), expected)
    assert twins_optimizer.state[twin[0].weight]["momentum_buffer"].is_cpu
    assert model[0].weight.device.type == device


def test_prefetch_refuses_an_unknown_object_after_the_batches_before_it(device):
    batches = iter(prefetch([[t()], [Box(t(), 0)]], device))
    assert next(batches)[0].device.type == device
    with pytest.raises(tr.LeftBehindError, match=r"batch\[0\]\.x"):
        next(batches)
