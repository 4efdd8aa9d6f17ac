"""Getting many small tensors from samples to a device."""

import statistics
import time

import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader, default_collate

from tests.benchmarks.rollouts import rollout
from tests.benchmarks.timing import ROUNDS, micros, race, table
from tests.support import same
from transferable import apply, collate, pack, pin_memory, prefetch, transfer, uncollate


def small_tensors():
    """528 tensors of two dtypes and 8 to 24 rows."""
    generator, batch = torch.Generator().manual_seed(0), {}
    for n in range(264):
        batch[f"boxes{n}"] = torch.rand(8 + n % 17, 4, generator=generator)
        batch[f"ids{n}"] = torch.arange(8 + n % 17)
    return batch


SAMPLES, PACKED = 4, "`pack(collate(samples))`"
# A `collate_fn` for the worker, and what the main process does to get the batch back.
ROUTES = {
    "`default_collate`": (default_collate, lambda batch: batch),
    "`torch.stack`, then `TensorDict.consolidate`": (
        lambda samples: TensorDict(
            {key: torch.stack([each[key] for each in samples]) for key in samples[0]}
        ).consolidate(),
        dict,
    ),
    PACKED: (lambda samples: pack(collate(samples)), lambda packed: packed.unpack()),
}


def _seconds_per_batch(collate_fn, receive, count):
    sample = small_tensors()
    options = {"num_workers": 1, "prefetch_factor": 1, "multiprocessing_context": "fork"}
    data = [sample] * (SAMPLES * (count + 1))
    batches = iter(DataLoader(data, SAMPLES, collate_fn=collate_fn, timeout=60, **options))
    first = receive(next(batches))
    assert all(torch.equal(first[key][-1], sample[key]) for key in sample)
    del first
    start = time.perf_counter()
    for _ in range(count):
        receive(next(batches))
    return (time.perf_counter() - start) / count


def through_a_worker():
    samples = {name: [] for name in ROUTES}
    for _ in range(ROUNDS):
        for name, route in ROUTES.items():
            samples[name].append(
                _seconds_per_batch(*route, 4 if route[0] is default_collate else 30)
            )
    times = {name: statistics.median(each) for name, each in samples.items()}
    rows = [[n, f"{t * 1e3:.1f}", f"{t / times[PACKED]:.1f}x"] for n, t in times.items()]
    yield "## Batches of 4 samples of 528 small tensors, through a DataLoader worker"
    yield table(["`collate_fn`", "ms for each batch", "time against `pack`"], rows)


def collating():
    workloads = {
        "8 samples of 528 tensors": [small_tensors() for _ in range(8)],
        "32 pairs of image and label": [[torch.rand(3, 32, 32), n] for n in range(32)],
        "32 dicts of ids, mask, name": [
            {"ids": torch.arange(128), "mask": torch.ones(128), "name": str(n)} for n in range(32)
        ],
        "8 dicts of a tensor and a name": [{"x": torch.rand(4), "name": str(n)} for n in range(8)],
        "64 samples of eight small tensors": uncollate(rollout(64)),
        "64 samples of eight small arrays": apply(torch.Tensor.numpy, uncollate(rollout(64))),
    }
    rows = []
    for name, samples in workloads.items():
        assert same(collate(samples), default_collate(samples))
        times = race(
            {f: lambda f=f, s=samples: f(s) for f in (collate, default_collate)}, rounds=45
        )
        ours, theirs = times.values()
        rows.append([name, micros(ours), micros(theirs), f"{theirs / ours:.2f}x"])
    yield "## Collating, in microseconds"
    yield table(["workload", "`collate`", "`default_collate`", "speed-up"], rows)


def to_the_device(device, wait, count=20):
    """Batches are pinned, and packed or consolidated, ahead of time, as a DataLoader would."""
    batch = pin_memory(small_tensors())
    packed = pack(batch).pin_memory()
    consolidated = TensorDict(batch).consolidate(pin_memory=True)
    moves = {
        "per-tensor `.to`": lambda: {k: v.to(device, non_blocking=True) for k, v in batch.items()},
        "TensorDict, consolidated": lambda: dict(consolidated.to(device, non_blocking=True)),
        "`transfer`": lambda: transfer(batch, device, non_blocking=True),
        "`pack`": lambda: packed.to(device, non_blocking=True).unpack(),
    }
    streams = {
        name: lambda move=move: [move() for _ in range(count)] for name, move in moves.items()
    }
    streams["`pack` and `prefetch`"] = lambda: list(prefetch([packed] * count, device))
    for run in streams.values():
        last = run()[-1]
        assert all(torch.equal(last[key].cpu(), batch[key]) for key in batch)
    times = race({name: lambda run=run: (run(), wait()) for name, run in streams.items()})
    baseline = times["per-tensor `.to`"]
    rows = [[name, micros(t / count), f"{baseline / t:.1f}x"] for name, t in times.items()]
    yield table(["route", "µs for each batch", "speed-up"], rows)


def on_cuda():
    if torch.cuda.is_available():
        yield f"## 528 small tensors to an {torch.cuda.get_device_name()}"
        yield from to_the_device("cuda", torch.cuda.synchronize)
