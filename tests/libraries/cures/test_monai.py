"""The cures that errors name for MONAI's `MetaTensor`."""

import pytest
import torch
from monai.data import MetaTensor

import transferable as tr
from tests.libraries.cures.following import refused

LISTED = {"it": tr.Keep.LIST}


def scan(age, **more):
    return MetaTensor(torch.full((1, 2), float(age)), meta={"age": age, **more})


def ages(batch):
    """Each row's age, by its metadata and by its pixels."""
    return [(int(each.meta["age"]), int(each.sum()) // 2) for each in tr.uncollate(batch)]


def test_a_buffer_and_where_keep_each_scans_metadata():
    buffer = tr.allocate(scan(1), 2)
    assert (type(buffer), ages(buffer)) == (MetaTensor, [(1, 0)] * 2)
    tr.put(buffer, [1, 0], tr.collate([scan(2), scan(3)]))
    assert ages(tr.where([True, False], buffer, tr.collate([scan(4)] * 2))) == [(3, 3), (4, 4)]
    assert ages(tr.where([True, False], buffer, 0)) == [(3, 3), (2, 0)]


@pytest.mark.parametrize(
    "call",
    [
        lambda samples, keep: tr.stack([tr.collate(samples, keep=keep)] * 2, keep=keep),
        lambda samples, keep: tr.reshape(tr.collate(samples * 2, keep=keep), (2, 2), keep=keep),
        lambda samples, keep: tr.allocate(samples[0], (2, 2), keep=keep),
    ],
    ids=["stack", "reshape", "allocate"],
)
def test_a_second_batch_dimension(call):
    samples = [{"it": scan(1)}, {"it": scan(2)}]
    with refused(r"concat, hold the scans in a Keep.LIST field, or call .as_tensor\(\)"):
        call(samples, None)
    assert ages(tr.concat([tr.collate(samples)] * 2)["it"]) == [(1, 1), (2, 2)] * 2
    for each, keep in ((samples, LISTED), (tr.apply(MetaTensor.as_tensor, samples), None)):
        tr.put(grid := call(each, keep), (0, 0), each[1], keep=keep)
        found = tr.take(grid, (0, 0), keep=keep)["it"]
        assert found.tolist() == [[2, 2]]
        assert keep is None or found.meta["age"] == 2


def test_a_put_of_other_keys():
    buffer = tr.collate([scan(1), scan(2)])
    with refused("Give them the same keys, or hold the scans in a Keep.LIST field"):
        tr.put(buffer, 0, scan(3, sex="f"))
    tr.put(buffer, 0, scan(3))
    assert ages(buffer) == [(3, 3), (2, 2)]
    listed = tr.collate([{"it": scan(1)}, {"it": scan(2)}], keep=LISTED)
    tr.put(listed, 0, {"it": scan(3, sex="f")}, keep=LISTED)
    assert [(x.meta["age"], x.meta.get("sex")) for x in listed["it"]] == [(3, "f"), (2, None)]


def test_metadata_of_another_length():
    batch = tr.collate([scan(1), scan(2), scan(3)])
    batch.meta["site"] = ["a", "b"]
    with refused(r"one value for each row, or call .as_tensor\(\)"):
        tr.take(batch, [2])
    assert tr.take(batch.as_tensor(), [2]).tolist() == [[[3, 3]]]
    batch.meta["site"] = ["a", "b", "c"]
    assert tr.take(batch, 2).meta["site"] == "c"


def test_an_axis_above_it():
    samples = [{"h": torch.ones(3), "it": scan(age)} for age in (1, 2)]
    with refused(r"Give it Axis\(0\)"):
        tr.collate(samples, keep=tr.Axis(1))
    batch = tr.collate(samples, keep={"h": tr.Axis(1), "it": tr.Axis(0)})
    assert ages(batch["it"]) == [(1, 1), (2, 2)]
