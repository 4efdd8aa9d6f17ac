"""Where a batch can be read in two ways. Any warning that a test does not expect is an error."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

import transferable as tr
from tests.support import t
from transferable import AmbiguityWarning, Axis, Keep, Rows, collate, concat, split


def images(count):
    return [torch.rand(3, n + 1, 2) for n in range(count)]


def detections(*counts):
    return [{"boxes": torch.rand(n, 4), "scores": torch.rand(n)} for n in counts]


@dataclass
class Labelled:
    x: torch.Tensor

    def __post_init__(self):
        self.label = int(self.x[0])
        self._private = self.label


def cut(batch, **keep):
    return split(batch, 1, **keep)


DOUBTFUL = {
    "images": (tr.batch_size, {"it": images(4), "label": list("abcd")}),
    "as many images as channels": (cut, {"it": images(3), "label": list("abc")}),
    "pairs": (cut, {"x": t(), "it": [("q0", "a0"), ("q1", "a1")]}),
    "labels": (cut, {"x": torch.ones(5), "it": (0, 1, 2, 3, 4)}),
    "mixed labels": (cut, {"x": torch.ones(3), "it": (1, 0.5, None)}),
    "infos": (cut, {"x": torch.ones(3), "it": ({"score": 1}, {}, {"score": 3, "done": True})}),
    "token lists": (cut, {"x": t(), "it": ([1], [2, 3])}),
    "scalars": (lambda b, **k: tr.take(b, [0], **k), {"x": t(), "it": [*t()]}),
    "labels to join": (lambda b, **k: concat([b, b], **k), {"x": t(), "it": (0, 1)}),
    "scalars to join": (lambda b, **k: concat([b, b], **k), {"x": t(), "it": [*t()]}),
    "detections": (lambda b, **k: concat([b, b], **k), {"it": detections(2, 3)}),
    "as many detections as targets": (
        lambda b, **k: concat([b, b], **k),
        {"it": detections(5, 5), "targets": Rows(detections(1, 2))},
    ),
    "boxes": (lambda b, **k: concat([b, b], **k), {"it": [torch.rand(1, 4), torch.rand(2, 4)]}),
}


@pytest.mark.parametrize(("call", "batch"), DOUBTFUL.values(), ids=DOUBTFUL)
def test_it_warns_once_at_the_callers_line_until_it_is_settled(call, batch):
    message = r"At batch\['it'\]: .*read as .*but .*could .*Rows.*Keep.LIST"
    with pytest.warns(AmbiguityWarning, match=message) as caught:
        call(batch)
    assert [each.filename for each in caught] == [__file__]
    call({**batch, "it": Rows(batch["it"])})
    call(batch, keep={"it": Keep.LIST})


@pytest.mark.parametrize(
    ("batch", "keep"),
    [
        ({"it": [["a", "b"], ["c", "d"]], "x": torch.ones(2, 2)}, Axis(1)),
        ({"it": images(3), "n": t(2, 1)}, {"it": Axis(counts="n")}),
        ({"it": default_collate([("q", "a")] * 3)}, None),
    ],
)
def test_other_doubts(batch, keep):
    with pytest.warns(AmbiguityWarning, match=r"At batch\['it'\]"):
        cut(batch, keep=keep)
    cut({**batch, "it": Rows(batch["it"])}, keep=keep)


def test_the_released_reading_stands():
    with pytest.warns(AmbiguityWarning):
        parts = cut({"x": t(), "a": (0, 1), "b": (2, 3)})
    assert (parts[1]["a"], parts[1]["b"]) == ((0, 1), (2, 3))


def test_the_other_reading_can_be_settled_too():
    assert cut({"x": t(), "size": (4, 4)}, keep={"size": Keep.WHOLE})[0]["size"] == (4, 4)
    assert concat([{"x": t(), "it": [*t()]}] * 2, keep={"it": Axis(0)})["it"][1].tolist() == [2, 2]
    assert len(concat([detections(1, 2)] * 2, keep=Axis(0))) == 2
    assert tr.batch_size({"it": images(4), "names": list("abcd")}, keep={"it": Axis(0)}) == 3


def test_state_that_differs_between_samples():
    samples = [Labelled(t(1.0)), Labelled(t(2.0))]
    with pytest.warns(
        AmbiguityWarning, match=r"At batch\.label: .*declare it as a field"
    ) as caught:
        assert collate(samples).label == 1
    assert len(caught) == 1
    assert collate(samples, keep={"label": Keep.WHOLE}).label == 1
    assert collate(samples[:1] * 2).label == 1


def test_a_put_that_would_drop_fractions():
    buffer = tr.take(collate([{"reward": 0}]), [0, 0])
    tr.put(buffer, 0, {"reward": 2.0})
    with pytest.warns(AmbiguityWarning, match=r"At batch\['reward'\]: .*int64.*fractions"):
        tr.put(buffer, 1, {"reward": 1.7})
    assert buffer["reward"].tolist() == [2, 1]


def test_a_short_last_batch_of_detections_points_to_rows():
    with pytest.raises(tr.StructureError, match="make it Rows"):
        concat([detections(5, 5), detections(5)])


def test_a_doubt_that_is_an_error_stops_a_put():
    buffer = {"x": torch.zeros(2), "labels": (0, 1)}
    with pytest.raises(AmbiguityWarning):
        tr.put(buffer, [0], {"x": t(1.0), "labels": (0, 1)})
    assert buffer["x"].tolist() == [0, 0]


@pytest.mark.parametrize("size", range(1, 6))
def test_ordinary_batches_are_quiet(size):
    names = [str(n) for n in range(size)]
    batches = [
        default_collate([(t(), t())] * size),
        default_collate([(t(), 1, "name")] * size),
        {"maps": [torch.rand(size, 2, n, n) for n in (1, 2, 3)], "names": names},
        {
            "maps": [torch.rand(size, n) for n in (1, 2)],
            "y": torch.ones(size),
            "layers": ["a", "b"],
        },
        [{"k": torch.rand(size, 2), "v": torch.rand(size, 3)} for _ in range(3)],
        {"x": torch.ones(size), "size": (224,) * 6, "names": tuple(names)},
        {"x": torch.ones(size), "sizes": [(4, 4)] * size, "missing": (None, None)},
        collate([{"x": t(), "qa": ("q", "a"), "turns": [["a", "b"], ["c", "d"]]}] * size),
    ]
    for batch in batches:
        assert tr.batch_size(concat(split(batch, 2))) == len(tr.uncollate(batch)) == size


@pytest.mark.parametrize("value", [1.7, np.float32(1.7), torch.tensor(1.7)])
def test_a_put_that_would_drop_fractions_in_an_array(value):
    buffer = {"reward": np.array([0, 0])}
    tr.put(buffer, 0, {"reward": 2.0})
    with pytest.warns(AmbiguityWarning, match=r"At batch\['reward'\]: .*int64.*fractions"):
        tr.put(buffer, 1, {"reward": value})
    assert buffer["reward"].tolist() == [2, 1]
