import pickle
import threading
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import Tensor

import transferable as tr
from tests.samples import Box, Graph
from tests.support import same, t
from transferable import Axis, Keep, LeftBehindError, Pad, Rows, StructureError, trim, unpad

MASK = t([0, 1, 1, 0, 0], [0, 1, 0, 1, 0])
IDS = torch.arange(10).view(2, 5)
PADDED = IDS * MASK
both = pytest.mark.parametrize(
    "function", [trim, lambda *arguments: unpad(*arguments)[0]], ids=["trim", "unpad"]
)


@dataclass(frozen=True)
class Batch:
    ids: Annotated[Tensor, Pad(0)]
    labels: Annotated[Tensor | None, Pad(-100)] = None
    other: Any = None

    @cached_property
    def size(self):
        return self.ids.numel()


def test_trim_drops_only_the_unused_columns_at_the_ends():
    trimmed = trim({"ids": IDS, "mask": MASK, "alike": IDS}, MASK, ["ids", "mask"])
    assert same(trimmed, {"ids": IDS[:, 1:4], "mask": MASK[:, 1:4], "alike": IDS})
    assert trimmed["ids"].view(-1).tolist() == [1, 2, 3, 6, 7, 8]
    assert trim([IDS], t([1, 0, 0, 1, 0], [0] * 5), 0)[0].shape == (2, 4)


def test_unpad_lays_the_tokens_end_to_end():
    flat, sequences = unpad({"ids": IDS}, MASK, "ids")
    assert same(flat, {"ids": t(1, 2, 6, 8)})
    assert same(
        [sequences.lengths, sequences.offsets, sequences.position_ids, sequences.max_length],
        [t(2, 2), t(0, 2, 4).int(), t(0, 1, 0, 1), 2],
    )
    assert same(sequences.pad(flat, -1), {"ids": IDS.where(MASK == 1, -1)})


@given(st.data(), st.integers(0, 4), st.integers(0, 5))
def test_any_mask_gives_what_indexing_gives(data, rows, width):
    values = data.draw(st.lists(st.integers(-1, 1), min_size=rows * width, max_size=rows * width))
    mask = torch.tensor(values).view(rows, width)
    x, used = torch.rand(width, rows, 3).transpose(0, 1), mask != 0
    (flat, array), sequences = unpad((x, x.numpy()), mask, [0, 1])
    assert same([flat, torch.from_numpy(array)], [x[used]] * 2)
    assert sequences.position_ids.tolist() == [n for row in used for n in range(row.sum())]
    assert sequences.offsets.diff().tolist() == used.sum(1).tolist()
    assert same(sequences.pad(flat), x * used[..., None])
    assert np.array_equal(sequences.pad(array, 7), x.where(used[..., None], 7))

    short, array, short_mask = trim((x, x.numpy(), used), mask.numpy(), [0, 1, 2])
    assert same(short[short_mask], flat)
    assert np.array_equal(array, short)
    assert short_mask[:, [0, -1]].any(0).all() if used.any() else short.shape == (rows, 0, 3)


def test_gradients_flow_both_ways():
    def there_and_back(x):
        (flat,), sequences = unpad([x], MASK, 0)
        return sequences.pad(flat**2, 3), trim([x], MASK, 0)[0]

    assert torch.autograd.gradcheck(there_and_back, torch.rand(2, 5, 2).double().requires_grad_())


def test_annotations_name_the_fields_and_the_filling():
    batch = Batch(PADDED, IDS.where(MASK == 1, -100))
    assert batch.size == 10
    assert trim(batch, MASK).size == 6
    assert same(trim(Batch(PADDED, None, IDS), MASK), Batch(PADDED[:, 1:4], None, IDS))
    assert same(trim(batch, MASK, ["labels"]).ids, PADDED)
    flat, sequences = unpad(batch, MASK)
    assert same(sequences.pad(flat), batch)


def test_an_attribute_that_is_no_declared_field_can_be_named():
    batch = Batch(IDS)
    vars(batch).update(tensor=IDS, array=IDS.numpy())
    trimmed = trim(batch, MASK, ["tensor", "array"])
    assert (trimmed.tensor.shape, trimmed.array.shape) == ((2, 3), (2, 3))


def test_keys_are_those_of_keep():
    batch = {"chosen": {"ids": IDS, "states": (IDS, None)}, "rejected": {"ids": IDS}}
    flat, _ = unpad(batch, MASK, ["chosen.ids", "states", "labels?"])
    assert [x.ndim for x in tr.leaves(flat)] == [1, 1, 2]


@both
def test_other_fields_stay_whatever_they_hold(function):
    others = [
        *([IDS, IDS], (224, 224), range(3), Box(IDS, 0), Graph(IDS, [IDS]), threading.Lock()),
        *(torch.nn.Linear(1, 1), IDS.to_sparse(), np.ones(7), {"deep": [[1], [2, 3]]}, iter([])),
    ]
    for other in others:
        assert function({"ids": IDS, "other": other}, MASK, ["ids"])["other"] is other
        assert function(Batch(PADDED, None, other), MASK).other is other


