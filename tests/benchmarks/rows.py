"""The row functions against TensorDict, and how they grow."""

import itertools
import tempfile

import numpy as np
import torch
from tensordict import TensorDict

import transferable as tr
from tests.benchmarks.rollouts import rollout
from tests.benchmarks.timing import micros, peak_bytes, race, race_in_a_loop, table


def _jobs(rows, picked):
    """Ours and TensorDict's, on a buffer of `rows` and a batch of `picked`."""
    buffer, batch, index = rollout(rows), rollout(picked), torch.randperm(rows)[:picked]
    their_buffer, theirs = TensorDict(buffer, [rows]), TensorDict(batch, [picked])
    parts, their_parts = tr.split(batch, picked // 8), list(theirs.split(picked // 8))
    fresh = rollout(picked)
    row, their_fresh = tr.take(fresh, 0), TensorDict(fresh, [picked])
    their_row = their_fresh[0]
    return {
        "`take`": (lambda: tr.take(buffer, index), lambda: their_buffer[index]),
        "`put`": (
            lambda: tr.put(buffer, index, batch),
            lambda: their_buffer.__setitem__(index, theirs),
        ),
        "read one row": (lambda: tr.take(batch, 3), lambda: theirs[3]),
        "write one row": (lambda: tr.put(batch, 3, row), lambda: theirs.__setitem__(3, their_row)),
        "refill all rows": (
            lambda: tr.put(batch, slice(None), fresh),
            lambda: theirs.update_(their_fresh),
        ),
        "`split` in 8": (lambda: tr.split(batch, picked // 8), lambda: theirs.split(picked // 8)),
        "`uncollate`": (lambda: tr.uncollate(batch), lambda: theirs.unbind(0)),
        "`concat` of 8": (lambda: tr.concat(parts), lambda: torch.cat(their_parts)),
    }


def against_tensordict():
    small, large, rows = _jobs(8192, 256), _jobs(81920, 2560), []
    for name, (ours, theirs) in small.items():
        times = race_in_a_loop({"ours": ours, "theirs": theirs, "large": large[name][0]})
        growth = (
            f"{times['large'] / times['ours']:.1f}x",
            f"{peak_bytes(large[name][0]) / peak_bytes(ours):.1f}x",
        )
        rows.append(
            [name, micros(times["ours"]), f"{times['theirs'] / times['ours']:.1f}x", *growth]
        )
    yield "## Rows: 256 of a nested dict of eight tensors, from a buffer of 8,192"
    header = ["call", "microseconds", "speed against TensorDict"]
    yield table([*header, "time at ten times the size", "Python memory at ten times"], rows)


def new_structures():
    """The same calls on batches whose last key is never the same, so that nothing is unrolled."""
    index, known, count = torch.randperm(256), rollout(256), itertools.count()

    def renamed(suffix):
        return {**known, "next": {f"position{suffix}": known["reward"], "velocity": known["done"]}}

    calls = {
        "`take`": lambda batch: tr.take(batch, index),
        "read one row": lambda batch: tr.take(batch, 3),
        "`split` in 8": lambda batch: tr.split(batch, 32),
    }
    rows = []
    for name, call in calls.items():
        times = race_in_a_loop(
            {
                "new": lambda call=call: call(renamed(next(count))),
                "known": lambda call=call: call(renamed(0)),
            }
        )
        rows.append([name, micros(times["new"]), f"{times['new'] / times['known']:.2f}x"])
    yield "### A structure that never repeats"
    yield table(["call", "microseconds", "time against one that repeats"], rows)


def long_buffers():
    def jobs(rows):
        buffer = {"x": torch.zeros(rows), "text": tr.Rows(["text"] * rows)}
        index = torch.randperm(rows)[:256]
        batch = tr.take(buffer, index)
        return {
            "`take`": lambda: tr.take(buffer, index),
            "`put`": lambda: tr.put(buffer, index, batch),
        }

    short, long, rows = jobs(1000), jobs(1_000_000), []
    for name in short:
        times = race({"short": short[name], "long": long[name]})
        rows.append([name, micros(times["short"]), micros(times["long"])])
    yield "### 256 rows of a tensor and a `Rows`, in microseconds"
    yield table(["call", "buffer of 1,000", "buffer of 1,000,000"], rows)


def costs():
    """Jobs whose cost could grow faster than they do, each beside the least that it can take."""
    tokens = {"x": torch.zeros(1024), "ids": [list(range(1100)) for _ in range(1024)]}
    eight, listed, counted = torch.arange(8), {"ids": tr.Keep.LIST}, {"x": tr.Axis(counts="n")}
    clouds = {"x": torch.rand(1_600_000, 5), "n": torch.full((16,), 100_000)}
    many = {"x": torch.rand(3_000_000), "n": torch.full((1_000_000,), 3)}
    order, some = torch.randperm(16), torch.randint(1_000_000, (32,))

    def shuffled_by_hand():
        parts = clouds["x"].split(clouds["n"].tolist())
        return torch.cat([parts[at] for at in order.tolist()])

    jobs = {
        ("8 rows beside 1,024 plain token lists", "the same under `Keep.LIST`"): (
            lambda: tr.take(tokens, eight),
            lambda: tr.take(tokens, eight, keep=listed),
        ),
        ("16 counted clouds of 100,000 points", "`split` and `cat`"): (
            lambda: tr.take(clouds, order, keep=counted),
            shuffled_by_hand,
        ),
        ("32 of a million counted samples", "one `cumsum`"): (
            lambda: tr.take(many, some, keep=counted),
            lambda: many["n"].cumsum(0),
        ),
    }
    rows = []
    for names, (ours, least) in jobs.items():
        times = race({"ours": ours, "least": least})
        rows.append([*names, f"{times['ours'] / times['least']:.1f}x"])
    yield "### What a `take` costs beside lists and counts"
    yield table(["`take` of", "against", "time"], rows)


def several_dimensions():
    steps, buffer, a, b = (
        tr.reshape(rollout(2048), (128, 16)),
        rollout(100_000),
        *map(rollout, [256] * 2),
    )
    windows, mask = torch.randint(100_000, (32, 16)), torch.rand(256) < 0.5
    their_steps, their_buffer = TensorDict(steps, [128, 16]), TensorDict(buffer, [100_000])
    their_a, their_b = TensorDict(a, [256]), TensorDict(b, [256])
    jobs = {
        "`reshape` of `[128, 16]` to one dimension": (
            lambda: tr.reshape(steps, -1, ndim=2),
            lambda: their_steps.reshape(-1),
        ),
        "`take` with a `[32, 16]` index, from 100,000 rows": (
            lambda: tr.take(buffer, windows),
            lambda: their_buffer[windows],
        ),
        "`where` on 256 rows": (lambda: tr.where(mask, a, b), lambda: their_a.where(mask, their_b)),
    }
    rows = []
    for name, (ours, theirs) in jobs.items():
        times = race_in_a_loop({"ours": ours, "theirs": theirs})
        rows.append([name, micros(times["ours"]), f"{times['theirs'] / times['ours']:.1f}x"])
    yield "### Several batch dimensions, on the same dict"
    yield table(["call", "microseconds", "speed against TensorDict"], rows)


def against_indexing():
    """Calls that a training loop makes for each step, beside the indexing that they replace."""
    shapes = {"now": (17,), "next": (17,), "action": (6,)}
    shapes |= dict.fromkeys(("reward", "done", "value", "log_prob"), ())
    random = np.random.default_rng(0)
    buffer = {key: random.random((2048, 8, *shape), np.float32) for key, shape in shapes.items()}
    step = {key: array[0].copy() for key, array in buffer.items()}
    cells = random.integers(2048, size=256), random.integers(8, size=256)
    tensordict = TensorDict(rollout(256), [256])

    def put_by_hand():
        for key, array in buffer.items():
            array[5] = step[key]

    jobs = {
        "`put` of a step of seven NumPy arrays": (lambda: tr.put(buffer, 5, step), put_by_hand),
        "`take` of 256 cells of those arrays, by a tuple": (
            lambda: tr.take(buffer, cells),
            lambda: {key: array[cells] for key, array in buffer.items()},
        ),
        "`take(tensordict, 0)`": (lambda: tr.take(tensordict, 0), lambda: tensordict[0]),
    }
    rows = []
    for name, (ours, by_hand) in jobs.items():
        times = race_in_a_loop({"ours": ours, "by hand": by_hand})
        rows.append([name, micros(times["ours"]), f"{times['ours'] / times['by hand']:.1f}x"])
    yield "### Arrays and a TensorDict, against indexing by hand"
    yield table(["call", "microseconds", "time against by hand"], rows)


def on_disk():
    def times_at(size, folder):
        filling = rollout(size)
        ours = tr.allocate(tr.take(filling, 0), size, path=f"{folder}/ours")
        tr.put(ours, slice(None), filling)
        theirs = TensorDict(filling, [size]).memmap(f"{folder}/theirs")
        return race(
            {
                "ours": lambda: tr.take(ours, torch.randint(size, (256,))),
                "theirs": lambda: theirs[torch.randint(size, (256,))],
            }
        )

    rows = []
    for size in (200_000, 2_000_000):
        with tempfile.TemporaryDirectory() as folder:
            times = times_at(size, folder)
        rows.append([f"{size:,}", micros(times["ours"]), f"{times['theirs'] / times['ours']:.1f}x"])
    yield "### 256 random rows from a buffer on disk, whose pages are in memory"
    yield table(["rows", "microseconds", "speed against TensorDict's memory map"], rows)
