import contextlib
from collections import UserString
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from torch.utils.data._utils.collate import default_collate_fn_map

import transferable as tr
from tests.samples import Box, Plain
from tests.support import same, t
from transferable import Axis, Keep, Pad, StructureError, collate, concat


@dataclass
class Example:
    ids: Annotated[Tensor, Pad(0, side="left")]
    labels: Annotated[Tensor | None, Pad(-100, side="right", multiple_of=4)]


EXAMPLES = [Example([5, 6], t(1, 2)), Example([7], t(3))]


def test_annotations_make_plain_collate_enough():
    batch = next(iter(DataLoader(EXAMPLES, 2, collate_fn=collate)))
    assert batch.ids.tolist() == [[5, 6], [0, 7]]
    assert batch.labels.tolist() == [[1, 2, -100, -100], [3, -100, -100, -100]]
    assert concat([collate(EXAMPLES[:1]), collate(EXAMPLES[1:])]).ids.tolist() == [[5, 6], [0, 7]]


def test_a_key_wins_over_an_annotation_and_that_over_a_bare_value():
    assert collate(EXAMPLES, pad={"ids": 9}).ids.tolist() == [[5, 6], [9, 7]]
    assert collate(EXAMPLES, pad={"ids": Pad(9)}).ids.tolist() == [[5, 6], [7, 9]]
    assert same(collate(EXAMPLES, pad=9), collate(EXAMPLES))


def test_an_annotated_field_lines_up_with_those_under_a_bare_pad():
    @dataclass
    class Tokens:
        ids: Tensor
        labels: Annotated[Tensor, Pad(-100)]

    batch = collate([Tokens([5], [6])], pad=Pad(0, side="left", multiple_of=2))
    assert same(batch, Tokens(t([0, 5]), t([-100, 6])))


def test_the_sign_of_a_zero_is_kept():
    signs = [collate([t(1.0), t()], pad=value)[0, 1].signbit() for value in (0, -0.0, 0.0)]
    assert signs == [False, True, False]


@given(
    st.integers(1, 3).flatmap(
        lambda ndim: st.lists(st.tuples(*[st.integers(0, 3)] * ndim), min_size=1, max_size=4)
    ),
    st.sampled_from(["left", "right"]),
    st.integers(1, 3),
    st.sampled_from([None, 4]),
    st.sampled_from([None, -1, (0, -1)]),
    st.sampled_from([0, 1]),
)
def test_it_agrees_with_padding_each_sample(shapes, side, multiple_of, length, dim, axis):
    pad = Pad(-1, side=side, multiple_of=multiple_of, length=length, dim=dim)
    samples, goal = [torch.rand(shape) for shape in shapes], np.max(shapes, 0)
    sized = np.atleast_1d(dim or 0) % len(goal)
    if dim is not None:  # No other dimension may be ragged.
        samples = [torch.rand(*np.where(np.isin(range(len(goal)), sized), x, goal)) for x in shapes]
    for each in sized:
        goal[each] = -(-(length or goal[each]) // multiple_of) * multiple_of

    def padded(sample):
        gaps = [(gap, 0) if side == "left" else (0, gap) for gap in (goal - sample.shape).tolist()]
        return torch.tensor(np.pad(sample.numpy(), gaps, constant_values=-1))

    expected, keep = torch.stack(list(map(padded, samples)), axis), Axis(axis)
    batches = [sample.unsqueeze(axis) for sample in samples]

    def joined(join, values):
        return join([{"x": value} for value in values], pad={"x": pad}, keep=keep)["x"]

    assert same(joined(collate, samples), expected)
    assert same(joined(collate, [sample.numpy() for sample in samples]), expected)
    assert same(joined(concat, batches), expected)
    assert same(joined(concat, [each.numpy() for each in batches]), expected.numpy())


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ([[1, 2], [3, 4]], t([1, 2], [3, 4])),
        ([[], [1], []], t([0], [1], [0])),
        ([[], []], torch.zeros(2, 0, dtype=torch.long)),
        ([[0.5], [1, 2]], t([0.5, 0], [1, 2]).double()),
        ([[1, 2], [0.5]], t([1, 2], [0.5, 0]).double()),
        ([[True], []], t([True], [False])),
        ([[np.int8(1)], [np.int8(2)]], t([1], [2])),
        ([[np.float64(1)], []], t([1.0], [0.0]).double()),
        ([[], [[1, 2]]], t([[0, 0]], [[1, 2]])),
        ([t(1), []], t([1], [0])),
        ([[(0, 1)], []], t([[0, 1]], [[0, 0]])),
        ([[1], np.array([2, 3])], t([1, 0], [2, 3])),
    ],
    ids=str,
)
def test_a_named_list_of_numbers_is_one_tensor(lists, expected):
    assert same(collate([{"ids": each} for each in lists], pad={"ids": 0})["ids"], expected)


