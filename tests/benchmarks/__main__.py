import argparse
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import torch

from tests.benchmarks import collectives, loading, padding, rows, scaling
from tests.support import ROOT

PAGE, MARKER = ROOT / "docs/performance.md", "<!-- The benchmark writes the rest. -->\n"
LIBRARIES = ("torch", "jax", "optree", "lightning-utilities", "accelerate", "tensordict")


def machine():
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return (
        f"Measured on {os.cpu_count()} cores of {named[1] if named else platform.processor()} "
        f"({platform.system()} {platform.machine()}), with Python {platform.python_version()}, "
        f"{', '.join(f'{name} {version(name)}' for name in LIBRARIES)}."
    )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--publish", action="store_true", help="rewrite the manual's figures")
    publish = parser.parse_args().publish
    torch.set_num_threads(1)
    # Workers are forked before JAX is imported, since JAX is not safe across a fork.
    data = [
        *loading.through_a_worker(),
        *loading.collating(),
        *padding.against_peers(),
        *loading.on_cuda(),
    ]
    data += [*rows.against_tensordict(), *rows.long_buffers()]
    data += [*collectives.gathering(), *scaling.growth(), *scaling.fixed_costs()]
    from tests.benchmarks import chart, engine, walks

    data = [*engine.rules(), *engine.other_walks(), *data]
    results = walks.measure()
    summary, summary_table, *details = walks.report(results)
    picture = "![Speed-ups over the fastest peer](speed.png)"
    text = "\n\n".join(
        [machine(), summary, picture, summary_table, *details, *walks.casts(), *data]
    )
    print(text)
    if publish:
        chart.draw(
            {job: walks.speedups(r) for job, r in results.items()}, PAGE.with_name("speed.png")
        )
        PAGE.write_text(f"{PAGE.read_text().partition(MARKER)[0]}{MARKER}\n{text}\n")


if __name__ == "__main__":
    main()
