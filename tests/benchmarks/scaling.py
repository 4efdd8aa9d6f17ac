"""Time and memory as batches grow, and the fixed costs."""

import compileall
import statistics

import torch

from tests.benchmarks.timing import peak_bytes, race, table
from tests.support import ROOT, run_code
from transferable import DeviceDtypeModuleMixin, apply, transfer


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