def test_other_lists_are_not_one_tensor():
    assert same(collate([{"x": [t(1)]}], pad={"x": 0}), {"x": tr.Fields([t([1])])})
    assert collate([{"x": [1]}], pad={"x": 0}, keep={"x": Keep.LIST}) == {"x": [[1]]}


@pytest.mark.parametrize("other", [t(2), t(0.5), "a", None], ids=str)
def test_a_list_that_only_begins_with_a_number_is_not_padded(other):
    assert same(collate([{"x": [1, other]}], pad={"x": 0}), collate([{"x": [1, other]}]))


def test_a_misspelt_key_is_refused():
    with pytest.raises(StructureError, match=r"pad= has 'input_id', which names no field"):
        collate([{"input_ids": [1, 2]}], pad={"input_id": 0})


def test_the_dtype_is_that_of_the_result():
    for samples in ([t(30521, 2), torch.tensor([])], [torch.tensor([]), t(30521, 2)]):
        assert collate(samples, pad=0).dtype == torch.long
    assert collate([t(1, 2), t(3).byte()], pad=-100).tolist() == [[1, 2], [3, -100]]
    assert collate([torch.ones(1, 4), torch.tensor([])], pad=0).shape == (2, 1, 4)
    assert concat([torch.ones(1, 0), torch.ones(1, 1, 4)], pad=0).shape == (2, 1, 4)
    assert concat([t([1, 2]).byte(), t([3])], pad=-1).tolist() == [[1, 2], [3, -1]]
    assert collate([t(1.0), t()], pad=float("-inf"))[0, 1].isinf()


@pytest.mark.parametrize(
    ("samples", "pad", "complaint"),
    [
        ([t(1, 2, 3)], Pad(length=2), "length 3 does not fit"),
        ([t(1), t(1, 2)], 0.5, "cannot be padded with 0.5"),
        ([t(1.0).half(), t().half()], -1e9, "cannot be padded"),
        ([t()], Pad(multiple_of=2, dim=1), "does not have"),
        ([t(), torch.ones(2, 2)], 0, "number of dimensions"),
        ([[[1], [2, 3]]], 0, "make no tensor"),
        *[([first, None], 0, "None") for first in ([1], t(), np.ones(1))],
    ],
)
def test_errors_name_the_path(samples, pad, complaint):
    with pytest.raises(StructureError, match=rf"At batch\['x'\]: .*{complaint}"):
        collate([{"x": sample} for sample in samples], pad={"x": pad})


@pytest.mark.parametrize(
    "options", [{"value": "0"}, {"side": "top"}, {"multiple_of": 0}, {"length": -1}, {"dim": [0]}]
)
def test_bad_pads(options):
    with pytest.raises((TypeError, ValueError), match=r"must|takes"):
        Pad(**options)


def test_a_pad_for_the_whole_batch_passes_over_labels_and_losses():
    batch = collate([{"x": t(), "y": torch.tensor(1), "n": 2}], pad=Pad(multiple_of=4))
    assert [each.shape for each in batch.values()] == [(1, 4), (1,), (1,)]
    assert concat([t(), torch.tensor(3.0)], pad=0).tolist() == [1, 2, 3]


