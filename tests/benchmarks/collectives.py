"""Gathering many small tensors between two gloo processes."""

import statistics
import time

import torch
import torch.distributed as dist

from tests.benchmarks.timing import table
from tests.ranks import on_two_ranks
from tests.support import same
from transferable.distributed import all_gather


def _one_by_one(batch):
    gathered = [{}, {}]
    for key, tensor in batch.items():
        gathered[0][key], gathered[1][key] = received = [torch.empty_like(tensor) for _ in gathered]
        dist.all_gather(received, tensor)
    return gathered


def gather(rank):
    batch = {f"metric{n}": torch.full((4,), float(rank + n)) for n in range(200)}
    assert same(all_gather(batch), _one_by_one(batch))
    samples = {all_gather: [], _one_by_one: []}
    # A fixed number of calls, since both ranks must make the same ones.
    for _ in range(25):
        for function, times in samples.items():
            dist.barrier()
            start = time.perf_counter()
            function(batch)
            times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in samples.values()]


def gathering():
    ours, theirs = on_two_ranks(gather)["gather"][0]
    yield "## Gathering 200 small tensors between two gloo processes"
    yield table(
        ["`all_gather`", "one collective for each tensor", "speed-up"],
        [[f"{ours * 1e3:.1f} ms", f"{theirs * 1e3:.1f} ms", f"{theirs / ours:.1f}x"]],
    )