@both
@pytest.mark.parametrize(
    ("value", "text"),
    [
        (IDS[:, 1:], r"\]: this is i64\[2,4\], and the mask is for fields of \[2, 5, \.\.\.\]"),
        (IDS.T, r"i64\[5,2\]"),
        (t(), r"f32\[2\]"),
        (IDS.tolist(), "an int"),
        (Rows([IDS, IDS]), "a Rows"),
        (IDS.to_sparse(), "sparse"),
        (Box(IDS, 0), "a Box"),
    ],
)
def test_a_field_of_the_wrong_shape_is_refused_with_its_path(function, value, text):
    with pytest.raises(StructureError, match=rf"At batch\['a'\]\['x'.*{text}"):
        function({"a": {"x": value}}, MASK, ["x"])


@both
@pytest.mark.parametrize("rule", [Axis(counts="n"), Keep.WHOLE, Keep.AS_IS, Keep.LIST])
def test_a_shape_that_fits_by_chance_is_refused(function, rule):
    @dataclass
    class Cube:
        x: Annotated[Tensor, Pad(0), rule]

    with pytest.raises(StructureError, match=r"At batch\.x: this has a"):
        function(Cube(torch.ones(3, 3, 3)), torch.ones(3, 3))
    cube = Cube(torch.ones(3, 3, 3))
    assert function({"cube": cube, "ids": IDS}, MASK, ["ids"])["cube"] is cube


@both
def test_bad_arguments_are_refused(function):
    for mask in (MASK[0], MASK[None], MASK.tolist(), "ids", None):
        with pytest.raises(StructureError, match=r"mask must be .* \[B, S\]"):
            function({"ids": IDS}, mask, ["ids"])
    for fields in (None, []):
        with pytest.raises(StructureError, match="no field is named"):
            function({"ids": IDS}, MASK, fields)
    with pytest.raises(StructureError, match="fields= has 'idz', which names no field"):
        function({"ids": IDS}, MASK, ["idz"])
    with pytest.raises(StructureError, match="Unpack it"):
        function(tr.pack({"ids": IDS}), MASK, ["ids"])
    with pytest.raises(TypeError, match="fields= takes the names"):
        function({"ids": IDS}, MASK, [IDS])
    with pytest.raises(LeftBehindError, match=r"batch\['box'\]\.x: .*register_attributes"):
        function({"ids": IDS, "box": Box(IDS, 0)}, MASK, ["ids", "x"])


@both
def test_a_field_that_was_out_of_reach_is_cut_after_the_cure(function):
    class Holder:
        def __init__(self, x):
            self.x = x

    expected = function(IDS, MASK)
    assert same(function(tr.pack({"ids": IDS}).unpack(), MASK, ["ids"])["ids"], expected)
    with pytest.raises(LeftBehindError, match="register_attributes"):
        function([Holder(IDS)], MASK, ["x"])
    tr.register_attributes(Holder)
    assert same(function([Holder(IDS)], MASK, ["x"])[0].x, expected)


def test_pad_takes_any_nest_of_tokens():
    (flat,), sequences = unpad([IDS], MASK, 0)
    loss, padded = torch.tensor(1.0), IDS * MASK
    assert same(
        sequences.pad({"loss": loss, "layers": (flat, Graph(flat, [flat > 0], "name"))}),
        {"loss": loss, "layers": (padded, Graph(padded, [padded > 0], "name"))},
    )
    with pytest.raises(StructureError, match=r"At batch\['x'\]: this is i64\[1,4\].* 4 tokens"):
        sequences.pad({"x": flat[None]})
    assert same(sequences.pad({"x": flat[None]}, keep={"x": Axis(1)}), {"x": padded[None]})
    assert same(sequences.pad({"x": flat[None].reshape(-1)}), {"x": padded})
    with pytest.raises(LeftBehindError, match=r"At batch\[0\]\.x"):
        sequences.pad([Box(flat, 0)])


@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.bool, -100), (torch.uint8, -1), (torch.long, 0.5)]
)
def test_pad_refuses_a_value_that_does_not_fit(dtype, value):
    (flat,), sequences = unpad([IDS.to(dtype)], MASK, 0)
    for tokens in (flat, flat.numpy()):
        with pytest.raises(StructureError, match=r"At batch\['x'\]"):
            sequences.pad({"x": tokens}, value)
    assert sequences.pad(flat.float(), value)[0, 0] == value
    assert sequences.pad(flat, 1)[0, 0] == 1


@pytest.mark.parametrize("mask", [MASK, MASK * (IDS < 5)], ids=["more tokens", "as many as rows"])
def test_a_compiled_function_may_unpad(mask):
    def positions(ids):
        (flat, _), sequences = unpad([ids, ids[:, 0]], mask, 0)
        return sequences.pad(flat * sequences.position_ids)

    assert same(torch.compile(positions, backend="eager")(IDS), positions(IDS))


