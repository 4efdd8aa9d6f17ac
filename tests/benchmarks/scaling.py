"""Time and memory as batches grow, and the fixed costs."""

import compileall
import itertools
import statistics

import torch

from tests.benchmarks.timing import peak_bytes, race, table, time_per_call
from tests.support import ROOT, run_code
from transferable import (
    DeviceDtypeModuleMixin,
    Keep,
    apply,
    collate,
    concat,
    put,
    take,
    transfer,
    trim,
)


def growth():
    rows = []
    for count in (1_000, 10_000, 100_000):
        batch = [{key: torch.empty(1) for key in "abcd"} for _ in range(count // 4)]
        jobs = {
            "apply": lambda b=batch: apply(lambda x: x, b),
            "transfer": lambda b=batch: transfer(b, "cpu"),
            "zip": lambda b=batch: apply(lambda x, _: x, b, b),
        }
        times = race(jobs)
        cells = [
            f"{times[n] / count * 1e9:.0f} ns, {peak_bytes(jobs[n]) / count:.0f} B" for n in jobs
        ]
        rows.append([f"{count:,}", *cells])
    yield "## Time and peak extra memory for each leaf"
    yield table(["leaves", *jobs], rows)


def _calls_on_fields(count):
    buffer, batch = ({f"x{n}": torch.rand(rows, 4) for n in range(count)} for rows in (64, 8))
    index, shared = torch.arange(8), {**batch, "x1": batch["x0"]}
    return {
        "`take`": lambda: take(buffer, index),
        "`put`": lambda: put(buffer, index, batch),
        "`put`, with one tensor as two of the sources": lambda: put(buffer, index, shared),
        "`concat` of 2": lambda: concat([batch, batch]),
    }


def many_fields():
    counts, rows = (528, 5_280), []
    calls = {count: _calls_on_fields(count) for count in counts}
    for name in calls[counts[0]]:
        times = race({count: calls[count][name] for count in counts})
        cells = [
            f"{times[n] / n * 1e6:.1f} µs, {peak_bytes(calls[n][name]) / n:,.0f} B" for n in counts
        ]
        rows.append([name, *cells])
    yield "## Time and peak extra memory for each field, in the row functions"
    yield table(["call", *[f"{count:,} fields" for count in counts]], rows)


def _calls_with_keys(count, prefix):
    """Calls that give a key to each of `count` fields. A new `prefix` makes them first calls."""
    x, names = torch.ones(1, 2), [f"{prefix}{n}" for n in range(count)]
    flat, nested = dict.fromkeys(names, x), {name: {"x": x} for name in names}
    keep, dotted = dict.fromkeys(names, Keep.DTYPE), {f"{name}.x": Keep.DTYPE for name in names}
    pad = {name: n for n, name in enumerate(names)}
    return {
        "`transfer`, with `keep=`": lambda: transfer(flat, "cpu", keep=keep),
        "`transfer`, with dotted keys": lambda: transfer(nested, "cpu", keep=dotted),
        "`collate`, with a `pad=` value for each": lambda: collate([flat, flat], pad=pad),
        "`trim`, with `fields=`": lambda: trim(flat, x, names),
    }


def many_keys():
    prefixes, rows = (f"field{n}_" for n in itertools.count()), {}
    for count in (200, 2_000):
        for name in _calls_with_keys(0, ""):
            *timed, traced = [_calls_with_keys(count, next(prefixes))[name] for _ in range(4)]
            first = min(time_per_call(call, 1) for call in timed)
            later = race({name: timed[-1]}, rounds=5)[name]
            rows.setdefault(name, [name]).append(
                f"{first / count * 1e6:.0f} µs, {peak_bytes(traced) / count:,.0f} B; "
                f"{later / count * 1e6:.1f} µs"
            )
    yield "## Cost for each key: time and peak memory of a first call; time of a later call"
    yield table(["call", "200 keys", "2,000 keys"], rows.values())


def fixed_costs():
    code = """
        import gc, time, torch
        gc.collect()
        start = time.perf_counter()
        import transferable
        print(time.perf_counter() - start)
    """
    # As pip does on installing, so that compiling the source is not part of the time.
    compileall.compile_dir(ROOT / "transferable", quiet=1)
    imports = [float(run_code(code)) for _ in range(5)]
    model = DeviceDtypeModuleMixin()
    model.layers = torch.nn.Sequential(*[torch.nn.Linear(1, 1) for _ in range(500)])
    read = race({"device": lambda: model.device})["device"]
    yield "## Fixed costs"
    yield table(
        ["what", "time"],
        [
            [
                "`import transferable` after `import torch`",
                f"{statistics.median(imports) * 1e3:.0f} ms",
            ],
            ["reading `.device` of a 500-layer module", f"{read * 1e6:.1f} µs"],
        ],
    )
