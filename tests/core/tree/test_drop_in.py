"""The drop-in functions, judged against the originals in `lightning_utilities`."""

from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning_utilities.core import apply_func as original

from tests.samples import Frozen, Graph, Plain, Point
from tests.support import t
from transferable import apply_to_collection, apply_to_collections, move_data_to_device


def nestings(values, *, records):
    def containers(inner):
        items = st.lists(inner, max_size=5)
        keyed = st.dictionaries(st.sampled_from("abc"), inner)
        return st.one_of(
            *(items, items.map(tuple), keyed, keyed.map(OrderedDict)),
            *[st.builds(cls, inner, inner) for cls in records],
            *([keyed.map(lambda d: defaultdict(list, d))] if records else []),
        )

    return st.recursive(values, containers, max_leaves=12)


values = st.one_of(st.integers(0, 9), st.booleans(), st.sampled_from(["s", None, 0.5]))
selections = st.sampled_from(
    [
        (int, None),
        (int, bool),
        ((int, str), None),
        (list, None),
        (object, (Sequence, Mapping, Plain)),
    ]
)


def tag(*arguments, **keywords):
    return f"{arguments}{keywords}"


@given(nestings(values, records=(Point, Plain)), selections)
def test_map_agrees_with_the_original(data, selection):
    dtype, wrong = selection
    ours, theirs = (
        f(data, dtype, tag, 1, wrong_dtype=wrong, k=2)
        for f in (apply_to_collection, original.apply_to_collection)
    )
    assert repr(ours) == repr(theirs)


@given(nestings(values, records=(Plain,)))
def test_dropping_none_agrees_with_the_original(data):
    ours, theirs = (
        f(data, int, lambda n: None if n % 2 else -n, include_none=False)
        for f in (apply_to_collection, original.apply_to_collection)
    )
    assert repr(ours) == repr(theirs)


@given(nestings(values, records=()), st.randoms(use_true_random=False))
def test_zip_agrees_with_the_original(data, random):
    def with_gaps(value):
        if random.random() < 0.15:
            return None
        if isinstance(value, dict):
            return {key: with_gaps(item) for key, item in value.items()}
        return type(value)(map(with_gaps, value)) if isinstance(value, list | tuple) else value

    first, second = with_gaps(data), with_gaps(data)
    expected = original.apply_to_collections(first, second, int, tag, 1, k=2)
    assert apply_to_collections(first, second, int, tag, 1, k=2) == expected


def test_records_keep_the_old_value_for_none():
    for cls in (Point, Frozen):
        assert apply_to_collection(cls(1, 2), int, {2: 5}.get, include_none=False) == cls(1, 5)


def test_frozen_dataclasses_are_mapped():
    assert apply_to_collection(Frozen(1, 2), int, str, allow_frozen=True) == Frozen("1", "2")


@dataclass
class Counted:
    n: int
    total: int = field(init=False, default=0)
    weight: torch.Tensor = field(init=False, default_factory=lambda: t(1.0))


def test_init_false_fields_map_only_tensors():
    both = (int, torch.Tensor)
    for result in (
        apply_to_collection(Counted(1), both, lambda x: x + 1),
        apply_to_collections(Counted(1), Counted(1), both, lambda x, _: x + 1),
    ):
        assert (result.n, result.total, result.weight.item()) == (2, 0, 2)


def test_zip_keeps_order_and_goes_on_past_none():
    assert list(apply_to_collections({"b": 1, "a": 2}, {"a": 1, "b": 2}, int, max)) == ["b", "a"]
    assert apply_to_collections(Plain(None, 1), Plain(None, 2), int, max) == Plain(None, 2)
    assert apply_to_collections(Graph(None, 1), Graph(3, 2), int, tag).x == "(3,){}"
    assert apply_to_collections([1, 2], range(2), int, min) == [0, 1]


def test_move_data_to_device():
    assert move_data_to_device(Frozen(t(), 1), "meta").x.is_meta
