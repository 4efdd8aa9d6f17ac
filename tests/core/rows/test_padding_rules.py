"""Which fields a `Pad` reaches, and fields that some samples lack."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pytest
import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode

import transferable as tr
from tests.support import same, t
from transferable import Axis, Keep, Pad, StructureError, collate, concat

IDS = [[1, 2], [3, 4, 5, 6, 7]]
EIGHTS = Pad(0, multiple_of=8)


@pytest.mark.parametrize(
    ("make", "keep"),
    [
        (lambda ids: torch.ones(3, 4, 4), None),
        (lambda ids: [1, 0, 1], None),
        (lambda ids: np.ones((3, 2)), None),
        (lambda ids: torch.ones(3, len(ids)), {"other": Axis(1)}),
    ],
    ids=["an image", "labels", "an array", "positions"],
)
@pytest.mark.parametrize("general", [EIGHTS, Pad(0, length=8), {...: EIGHTS}], ids=repr)
def test_a_size_for_all_does_not_reach_other_things_than_sequences(make, keep, general):
    samples = [{"input_ids": ids, "other": make(ids)} for ids in IDS]
    with pytest.raises(StructureError, match=r"At batch\['other'\]: .*Name every field"):
        collate(samples, pad=general, keep=keep)
    batch = collate(samples, pad={"input_ids": EIGHTS, ...: 0}, keep=keep)
    assert batch["input_ids"].shape == (2, 8)
    assert same(batch["other"], collate(samples, pad=0, keep=keep)["other"])
    with pytest.raises(StructureError, match="Name every field"):
        concat([collate([each], keep=keep) for each in samples], pad=general, keep=keep)


def test_a_size_for_all_serves_fields_of_one_length():
    samples = [{"ids": ids, "vectors": torch.ones(len(ids), 3), "label": 1} for ids in IDS]
    shapes = [tuple(each.shape) for each in collate(samples, pad=EIGHTS).values()]
    assert shapes == [(2, 8), (2, 8, 3), (2,)]


def test_an_image_alone_needs_a_dim():
    samples = [{"image": torch.ones(3, 4, 4), "label": 1}] * 2
    with pytest.raises(StructureError, match="Pad needs a dim"):
        collate(samples, pad=EIGHTS)
    assert collate(samples, pad=Pad(multiple_of=8, dim=(1, 2)))["image"].shape == (2, 3, 8, 8)


@dataclass
class Annotations:
    plain: Annotated[Tensor, Pad(-1)]
    said: Annotated[Tensor, Pad(-1, side="right", multiple_of=1)]


def test_an_annotation_wins_with_what_it_gives_even_if_that_is_the_default():
    samples = [Annotations(t(1), t(1)), Annotations(t(2, 3), t(2, 3))]
    batch = collate(samples, pad=Pad(0, side="left", multiple_of=3))
    assert (batch.plain[0].tolist(), batch.said[0].tolist()) == ([-1, -1, 1], [1, -1])


def test_a_size_that_an_annotation_borrows_is_checked_too():
    @dataclass
    class Pair:
        ids: Annotated[Tensor, Pad(0)]
        labels: Annotated[Tensor, Pad(0)]

    with pytest.raises(StructureError, match=r"At batch\.labels: a size for all"):
        collate([Pair(t(1, 2), t(1, 0, 1))], pad=EIGHTS)


def test_no_fake_tensor_outlives_its_mode():
    samples = [t(1.0), t(1.0, 2.0, 3.0)]
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert collate(samples, pad=4.5).shape == (2, 3)
    assert same(collate(samples, pad=4.5), t([1, 4.5, 4.5], [1, 2, 3]))


def test_the_ellipsis_means_all_other_fields():
    def output(width):
        return {"logits": torch.ones(1, width, 2), "ids": (torch.ones(1, width).long(),), "n": t(1)}

    with pytest.raises(StructureError, match=r"pad=\{\.\.\.: -100\}"):
        concat([output(1), output(2)], pad=-100)
    joined = concat([output(1), output(2)], pad={...: -100})
    assert (joined["logits"][0, 1].tolist(), joined["ids"][0][0].tolist()) == (
        [-100] * 2,
        [1, -100],
    )
    joined = concat([output(1), output(2)], pad={...: Pad(7, side="left"), "ids": -100})
    assert (joined["logits"][0, 0].tolist(), joined["ids"][0][0].tolist()) == ([7, 7], [-100, 1])


@pytest.mark.parametrize("gap", [{}, {"extra": None}], ids=["absent", "None"])
@pytest.mark.parametrize("at", [0, 1, 2])
@pytest.mark.parametrize(
    ("value", "padding"),
    [
        (0.5, -1.0),
        (3, -1),
        ([4, 5], [-1, -1]),
        (torch.ones(2, 3), torch.full((2, 3), -1.0)),
        (np.ones(2, np.int32), np.full(2, -1, np.int32)),
        ({"box": t(), "name": "cat"}, {"box": t(-1.0, -1.0), "name": None}),
    ],
    ids=["a float", "an int", "tokens", "a tensor", "an array", "a dict"],
)
def test_an_optional_field_is_filled(value, padding, at, gap):
    def samples(filling):
        return [{"id": n, **({"extra": value} if n != at else filling)} for n in range(3)]

    expected = collate(samples({"extra": padding}))
    with pytest.raises(StructureError, match=r"pad=\{.score\?.: 0\}"):
        collate(samples(gap))
    assert same(collate(samples(gap), pad={"extra?": -1}), expected)
    batches = [collate([sample]) for sample in samples(gap)]
    assert same(concat(batches, pad={"extra?": -1}), expected)
    listed = collate(samples(gap), keep={"extra?": Keep.LIST})["extra"]
    assert [each is None for each in listed] == [n == at for n in range(3)]


def test_an_optional_list_gets_none_for_each_row():
    batches = [{"x": t(1, 2)}, {"x": t(3), "note": ["c"]}]
    assert concat(batches, keep={"note?": Keep.LIST})["note"] == [None, None, "c"]


def test_an_optional_field_at_any_depth_and_of_a_record():
    @dataclass
    class Target:
        score: float | None

    samples = [(t(), {"target": Target(score)}) for score in (None, 0.5)]
    first, second = collate(samples, pad={"score?": math.nan})[1]["target"].score.tolist()
    assert (math.isnan(first), second, samples[0][1]["target"].score) == (True, 0.5, None)


def test_any_other_difference_of_keys_is_an_error():
    with pytest.raises(StructureError, match=r"only another has \['other'\]"):
        collate([{"x": 1, "score": 1}, {"x": 1, "other": 1}], pad={"score?": 0})
    with pytest.raises(StructureError, match=r"At batch\['label'\]: .*cannot be padded with nan"):
        collate([{"label": 1}, {"label": None}], pad={"label?": math.nan})


def test_a_field_that_no_sample_has_stays_away():
    assert tr.leaves(collate([{"score": None}, {}], pad={"score?": 0})) == []
    assert list(collate([{"x": 1}, {"x": 2}], pad={"score?": 0})) == ["x"]


@pytest.mark.parametrize("mask", [{...: 0}, {"mask": 0}, {"mask": Pad(0)}])
def test_a_mask_is_not_padded_on_the_other_side_by_default(mask):
    rows, ids = [{"ids": [5] * n, "mask": [1] * n} for n in (1, 2)], {"ids": Pad(2, side="left")}
    for samples in (rows, [dict(reversed(row.items())) for row in rows]):
        with pytest.raises(StructureError, match="Give each a side"):
            tr.collate(samples, pad=ids | mask)
    for side, expected in (("left", [0, 1]), ("right", [1, 0])):
        assert tr.collate(rows, pad=ids | {...: Pad(0, side=side)})["mask"][0].tolist() == expected


def test_fields_of_other_lengths_may_differ_in_their_side():
    rows = [{"prompt": [5] * n, "answer": [6] * (3 - n)} for n in (1, 2)]
    batch = tr.collate(rows, pad={"prompt": Pad(0, side="left"), ...: 0})
    assert (batch["prompt"][0].tolist(), batch["answer"][1].tolist()) == ([0, 5], [6, 0])


def test_a_batch_does_not_borrow_the_loss_or_the_constant_that_it_lacks():
    def join(value):
        return tr.concat([{"id": t(1), "x": value}, {"id": t(2)}], pad={"x?": 0})

    assert join(torch.tensor(3.0))["x"].tolist() == [3, 0]
    with pytest.raises(StructureError, match="make it Rows"):
        join("a")
    assert join(tr.Rows("a"))["x"] == ["a", None]


def test_a_counted_field_is_given_with_no_rows_and_not_left_out():
    def join(second):
        batches = [{"id": t(1), "n": t(2), "x": t(5, 6)}, {"id": t(2), **second}]
        return tr.concat(batches, pad={"x?": 0, "n?": 0}, keep={"x": tr.Axis(counts="n")})

    with pytest.raises(StructureError, match="with a count of 0"):
        join({})
    assert join({"n": t(0), "x": t(5)[:0]})["n"].tolist() == [2, 0]
