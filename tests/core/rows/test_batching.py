import functools
from collections import OrderedDict, deque
from dataclasses import dataclass
from decimal import Decimal
from pathlib import PurePath
from typing import Annotated

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence, unpack_sequence
from torch.utils.data import DataLoader, default_collate

from tests.samples import MAKERS, Box, Frozen, Graph, Plain, Point, TaggedList
from tests.support import same, t, unmarked
from transferable import (
    Fields,
    Keep,
    Rows,
    StructureError,
    apply,
    batch_size,
    collate,
    concat,
    leaves,
    ops,
    pack,
    split,
    uncollate,
)

FIELDS = {
    "vector": lambda n: torch.full((3,), float(n)),
    "scalar": lambda n: torch.tensor(n),
    "text": lambda n: f"sample {n}",
    "none": lambda n: None,
    "int": lambda n: n,
    "float": lambda n: n / 3,
    "bool": lambda n: n % 2 == 0,
    "array": lambda n: np.full(2, n, np.float32),
    "numpy scalar": lambda n: np.int16(n),
    "shape": lambda n: torch.Size([n, 2]),
}


def recipes(fields, containers):
    return st.recursive(
        st.sampled_from(fields),
        lambda inner: st.tuples(st.sampled_from(containers), inner, inner),
        max_leaves=8,
    )


def sample(recipe, n):
    if isinstance(recipe, tuple):
        return MAKERS[recipe[0]](sample(recipe[1], n), sample(recipe[2], n + 10))
    return FIELDS[recipe](n)


ROUND_TRIPS = recipes(
    ["vector", "scalar", "text"],
    ["list", "tuple", "dict", "namedtuple", "Frozen", "Slotted", "Graph", "ByHandler", "UserDict"],
)


@given(ROUND_TRIPS, st.integers(1, 5))
def test_uncollate_undoes_collate(recipe, count):
    samples = [sample(recipe, n) for n in range(count)]
    assert same(unmarked(uncollate(collate(samples))), samples)


@given(ROUND_TRIPS, st.integers(1, 5), st.integers(1, 6))
def test_split_gives_the_collated_parts_and_concat_undoes_it(recipe, count, step):
    samples = [{"x": t(), "none": None, "rest": sample(recipe, n)} for n in range(count)]
    parts = split(collate(samples), step)
    assert same(parts, [collate(samples[i : i + step]) for i in range(0, count, step)])
    assert same(concat(parts), collate(samples))


@given(
    recipes(sorted(set(FIELDS) - {"none", "shape"}), ["tuple", "dict", "namedtuple"]),
    st.integers(1, 4),
)
def test_collate_agrees_with_default_collate(recipe, count):
    samples = [sample(recipe, n) for n in range(count)]
    ours, theirs = (leaves(f(samples), on=(torch.Tensor, str)) for f in (collate, default_collate))
    assert same(ours, theirs)


def test_collate_gathers_other_plain_values():
    values = [PurePath("a"), Decimal(1), np.array(["a"]), b"raw"]
    assert all(
        a is b for column, b in zip(collate([values] * 2), values, strict=True) for a in column
    )


def test_padding():
    samples = [
        {"ids": t(1, 2), "image": torch.ones(1, 2)},
        {"ids": t(3), "image": torch.ones(2, 1)},
    ]
    batch = collate(samples, pad={"ids": -100, "image": 0})
    assert batch["ids"].tolist() == [[1, 2], [3, -100]]
    assert batch["image"].tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]
    assert collate([(np.ones(1),), (np.ones(2),)], pad={0: 7})[0].tolist() == [[1, 7], [1, 1]]
    assert concat([torch.ones(1, 1), torch.ones(2, 2)], pad=0).tolist() == [[1, 0], [1, 1], [1, 1]]
    with pytest.raises(StructureError, match=r"\['image'\].*Add this field to pad="):
        collate(samples, pad={"ids": 0})
    with pytest.raises(TypeError, match="pad= maps"):
        collate(samples, pad="zero")


@pytest.mark.parametrize(
    ("first", "second", "remedy"),
    [
        (t(1.0), t(), r"f32\[1\] against f32\[2\]. Pass pad="),
        (t(), torch.ones(2, 2), "number of dimensions"),
        *[(value, None, "Fill the field") for value in (t(), 1, [t()], [1], np.ones(1))],
        *[(None, value, "Fill the field") for value in (t(), 1, {"a": 1})],
        (1, "a", "cannot be paired"),
        ([t()], [t(), t()], "Keep.LIST"),
        ({"a": 1}, {"b": 1}, "keys differ"),
        (Box(t(), 0), Box(t(), 0), "register_attributes"),
    ],
)
def test_collate_errors_name_the_path_and_the_remedy(first, second, remedy):
    with pytest.raises(StructureError, match=rf"At batch.y: .*{remedy}"):
        collate([Frozen(t(), first), Frozen(t(), second)])


