"""mmengine's data elements and their instances."""

import pandas as pd
import pytest
import torch
from mmengine.structures import BaseDataElement, InstanceData, PixelData

import transferable as tr
from tests.support import paths, same
from transferable.testing import assert_close, check_collection


class Sample(BaseDataElement):
    @property
    def truth(self):
        return self._truth

    @truth.setter
    def truth(self, value):
        self.set_field(value, "_truth", dtype=InstanceData)


def instances(n):
    names = [f"box{at}" for at in range(n)]
    return InstanceData(
        metainfo={"size": [8, 8]}, boxes=torch.rand(n, 4), ids=torch.arange(n), names=names
    )


def sample(n):
    return Sample(
        metainfo={"path": f"{n}.png"}, truth=instances(n), map=PixelData(m=torch.rand(1, 2, 2))
    )


def test_every_tensor_is_reached_and_the_input_is_unchanged():
    element = sample(2)
    check_collection(element)
    moved = tr.transfer(element, "meta", torch.half, strict=True)
    assert (moved.truth.boxes.dtype, moved.truth.ids.dtype) == (torch.half, torch.long)
    assert (moved.path, set(moved.keys())) == ("2.png", {"truth", "map"})
    assert paths(element) == [".truth.boxes", ".truth.ids", ".map.m"]
    moved.extra = 1
    moved.set_metainfo({"more": 1})
    assert set(element.all_keys()) == {"truth", "map", "path"}
    assert same(tr.pack(element).unpack(), element)


def test_a_batch_holds_its_elements_in_a_list():
    samples = [{"x": torch.rand(3), "sample": sample(n)} for n in (1, 2, 3)]
    batch = tr.collate(samples)
    assert same(tr.uncollate(tr.concat(tr.split(batch, 2))), samples)
    plain = {**batch, "sample": list(batch["sample"])}
    with pytest.raises(tr.StructureError, match=r"\['sample'\]: .* could hold samples"):
        tr.split(plain, 1)
    with pytest.raises(tr.StructureError, match=r"\['sample'\]: .*one sample"):
        tr.split({"x": torch.rand(2), "sample": plain["sample"][0]}, 1)


def test_metainfo_is_not_cast():
    element = BaseDataElement(metainfo={"scale": torch.ones(1)}, x=torch.ones(1))
    moved = tr.transfer(element, torch.half, strict=True)
    assert (moved.scale.dtype, moved.x.dtype) == (torch.float, torch.half)


def test_metainfo_is_compared():
    first, second = (BaseDataElement(metainfo={"path": path}) for path in "ab")
    with pytest.raises(AssertionError, match=r"batch\.metainfo"):
        assert_close(first, second)


def test_a_list_of_tensors_has_one_for_each_instance():
    found = InstanceData(ids=torch.arange(2), polygons=[torch.rand(2), torch.rand(2)])
    assert same(list(tr.take(found, [1, 0]).polygons), found[[1, 0]].polygons)
    assert same(list(tr.concat(tr.split(found, 1)).polygons), found.polygons)


def test_the_rows_of_instance_data_are_its_instances():
    found = instances(2)
    check_collection(found)
    taken = tr.take(found, [1, 1, 0])
    assert (taken.names, taken.size, len(taken)) == (found[[1, 1, 0]].names, [8, 8], 3)
    assert torch.equal(tr.concat([found, taken]).boxes, InstanceData.cat([found, taken]).boxes)
    tr.put(found, [0], tr.take(found, [1]))
    assert (found.names, found.ids.tolist()) == (["box1", "box1"], [1, 1])


class Masks:
    """A field that cuts itself by slices and `cat`, as mmdetection's masks do."""

    def __init__(self, rows):
        self.rows = list(rows)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return Masks(self.rows[index])

    @classmethod
    def cat(cls, parts):
        return cls(row for part in parts for row in part.rows)


@pytest.mark.parametrize("beside", [{}, {"ids": torch.arange(3)}])
def test_a_field_with_its_own_methods_follows_the_instances(beside):
    found = InstanceData(masks=Masks("abc"), **beside)
    assert tr.take(found, [2, 0]).masks.rows == found[[2, 0]].masks.rows == ["c", "a"]
    assert tr.take(found, []).masks.rows == []
    assert tr.concat(tr.split(found, 2)[::-1]).masks.rows == ["c", "a", "b"]
    assert [each.masks.rows for each in tr.uncollate(found)] == [["a"], ["b"], ["c"]]
    with pytest.raises(tr.StructureError, match=r"cannot write into \['masks'\]"):
        tr.put(found, [0], tr.take(found, [1]))


def test_instances_that_would_fall_out_of_step():
    with pytest.raises(tr.StructureError, match="differ in their fields"):
        tr.concat([InstanceData(ids=torch.ones(1)), InstanceData(ids=torch.ones(1), m=Masks("a"))])
    with pytest.raises(tr.StructureError, match="Make them lists"):
        tr.take(InstanceData(ids=torch.ones(2), letters="ab"), [1, 0])


def test_a_join_loses_no_metainfo():
    first, second = instances(2), instances(2)
    second.set_metainfo({"size": [4, 4]})
    with pytest.raises(tr.StructureError, match="differ in their metainfo"):
        tr.concat([first, second])
    with pytest.raises(tr.StructureError, match="differ in their metainfo"):
        tr.put(first, [0, 1], second)
    assert tr.concat([first, second[:0]]).size == [8, 8]


def test_nested_instances_and_a_series_follow_their_rows():
    def make():
        return InstanceData(inner=instances(2), kind=pd.Series(["a", "b"], dtype="category"))

    first, second = make(), make()
    assert tr.take(first, [1]).kind.tolist() == ["b"]
    del first.kind, second.kind
    tr.put(first, [0], tr.take(second, [1]))
    assert torch.equal(first.inner.boxes[0], second.inner.boxes[1])
    second.inner.set_metainfo({"size": [4, 4]})
    with pytest.raises(tr.StructureError, match="differ in their metainfo"):
        tr.concat([first, second])
