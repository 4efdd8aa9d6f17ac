"""`trim` with `align` and `length`."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import Tensor

import transferable as tr
from tests.support import same, t
from transferable import Axis, Pad, StructureError, trim


def columns_by_hand(row, align):
    """A row's columns, in their order once it is rolled, and the size of its span."""
    columns, used = list(range(len(row))), [at for at, value in enumerate(row) if value]
    if not used:
        return columns, 0
    edge = used[0] if align == "left" else used[-1] + 1
    return columns[edge:] + columns[:edge], used[-1] + 1 - used[0]


@given(
    st.data(),
    st.integers(0, 4),
    st.integers(0, 6),
    st.sampled_from(["left", "right"]),
    st.none() | st.integers(0, 7),
)
def test_any_mask_gives_what_indexing_gives(data, rows, width, align, length):
    values = data.draw(st.lists(st.integers(0, 1), min_size=rows * width, max_size=rows * width))
    mask, x = torch.tensor(values).view(rows, width), torch.rand(width, rows, 2).transpose(0, 1)
    rolled = [columns_by_hand(row, align) for row in mask.tolist()]
    size = min(max([0, *(span for _, span in rolled)]), width if length is None else length)
    expected = torch.empty(rows, size, 2)
    for row, (columns, _) in enumerate(rolled):
        expected[row] = x[row, columns[:size] if align == "left" else columns[width - size :]]

    batch = {"tensor": x, "array": x.numpy(), "turned": x.permute(2, 0, 1)}
    cut = trim(batch, mask, batch.keys(), align=align, length=length, keep={"turned": Axis(1)})
    assert same([cut["tensor"], torch.from_numpy(cut["array"])], [expected] * 2)
    assert same(cut["turned"], expected.permute(2, 0, 1))
    assert all(torch.as_tensor(each).is_contiguous() for each in cut.values())


@dataclass
class Pair:
    ids: Annotated[Tensor, Pad(0)]
    labels: Annotated[Tensor, Pad(-100)]
    name: str | list[str]


def test_a_dpo_batch_becomes_flush():
    prompts, completions = [[1, 2, 3, 4], [5], [6, 7]], [[11], [12, 13, 14], [15, 16]]
    left = tr.collate([{"ids": ids} for ids in prompts], pad=Pad(0, side="left"))["ids"]
    right = tr.collate([{"ids": ids} for ids in completions], pad=0)["ids"]
    labels = torch.cat([torch.full_like(left, -100), right.where(right != 0, -100)], 1)
    batch = Pair(torch.cat([left, right], 1), labels, ["a", "b", "c"])

    def collated(part, side):
        rows = zip(prompts, completions, "abc", strict=True)
        samples = [Pair((p + c)[part], ([-100] * len(p) + c)[part], name) for p, c, name in rows]
        return tr.collate(samples, pad={"ids": Pad(0, side=side), "labels": Pad(-100, side=side)})

    mask = batch.ids != 0
    assert (batch.ids.shape, trim(batch, mask).ids.shape) == ((3, 7), (3, 7))
    assert same(trim(batch, mask, align="left"), collated(slice(None), "right"))
    assert same(trim(batch, mask, align="right"), collated(slice(None), "left"))
    assert same(trim(batch, mask, align="left", length=3), collated(slice(3), "right"))
    assert same(trim(batch, mask, align="right", length=3), collated(slice(-3, None), "left"))


def test_a_field_that_is_padded_on_the_other_side_is_not_rolled():
    batch = Pair(t([0, 1], [2, 3]), t([7, -100], [8, 9]), ["a", "b"])
    with pytest.raises(StructureError, match=r"At batch\.labels: this has more than padding"):
        trim(batch, batch.ids, align="left")
    assert trim(batch, batch.ids, ["ids"], align="left").labels is batch.labels


def test_gradients_flow():
    mask, x = t([0, 1, 1, 0], [0, 0, 1, 0]), torch.rand(2, 4, 2).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: trim(x, mask, align="right"), x)


def test_an_array_of_text_is_rolled():
    words = np.array([["", "a", "cat"], ["hi", "", ""]])
    assert trim(words, words != "", align="left").tolist() == [["a", "cat"], ["hi", ""]]


def test_bad_options_are_refused():
    ids = t([0, 1, 2])
    with pytest.raises(TypeError, match=r"Add align='left' to keep the first .* the last"):
        trim(ids, ids, length=1)
    assert [trim(ids, ids, align=side, length=1).item() for side in ("left", "right")] == [1, 2]
    assert trim(ids, ids, align="left", length=ids.max() - 1).tolist() == [[1]]
    with pytest.raises(ValueError, match="align must be 'left' or 'right', not 'center'"):
        trim(ids, ids, align="center")
    for length in (-1, 1.5, "2"):
        with pytest.raises(ValueError, match="length must be an int of at least 0"):
            trim(ids, ids, align="left", length=length)