@pytest.mark.parametrize("join", [collate, concat])
def test_nothing_to_join(join):
    with pytest.raises(StructureError, match="empty list"):
        join([])
    with pytest.raises(TypeError, match="takes a list"):
        join({"x": t()})


@dataclass(frozen=True)
class Detection:
    label: torch.Tensor
    boxes: Annotated[object, Keep.LIST]
    anchors: Annotated[torch.Tensor, Keep.WHOLE]


def test_list_and_whole():
    anchors = torch.rand(7)
    samples = [Detection(torch.tensor(n), {"xy": torch.rand(n, 4)}, anchors) for n in range(3)]
    batch = collate(samples)
    assert same(batch.anchors, anchors)
    assert [each["xy"].shape[0] for each in batch.boxes] == [0, 1, 2]
    assert batch_size(batch) == 3
    assert same(uncollate(batch), samples)
    assert same(concat(split(batch, [1, 2])), batch)
    with pytest.raises(StructureError, match=r"\.boxes: this Tensor is under Keep.LIST"):
        batch_size(Detection(t(), t(), t()))


def test_list_covers_the_lists_beneath_it():
    batch, keep = {"group": {"a": [t(1.0), t()], "b": None}}, {"group": Keep.LIST}
    assert same(unmarked(concat(split(batch, 1, keep=keep), keep=keep)), batch)


def test_batch_size():
    assert (
        batch_size({"x": torch.ones(3, 2), "loss": torch.tensor(1.0), "size": torch.Size([4])}) == 3
    )
    with pytest.raises(
        StructureError, match=r"batch.x has 3 rows and batch.y\[0\] has 2.*Keep.WHOLE"
    ):
        batch_size(Plain(torch.ones(3), (t(),)))
    with pytest.raises(StructureError, match="unknown"):
        batch_size({"loss": torch.tensor(1.0)})


def test_plain_values_in_a_split():
    batch = {
        "x": torch.arange(3),
        "ids": TaggedList("tag", "abc"),
        "names": ("a", "b", "c"),
        "tokens": [["a"], ["b", "c"], []],
        "meta": deque({"n": n} for n in range(3)),
        "array": np.arange(3),
        "size": (3, 224, 224),
        "classes": ["cat", "dog"],
        "mean": [1, 2, 3],
        "scale": 2.0,
    }
    keep = dict.fromkeys(["mean", "size", "classes"], Keep.WHOLE)
    parts = split(batch, 2, keep=keep)
    sliced = {"x": t(2), "ids": TaggedList("tag", "c"), "names": ("c",), "tokens": [[]]}
    assert same(parts[1], {**batch, **sliced, "meta": deque([{"n": 2}]), "array": np.array([2])})
    assert same(concat(parts, keep=keep), batch)


def test_zero_dim_tensors_are_repeated_and_stacked():
    parts = split({"x": t(), "loss": torch.tensor(3.0)}, 1)
    assert concat(parts)["loss"].tolist() == [3, 3]


def test_concat_needs_other_plain_values_to_be_equal():
    with pytest.raises(StructureError, match=r"\.y: the values differ: 'a' against 'b'"):
        concat([Point(t(), "a"), Point(t(), "b")])


@pytest.mark.parametrize("sizes", [0, [1], [3, -1]])
def test_bad_sizes(sizes):
    with pytest.raises(StructureError, match="must"):
        split(t(), sizes)


def test_an_empty_batch_splits_as_in_torch():
    assert [part.shape for part in split(torch.ones(0, 2), 4)] == [(0, 2)]


@pytest.mark.parametrize(
    "value", [Box(t(), 0), torch.nn.Linear(2, 2), torch.distributions.ExpTransform(), pack(t())]
)
def test_a_type_that_cannot_be_split_says_so(value):
    with pytest.raises(StructureError, match=r"At batch\[1\]: a \w+ (holds|cannot|has no|alone)"):
        split((t(), value), 1)


def test_a_type_can_override_each_operation():
    class TimeMajor(Graph):
        pass

    batch = {"seq": TimeMajor(torch.rand(5, 2), None), "y": t()}
    ops.batch_size.register(TimeMajor)(lambda obj: obj.x.shape[1])
    assert batch_size(batch) == 2
    with pytest.raises(StructureError, match=r"\['seq'\].x: .*Register a `take`"):
        split(batch, 1)
    ops.split.register(TimeMajor)(lambda obj, _: [obj])
    with pytest.raises(StructureError, match="one part for each"):
        split(batch, 1)
    ops.split.register(TimeMajor)(
        lambda o, sizes: [TimeMajor(x, None) for x in o.x.split(sizes, 1)]
    )
    for name, join in (("concat", torch.cat), ("collate", torch.stack)):
        getattr(ops, name).register(TimeMajor)(
            lambda o, rest, join=join: TimeMajor(join([each.x for each in (o, *rest)], 1), None)
        )
    assert same(concat(split(batch, 1)), batch)
    assert collate([batch] * 3)["seq"].x.shape == (5, 3, 2)


