"""A result shares no bookkeeping with its input, and cost grows in step with the input."""

import gc
import itertools
import sys
import weakref
from collections.abc import Mapping
from dataclasses import make_dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sortedcontainers import SortedDict
from torch.utils.data import default_collate

import transferable as tr
from tests.samples import Box, Plain, Wrapped
from tests.support import same, t
from transferable._rules.arguments import rules_for
from transferable._walk.keys import check_keys


def calls_in(function):
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


def test_an_open_file_stays_open(tmp_path):
    np.savez(tmp_path / "x.npz", a=np.ones(2))
    with np.load(tmp_path / "x.npz") as source:
        batch = {"source": source, "x": t()}
        tr.transfer(batch, "cpu"), tr.apply(torch.add, batch, batch), tr.pack(batch).unpack()
        gc.collect()
        assert source["a"].tolist() == [1, 1]
        assert tr.collate([source, source])["a"].shape == (2, 2)


def test_an_object_with_a_finalizer_is_copied_only_if_it_changes():
    cls = type("Closing", (Wrapped,), {"__del__": lambda self: None})
    batch = cls("tag", {"n": [1]})
    assert tr.transfer(batch, "meta") is batch
    assert type(tr.apply(float, batch, on=int)["n"][0]) is float
    assert tr.transfer(cls("tag", {"x": t()}), "meta")["x"].is_meta


def test_a_sorted_dict_keeps_its_own_order():
    batch = SortedDict(b=t(), a=t())
    moved = tr.transfer(batch, "meta")
    moved["c"] = t()
    assert (list(batch), list(moved), moved.index("c")) == (["a", "b"], ["a", "b", "c"], 2)


class TableRow(Mapping):
    def __init__(self, table, index):
        self.table, self.index = table, index

    def __getitem__(self, key):
        return self.table[key][self.index]

    def __iter__(self):
        return iter(self.table)

    def __len__(self):
        return len(self.table)


def test_a_mapping_that_computes_its_items_is_collated_by_them():
    table = {"x": torch.rand(5, 2), "y": torch.arange(5)}
    samples = [TableRow(table, index) for index in (3, 1)]
    assert same(tr.collate(samples), dict(default_collate(samples)))


def test_non_blocking_is_any_truth_value():
    for non_blocking in (0, False, 1, True):
        assert tr.transfer([t()], "meta", torch.bfloat16, non_blocking=non_blocking)[0].is_meta


def test_many_classes_meet_no_cliff():
    batch = [make_dataclass("Many", ["x"])(t()) for _ in range(600)]
    for _ in range(3):
        tr.apply(abs, batch)
    assert calls_in(lambda: tr.apply(abs, batch)) < 20 * len(batch)


def test_a_cycle_is_found_within_a_few_laps_and_leaves_no_cycle():
    x, calls = t(), []
    batch, watched = {"x": x}, weakref.ref(x)
    batch["self"] = batch
    gc.disable()
    try:
        try:
            tr.apply(lambda leaf: calls.append(1), batch)
        except tr.DepthError as error:
            message = str(error)
        del batch["self"], batch, x
        assert watched() is None
    finally:
        gc.enable()
    assert "cycle" in message
    assert len(calls) < 10


@pytest.mark.parametrize("walk", [tr.detach, tr.leaves, tr.batch_size, lambda b: tr.collate([b])])
def test_exponential_sharing_is_refused(walk):
    batch = t()
    for _ in range(40):
        batch = (batch, batch)
    with pytest.raises(tr.DepthError, match="100,000 times"):
        walk(batch)


def test_strict_searches_what_is_shared_once():
    vocabulary = {str(index): Box(index, 0) for index in range(2000)}

    def cost(count):
        batch = [Box(vocabulary, t()) for _ in range(count)]
        return calls_in(lambda: tr.transfer(batch, "cpu", strict=True))

    cost(1)
    assert cost(32) < 2 * cost(1)
    with pytest.raises(tr.LeftBehindError, match="2 tensors"):
        tr.transfer([Box(shared := {"x": t()}, 0), Box(shared, 0)], "meta", strict=True)


