import argparse
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import torch

from tests.benchmarks import (
    accelerator,
    collectives,
    files,
    loading,
    padding,
    ppo,
    rows,
    scaling,
    sequences,
)
from tests.support import ROOT

PAGE, MARKER = ROOT / "docs/performance.md", "<!-- The benchmark writes the rest. -->\n"
LIBRARIES = (
    "torch",
    "jax",
    "optree",
    "lightning-utilities",
    "accelerate",
    "tensordict",
    "safetensors",
)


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
    parser.add_argument("--cuda", action="store_true", help="only print the sections for a GPU")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.cuda:
        print("\n\n".join(accelerator.on_cuda()) or "There is no CUDA device.")
        return
    # Workers are forked before JAX is imported, since JAX is not safe across a fork.
    data = [
        *loading.through_a_worker(),
        *loading.collating(),
        *loading.collating_records(),
        *padding.against_peers(),
        *accelerator.on_cuda(),
    ]
    data += [
        *rows.against_tensordict(),
        *rows.new_structures(),
        *rows.long_buffers(),
        *rows.costs(),
    ]
    data += [*rows.several_dimensions(), *rows.against_indexing()]
    data += [*rows.on_disk(), *files.cold_reads(), *files.saving()]
    data += [*sequences.unpadding(), *sequences.aligning(), *sequences.partitioning()]
    data += [*ppo.one_update()]
    data += [
        *collectives.gathering(),
        *scaling.growth(),
        *scaling.many_fields(),
        *scaling.many_keys(),
        *scaling.fixed_costs(),
    ]
    from tests.benchmarks import chart, engine, walks

    data = [*engine.rules(), *engine.carried_objects(), *engine.other_walks(), *data]
    results = walks.measure()
    text = "\n\n".join([machine(), *walks.summary(results), *walks.casts(), *data])
    print(text, *walks.each_peer(results), sep="\n\n")
    if options.publish:
        chart.draw(
            {job: walks.speedups(r) for job, r in results.items()}, PAGE.with_name("speed.png")
        )
        PAGE.write_text(f"{PAGE.read_text().partition(MARKER)[0]}{MARKER}\n{text}\n")


if __name__ == "__main__":
    main()