@pytest.mark.parametrize("lengths", [(3, 2, 1), (1, 3, 2)])
def test_packed_sequences_split_into_whole_sequences(lengths):
    sequences = [torch.rand(n, 2) for n in lengths]
    packed = pack_sequence(sequences, enforce_sorted=lengths[0] == 3)
    parts = split(packed, 2)
    assert batch_size(packed) == 3
    assert same([unpack_sequence(part) for part in parts], [sequences[:2], sequences[2:]])
    assert same(concat(parts), packed)
    assert same(collate(uncollate(packed)), packed)


def test_gradients_over_micro_batches_equal_those_of_the_whole():
    model, batch = torch.nn.Linear(3, 1), Frozen(torch.rand(7, 3), {"y": torch.rand(7, 1)})

    def gradients(parts):
        model.zero_grad()
        for part in parts:
            ((model(part.x) - part.y["y"]).square().sum() / batch_size(batch)).backward()
        return [parameter.grad for parameter in model.parameters()]

    torch.testing.assert_close(gradients(split(batch, 3)), gradients([batch]))


def collate_and_report(samples, **options):
    batch = collate(samples, **options)
    return batch, apply(torch.Tensor.is_shared, batch)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_in_a_worker_it_stacks_into_shared_memory(start):
    samples = [Frozen(torch.rand(2), torch.ones(n)) for n in range(1, 5)]
    collate_fn = functools.partial(collate_and_report, pad=0)
    loader = DataLoader(
        samples, 4, collate_fn=collate_fn, num_workers=1, multiprocessing_context=start, timeout=120
    )
    ((batch, shared),) = loader
    assert same(batch, collate(samples, pad=0))
    assert shared == Frozen(True, True)


@pytest.mark.parametrize(
    "rows", [[["a"], ["b"]], [["a1", "a2"], ["b1", "b2"]], [{"tags": ["a"]}, {"tags": ["b"]}]]
)
def test_a_list_of_lists_of_strings_has_one_item_for_each_sample(rows):
    batch = {"x": t(), "text": rows}
    assert [part["text"] for part in split(batch, 1)] == [rows[:1], rows[1:]]
    assert same(concat(split(batch, 1)), batch)
    samples = [{"x": t(), "text": row} for row in rows]
    assert same(unmarked(uncollate(collate(samples))), samples)


def test_what_default_collate_makes_of_a_list_of_strings_must_be_marked():
    samples = [{"x": t(), "text": row} for row in (["a", "b"], ["c", "d"])]
    batch = default_collate(samples)
    with pytest.raises(StructureError, match=r"(?s)\['text'\].*Keep.LIST.*Keep.FIELDS"):
        uncollate(batch)
    assert same(unmarked(uncollate({**batch, "text": Fields(batch["text"])})), samples)
    assert uncollate({**batch, "text": Rows(batch["text"])})[0]["text"] == ("a", "c")


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8])
def test_a_padding_value_must_fit(dtype):
    with pytest.raises(StructureError, match="cannot be padded with -100"):
        collate([torch.ones(n, dtype=dtype) for n in (1, 2)], pad=-100)


@pytest.mark.parametrize("size", range(8))
@pytest.mark.parametrize("parts", [1, 3, 4])
def test_parts_gives_exactly_that_many(size, parts):
    ids = torch.arange(size)
    found = split({"ids": ids, "names": Rows(map(str, range(size)))}, parts=parts)
    expected = [each.tolist() for each in ids.tensor_split(parts)]
    assert [part["ids"].tolist() for part in found] == expected
    assert [list(map(int, part["names"])) for part in found] == expected


def test_bad_parts():
    for parts in (0, 10**12):
        with pytest.raises(StructureError, match="cannot be split"):
            split(t(), parts=parts)
    for options in ({}, {"sizes": 1, "parts": 1}):
        with pytest.raises(TypeError, match="either sizes or parts"):
            split(t(), **options)


def test_an_ordered_dict_keeps_its_attributes_in_each_part():
    batch = OrderedDict(x=torch.arange(4), y=torch.ones(4))
    batch.unit = "metres"
    parts = [*split(batch, 2), *uncollate(batch)]
    assert [part["x"].tolist() for part in parts] == [[0, 1], [2, 3], 0, 1, 2, 3]
    assert {(type(part), part.unit) for part in parts} == {(OrderedDict, "metres")}
