"""The cures that errors name for mmengine's elements."""

import torch
from mmengine.structures import BaseDataElement, InstanceData

import transferable as tr
from tests.libraries.cures.following import check_listed, refused
from tests.libraries.test_mmengine import Masks
from tests.support import t


def test_an_element_is_one_sample():
    elements = [BaseDataElement(x=t(n)) for n in range(2)]
    with refused("Hold the samples in Rows.*Keep.LIST"):
        tr.take({"row": t(), "it": elements[0]}, [1])
    assert tr.take({"row": t(), "it": tr.Rows(elements)}, 1)["it"] is elements[1]
    check_listed(elements)


def test_instances_with_other_fields():
    first, second = InstanceData(ids=t(1)), InstanceData(ids=t(2), scores=t(0.5))
    with refused("Give all the same ones"):
        tr.concat([first, second])
    first.scores = t(1.0)
    assert tr.concat([first, second]).scores.tolist() == [1, 0.5]


def test_a_put_into_a_field_that_cuts_itself():
    buffer, new = InstanceData(masks=Masks("ab")), InstanceData(masks=Masks("z"))
    with refused("Use take and concat"):
        tr.put(buffer, [0], new)
    assert tr.concat([new, tr.take(buffer, [1])]).masks.rows == ["z", "b"]


def test_metainfo_that_differs():
    parts = [InstanceData(metainfo={"image": n}, ids=torch.arange(n)) for n in (1, 2)]
    with refused("Hold them in Rows, or make what differs a field"):
        tr.concat(parts)
    assert [x.image for x in tr.concat([tr.Rows([each]) for each in parts])] == [1, 2]
    fields = [InstanceData(ids=each.ids, image=[each.image] * len(each)) for each in parts]
    assert tr.concat(fields).image == [1, 2, 2]


def test_letters():
    with refused("Make them lists"):
        tr.take(InstanceData(letters="ab"), [1, 0])
    assert tr.take(InstanceData(letters=list("ab")), [1, 0]).letters == ["b", "a"]
