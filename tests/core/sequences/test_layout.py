"""Fields whose rows and columns are not their first two dimensions."""

from dataclasses import dataclass, make_dataclass
from typing import Annotated

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import Tensor

import transferable as tr
from tests.support import same, t
from transferable import Axis, Pad, StructureError, trim, unpad

MASK = t([0, 1, 1, 0, 0], [0, 1, 0, 1, 0])
POSITIONS = torch.arange(30).view(3, 2, 5)
KEEP = {"position_ids": Axis(1)}


def record(value, *rules):
    return make_dataclass("Record", [("x", Annotated[(object, *rules)])])(value)


@dataclass
class Prompt:
    ids: Annotated[Tensor, Pad(0)]
    position_ids: Annotated[Tensor, Axis(1), Pad(-1, dim=1)]


def test_annotated_position_ids_follow_their_tokens():
    samples = [Prompt(torch.arange(n) + 1, torch.arange(3 * n).view(3, n)) for n in (2, 5, 3)]
    part = tr.take(tr.collate(samples), [0, 2])
    assert same(trim(part, part.ids), tr.collate(samples[::2]))
    flat, sequences = unpad(part, part.ids)
    assert same(flat.position_ids, torch.cat([each.position_ids for each in samples[::2]], 1))
    assert same(sequences.pad(flat), part)


def test_a_dicts_position_ids_get_their_axis_from_keep():
    batch = {"mask": MASK, "position_ids": POSITIONS}
    with pytest.raises(StructureError, match=r"\['position_ids'\]: .*an Axis, in keep="):
        trim(batch, MASK, batch.keys())
    trimmed = trim(batch, MASK, batch.keys(), keep=KEEP)
    assert same(trimmed, {"mask": MASK[:, 1:4], "position_ids": POSITIONS[..., 1:4]})
    flat, sequences = unpad(batch, MASK, batch.keys(), keep=KEEP)
    assert same(flat["position_ids"], POSITIONS[:, MASK == 1])
    with pytest.raises(StructureError, match=r"\['position_ids'\]: .*Axis of its tokens in keep="):
        sequences.pad(flat)
    assert same(sequences.pad(flat, keep=KEEP), {"mask": MASK, "position_ids": POSITIONS * MASK})


def test_a_mapping_names_fields_by_its_keys():
    batch = {"ids": MASK, "labels": MASK * 7}
    for fields in (batch, {"ids": Pad(0, side="left"), "labels": -100}):
        assert same(trim(batch, MASK, fields), trim(batch, MASK, ["ids", "labels"]))


def test_a_misspelt_key_of_keep_is_refused():
    (flat,), sequences = unpad([MASK], MASK, 0)
    with pytest.raises(StructureError, match="keep= has 'position_ids'"):
        trim({"mask": MASK}, MASK, ["mask"], keep=KEEP)
    with pytest.raises(StructureError, match="keep= has 'position_ids'"):
        sequences.pad({"mask": flat}, keep=KEEP)


@given(st.data(), st.integers(2, 4), st.booleans(), st.sampled_from([torch.clone, Tensor.numpy]))
def test_any_layout_gives_what_moving_the_dimensions_gives(data, ndim, from_the_end, convert):
    """All sizes are 3, so only the rules can tell the dimensions apart."""
    rows, columns = data.draw(st.permutations(range(ndim)))[:2]
    used = t(*data.draw(st.lists(st.booleans(), min_size=9, max_size=9))).view(3, 3)
    grid = torch.arange(3**ndim).view([3] * ndim).where(used.view(3, 3, *[1] * (ndim - 2)), -1)
    field, within_sample = grid.movedim((0, 1), (rows, columns)), columns - (columns > rows)
    axis = Axis(rows - ndim if from_the_end else rows)
    batch = record(convert(field), axis, Pad(-1, dim=within_sample - (ndim - 1) * from_the_end))

    flat, sequences = unpad(batch, used)
    results = [trim(batch, used).x, flat.x, sequences.pad(flat).x]
    trimmed = trim(grid, used).movedim((0, 1), (rows, columns))
    tokens = grid[used].movedim(0, rows - (columns < rows))
    for result, expected in zip(results, [trimmed, tokens, field], strict=True):
        assert type(result) is type(batch.x)
        assert np.array_equal(result, expected)
        assert torch.as_tensor(result).is_contiguous()


@pytest.mark.parametrize("axis", [Axis(1), Axis(-1)])
def test_the_columns_of_a_matrix_are_its_other_dimension(axis):
    steps = POSITIONS[0].T
    assert same(trim(steps, MASK, keep=axis), steps[1:4])
    flat, sequences = unpad(steps, MASK, keep=axis)
    assert same([flat, sequences.pad(flat, keep=axis)], [t(1, 2, 6, 8), steps * MASK.T])


@pytest.mark.parametrize(
    ("field", "axis", "dim"),
    [
        (torch.ones(2, 4, 5), Axis(0), 1),
        (torch.ones(5, 2, 4), Axis(1), 0),
        (torch.ones(4, 5, 2), Axis(2), (1,)),
    ],
)
def test_columns_that_do_not_follow_the_rows_need_a_pad_that_names_them(field, axis, dim):
    with pytest.raises(StructureError, match=r"At batch\.x: .*annotate it with Pad\(dim=\)"):
        trim(record(field, axis), MASK, "x")
    cut = trim(record(field, axis, Pad(dim=dim)), MASK, "x").x
    assert same(trim({"x": field}, MASK, {"x": Pad(dim=dim)}, keep=axis)["x"], cut)
    assert cut.shape == tuple(3 if size == 5 else size for size in field.shape)


@pytest.mark.parametrize("rule", [Axis(2), Axis(-3), Pad(dim=1), Pad(dim=-2)])
def test_a_dimension_that_the_field_lacks_is_refused(rule):
    flat, sequences = unpad(MASK, MASK)
    with pytest.raises(StructureError, match=r"At batch\.x: this is i64\[2,5\]"):
        trim(record(MASK, rule), MASK, "x")
    with pytest.raises(StructureError, match=r"At batch\.x: this is i64\[4\]"):
        sequences.pad(record(flat, rule))


def test_a_pad_for_several_dimensions_is_refused():
    pairs = torch.ones(2, 5, 5)
    with pytest.raises(StructureError, match=r"At batch\[0\]\.x: .*Give the Pad that one, or"):
        trim([record(pairs, Pad(dim=(0, 1))), MASK], MASK, [0, 1])
    assert trim([record(pairs, Pad(dim=(0, 1))), MASK], MASK, 1)[0].x is pairs
    assert trim(record(pairs, Pad(dim=0)), MASK, "x").x.shape == (2, 3, 5)
