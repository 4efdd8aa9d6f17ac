"""The upgrade steps of `CHANGELOG.md` that no test of their own feature follows."""

import shutil
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pytest
import torch

import transferable as tr
from tests.support import same, t
from transferable import Fields, Keep, Pad, StructureError
from transferable.testing import assert_close


def test_a_packed_pair_gets_its_rule_from_pack():
    pair = [t(1, 2, 3), t(4, 5, 6)]
    with pytest.raises(StructureError, match="samples or fields"):
        tr.batch_size(tr.pack(pair))
    assert tr.batch_size(tr.pack(pair, keep=Keep.FIELDS)) == 3


def test_a_collated_pair_is_compared_with_fields():
    batch, expected = tr.collate([[t(1), t(2)]]), [t([1]), t([2])]
    with pytest.raises(AssertionError, match="got the class Fields"):
        assert_close(batch, expected)
    assert_close(batch, Fields(expected))


def test_a_clip_of_frames_is_sized_in_its_first_dimension():
    clips = [torch.ones(frames, 2, 2) for frames in (1, 3)]
    with pytest.raises(StructureError, match="needs a dim"):
        tr.collate(clips, pad=Pad(0, multiple_of=4))
    batch = tr.collate(clips, pad=Pad(0, multiple_of=4, dim=0))
    assert batch[:, :, 0, 0].tolist() == [[1, 0, 0, 0], [1, 1, 1, 0]]


def test_a_private_attribute_keeps_its_first_value_under_as_is():
    @dataclass
    class Sample:
        x: int

        def __post_init__(self):
            self._path = f"{self.x}.png"

    batch = tr.collate([Sample(1), Sample(2)], keep={"_path": Keep.AS_IS})
    assert (batch.x.tolist(), batch._path) == ([1, 2], "1.png")


def test_a_constant_of_no_dimensions_is_carried_through_a_stack_at_dim_1():
    steps = [{"x": t(n, n), "scale": torch.tensor(0.5)} for n in range(3)]
    stacked = tr.stack(steps, dim=1, keep={"scale": Keep.WHOLE})
    assert same(stacked, {"x": t([0, 1, 2], [0, 1, 2]), "scale": torch.tensor(0.5)})


def test_sequences_pad_the_first_dimension_of_a_sample_under_dim_0():
    @dataclass
    class Tokens:
        features: Annotated[torch.Tensor, Pad(-1, dim=0)]

    mask = t([1, 1], [1, 0])
    padded = tr.unpad(mask, mask)[1].pad(Tokens(t([5], [6], [7])))
    assert padded.features.tolist() == [[[5], [6]], [[7], [-1]]]


def test_a_buffer_moves_from_a_folder_named_tilde_to_the_home_folder(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    tr.put(tr.allocate({"x": 0}, 2, path=tmp_path / "~" / "replay"), 1, {"x": 5})
    shutil.move(tmp_path / "~" / "replay", home)
    assert tr.allocate({"x": 0}, 2, path="~/replay")["x"].tolist() == [0, 5]


def test_a_buffers_constant_is_changed_through_the_sample_that_made_it(tmp_path):
    def opened(mean):
        return tr.allocate({"x": 0, "mean": mean}, 2, path=tmp_path, keep={"mean": Keep.WHOLE})

    opened(t(1.0))
    with pytest.raises(StructureError, match="other values"):
        opened(t(2.0))
    opened(t(1.0))["mean"].copy_(t(2.0))
    assert opened(t(2.0))["mean"].tolist() == [2]


def test_a_replay_buffer_keeps_its_sample_and_is_numbered_last(tmp_path):
    sample = {"x": torch.zeros(2), "number": 0}
    tr.put(tr.allocate(sample, 3, path=tmp_path), 0, {"x": t(), "number": 1})
    replay = tr.allocate(sample, 3, path=tmp_path)
    tr.put(replay["x"], 1, t(3.0, 4.0))
    tr.put(replay["number"], 1, 2)
    scanned = [np.load(tmp_path / f"{n}.npy", mmap_mode="r").tolist() for n in range(2)]
    assert scanned == [[[1, 2], [3, 4], [0, 0]], [1, 2, 0]]
