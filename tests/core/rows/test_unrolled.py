"""A structure that repeats is read by generated source, which must agree with the reader."""

import enum
import gc
import itertools
import random
import weakref
from collections import OrderedDict
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Annotated
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import Tensor

import transferable as tr
from tests.samples import MAKERS, Box
from tests.support import same
from transferable import Axis, Fields, Keep, Rows, StructureError
from transferable._dispatch.cache import _forget_plans
from transferable._rows import reader
from transferable._rows.operations import table_of
from transferable._rows.unrolled import cache


@dataclass(frozen=True)
class Step:
    observation: dict
    state: Annotated[tuple[Tensor, Tensor], Axis(1)]


class Name(enum.StrEnum):
    X = "x"


@pytest.fixture(autouse=True)
def _nothing_unrolled():
    _forget_plans()
    yield
    _forget_plans()


@pytest.fixture
def no_wait(monkeypatch):
    monkeypatch.setattr(cache, "SHORTEST_WAIT", 0)


@pytest.fixture
def usual_wait(monkeypatch):
    """The wait that users have, even under `--unrolled`."""
    monkeypatch.setattr(cache, "SHORTEST_WAIT", 100)


def is_unrolled(batch, keep=None):
    return table_of(batch, keep).unrolled_build is not None


def never_remembering(self, plan):
    return partial(reader._table_by, self.step(plan.cls))


@contextmanager
def reader_alone():
    with patch.object(reader.Reader, "_remembering", never_remembering):
        yield


def step_of(rows):
    state = torch.rand(2, rows, 5), torch.rand(2, rows, 5)
    return Step({"x": torch.rand(rows, 3), "name": [f"{n}" for n in range(rows)]}, state)


def test_a_loop_gets_the_same_rows_before_and_after_its_structure_is_unrolled(usual_wait):
    assert not is_unrolled(step_of(4))
    for rows in range(2, 120):
        step = step_of(rows)
        observation = {"x": step.observation["x"][[1, 0]], "name": ["1", "0"]}
        expected = Step(observation, tuple(each[:, [1, 0]] for each in step.state))
        assert same(tr.take(step, [1, 0]), expected)
    assert is_unrolled(step_of(4))


def test_the_generated_build_needs_no_help_from_the_loops(no_wait):
    table = table_of(step := step_of(3), None)
    values = [column.value for column in table.columns]
    assert same(table.unrolled_build(table.branches, False, *values), step)


def test_structures_that_take_turns_are_each_unrolled(usual_wait):
    batches = [{name: torch.ones(2)} for name in "abc"]
    for batch in batches * 300:
        tr.batch_size(batch)
    assert all(map(is_unrolled, batches))


def test_structures_that_never_repeat_are_unrolled_ever_more_rarely(usual_wait):
    with patch.object(cache, "unrolled_read", wraps=cache.unrolled_read) as unroll:
        for n in range(7200):
            assert tr.batch_size({f"x{n}": torch.ones(2)}) == 2
    assert unroll.call_count == 8  # After 100, 200, 400, 800, 1,600 and 3,200, then each 2,000.


def test_only_a_few_structures_are_kept(monkeypatch):
    monkeypatch.setattr(cache, "SHORTEST_WAIT", 1)
    made = weakref.WeakSet()

    def unroll(table, unrolled_read=cache.unrolled_read):
        made.add(read := unrolled_read(table))
        return read

    monkeypatch.setattr(cache, "unrolled_read", unroll)
    kept = []
    for count in range(1, 20):
        for n in [*range(count)] * 3:
            tr.batch_size({f"x{n}": torch.ones(2)})
            kept.append(len(made))
    assert 1 < max(kept) <= cache.MOST_STRUCTURES


@pytest.mark.parametrize("count", [300, 3000])
def test_a_large_structure_is_left_to_the_reader(no_wait, count):
    assert not is_unrolled({f"x{n}": torch.ones(2) for n in range(count)})


def test_no_value_of_the_batch_is_kept(no_wait):
    batch = {"step": step_of(3), "array": np.ones(3), "whole": Box(1, 2), "loss": torch.ones(())}
    assert is_unrolled(batch)
    values = [*tr.leaves(batch), *batch.values()]
    references = list(map(weakref.ref, values))
    gc.disable()
    try:
        del batch, values
        assert [each() for each in references if each() is not None] == []
    finally:
        gc.enable()


