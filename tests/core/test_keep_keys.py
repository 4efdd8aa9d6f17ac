"""What `keep=` can be, and what its keys match."""

import warnings
from dataclasses import dataclass
from typing import Annotated

import pytest
import torch

import transferable as tr
from tests.samples import Box, Frozen, Point
from tests.support import t
from transferable import AmbiguityWarning, Axis, Keep, transfer


def stayed(batch, keep):
    moved = transfer(batch, "meta", keep=keep)
    found = []
    tr.apply_with_path(lambda path, x: x.is_meta or found.append(str(path)), moved)
    return found


def test_one_rule_for_the_whole_batch():
    moved = transfer({"x": t()}, "meta", torch.half, keep=Keep.DTYPE)
    assert (moved["x"].is_meta, moved["x"].dtype) == (True, torch.float)
    assert stayed([t()], (Keep.DEVICE, Axis(1))) == ["[0]"]
    assert tr.pack([t()], keep=Keep.DEVICE).to("meta").unpack()[0].is_cpu


def test_a_dotted_key_matches_keys_in_a_row():
    batch = {
        "pred": {"boxes": t()},
        "deep": {"target": Frozen({"boxes": t()}, t())},
        "target": {"boxes": t(), "more": {"boxes": t()}},
        "target.boxes": t(),
    }
    assert stayed(batch, {"target.boxes": Keep.DEVICE}) == [
        "['target']['boxes']",
        "['target.boxes']",
    ]
    assert stayed(batch, {"target.x.boxes": Keep.DEVICE}) == ["['deep']['target'].x['boxes']"]


def test_a_dotted_key_can_hold_positions():
    batch = {"layers": [{"k": t()}, {"k": t()}, {"k": t()}]}
    assert stayed(batch, {"layers.1.k": Keep.DEVICE}) == ["['layers'][1]['k']"]
    assert stayed(batch, {"layers.-1": Keep.DEVICE}) == ["['layers'][2]['k']"]


def test_a_negative_position_counts_from_the_end():
    keep = {-1: Keep.DEVICE}
    assert stayed([t(), [t(), t()], t()], keep) == ["[2]"]
    assert stayed((t(),), keep) == ["[0]"]
    assert stayed({"a": Point(t(), t())}, keep) == ["['a'].y"]
    assert stayed([t()], {-2: Keep.DEVICE}) == []
    assert tr.batch_size((t(), t(1.0)), keep={-1: Keep.WHOLE}) == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda b, keep: transfer(b, "cpu", keep=keep),
        lambda b, keep: tr.pack(b, keep=keep),
        lambda b, keep: tr.batch_size(b, keep=keep),
        lambda b, keep: tr.split(b, 1, keep=keep),
        lambda b, keep: tr.collate([b], keep=keep),
        lambda b, keep: tr.concat([b], keep=keep),
    ],
)
def test_a_misspelt_key_warns_at_the_callers_line(call):
    batch = {"x": t(), "inner": [Frozen(t(), {"lengths": t()})]}
    call(batch, {"lengths": Keep.DEVICE, "absent": Keep.DEVICE})
    for key in ("lenghts", "y.lenghts"):
        with pytest.warns(AmbiguityWarning, match=f"'{key}'.*'lengths'") as caught:
            call(batch, {key: Keep.DEVICE})
        assert [each.filename for each in caught] == [__file__]


def test_a_key_that_matched_an_earlier_batch_still_warns():
    keep = {"masks": Keep.DEVICE}
    transfer({"masks": t()}, "cpu", keep=keep)
    with pytest.warns(AmbiguityWarning, match="'mask'"):
        transfer({"mask": t()}, "cpu", keep=keep)


def test_strict_warns_of_any_absent_key():
    for key in ("absent", 5):
        with pytest.warns(AmbiguityWarning, match="matches nothing"):
            transfer([{"x": t()}], "cpu", keep={key: Keep.DEVICE}, strict=True)
    with warnings.catch_warnings(action="error"):
        transfer([Box(t(), 0)], "meta", keep={"x": Keep.DEVICE}, strict=True)


@pytest.mark.parametrize("rule", [Keep, Axis])
def test_a_bare_class_is_no_rule(rule):
    @dataclass
    class Bare:
        x: Annotated[torch.Tensor, rule]

    with pytest.raises(tr.RegistrationError, match=r"Bare\.x"):
        transfer(Bare(t()), "cpu")


def test_bad_axes():
    with pytest.raises(TypeError, match="Axis takes"):
        Axis("n")
    with pytest.raises(TypeError, match="keep= maps"):
        transfer([], "cpu", keep={"x": (Axis(0), Axis(1))})
