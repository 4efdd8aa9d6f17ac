"""Running functions on several gloo processes over loopback."""

import os
import pickle
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def on_two_ranks(*functions):
    return on_ranks(2, *functions)


def on_ranks(count, *functions):
    """For each function's name, what it returned or raised on each rank."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (count, Path(folder), functions), nprocs=count)
        ranks = [pickle.loads((Path(folder) / str(rank)).read_bytes()) for rank in range(count)]
    return {f.__name__: [each[index] for each in ranks] for index, f in enumerate(functions)}


def _rank(rank, count, folder, functions):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=60), world_size=count, rank=rank)
    results = []
    for function in functions:
        try:
            results.append(function(rank))
        except Exception as error:
            results.append(error)
    (folder / str(rank)).write_bytes(pickle.dumps(results))
    dist.barrier()
    dist.destroy_process_group()
