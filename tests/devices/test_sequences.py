"""`trim`, `unpad` and `gather_rows` on an accelerator."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import transferable as tr
from tests.support import same, t
from transferable._distributed import rows
from transferable.distributed import gather_rows

MASK = t([0, 1, 1, 0, 0], [0, 0, 0, 0, 0], [0, 1, 0, 1, 0])
aten = torch.ops.aten


class Waits(TorchDispatchMode):
    """Notes each blocking copy, and each operation for which the host must learn of values."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        kinds = {tensor.is_cpu for tensor in tr.leaves([args, result])}
        is_copy = op in (aten._to_copy.default, aten.copy_.default) and len(kinds) == 2
        is_blocking = is_copy and not (kwargs or {}).get("non_blocking")
        reads = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*op.tags}
        if is_blocking or (reads and False in kinds):
            self.found.append(op)
        return result


def fields(count):
    return {f"x{n}": torch.rand(3, 5, n + 1) for n in range(count)}


def test_indexing_by_hand_waits_for_each_field(device):
    batch, used = tr.transfer((fields(6), MASK.bool()), device)
    with Waits() as waits:
        tr.apply(lambda x: x[used], batch)
    assert len(waits.found) == 6


@pytest.mark.parametrize("count", [1, 6])
def test_unpad_waits_once(device, count):
    def everything(batch, mask):
        flat, sequences = tr.unpad(batch, mask, batch.keys())
        layout = sequences.lengths, sequences.offsets, sequences.position_ids
        return (
            flat,
            layout,
            sequences.max_length,
            sequences.pad(flat),
            sequences.pad(flat["x0"], -1),
        )

    batch = fields(count)
    moved = tr.transfer((batch, MASK), device)
    with Waits() as waits:
        results = everything(*moved)
    assert waits.found == [aten._to_copy.default]
    assert {tensor.device.type for tensor in tr.leaves(results)} == {device}
    assert same(tr.transfer(results, "cpu"), everything(batch, MASK))


@pytest.mark.parametrize("align", [None, "left"])
def test_trim_waits_once(device, align):
    batch = fields(6)
    moved = tr.transfer((batch, MASK), device)
    with Waits() as waits:
        trimmed = tr.trim(*moved, batch.keys(), align=align)
    assert waits.found == [aten._to_copy.default]
    assert same(tr.transfer(trimmed, "cpu"), tr.trim(batch, MASK, batch.keys(), align=align))


@dataclass
class Translation:
    sources: Annotated[tuple, tr.Pad(0)]
    target: Annotated[torch.Tensor, tr.Pad(-100)]


CUTS = {
    "trim": tr.trim,
    "align": partial(tr.trim, align="right"),
    "unpad": lambda *arguments: tr.unpad(*arguments)[0],
}
each_cut = pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)


@each_cut
@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.parametrize("is_mask_moved", [False, True])
def test_the_search_for_stray_tokens_shares_the_one_wait(device, cut, count, is_mask_moved):
    batch = Translation(tuple(MASK * n for n in range(count)), MASK.where(MASK == 1, -100))
    moved, mask = tr.transfer(batch, device), MASK.to(device) if is_mask_moved else MASK
    with Waits() as waits:
        result = cut(moved, mask)
    if is_mask_moved or device != "xla":  # XLA has no streams, so a copy to it blocks too.
        assert waits.found == [aten._to_copy.default]
    assert same(tr.transfer(result, "cpu"), cut(batch, MASK))


@each_cut
@pytest.mark.parametrize("on_host", [None, "sources", "target", "mask"])
def test_targets_that_are_longer_than_the_masks_rows_are_refused(device, cut, on_host):
    target = MASK.where(MASK == 1, -100)
    target[1, 4] = 7
    given = {"batch": Translation((MASK * 2,), target), "mask": MASK}
    batch, mask = tr.transfer(given, device, keep=on_host and {on_host: tr.Keep.DEVICE}).values()
    with pytest.raises(tr.StructureError, match=r"At batch.target: .*more than padding.*fields="):
        cut(batch, mask)
    assert same(cut(batch, mask, ["sources"]).target.cpu(), target)


@pytest.mark.parametrize("is_mask_moved", [False, True])
def test_fields_need_not_be_where_the_mask_is(device, is_mask_moved):
    x = torch.rand(3, 5)
    flat, _ = tr.unpad([x, x.to(device)], MASK.to(device) if is_mask_moved else MASK, [0, 1])
    assert [each.device.type for each in flat] == ["cpu", device]
    assert same(tr.transfer(flat, "cpu"), [x[MASK == 1]] * 2)


def test_partition_waits_once_and_gives_indices_on_the_host(device):
    costs = MASK.sum(1)
    moved = costs.to(device)
    with Waits() as waits:
        groups = tr.partition(moved, budget=3)
    assert waits.found == [aten._to_copy.default]
    assert same(groups, tr.partition(costs, budget=3))


def test_gradients_come_back_to_the_device(device):
    x = t().to(device).requires_grad_()
    gathered = gather_rows(x, ids=t(1, 0).to(device), sync_grads=True)
    gathered.backward(t(3.0, 4.0).to(device))
    assert (x.grad.device.type, x.grad.tolist()) == (device, [4, 3])


def test_constants_on_the_device_must_be_equal_on_all_ranks(device):
    def gather_beside(other):
        batches = tr.transfer([{"x": t(), "w": t()}, {"x": t(), "w": other}], device)
        with mock.patch.object(rows, "gather", return_value=(batches, None)):
            return gather_rows(batches[0], keep={"w": tr.Keep.WHOLE})

    assert gather_beside(t())["w"].device.type == device
    with pytest.raises(tr.StructureError, match=r"At batch\['w'\]: the values differ"):
        gather_beside(t(1.0, 3.0))
