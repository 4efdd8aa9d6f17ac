"""What only a GPU can measure."""

import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory as torchs_pin_memory

from tests.benchmarks.loading import small_tensors
from tests.benchmarks.timing import ROUNDS, micros, race, table
from transferable import pack, pin_memory, prefetch, transfer

EPOCHS = 10


def _speedups(times, count=1):
    baseline = next(iter(times.values()))
    return [[name, micros(t / count), f"{baseline / t:.2f}x"] for name, t in times.items()]


def small_tensors_to(device, wait, count=20, rounds=ROUNDS):
    """Batches are pinned, and packed or consolidated, ahead of time, as a DataLoader would."""
    batch = pin_memory(small_tensors())
    packed = pack(batch).pin_memory()
    plain, consolidated = TensorDict(batch), TensorDict(batch).consolidate(pin_memory=True)
    moves = {
        "per-tensor `.to`": lambda: {k: v.to(device, non_blocking=True) for k, v in batch.items()},
        "TensorDict": lambda: dict(plain.to(device, non_blocking=True)),
        "TensorDict, consolidated": lambda: dict(consolidated.to(device, non_blocking=True)),
        "`transfer`": lambda: transfer(batch, device, non_blocking=True),
        "`pack`": lambda: packed.to(device, non_blocking=True).unpack(),
        "`pack`, with packing and pinning": lambda: (
            pack(batch).pin_memory().to(device, non_blocking=True).unpack()
        ),
    }
    runs = {name: lambda move=move: [move() for _ in range(count)] for name, move in moves.items()}
    runs["`pack` and `prefetch`"] = lambda: list(prefetch([packed] * count, device))
    for run in runs.values():
        torch.testing.assert_close(run()[-1], batch, rtol=0, atol=0, check_device=False)
    times = race({name: lambda run=run: (run(), wait()) for name, run in runs.items()}, rounds)
    return table(["route", "µs for each batch", "speed-up"], _speedups(times, count))


def pinning(rounds=ROUNDS):
    batch = small_tensors()
    walks = {"torch's own walk": torchs_pin_memory, "`pin_memory`": pin_memory}
    assert all(x.is_pinned() for walk in walks.values() for x in walk(batch).values())
    times = race({name: lambda walk=walk: walk(batch) for name, walk in walks.items()}, rounds)
    return table(["pinning them", "µs", "speed-up"], _speedups(times))


def with_compute(device, wait, reserved, width=4096, rounds=ROUNDS):
    """Each batch is a pinned square of floats, and each step multiplies it and reads a loss."""
    data = [{"x": torch.rand(width, width).pin_memory()} for _ in range(8)]
    loader = DataLoader(data, None, pin_memory=True)
    weight = torch.rand(width, width).to(device)

    def epoch(batches):
        return [(batch["x"] @ weight).mean().item() for batch in batches]

    loops = {
        "a plain loop": lambda: epoch({"x": b["x"].to(device, non_blocking=True)} for b in loader),
        "`prefetch`": lambda: epoch(prefetch(loader, device)),
    }
    losses, memory = [], []
    for loop in loops.values():
        if torch.cuda.is_available():
            torch.cuda.empty_cache()
        after = [(losses.append(loop()), reserved() >> 20)[1] for _ in range(EPOCHS)]
        memory.append(f"{after[0]}, {after[-1]}")
    torch.testing.assert_close(losses[-1], losses[0], rtol=1e-4, atol=0)
    times = race({name: lambda loop=loop: (loop(), wait()) for name, loop in loops.items()}, rounds)
    rows = [[*row, mib] for row, mib in zip(_speedups(times, len(data)), memory, strict=True)]
    header = ["loop", "µs for each batch", "speed-up", f"MiB reserved after epochs 1 and {EPOCHS}"]
    return table(header, rows)


def on_cuda():
    if torch.cuda.is_available():
        yield f"## 528 small tensors to an {torch.cuda.get_device_name()}"
        yield small_tensors_to("cuda", torch.cuda.synchronize)
        yield pinning()
        yield "### Batches of 64 MiB, with compute"
        yield with_compute("cuda", torch.cuda.synchronize, torch.cuda.memory_reserved)
