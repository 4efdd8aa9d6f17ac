"""Row functions and transfers do not make the host wait. CUDA and the simulator can tell."""

import pytest
import torch

import transferable as tr
from tests.samples import Frozen
from tests.support import same, t
from transferable import Keep, Pad, transfer

pytestmark = pytest.mark.filterwarnings("ignore:Synchronization debug mode")

INDICES = {
    "on the device": lambda device: t(3, -1, 0).to(device),
    "int32 on the device": lambda device: t(3, -1, 0).int().to(device),
    "repeated on the device": lambda device: t(3, 3, 0).to(device),
    "on the host": lambda device: t(3, -1, 0),
    "a list": lambda device: [3, -1, 0],
    "a repeating list": lambda device: [3, 3, 0],
    "a mask on the host": lambda device: torch.arange(8) % 3 == 0,
    "a slice": lambda device: slice(1, 7, 2),
}
every_index = pytest.mark.parametrize("make_index", INDICES.values(), ids=INDICES)


def steps(rows):
    seen = Frozen(torch.rand(rows, 4), torch.rand(rows, 2, 2).half())
    return {"seen": seen, "action": torch.randint(9, (rows,)), "done": torch.rand(rows) < 0.5}


def on_host(batch):
    return transfer(batch, "cpu")


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x[0].item(),
        lambda x: x.tolist(),
        lambda x: x.nonzero(),
        lambda x: x[x > 1],
        lambda x: x.unique(),
        lambda x: x.repeat_interleave(x),
        lambda x: torch.equal(x, x + 1),
        lambda x: t().to(x.device),
        lambda x: torch.tensor([1], device=x.device),
        lambda x: torch.accelerator.current_stream().synchronize(),
    ],
)
def test_a_wait_is_noticed(device, without_waiting, wait):
    x = t(1, 2).to(device)
    with pytest.raises(RuntimeError, match="synchronizing"):
        without_waiting(lambda: wait(x))


@every_index
def test_take(device, without_waiting, make_index):
    batch = steps(8)
    there, index = transfer(batch, device), make_index(device)
    taken = without_waiting(lambda: tr.take(there, index))
    assert same(on_host(taken), tr.take(batch, make_index("cpu")))


@every_index
def test_put(device, without_waiting, make_index):
    buffer, samples = steps(8), steps(3)
    (there, new), index = transfer((buffer, samples), device), make_index(device)
    without_waiting(lambda: tr.put(there, index, new))
    tr.put(buffer, make_index("cpu"), samples)
    assert same(on_host(there), buffer)


def test_taking_and_putting_one_sample(device, without_waiting):
    there = transfer(steps(8), device)
    without_waiting(lambda: tr.put(there, 0, tr.take(there, 5)))
    assert same(on_host(tr.take(there, 0)), on_host(tr.take(there, 5)))


def test_a_write_to_all_rows_and_a_scalar(device, without_waiting):
    static, new = transfer([{**steps(8), "step": torch.tensor(n)} for n in (1, 2)], device)
    without_waiting(lambda: tr.put(static, slice(None), new))
    assert same(on_host(static), on_host(new))


@pytest.mark.parametrize("sizes", [3, [1, 0, 7]])
def test_split_and_concat(device, without_waiting, sizes):
    batch, keep = {**steps(8), "weights": torch.rand(5)}, {"weights": Keep.WHOLE}
    there = transfer(batch, device)
    parts = without_waiting(lambda: tr.split(there, sizes, keep=keep))
    parts = [transfer(part, copy=True) for part in parts]  # So that the weights are not one tensor.
    assert same(on_host(without_waiting(lambda: tr.concat(parts, keep=keep))), batch)


@pytest.mark.parametrize("pad", [0, -100, Pad(0, side="left"), Pad(0, length=40)], ids=repr)
@pytest.mark.parametrize("trailing", [(), (3,)], ids=str)
@pytest.mark.parametrize("count", [2, 32])
def test_collate_with_padding(device, without_waiting, pad, trailing, count):
    samples = [{"x": torch.rand(n + 1, *trailing)} for n in range(count)]
    there = transfer(samples, device)
    padded = without_waiting(lambda: tr.collate(there, pad=pad))
    assert same(on_host(padded), tr.collate(samples, pad=pad))


def test_concat_with_padding(device, without_waiting):
    batches = [{"x": torch.rand(2, n)} for n in (3, 5)]
    there = transfer(batches, device)
    joined = without_waiting(lambda: tr.concat(there, pad=0))
    assert same(on_host(joined), tr.concat(batches, pad=0))


def test_a_pinned_transfer_with_a_cast(device, without_waiting):
    pinned = tr.pin_memory(steps(8))
    there = without_waiting(lambda: transfer(pinned, device, torch.bfloat16, non_blocking=True))
    assert same(on_host(there), transfer(pinned, torch.bfloat16))
