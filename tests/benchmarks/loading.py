"""Getting many small tensors from samples to a device."""

import statistics
import time
from dataclasses import dataclass

import tensordict
import torch
from tensordict import TensorClass, TensorDict
from torch.utils.data import DataLoader, default_collate

from tests.benchmarks.rollouts import rollout
from tests.benchmarks.timing import ROUNDS, micros, race, table
from tests.support import same
from transferable import Packed, apply, collate, pack, uncollate


def small_tensors():
    """528 tensors of two dtypes and 8 to 24 rows."""
    generator, batch = torch.Generator().manual_seed(0), {}
    for n in range(264):
        batch[f"boxes{n}"] = torch.rand(8 + n % 17, 4, generator=generator)
        batch[f"ids{n}"] = torch.arange(8 + n % 17)
    return batch


# What the worker does, and what the main process does to get the batch back. Ours comes last.
SENDING = {
    "as it is": (lambda batch: batch, lambda batch: batch),
    "`TensorDict.consolidate`": (lambda batch: TensorDict(batch).consolidate(), dict),
    "`pack`": (pack, Packed.unpack),
}
COLLATING = {
    "`default_collate`": (default_collate, lambda batch: batch),
    "`torch.stack`, then `TensorDict.consolidate`": (
        lambda samples: TensorDict(
            {key: torch.stack([each[key] for each in samples]) for key in samples[0]}
        ).consolidate(),
        dict,
    ),
    "`pack(collate(samples))`": (lambda samples: pack(collate(samples)), Packed.unpack),
}


def _seconds_per_batch(load, send, receive, count, expected):
    options = {"num_workers": 1, "prefetch_factor": 1, "multiprocessing_context": "fork"}
    loader = DataLoader(
        range(count + 1), None, collate_fn=lambda _: send(load()), timeout=60, **options
    )
    batches = iter(loader)
    torch.testing.assert_close(receive(next(batches)), expected, rtol=0, atol=0)
    start = time.perf_counter()
    for _ in range(count):
        receive(next(batches))
    return (time.perf_counter() - start) / count


def _routes_table(routes, load, expected):
    samples = {name: [] for name in routes}
    for _ in range(ROUNDS):
        for index, (name, route) in enumerate(routes.items()):
            samples[name].append(_seconds_per_batch(load, *route, 30 if index else 4, expected))
    times = [statistics.median(each) for each in samples.values()]
    rows = [
        [name, f"{seconds * 1e3:.1f}", f"{seconds / times[-1]:.1f}x"]
        for name, seconds in zip(routes, times, strict=True)
    ]
    return table(["the worker sends", "ms for each batch", "time against `pack`"], rows)


def through_a_worker():
    sample = small_tensors()
    yield from round_trip()
    yield "## Batches of 4 samples of 528 small tensors, through a DataLoader worker"
    yield _routes_table(COLLATING, lambda: [sample] * 4, default_collate([sample] * 4))
    yield "### One such sample, with nothing to collate"
    yield _routes_table(SENDING, lambda: {key: x.clone() for key, x in sample.items()}, sample)


def _bare_round_trip(tensors):
    """One `cat`, split and clone for each dtype and trailing shape, with no checks or nesting."""
    groups, clones = {}, []
    for tensor in tensors:
        groups.setdefault((tensor.dtype, tensor.shape[1:]), []).append(tensor)
    for members in groups.values():
        pieces = torch.cat(members).unsafe_split_with_sizes([each.shape[0] for each in members])
        clones += torch._foreach_clone(pieces)
    return clones


def round_trip():
    batch = small_tensors()
    packed, tensors = pack(batch), list(batch.values())
    assert same(packed.unpack(), batch)
    candidates = {
        "bare `cat`, split and clone": lambda: _bare_round_trip(tensors),
        "`pack(batch).unpack()`": lambda: pack(batch).unpack(),
        "`pack` alone": lambda: pack(batch),
        "`unpack` alone": packed.unpack,
    }
    times = race(candidates, rounds=45)
    bare = next(iter(times.values()))
    rows = [[name, micros(seconds), f"{seconds / bare:.2f}x"] for name, seconds in times.items()]
    yield "## Packing and unpacking 528 small tensors, in microseconds"
    yield table(["route", "time", "against the bare calls"], rows)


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


def collating_records():
    @dataclass(frozen=True)
    class Sample:
        ids: torch.Tensor
        label: torch.Tensor
        name: str

    class TheirSample(TensorClass):
        ids: torch.Tensor
        label: torch.Tensor
        name: str

    def row(name, lengths, pad):
        values = [(torch.arange(n), torch.tensor(n), f"sample {n}") for n in lengths]
        ours, theirs = ([cls(*each) for each in values] for cls in (Sample, TheirSample))
        jobs = {
            "ours": lambda: collate(ours, pad=pad),
            "theirs": lambda: tensordict.collate(theirs, pad_keys=pad),
        }
        mine, other = (job() for job in jobs.values())
        assert same([mine.ids, mine.label, mine.name], [other.ids, other.label, list(other.name)])
        times = race(jobs, rounds=45)
        return [name, *map(micros, times.values()), f"{times['theirs'] / times['ours']:.1f}x"]

    yield "### 32 records of ids, a label and a name: a dataclass against a `TensorClass`"
    yield table(
        ["ids", "`collate`", "`tensordict.collate`", "speed-up"],
        [row("of one length", [128] * 32, None), row("padded", range(96, 128), {"ids": 0})],
    )