def test_sequences_travel_with_their_batch():
    (flat,), sequences = unpad([IDS], MASK, 0)
    assert type(sequences) is tr.Sequences
    assert sequences.offsets.is_cpu
    assert tr.transfer(sequences, "meta").offsets.is_meta
    assert same(pickle.loads(pickle.dumps(sequences)).pad(flat), IDS * MASK)


def test_sequences_from_a_pickle_of_0_3_are_whole():
    old = object.__new__(tr.Sequences)
    vars(old).update(lengths=t(2, 2), max_length=2, _places=t(1, 2, 6, 8), _width=5)
    stored = pickle.dumps(old, 2).replace(b"ctransferable\n", b"ctransferable._rows.sequences\n")
    assert b"_rows.sequences" in stored
    (flat, sequences), loaded = unpad(IDS, MASK), pickle.loads(stored)
    assert same([loaded.offsets, loaded.position_ids], [sequences.offsets, sequences.position_ids])
    assert same(loaded.pad(flat), PADDED)


@both
@pytest.mark.parametrize("array", [torch.tensor, np.array])
def test_an_annotated_field_with_other_lengths_is_not_cut(function, array):
    @dataclass
    class Translation:
        source: Annotated[Tensor, Pad(0)]
        target: Annotated[Tensor, Pad(-100)]

    batch = Translation(array([[1, 0, 0]]), array([[7, 8, 9]]))
    with pytest.raises(StructureError, match=r"At batch.target: this has more than padding"):
        function(batch, batch.source)
    assert function(batch, batch.source, ["source"]).target is batch.target


def test_a_bare_tensor_needs_no_name():
    ids = t([5, 6, 0], [7, 0, 0])
    assert (trim(ids, ids).tolist(), unpad(ids, ids)[0].tolist()) == ([[5, 6], [7, 0]], [5, 6, 7])


def test_one_value_does_not_fill_a_mask_too():
    mask = t([1, 1], [1, 0])
    flat, sequences = unpad({"labels": mask * 5, "mask": mask}, mask, ["labels", "mask"])
    with pytest.raises(StructureError, match="one may be a mask"):
        sequences.pad(flat, value=-100)
    labels = t([5, 5], [5, -100])
    assert same([sequences.pad(flat["labels"], -100), sequences.pad(flat["mask"])], [labels, mask])
    annotated = sequences.pad(Batch(flat["mask"], None, flat["labels"]), value=-100)
    assert same(annotated, Batch(mask, None, labels))


@both
def test_a_field_without_values_is_not_searched_for_tokens(function):
    cut = function(Batch(IDS.to("meta")), MASK).ids
    assert (cut.is_meta, cut.shape) == (True, function(IDS, MASK).shape)


@pytest.mark.parametrize("rows", [[[1, 1], [0, 0]], [[1, 0], [0, 1]], [[0, 1]], [[1, 1], [1, 0]]])
@pytest.mark.parametrize("array", [torch.tensor, np.array])
def test_pad_refuses_a_field_of_the_samples_however_many_tokens_there_are(rows, array):
    mask, reward = array(rows), array([7] * len(rows))
    flat, sequences = unpad({"ids": mask * 5, "reward": reward}, mask, ["ids"])
    for batch, layout in ((flat, sequences), pickle.loads(pickle.dumps((flat, sequences)))):
        with pytest.raises(StructureError, match=r"\['reward'\]: .*eave it out, or .*Keep.WHOLE"):
            layout.pad(batch)
    assert same(sequences.pad(flat["ids"]), mask * 5)
    padded = sequences.pad(flat, keep={"reward": Keep.WHOLE})
    assert same(padded, {"ids": mask * 5, "reward": reward})


@pytest.mark.parametrize("mask", [t([0, 1]), t([1, 0], [0, 1]), t([1, 1], [0, 0])])
def test_pad_takes_new_fields_when_there_are_as_many_tokens_as_rows(mask):
    flat, sequences = unpad({"ids": mask * 5, "reward": torch.ones(len(mask))}, mask, ["ids"])
    per_token = {"ids": flat["ids"], "reward": flat["reward"].repeat_interleave(sequences.lengths)}
    assert same(sequences.pad(per_token), {"ids": mask * 5, "reward": mask.float()})


@pytest.mark.parametrize(("dtype", "fill"), [(torch.uint16, 65535), (torch.float8_e4m3fn, -2)])
def test_a_dtype_that_torch_cannot_index_is_padded_again(dtype, fill):
    flat, sequences = unpad({"ids": IDS.to(dtype)}, MASK, ["ids"])
    padded = sequences.pad(flat, fill)["ids"]
    assert padded.dtype is dtype
    assert padded.tolist() == IDS.where(MASK == 1, fill).tolist()
