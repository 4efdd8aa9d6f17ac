"""Each public function gives on the device what it gives on the host."""

import inspect
import pickle
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.distributed import ReduceOp
from torch.utils import _pytree

import transferable as tr
from tests.core.storage.files import reloaded
from tests.support import same, t
from transferable import Axis, Keep, Pad, Rows, distributed, testing


@dataclass(frozen=True)
class Step(tr.BatchMixin):
    seen: dict
    tokens: Annotated[Tensor, Pad(0)]
    state: Annotated[Tensor, Axis(1)]
    done: Tensor
    text: list


def steps(start=0):
    def numbers(*shape):
        return torch.arange(torch.Size(shape).numel()).view(shape) + start

    seen = {"pixels": numbers(4, 2, 3).byte(), "speed": numbers(4, 2).bfloat16()}
    tokens = t([0, 1, 2, 0, 0], [0, 3, 0, 0, 0], [0, 0, 0, 0, 0], [0, 4, 5, 6, 0])
    texts = [f"text {start + n}" for n in range(4)]
    return Step(seen, tokens * (start + 1), numbers(2, 4, 3).float(), numbers(4) % 3 == 0, texts)


def ragged():
    return [{"ids": torch.arange(n) + 1, "mask": torch.ones(n, 2).bool()} for n in (2, 0, 3)]


def counted():
    boxes = Rows(torch.full((n, 4), n / 2) for n in (2, 0, 1))
    return {"n": t(2, 0, 1), "images": torch.arange(6.0).view(3, 2), "boxes": boxes}


def rollout(on):
    return tr.stack([on(steps(start)) for start in (0, 10, 20)])


def written(buffer, index, batch, **options):
    tr.put(buffer, index, batch, **options)
    return buffer


def unpadded(batch):
    flat, sequences = tr.unpad(batch, batch.tokens)
    layout = sequences.lengths, sequences.offsets, sequences.position_ids, sequences.max_length
    return flat, layout, sequences.pad(flat.tokens, -1)


def with_positions(on):
    """Position ids of `[3, B, S]`, and a mask for them."""
    return on((torch.arange(60).view(3, 4, 5), steps().tokens))


def unpadded_along_an_axis(on):
    flat, sequences = tr.unpad(*with_positions(on), keep=Axis(1))
    return flat, sequences.pad(flat, -1, keep=Axis(1))


def gradient(on):
    x = on(t(1.0, 2.0, 3.0)).requires_grad_()
    batch = tr.concat(tr.split(tr.transfer({"x": x}, torch.half), 2))
    tr.take(batch, on(t(2, 2, 0)))["x"].sum().backward()
    return x.grad, tr.detach(batch)


class Holder:
    def __init__(self, x):
        self.x = x


def after_registering(on, register):
    cls = type("Registered", (Holder,), {})
    register(cls)
    try:
        return tr.leaves(tr.transfer(cls(on(t())), torch.half))
    finally:
        tr.unregister(cls)


def by_function(cls):
    tr.register_collection(cls)(lambda obj, visit: cls(visit("x", obj.x)))


