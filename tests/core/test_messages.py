"""Messages stay short, and say which argument is wrong."""

import warnings
from dataclasses import dataclass
from typing import Annotated, TypedDict

import numpy as np
import pytest
import torch

import transferable as tr
from tests.core.test_copy import trained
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


@pytest.mark.parametrize("sizes", [2.0, [1.0, 1.0], "2", None, t(1.0, 1.0)])
def test_split_names_its_bad_argument(sizes):
    with pytest.raises(TypeError, match="sizes, the second argument of split"):
        tr.split({"x": t()}, sizes)


def test_an_optional_field_points_to_the_rule_that_gathers_it():
    samples = [{"note": "a"}, {"note": None}]
    with pytest.raises(tr.StructureError, match=r"batch\['note'\].*Keep.LIST"):
        tr.collate(samples)
    assert tr.collate(samples, keep={"note": tr.Keep.LIST})["note"] == ["a", None]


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

    with warnings.catch_warnings(action="error"):
        tr.transfer(Quiet(Tree(value=t(), children=[])), torch.half)
    with pytest.warns(UserWarning, match=r"Event\.time is not obeyed"):
        tr.transfer(Batch([Event(time=t())]), torch.half)


@pytest.mark.parametrize("items", [lambda m: m.parameters(), lambda m: m.state_dict().values()])
def test_strict_says_that_it_cannot_see_into_a_stream(items):
    with pytest.warns(UserWarning, match="Pass a list"):
        tr.transfer(items(torch.nn.Linear(1, 1)), "meta", strict=True)
