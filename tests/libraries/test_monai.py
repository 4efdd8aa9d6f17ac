"""MONAI's `MetaTensor`, whose metadata must follow its rows."""

import copy
import pickle

import numpy as np
import pytest
import torch
from monai.data import MetaTensor, decollate_batch, list_data_collate
from monai.transforms import CenterSpatialCropd, Compose, Flipd

import transferable as tr
from transferable.testing import assert_close, check_collection

TRANSFORM = Compose([Flipd("image", 0), CenterSpatialCropd("image", (2, 2, 2))])


def scan(n):
    meta = {"filename_or_obj": f"patient{n}.nii", "spatial_shape": np.array([4, 4, 4 + n])}
    affine = torch.diag(torch.tensor([n + 1.0, 1, 1, 1]))
    return TRANSFORM({"image": MetaTensor(torch.rand(1, 4, 4, 4 + n), affine, meta), "id": n})


def assert_are_scans(samples, ids):
    """Assert that the samples are the scans `ids`, and that their transforms can be undone."""
    images = [sample["image"] for sample in samples]
    assert [each.meta["filename_or_obj"] for each in images] == [f"patient{n}.nii" for n in ids]
    for sample, n in zip(samples, ids, strict=True):
        restored = TRANSFORM.inverse(copy.deepcopy(sample))["image"]
        assert (restored.shape[-1], restored.affine[0, 0].item()) == (4 + n, n + 1)


@pytest.mark.parametrize("collate", [tr.collate, list_data_collate])
def test_each_scan_keeps_its_own_metadata_and_history(collate):
    batch = collate([scan(n) for n in range(4)])
    assert_are_scans(decollate_batch(tr.split(batch, 3)[1]), [3])
    assert_are_scans(decollate_batch(tr.take(batch, [2, 0, 2])), [2, 0, 2])
    assert_are_scans(decollate_batch(tr.concat(tr.split(batch, [1, 0, 3])[::-1])), [1, 2, 3, 0])
    assert_are_scans(decollate_batch(pickle.loads(pickle.dumps(tr.pack(batch))).unpack()), range(4))
    assert_are_scans(decollate_batch(tr.transfer(batch, torch.double, strict=True)), range(4))
    assert_are_scans([tr.take(batch, -1), *tr.uncollate(batch)], [3, 0, 1, 2, 3])
    tr.put(batch, [1], tr.take(batch, [3]))
    tr.put(batch, 0, scan(2))
    assert torch.equal(batch["image"].as_tensor()[1], batch["image"].as_tensor()[3])
    assert_are_scans(decollate_batch(batch), [2, 3, 2, 3])


def test_the_laws():
    check_collection(scan(0)["image"])
    check_collection(tr.collate([scan(0), scan(1)])["image"])


def test_padding_and_refusals():
    scans = [MetaTensor(torch.ones(1, n)) for n in (1, 2)]
    assert tr.collate(scans, pad=0).as_tensor().tolist() == [[[1, 0]], [[1, 1]]]
    with pytest.raises(tr.StructureError, match="no metadata"):
        tr.collate([scans[0], torch.ones(1, 1)])


def test_values_without_metadata_of_their_own_still_batch():
    batch = tr.collate([MetaTensor(torch.rand(1, 4, 4)) for _ in range(2)])
    total = tr.concat([batch.mean(), batch.mean()])
    assert tr.concat([total, batch.mean()]).shape == (3,)
    assert tr.split((batch, batch.mean()), 1)[1][1].ndim == 0
    with pytest.raises(tr.StructureError, match="8 rows, and metadata of another length"):
        tr.split(batch.reshape(8, 4), 4)


def test_the_channels_of_one_scan_share_its_metadata():
    image = MetaTensor(torch.rand(2, 3, 3), meta={"filename_or_obj": "one.nii"})
    again = tr.concat(tr.split(image, 1))
    assert (again.is_batch, again.meta["filename_or_obj"]) == (False, "one.nii")


def test_assert_close_compares_the_metadata():
    image = scan(1)["image"]
    assert_close(image, copy.deepcopy(image))
    with pytest.raises(AssertionError, match="affine"):
        assert_close(
            MetaTensor(torch.ones(1, 2), torch.eye(4)),
            MetaTensor(torch.ones(1, 2), 2 * torch.eye(4)),
        )