def test_a_tensor_that_is_a_key_is_not_kept(no_wait):
    key = torch.ones(1)
    assert tr.batch_size({key: torch.ones(2)}) == 2
    reference = weakref.ref(key)
    del key
    assert reference() is None


def test_a_registration_is_followed(no_wait, temporary):
    @dataclass
    class Options:
        scale: Tensor

    batch = {"x": torch.arange(2), "options": Options(torch.arange(2))}
    assert is_unrolled(batch)
    assert tr.take(batch, [1])["options"].scale.tolist() == [1]
    tr.register_leaf(temporary(Options))
    assert tr.take(batch, [1])["options"] is batch["options"]


@pytest.mark.parametrize("key", ["", "a b", "'\"\n\\", "{0}", "value0", "1/0", "class", -1, 10**30])
def test_a_key_stays_data(no_wait, key):
    batch = {key: {key: torch.arange(3)}, "names": ["a", "b", "c"]}
    assert is_unrolled(batch)
    assert same(tr.take(batch, [2]), {key: {key: torch.tensor([2])}, "names": ["c"]})


@pytest.mark.parametrize(("known", "equal"), [("x", Name.X), (1, True), (1, 1.0)])
def test_a_key_that_is_only_equal_to_a_known_one_comes_back_as_it_is(no_wait, known, equal):
    assert is_unrolled({known: torch.ones(2)})
    assert next(iter(tr.take({equal: torch.ones(2)}, [0]))) is equal


def test_a_subclass_in_place_of_a_known_tensor_keeps_its_attributes(no_wait):
    class Length(Tensor):
        pass

    assert is_unrolled({"x": torch.ones(2)})
    batch = {"x": with_attribute(torch.ones(2).as_subclass(Length), "metres")}
    assert tr.take(batch, [0])["x"].extra == "metres"


def test_an_ordered_dict_that_is_opened_in_another_way_keeps_its_attributes(no_wait):
    known, batch = OrderedDict(x=torch.ones(2)), OrderedDict(x=torch.ones(2))
    known.x = known["x"]
    assert is_unrolled(known)
    vars(batch).update(unit="metres", scale=2)
    assert vars(tr.take(batch, [0])) == {"unit": "metres", "scale": 2}


def test_an_error_of_a_users_constructor_has_its_path(no_wait, temporary):
    class Pair:
        def __init__(self, x):
            if len(x) != 2:
                raise ValueError("not a pair")
            self.x = x

        def __transfer__(self, visit):
            return Pair(visit("x", self.x))

    batch = {"pair": Pair(torch.ones(2))}
    assert is_unrolled(batch)
    for call in (partial(tr.take, batch, [0]), partial(tr.split, batch, 1)):
        with pytest.raises(ValueError, match="not a pair") as caught:
            call()
        assert "batch['pair']" in caught.value.__notes__[0]


@pytest.mark.parametrize("failing", [1, 2], ids=["reading", "building"])
def test_an_exception_that_happens_once_is_not_lost(no_wait, failing):
    """A signal's handler raises such an exception, as for a timeout."""

    class Flaky(Box):
        def __transfer__(self, visit):
            if next(calls) == failing:
                raise TimeoutError
            return Flaky(visit("x", self.x), 0)

    batch, calls = {"box": Flaky(torch.ones(2), 0)}, itertools.repeat(0)
    assert is_unrolled(batch)
    calls = itertools.count(1)
    with pytest.raises(TimeoutError) as caught:
        tr.take(batch, [0])
    assert "batch['box']" in caught.value.__notes__[0]


