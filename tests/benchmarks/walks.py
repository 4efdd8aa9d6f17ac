"""`apply`, `transfer`, zip and the drop-in functions, against their peers."""

from statistics import geometric_mean

import accelerate.utils
import optree
import torch
from jax.tree_util import tree_map as jax_map
from lightning.fabric.utilities import move_data_to_device as lightning_move
from lightning_utilities.core import apply_func
from torch import Tensor
from torch.utils._pytree import tree_map as torch_map

import transferable
from tests.benchmarks.timing import micros, race, table
from tests.benchmarks.workloads import NAMESPACE, workloads
from transferable import apply, transfer

OURS, FLOOR = "transferable", "by hand"
PEERS = ("JAX", "optree", "torch", "Lightning", "accelerate")
CPU = torch.device("cpu")
optree_map, lightning_map = optree.tree_map, apply_func.apply_to_collection
lightning_zip = apply_func.apply_to_collections
accelerate_map, accelerate_move = (
    accelerate.utils.recursively_apply,
    accelerate.utils.send_to_device,
)


def _pytrees(f, batch):
    return {
        "JAX": lambda: jax_map(f, batch),
        "optree": lambda: optree_map(f, batch, namespace=NAMESPACE),
        "torch": lambda: torch_map(f, batch),
    }


def mapping(w, f, guarded):
    batch, by_hand = w.batch, w.by_hand
    return {
        OURS: lambda: apply(f, batch),
        **_pytrees(guarded, batch),
        "Lightning": lambda: lightning_map(batch, Tensor, f),
        "accelerate": lambda: accelerate_map(f, batch),
        FLOOR: lambda: by_hand(f, batch),
    }


def moving(w, device):
    def move(x):
        return x.to(device)

    def guarded(x):
        return x.to(device) if isinstance(x, Tensor) else x

    batch, by_hand = w.batch, w.by_hand
    return {
        OURS: lambda: transfer(batch, device),
        **_pytrees(move if w.only_tensors else guarded, batch),
        "Lightning": lambda: lightning_move(batch, device),
        "accelerate": lambda: accelerate_move(batch, device),
        FLOOR: lambda: by_hand(move, batch),
    }


def zipping(w, f, guarded):
    batch, other, by_hand = w.batch, apply(torch.rand_like, w.batch), w.zip_by_hand
    return {
        OURS: lambda: apply(f, batch, other),
        "JAX": lambda: jax_map(guarded, batch, other),
        "optree": lambda: optree_map(guarded, batch, other, namespace=NAMESPACE),
        "torch": lambda: torch_map(guarded, batch, other),
        "Lightning": lambda: lightning_zip(batch, other, Tensor, f),
        FLOOR: lambda: by_hand(f, batch, other),
    }


def _negate(x):
    return -x if isinstance(x, Tensor) else x


def _double(x, _):
    return x + x if isinstance(x, Tensor) else x


# Each job twice: as it is timed, and with visible work, so that a peer that skips leaves is caught.
JOBS = {
    "apply": (
        lambda w: mapping(w, lambda x: x, lambda x: x),
        lambda w: mapping(w, _negate, _negate),
    ),
    "transfer": (lambda w: moving(w, CPU), lambda w: moving(w, torch.device("meta"))),
    "zip": (
        lambda w: zipping(w, lambda x, y: x, lambda x, y: x),
        lambda w: zipping(w, _double, _double),
    ),
}


def _summary(result):
    values, shape = optree.tree_flatten(result, namespace=NAMESPACE)
    return shape, [
        (v.shape, v.dtype, "meta" if v.is_meta else v.tolist()) if isinstance(v, Tensor) else v
        for v in values
    ]


def correct(candidates):
    """The names of the candidates whose result equals that of the hand-written code."""
    expected, names = _summary(candidates[FLOOR]()), []
    for name, run in candidates.items():
        try:
            if _summary(run()) == expected:
                names.append(name)
        except (ValueError, TypeError):
            continue
    assert OURS in names
    return names


def _drop_ins(w):
    batch, first = w.batch, lambda x, *_: x
    our_map, our_zip = transferable.apply_to_collection, transferable.apply_to_collections
    return {
        "apply": lambda: our_map(batch, Tensor, first),
        "zip": lambda: our_zip(batch, batch, Tensor, first),
        "transfer": lambda: transferable.move_data_to_device(batch, CPU),
    }


def measure():
    """Seconds per call, by job, workload and candidate."""
    results = {job: {} for job in JOBS}
    for name, w in workloads().items():
        for job, (timed, checked) in JOBS.items():
            candidates = timed(w)
            runs = {each: candidates[each] for each in correct(checked(w))}
            results[job][name] = race({**runs, "drop-in": _drop_ins(w)[job]})
    return results


def speedups(by_workload):
    return {
        name: min(times[peer] for peer in PEERS if peer in times) / times[OURS]
        for name, times in by_workload.items()
    }


def summary(results):
    ratios = {job: speedups(by_workload) for job, by_workload in results.items()}
    rows = [[name, *[f"{ratios[job][name]:.1f}x" for job in JOBS]] for name in ratios["apply"]]
    means = [f"**{geometric_mean(ratios[job].values()):.1f}x**" for job in JOBS]
    yield "## Against the fastest peer"
    yield "![Speed-ups over the fastest peer](speed.png)"
    yield table(["workload", *JOBS], [*rows, ["**geometric mean**", *means]])

    def against_original(job):
        gains = [t["Lightning"] / t["drop-in"] for t in results[job].values() if "Lightning" in t]
        return [len(gains), *[f"{f(gains):.1f}x" for f in (min, geometric_mean)]]

    names = ("apply_to_collection", "move_data_to_device", "apply_to_collections")
    rows = [[f"`{name}`", *against_original(job)] for name, job in zip(names, JOBS, strict=True)]
    yield "## The drop-in functions against the originals"
    yield table(["function", "workloads that the original gets right", "least", "mean"], rows)


def each_peer(results):
    for job, by_workload in results.items():
        columns = [c for c in (OURS, *PEERS, FLOOR) if any(c in t for t in by_workload.values())]
        rows = [[name, *[micros(t.get(c)) for c in columns]] for name, t in by_workload.items()]
        yield f"### {job}, in microseconds"
        yield table(["workload", *columns], rows)


def casts():
    rows = []
    for name, w in workloads().items():
        if w.is_large:
            candidates = {
                OURS: lambda w=w: transfer(w.batch, torch.bfloat16),
                FLOOR: lambda w=w: w.by_hand(lambda x: x.to(torch.bfloat16), w.batch),
                "tuned": lambda w=w: w.by_hand(Tensor.bfloat16, w.batch),
            }
            assert len(correct(candidates)) == len(candidates)
            times = race(candidates)
            rows.append([name, *[f"{times[OURS] / times[c]:.2f}x" for c in (FLOOR, "tuned")]])
    yield "## A real cast, as a multiple of the hand-written loop's time"
    yield table(["workload", "`t.to(torch.bfloat16)`", "`Tensor.bfloat16`"], rows)