COUNTED = {"images": Axis(counts="n")}
WITH_A_NUMBER = {"text": Keep.AS_IS}
# Each case is given `on`, which puts a batch on the device. A case's name starts with the name of
# the function that it tests.
CASES = {
    "allocate": lambda on: tr.allocate(tr.take(on(steps()), 0), (2, 3)),
    "allocate on a device": lambda on: tr.allocate({"x": t()}, 3, device=on(t()).device),
    "apply": lambda on: tr.apply(torch.add, on(steps()), on(steps(5))),
    "apply_to_collection": lambda on: tr.apply_to_collection(on(steps()), Tensor, torch.mul, 2),
    "apply_to_collections": lambda on: tr.apply_to_collections(
        on(steps()), on(steps(5)), Tensor, torch.add
    ),
    "apply_with_path": lambda on: tr.apply_with_path(lambda path, x: x * len(path), on(steps())),
    "batch_size": lambda on: tr.batch_size(on(counted()), keep=COUNTED),
    "collate": lambda on: tr.collate(tr.uncollate(on(steps()))),
    "collate with padding": lambda on: tr.collate(on(ragged()), pad={"ids": -100, "mask": 0}),
    "collate on the left": lambda on: tr.collate(on(ragged()), pad=Pad(0, side="left")),
    "collate images": lambda on: tr.collate(on([torch.ones(2, 3), torch.ones(3, 1)]), pad=7),
    "concat": lambda on: tr.concat(on([steps(), steps(5)])),
    "concat with padding": lambda on: tr.concat(on([torch.ones(2, 3), torch.ones(1, 5)]), pad=-1),
    "concat of losses": lambda on: tr.concat(on([torch.tensor(1.0), torch.tensor(2.0)])),
    "concat of counted rows": lambda on: tr.concat(on([counted(), counted()]), keep=COUNTED),
    "describe": lambda on: [
        line.split()[:3] for line in tr.describe(on(steps())).splitlines()[1:-1] if "Tensor" in line
    ],
    "detach": gradient,
    "flatten": lambda on: tr.flatten(on(steps())),
    "leaves": lambda on: tr.leaves(on(steps())),
    "load": lambda on: reloaded(steps(), Step, device=on(t()).device),
    "move_data_to_device": lambda on: tr.move_data_to_device(steps(), on(t()).device),
    "pack": lambda on: on(tr.pack(steps())).unpack(),
    "pack on the device": lambda on: tr.pack(on(steps())).to(torch.half).unpack(),
    "pack for a pickle": lambda on: on(pickle.loads(pickle.dumps(tr.pack(steps())))).unpack(),
    "partition": lambda on: [
        tr.take(on(steps()), rows) for rows in tr.partition(on(t(2, 1, 0, 3)), budget=3)
    ],
    "prefetch": lambda on: list(tr.prefetch([steps(), tr.pack(steps(5))], on(t()).device)),
    "put": lambda on: written(on(steps()), [3, -3], tr.take(on(steps(5)), [0, 1])),
    "put by a repeating index": lambda on: written(on(steps()), on(t(3, -1, 0, 3)), on(steps(5))),
    "put by a mask": lambda on: written(on(steps()), on(steps().done), tr.take(steps(5), [0, 1])),
    "put by a slice": lambda on: written(on(steps()), slice(1, 4, 2), tr.take(steps(5), [0, 1])),
    "put of one sample": lambda on: written(on(steps()), 2, tr.take(on(steps(5)), 0)),
    "put of all rows": lambda on: written(on(steps()), slice(None), steps(5)),
    "put of a step": lambda on: written(rollout(on), 1, on(steps(5))),
    "put of a column": lambda on: written(
        rollout(on), (slice(None), 1), tr.take(on(steps(5)), slice(3))
    ),
    "put of cells": lambda on: written(
        rollout(on), on((t(0, 2, 2, 1), t(3, 1, 1, 0))), on(steps(5))
    ),
    "put of counted rows": lambda on: written(
        on(counted()), [2], tr.apply(torch.abs, tr.take(counted(), [2], keep=COUNTED)), keep=COUNTED
    ),
    "register_attributes": lambda on: after_registering(on, tr.register_attributes),
    "register_collection": lambda on: after_registering(on, by_function),
    "register_leaf": lambda on: after_registering(on, tr.register_leaf),
    "register_pytree": lambda on: _pytree.tree_map(lambda x: x * 2, on(steps())),
    "reshape": lambda on: tr.reshape(rollout(on), (2, -1), ndim=2),
    "save": lambda on: on(reloaded([tr.split(on(steps()), 3), on(ragged())], Step)),
    "split": lambda on: tr.split(on(steps()), on(t(1, 0, 3))),
    "split of counted rows": lambda on: tr.split(on(counted()), parts=2, keep=COUNTED),
    "stack": lambda on: tr.stack(on([steps(), steps(5)]), dim=1),
    "take": lambda on: tr.take(on(steps()), [2, -1, 2]),
    "take by an index there": lambda on: tr.take(on(steps()), on(t(2, -1, 2))),
    "take by a mask": lambda on: tr.take(on(steps()), on(steps().done)),
    "take of nothing": lambda on: tr.take(on(steps()), []),
    "take of a slice": lambda on: tr.take(on(steps()), slice(None, None, -2)),
    "take of cells": lambda on: tr.take(rollout(on), on((t([0], [2]), t(3, -3)))),
    "take by a grid": lambda on: tr.take(rollout(on), rollout(on).done),
    "take of counted rows": lambda on: tr.take(on(counted()), on(t(2, 0)), keep=COUNTED),
    "to_numpy": lambda on: tr.apply(np.ndarray.tolist, tr.to_numpy(on(steps())), on=np.ndarray),
    "to_torch": lambda on: tr.to_torch({"x": np.arange(3.0)}, on(t()).device, torch.float),
    "transfer": lambda on: tr.transfer(steps(), on(t()).device, torch.half, strict=True),
    "transfer as a copy": lambda on: tr.transfer(on(steps()), copy=True),
    "trim": lambda on: tr.trim(on(steps()), on(steps().tokens)),
    "trim to the left": lambda on: tr.trim(on(steps()), on(steps().tokens), align="left"),
    "trim to a length": lambda on: tr.trim(
        *with_positions(on), align="right", length=2, keep=Axis(1)
    ),
    "trim along an Axis": lambda on: tr.trim(*with_positions(on), keep=Axis(1)),
    "uncollate": lambda on: tr.uncollate(on(steps())),
    "unflatten": lambda on: tr.unflatten(tr.flatten(steps())[1], tr.leaves(on(steps(5)))),
    "unpad": lambda on: unpadded(on(steps())),
    "unpad along an Axis": unpadded_along_an_axis,
    "unregister": lambda on: after_registering(on, by_function),
    "where": lambda on: tr.where(on(steps().done), on(steps()), on(steps(5))),
    "where by a list": lambda on: tr.where([True, False, True], rollout(on), rollout(on)),
    "where with a number": lambda on: tr.where(
        on(steps().done), 0, on(steps()), keep=WITH_A_NUMBER
    ),
    "all_gather": lambda on: distributed.all_gather(on(steps())),
    "all_reduce": lambda on: distributed.all_reduce(on([t(), t(3, 4)]), ReduceOp.AVG),
    "broadcast": lambda on: distributed.broadcast(on(steps())),
    "gather_rows": lambda on: distributed.gather_rows(on(steps()), ids=on(t(3, 1, 3, 0))),
    "assert_close": lambda on: testing.assert_close(on(steps()), on(steps())),
    "check_collection": lambda on: testing.check_collection(tr.transfer(on(steps()), "cpu")),
}
# These functions have no result to compare. `test_accelerator.py` calls them.
FOR_STREAMS = {"pin_memory", "record_stream"}


def test_no_public_function_lacks_a_case():
    public = {
        name
        for module in (tr, distributed, testing)
        for name in module.__all__
        if inspect.isfunction(getattr(module, name))
    }
    assert {name.split()[0] for name in CASES} == public - FOR_STREAMS


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_result_is_the_hosts(device, case):
    result = case(lambda batch: tr.transfer(batch, device))
    assert {tensor.device.type for tensor in tr.leaves(result)} <= {device}
    assert same(tr.transfer(result, "cpu"), case(lambda batch: batch))


def test_a_host_tensor_is_not_sent_along_by_a_reduce(device, monkeypatch):
    """A float64 tensor on the host could not even go to MPS, which lacks that dtype."""
    batch, sent, to = [t().to(device), t(3.0), t().double()], [], Tensor.to

    def noting(tensor, *arguments, **options):
        moved = to(tensor, *arguments, **options)
        sent.extend([moved.dtype] if tensor.is_cpu and not moved.is_cpu else [])
        return moved

    monkeypatch.setattr(Tensor, "to", noting)
    testing.assert_close(distributed.all_reduce(batch), batch)
    assert sent == []