def test_put_refuses_before_other_rows_lose_their_metadata():
    buffer = tr.collate([MetaTensor(torch.ones(1), meta={"age": 40})] * 3)
    with pytest.raises(tr.StructureError, match=r"have the metadata \['age'\]"):
        tr.put(buffer, 1, MetaTensor(torch.ones(1)))
    with pytest.raises(tr.StructureError, match=r"have the metadata \['sex'\]"):
        tr.put(buffer, 1, MetaTensor(torch.zeros(1), meta={"age": 50, "sex": "f"}))
    assert (buffer.as_tensor().sum().item(), buffer.meta["age"].tolist()) == (3, [40] * 3)


@pytest.mark.parametrize("value", [["a", "b"], torch.arange(5), {"inner": [1]}], ids=str)
def test_metadata_of_another_length_is_refused(value):
    batch = tr.collate([scan(n) for n in range(3)])
    batch["image"].meta["added"] = value
    for cut in (tr.uncollate, lambda b: tr.take(b, [1, 0]), lambda b: tr.split(b, 2)):
        with pytest.raises(tr.StructureError, match=r"\['image'\]: .*another length"):
            cut(batch)


def test_metadata_has_one_batch_dimension_which_is_the_first():
    images = [scan(n)["image"] for n in range(2)]
    batch = tr.collate(images)
    with pytest.raises(tr.StructureError, match="cannot get a second"):
        tr.collate([batch, batch])
    with pytest.raises(tr.StructureError, match=r"Axis\(0\)"):
        tr.take(batch, [1, 0], keep=tr.Axis(2))
    with pytest.raises(tr.StructureError, match=r"Axis\(0\)"):
        tr.collate(images, keep=tr.Axis(1))


@pytest.mark.parametrize("keys", [("image", "graph", "id"), ("graph", "image", "id")])
def test_a_put_that_another_field_refuses_leaves_the_scans_as_they_were(keys):
    from torch_geometric.data import Data

    def sample(n, width=2):
        fields = {**scan(n), "graph": Data(x=torch.rand(2, width))}
        return {key: fields[key] for key in keys}

    buffer = tr.collate([sample(0), sample(1)])
    pixels = buffer["image"].as_tensor().clone()
    with pytest.raises(RuntimeError, match="Sizes of tensors"):
        tr.put(buffer, 1, sample(7, width=5))
    assert torch.equal(buffer["image"].as_tensor(), pixels)
    assert_are_scans([{"image": each["image"]} for each in tr.uncollate(buffer)], [0, 1])
    assert buffer["id"].tolist() == [0, 1]


@pytest.mark.parametrize("pick", [torch.argsort, lambda x: x.topk(2).indices, lambda x: x >= 0])
def test_scores_of_scans_are_an_index_like_any_other(pick):
    batch = tr.collate([scan(n) for n in range(3)])
    index = pick(batch["image"].flatten(1).sum(1))
    taken = tr.take(batch, index)
    assert (type(index), type(taken["id"])) == (MetaTensor, torch.Tensor)
    tr.put(taken, 0, scan(5))
    assert_are_scans(decollate_batch(taken), taken["id"].tolist())


def test_a_scan_behind_a_plain_tensor_does_not_lend_its_metadata():
    with pytest.raises(tr.StructureError, match="one class"):
        tr.collate([torch.zeros(1, 2, 2, 2), scan(0)["image"], scan(1)["image"]])


def test_metadata_may_be_empty():
    scans = [MetaTensor(torch.ones(2), meta={"id": n, "tags": {}, "notes": []}) for n in range(2)]
    found = [[each.meta[key] for key in ("id", "tags")] for each in tr.uncollate(tr.collate(scans))]
    assert found == [[0, {}], [1, {}]]


def test_stacked_losses_are_not_put_down_to_a_scan():
    batch = tr.collate([scan(n)["image"] for n in range(4)])
    losses = tr.concat([part.mean() for part in tr.split(batch, 2)])
    assert (type(losses), losses.shape) == (torch.Tensor, (2,))
    assert tr.concat([losses, batch.mean()]).shape == (3,)
    mixed = tr.concat([batch.mean((1, 2, 3, 4)), batch.mean()])
    assert (type(mixed), mixed.shape) == (torch.Tensor, (5,))