LEAVES = [
    *[lambda rows: torch.arange(rows * 2.0).view(rows, 2)] * 6,
    lambda rows: torch.arange(rows),
    lambda rows: torch.arange(rows + 1),
    lambda rows: torch.ones(rows, rows, 2),
    lambda rows: torch.ones(rows, 2, 3),
    lambda rows: torch.tensor(0.5),
    lambda rows: torch.nn.Parameter(torch.ones(rows), requires_grad=False),
    lambda rows: torch.ones(rows, 2).to_sparse(),
    lambda rows: torch.nested.nested_tensor([torch.ones(1)] * rows, layout=torch.jagged),
    lambda rows: torch.nested.nested_tensor([torch.ones(1)] * rows),
    lambda rows: np.arange(rows),
    lambda rows: [f"text {n}" for n in range(rows)],
    lambda rows: tuple(f"text {n}" for n in range(rows)),
    lambda rows: [torch.ones(2)] * rows,
    lambda rows: [torch.ones(rows), torch.arange(rows)],
    lambda rows: Rows([torch.ones(n) for n in range(rows)]),
    *(lambda rows: [], lambda rows: (), lambda rows: {}, lambda rows: None, lambda rows: 7),
]


def with_attribute(container, value):
    object.__setattr__(container, "extra", value)
    return container


CONTAINERS = [
    *[lambda x, y: {"x": x, "y": y}] * 10,
    *[lambda x, y: (x, y)] * 5,
    lambda x, y: {"y": y, "x": x},
    lambda x, y: {"x": x, "z": y},
    lambda x, y: {Name.X: x, "y": y},
    lambda x, y: {"x": x},
    lambda x, y: {"x": x, "y": y, "z": x},
    lambda x, y: {0: x, 1: y},
    lambda x, y: (x, y, y),
    lambda x, y: Fields([x, y]),
    lambda x, y: Rows([x, y]),
    lambda x, y: with_attribute(OrderedDict(x=x), y),
    *[Step] * 3,
    lambda x, y: with_attribute(Step(x, y), 3),
    lambda x, y: with_attribute(Step(x, y), x),
    *MAKERS.values(),
]
RULES = [None] * 4 + [Axis(1), {"x?": Keep.LIST}, {"y?": Keep.WHOLE}, {"x?": Keep.FIELDS}]
CALLS = [
    lambda batch, keep: tr.take(batch, [1, 0], keep=keep),
    lambda batch, keep: tr.take(batch, 0, keep=keep),
    lambda batch, keep: tr.take(batch, ([0], [1]), keep=keep),
    lambda batch, keep: tr.split(batch, 1, keep=keep),
    lambda batch, keep: tr.uncollate(batch, keep=keep),
    lambda batch, keep: tr.concat([batch, batch], keep=keep),
    lambda batch, keep: tr.stack([batch, batch], keep=keep),
    lambda batch, keep: tr.where([True, False], batch, batch, keep=keep),
    lambda batch, keep: tr.put(batch, 0, tr.take(batch, 1, keep=keep), keep=keep) or batch,
]


def batch_from(makers, rows):
    """Two containers in a third, around four leaves."""
    outer, left, right, *leaves = makers
    a, b, c, d = (leaf(rows) for leaf in leaves)
    return outer(left(a, b), right(c, d))


def outcome(call, makers, rows, keep):
    try:
        result = call(batch_from(makers, rows), keep)
    except (StructureError, IndexError, TypeError) as error:
        return [type(error).__name__, str(error)]
    # Each jagged tensor has a symbol of its own for its ragged size.
    return tr.apply(lambda x: [*x.unbind()] if x.is_nested else x, result)


@pytest.mark.parametrize("seed", range(12))
def test_batches_that_change_between_calls_give_what_the_reader_gives(no_wait, monkeypatch, seed):
    chance, tables = random.Random(seed), []
    choices = [CONTAINERS] * 3 + [LEAVES] * 4
    read = cache.Structures.read

    def spy(self, batch, top):
        tables.append(read(self, batch, top))
        return tables[-1]

    monkeypatch.setattr(cache.Structures, "read", spy)
    for _ in range(8):
        usual = [chance.choice(each[:15]) for each in choices]
        keep = chance.choice(RULES)
        for turn in range(12):
            makers, rows, call = usual.copy(), chance.choice([2, 2, 3]), chance.choice(CALLS)
            if turn % 3:  # The usual structure comes back, and so stays unrolled.
                at = chance.randrange(len(makers))
                makers[at] = chance.choice(choices[at])
            with reader_alone():
                expected = outcome(call, makers, rows, keep)
            assert same(outcome(call, makers, rows, keep), expected)
    assert sum(table.unrolled_build is not None for table in tables) > len(tables) / 2