@pytest.mark.parametrize("shapes", [[(1,), (3,)], [(0,), (2,)], [(1, 2), (3, 2)], [(1, 2), (2, 1)]])
def test_gradients_flow(shapes):
    samples = [torch.rand(shape, requires_grad=True) for shape in shapes]
    with torch.inference_mode():
        collate([t(1.0), t()], pad=7)
    (
        collate(samples, pad=7).sum() + concat([each[None] for each in samples], pad=7).sum()
    ).backward()
    assert all((sample.grad == 2).all() for sample in samples)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("length", "trailing"), [(160_000, ()), (2000, (80,)), (12, (3, 64, 64))])
@pytest.mark.parametrize("dtype", [torch.float, torch.bfloat16, torch.int16, torch.bool])
def test_long_samples_agree_with_pad_sequence(side, length, trailing, dtype):
    clips = [torch.randint(2, (n, *trailing)).to(dtype) for n in (length // 2, length, 0, 1)]
    expected = pad_sequence(clips, True, 1, padding_side=side)
    assert same(collate(clips, pad=Pad(1, side=side)), expected)


def test_long_samples_keep_their_gradients():
    clips = [torch.rand(n, requires_grad=True) for n in (160_000, 90_000)]
    collate(clips, pad=-1).square().sum().backward()
    assert all(torch.equal(clip.grad, 2 * clip) for clip in clips)


def test_ragged_arrays_need_a_value():
    with pytest.raises(StructureError, match="samples are ragged"):
        concat([np.ones((2, 3)), np.ones((1, 5))])
    with pytest.raises(StructureError, match="ragged"):
        concat([np.array([["a"]]), np.array([["a", "b"]])], pad=0)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(3)[::-1],
        np.arange(3, dtype=">i4"),
        np.broadcast_to(np.float32(1), 3),
        np.arange(6.0).reshape(2, 3).T,
        np.zeros(3, dtype=[("a", "i1"), ("b", "i4")])["b"],
        np.array(2),
    ],
    ids=["reversed", "big-endian", "read-only", "transposed", "field", "0-dim"],
)
@pytest.mark.parametrize("pad", [None, 0])
def test_any_array_that_stacks(array, pad):
    batch = collate([array, array], pad=pad)
    assert (batch.tolist(), batch.itemsize) == ([array.tolist()] * 2, array.itemsize)


def test_arrays_of_two_dtypes_are_promoted_as_tensors_are():
    assert collate([np.ones(1, np.int64), np.ones(1, np.float32)]).dtype == torch.float32


def test_torchs_own_map_is_used(monkeypatch):
    assert collate([Box(1, 2)])[0].x == 1
    for cls in (Box, Plain):
        monkeypatch.setitem(default_collate_fn_map, cls, lambda batch, collate_fn_map: len(batch))
    assert collate([{"box": Box(t(), 2), "plain": Plain(1, 2)}] * 3)["box"] == 3
    assert collate([Plain(1, 2)]) == 1


def report_sharing(samples):
    batch = collate(samples, pad=0)
    return [name for name, tensor in batch.items() if tensor.is_shared()], tr.pack(batch)