def test_strict_passes_over_plain_lists():
    batch = {"x": t(), "ids": list(range(10_000))}
    tr.transfer(batch, "cpu", strict=True)
    assert calls_in(lambda: tr.transfer(batch, "cpu", strict=True)) < 100


@pytest.mark.parametrize("use", [lambda b: tr.transfer(b, "meta"), tr.detach, tr.to_numpy])
def test_plain_data_in_an_unknown_object_is_searched_without_a_call_for_each_item(use):
    def cost(size):
        batch = [t(), Box([[index] for index in range(size)], dict.fromkeys(range(size)))]
        use(batch)
        return calls_in(lambda: use(batch))

    assert cost(100_000) <= cost(2000) + 10


def holding(shared):
    record = Plain(torch.ones(1, 2), 0)
    record._shared = shared
    return record


@pytest.mark.parametrize("hold", [lambda shared: Box(shared, 0), holding])
@pytest.mark.parametrize(
    "use",
    [
        lambda b: tr.transfer(b, "meta"),
        lambda b: tr.trim({"ids": torch.ones(1, 2), "rest": b}, t(1, 0)[None], ["ids"]),
        tr.detach,
        tr.to_numpy,
        tr.pack,
    ],
)
def test_an_object_that_samples_share_is_searched_once(use, hold):
    shared = Box([], 0)
    shared.x += [Box(shared, index) for index in range(2000)]

    def cost(samples):
        batch = [t(), *[hold(shared) for _ in range(samples)]]
        use(batch)
        return calls_in(lambda: use(batch))

    assert cost(32) < 2 * cost(1) + 32 * 100


def test_keys_that_matched_before_are_not_searched_for():
    def cost(size):
        batch = {"many": [{"x": t()} for _ in range(size)], "last": [{"deep": {"time": t()}}]}
        rules = rules_for({"time": tr.Keep.DTYPE})
        check_keys(batch, rules)
        return calls_in(lambda: check_keys(batch, rules))

    assert cost(100) == cost(1)


def named(count, value):
    """A dict with names that no earlier call has seen."""
    return {f"{prefix}_{n}": value for prefix in [next(PREFIXES)] for n in range(count)}


def each_key(batch, rule, form="{}"):
    return {form.format(name): rule for name in batch}


PREFIXES, ROW = itertools.count(), torch.ones(1, 2)
KEYED_CALLS = {
    "keep": (ROW, lambda b: tr.transfer(b, "cpu", keep=each_key(b, tr.Keep.DEVICE), strict=True)),
    "optional": (ROW, lambda b: tr.transfer(b, "cpu", keep=each_key(b, tr.Keep.DEVICE, "{}?"))),
    "dotted": ({"x": ROW}, lambda b: tr.pack(b, keep=each_key(b, tr.Keep.DEVICE, "{}.x"))),
    "one head": (ROW, lambda b: tr.take({"a": b}, [0], keep=each_key(b, tr.Axis(1), "a.{}"))),
    "lists": (["a"], lambda b: tr.batch_size(b, keep=each_key(b, tr.Keep.LIST))),
    "record": (ROW, lambda b: tr.pack(SimpleNamespace(**b), keep=each_key(b, tr.Keep.DTYPE))),
    "positions": (
        ROW,
        lambda b: tr.pack([*b.values()], keep=dict.fromkeys(range(len(b)), tr.Keep.DTYPE)),
    ),
    "pad": ({"x": ROW}, lambda b: tr.collate([b, b], pad={key: n for n, key in enumerate(b)})),
    "fields": (ROW, lambda b: tr.trim(b, ROW, list(b))),
}


@pytest.mark.parametrize(("value", "use"), KEYED_CALLS.values(), ids=KEYED_CALLS)
def test_cost_grows_in_step_with_the_keys(value, use):
    def costs(count):
        batch = named(count, value)
        return [calls_in(lambda: use(batch)) for _ in range(2)]

    # 1,200 keys are more than any cache has room for.
    for few, many in zip(costs(120), costs(1200), strict=True):
        assert many < 11 * few
