"""Messages stay short, and say which argument is wrong."""

from dataclasses import dataclass
from typing import Annotated, TypedDict

import numpy as np
import pytest
import torch

import transferable as tr
from tests.core.devices.test_copy import trained
from tests.support import t


def test_parameters_as_keys_take_one_short_line():
    _, optimizer = trained()
    lines = tr.describe(optimizer.state).splitlines()
    assert len(lines) == 1 + 2 * 4 + 1
    assert lines[2].split("  ")[2] == "[<Parameter f32[1,2]>]['step']"
    assert "[<Sequential>]" in tr.describe({torch.nn.Sequential(torch.nn.ReLU()): t()})


def test_describe_shows_arrays():
    batch = {"image": np.zeros((4, 3), np.uint8), "points": [np.zeros(n) for n in (1, 2)]}
    rows = [line.split() for line in tr.describe(batch).splitlines()]
    assert ["['image']", "ndarray", "u8[4,3]", "12", "B"] in rows
    assert ["['points'][1]", "ndarray", "f64[2]", "16", "B"] in rows


@pytest.mark.parametrize("sizes", [2.0, [1.0, 1.0], "2", t(1.0, 1.0)])
def test_split_names_its_bad_argument(sizes):
    with pytest.raises(TypeError, match="sizes, the second argument of split"):
        tr.split({"x": t()}, sizes)


def test_split_needs_sizes_or_parts():
    with pytest.raises(TypeError, match="either sizes or parts="):
        tr.split({"x": t()}, None)


def test_an_optional_field_points_to_the_rule_that_gathers_it():
    samples = [{"note": 1}, {"note": None}]
    with pytest.raises(tr.StructureError, match=r"batch\['note'\].*Keep.LIST"):
        tr.collate(samples)
    assert tr.collate(samples, keep={"note": tr.Keep.LIST})["note"] == [1, None]


class Tree(TypedDict):
    value: torch.Tensor
    children: list["Tree"]


def test_a_rule_on_a_typed_dict_is_not_lost_in_silence():
    class Event(TypedDict):
        time: Annotated[torch.Tensor, tr.Keep.DTYPE]

    @dataclass
    class Quiet:
        tree: Tree

    @dataclass
    class Batch:
        events: list[Event]

    assert tr.transfer(Quiet(Tree(value=t(), children=[])), "meta").tree["value"].is_meta
    with pytest.raises(tr.RegistrationError, match=r"Batch\.events.*Event\.time.*dataclass"):
        tr.transfer(Batch([Event(time=t())]), torch.half)


def test_a_stream_is_no_batch_and_strict_cannot_see_into_one():
    stream = torch.nn.Linear(1, 1).parameters()
    for batch in (stream, torch.utils.data.DataLoader([1])):
        with pytest.raises(tr.LeftBehindError, match=r"Pass a list.*prefetch"):
            tr.transfer(batch, "meta")
    with pytest.raises(tr.LeftBehindError, match=r"batch\[0\].*cannot see.*Keep.AS_IS"):
        tr.transfer([stream], "meta", strict=True)
    assert tr.transfer([stream], "meta", strict=True, keep={0: tr.Keep.AS_IS}) == [stream]
    assert len(list(stream)) == 2