class WideSamples:
    """The worker makes them itself, since one that is not forked gets a file for each tensor."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        large = {
            "image": torch.full((1 << 16,), 0.5),
            "array": np.ones(1 << 16),
            "audio": torch.ones(index + 1 << 16),
        }
        return {**large, **{f"small {at}": torch.ones(2) for at in range(1100)}}


def test_a_worker_shares_only_what_is_large_among_many():
    samples = WideSamples()
    ((shared, packed),) = DataLoader(
        samples, 2, collate_fn=report_sharing, num_workers=1, timeout=120
    )
    assert shared == ["image", "array", "audio"]
    assert same(packed.unpack(), collate([samples[0], samples[1]], pad=0))


def test_an_int_before_floats_does_not_round_a_timestamp():
    assert collate([0, 1700000001.5]).tolist() == [0, 1700000001.5]
    assert collate([{"at": [1700000001.5]}, {"at": []}], pad=0)["at"][0, 0] == 1700000001.5


def test_a_bare_value_other_than_zero_does_not_fill_a_mask():
    samples = [{"input_ids": [5] * n, "attention_mask": [1] * n, "label": 0} for n in (1, 2)]
    assert collate(samples, pad=0)["attention_mask"].tolist() == [[1, 0], [1, 1]]
    for call in (
        lambda: collate(samples, pad=1),
        lambda: collate(samples[:1], pad=-100),
        lambda: concat([collate([each]) for each in samples], pad=1),
    ):
        with pytest.raises(StructureError, match=r"\['attention_mask'\]: .*value for each field"):
            call()
    assert collate([(t(1), 0), (t(1, 2), 1)], pad=-1)[0].tolist() == [[1, -1], [1, 2]]


def test_only_the_given_dimensions_may_be_ragged():
    mono, stereo = torch.ones(1, 3), torch.ones(2, 2)
    assert collate([stereo, stereo[:, :1]], pad=Pad(dim=1)).shape == (2, 2, 2)
    with pytest.raises(StructureError, match=r"dimension 0, from 1 to 2.*Pad\(dim=1\)"):
        collate([mono, stereo], pad=Pad(dim=1))


def test_no_call_leaves_a_tensor_for_the_next():
    def calls():
        return collate([t(1.0), t()], pad=3), tr.take(torch.ones(7), torch.tensor([1]))

    with FakeTensorMode(), contextlib.suppress(RuntimeError):
        calls()
    assert [(type(x), x.tolist()) for x in calls()] == [(Tensor, [[1, 3], [1, 2]]), (Tensor, [1])]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([[1, 2, 3], [4, 5, 6]], t([1, 2, 3], [4, 5, 6])),
        ([[True], [False]], t([True], [False])),
        ([torch.Size([1, 2]), torch.Size([3, 4])], t([1, 2], [3, 4])),
        ([["yes"], ["no", "maybe"], []], [["yes"], ["no", "maybe"], []]),
        ([[{"role": "user"}], [{"role": "a"}] * 2], [[{"role": "user"}], [{"role": "a"}] * 2]),
        ([[None, 0], [None, 1]], [[None, 0], [None, 1]]),
        ([(1, "a"), (2, "b")], (t(1, 2), ["a", "b"])),
        ([tr.Fields([1, 2])] * 2, tr.Fields([t(1, 1), t(2, 2)])),
        (["a", None], ["a", None]),
        ([None, "a"], [None, "a"]),
        ([np.timedelta64(1, "s")] * 2, [np.timedelta64(1, "s")] * 2),
        ([np.uint64(1)] * 2, t(1, 1).to(torch.uint64)),
        ([np.ones(1, np.uint16), np.ones(1, np.int64)], t([1], [1])),
        ([UserString("a")] * 2, [UserString("a")] * 2),
    ],
    ids=str,
)
def test_what_a_value_in_a_sample_becomes(values, expected):
    batch = collate([{"it": each} for each in values])
    assert repr(batch) == repr({"it": expected})
    assert type(batch["it"]) is type(expected)


def test_a_sample_that_is_a_list_is_fields_unless_it_is_all_numbers():
    assert same(collate([[1, 2], [3, 4]]), t([1, 2], [3, 4]))
    assert same(collate([["a.png", 1], ["b.png", 2]]), [["a.png", "b.png"], t(1, 2)])
    with pytest.raises(StructureError, match="Pass pad="):
        collate([[1, 2], [3]])


def test_token_lists_under_counts_are_one_tensor():
    samples = [{"ids": [5, 6], "n": 2}, {"ids": [], "n": 0}, {"ids": [7], "n": 1}]
    assert same(collate(samples, keep={"ids": Axis(counts="n")})["ids"], t(5, 6, 7))


def test_a_bare_pad_makes_no_tensor_of_lists_that_are_all_empty():
    assert collate([{"ids": [4], "tools": []}], pad=Pad(0, length=2))["tools"] == [[]]


def test_a_field_that_is_empty_in_a_whole_batch_joins_once_it_is_named():
    parts = [[{"id": 1, "tags": []}], [{"id": 2, "tags": [3]}]]
    with pytest.raises(StructureError, match="name the field in its pad="):
        concat([collate(part, pad=0) for part in parts], pad=0)
    joined = concat([collate(part, pad={"tags": 0}) for part in parts], pad=0)
    assert joined["tags"].tolist() == [[0], [3]]
