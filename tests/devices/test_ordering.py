"""Each wait in the library, in a race that it loses without that wait.

The simulation delays every copy by itself. On real hardware, `stall` keeps a stream busy, and the
tensors are large.
"""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import transferable as tr
from tests.devices.conftest import IS_SIMULATED
from tests.samples import Box, Frozen, Graph
from transferable import Keep, prefetch, transfer

SIZE = 8 if IS_SIMULATED else 1 << 22


@pytest.fixture(params=[10, 20], ids=["cold", "warm"])
def values(request):
    """Five values to send, in two runs with different values.

    A first allocation may wait for the device and hide the race. The second run reuses memory, in
    which the first run's values must not pass for its own.
    """
    return [float(request.param + n) for n in range(5)]


def stall(device):
    """Queue about a teraflop on the current stream."""
    if not IS_SIMULATED:
        square = torch.ones(4096, 4096, device=device)
        for _ in range(8):
            torch.mm(square, square)


class Stall:
    """As a batch's first field, this holds up whichever stream the batch is copied on."""

    def to(self, device):
        stall(torch.accelerator.current_accelerator())
        return self


def full(value, device="cpu"):
    return torch.full((SIZE,), value).to(device)


def read(data):
    """The one value that fills `data`, or None if `data` is half written."""
    low, high = float(data.min()), float(data.max())
    return low if low == high else None


def test_the_race_exposes_a_missing_wait(device, values):
    there = full(-values[0], device=device)
    there.to("cpu", non_blocking=True)  # So that the next copy finds pinned memory at hand.
    torch.accelerator.current_stream().synchronize()
    there = there - 0.5
    stall(device)
    assert read(there.to("cpu", non_blocking=True)) != -values[0] - 0.5


@pytest.mark.parametrize(
    "fetch",
    [
        lambda batch: transfer(batch, "cpu", non_blocking=True),
        lambda batch: transfer(batch, "cpu", non_blocking=True, copy=True),
        lambda batch: tr.move_data_to_device(batch, "cpu"),
        tr.to_numpy,
    ],
    ids=["transfer", "copy", "drop-in", "to_numpy"],
)
def test_what_comes_to_the_host_is_complete(device, values, fetch):
    batch = [full(value, device=device) for value in values]
    stall(device)
    assert list(map(read, reversed(fetch(batch)))) == values[::-1]


def test_user_code_receives_finished_copies(device, values):
    class Reader(Graph):
        def __init__(self, x, y, name=None):
            super().__init__(x, y, name=read(x))

    batch = [Stall(), Reader(full(values[0], device=device), 0)]
    assert transfer(batch, "cpu", non_blocking=True)[1].name == values[0]


def test_the_consumer_waits_for_the_side_stream(device, values):
    source = [[Stall(), full(value).pin_memory()] for value in values[:1]]
    assert [read(x) for _, x in prefetch(source, device)] == values[:1]


def test_the_side_stream_waits_for_the_source(device, values):
    def source():
        for pinned in [full(value).pin_memory() for value in values]:
            stall(device)
            yield pinned.to(device, non_blocking=True)

    assert list(map(read, prefetch(source(), device, torch.half))) == values


class Opaque(Box):
    def to(self, device, non_blocking):
        return Opaque(self.x.to(device, non_blocking=non_blocking), 0)


@pytest.mark.parametrize("is_loader", [False, True], ids=["generator", "DataLoader"])
@pytest.mark.parametrize("cls", [Frozen, Opaque])
@pytest.mark.parametrize("where", ["pinned", "pageable", "device"])
@pytest.mark.parametrize("keep", [None, {1: Keep.DEVICE}], ids=["moved", "kept"])
def test_a_source_may_refill_its_buffers(device, values, is_loader, cls, where, keep):
    buffer = full(0.0, device=device if where == "device" else "cpu")
    buffer, array = buffer.pin_memory() if where == "pinned" else buffer, np.zeros(1)

    def refill(value):
        array[:] = value
        return Stall(), cls(buffer.fill_(value), 0), array

    pin = where != "device"
    loader = DataLoader(values, None, collate_fn=refill, pin_memory=pin)
    batches = prefetch(loader if is_loader else map(refill, values), device, keep=keep)
    assert [(read(record.x), read(a)) for _, record, a in batches] == [(v, v) for v in values]


def test_a_batchs_memory_is_not_reused_while_the_consumer_reads_it(device, values):
    loader = DataLoader([full(value) for value in values * 2], pin_memory=True)
    seen = []
    for batch in prefetch(loader, device, depth=1):
        stall(device)
        seen.append(batch + 0)
    assert list(map(read, seen)) == values * 2
