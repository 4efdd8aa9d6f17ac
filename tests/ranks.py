"""Running functions on two gloo processes over loopback."""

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
    """For each function's name, what it returned or raised on each rank."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (Path(folder), functions), nprocs=2)
        ranks = [pickle.loads((Path(folder) / str(rank)).read_bytes()) for rank in range(2)]
    return {f.__name__: [each[index] for each in ranks] for index, f in enumerate(functions)}


def _rank(rank, folder, functions):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
    results = []
    for function in functions:
        try:
            results.append(function(rank))
        except Exception as error:
            results.append(error)
    (folder / str(rank)).write_bytes(pickle.dumps(results))
    dist.barrier()
    dist.destroy_process_group()
