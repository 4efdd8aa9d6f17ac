"""`save` and `load` against their peers, and reading a buffer on disk that is not in memory."""

import gc
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tensordict import TensorDict

import transferable as tr
from tests.benchmarks.timing import table

ROUNDS = 7
# For each batch, the number of its tensors and of the float32s in each.
WORKLOADS = {
    "200 MB in 8 tensors": (8, 6_250_000),
    "2 GB in 8 tensors": (8, 62_500_000),
    "528 small tensors": (528, 72),
    "5,280 small tensors": (5280, 72),
}
# How each candidate saves a flat dict of tensors, and how it loads one.
CANDIDATES = {
    "transferable": (tr.save, tr.load),
    "bare safetensors": (save_file, load_file),
    "`torch.save`": (torch.save, torch.load),
    "TensorDict": (lambda batch, path: TensorDict(batch).memmap(path), TensorDict.load_memmap),
}


def seconds(job, *arguments):
    gc.disable()  # As in `race`. A sweep of the whole process would fall on one candidate.
    try:
        start = time.perf_counter()
        result = job(*arguments)
        return time.perf_counter() - start, result
    finally:
        gc.enable()


def sums(batch):
    return {key: tensor.sum().item() for key, tensor in batch.items()}


def save_and_load(batch, save, load):
    """The seconds that each takes. Removing the file at once spares later rounds its writeback."""
    with tempfile.TemporaryDirectory() as folder:
        saving, _ = seconds(save, batch, f"{folder}/batch")
        loading, found = seconds(lambda: sums(load(f"{folder}/batch")))
    assert found == sums(batch)
    return saving, loading


def saving(workloads=WORKLOADS):
    rows = []
    for workload, (count, size) in workloads.items():
        batch = {f"field_{n}": torch.full((size,), float(n % 2)) for n in range(count)}
        laps = {name: [] for name in CANDIDATES}
        for _ in range(ROUNDS):
            for name, (save, load) in CANDIDATES.items():
                save_and_load(batch, save, load)  # Else its time would depend on who ran before.
                laps[name].append(save_and_load(batch, save, load))
        for at, job in enumerate(("save", "load")):
            ours, bare, *others = (statistics.median(x[at] for x in laps[name]) for name in laps)
            cells = [f"{each * 1e3:,.1f}" for each in (ours, bare, *others)]
            rows.append([f"{job} {workload}", *cells, f"{ours / bare:.2f}x"])
    yield "## Files, in milliseconds"
    yield table(["job", *CANDIDATES, "time against bare safetensors"], rows)


def bytes_read():
    return int(Path("/proc/self/io").read_text().split("\nread_bytes: ")[1].split()[0])


def read_from_disk(file, open_, job):
    """The seconds and the bytes that `job` takes, with none of `file` in memory."""
    with open(file, "rb") as stream:
        os.fsync(stream)
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    rows, before = open_(), bytes_read()
    return seconds(job, rows)[0], bytes_read() - before


def cold_reads(count=2**18):
    if sys.platform != "linux":
        return
    folder, rows = tempfile.mkdtemp(), []
    file = f"{folder}/0.npy"
    mappings = {
        "the buffer": lambda: tr.allocate(torch.ones(256), count, path=folder),
        "`numpy.load`": lambda: torch.from_numpy(np.load(file, mmap_mode="r+")),
    }
    jobs = {
        "256 random rows": lambda buffer: tr.take(buffer, torch.randint(count, (256,))),
        "all rows in order": torch.sum,
    }
    mappings["the buffer"]().fill_(1)
    for name, job in jobs.items():
        rows.append([name])
        for open_ in mappings.values():
            took, read = np.median([read_from_disk(file, open_, job) for _ in range(3)], axis=0)
            rows[-1].append(f"{took * 1e3:,.0f} ms, {read / 1e6:,.1f} MB read")
    shutil.rmtree(folder)
    yield f"### A buffer on disk of {count:,} rows of 1 KiB, none of them in memory"
    yield table(["reading", *(f"through {name}" for name in mappings)], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(*cold_reads(), *saving(), sep="\n\n")
