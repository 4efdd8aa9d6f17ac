"""The names of a TensorDict's batch dimensions stay where its own operations leave them."""

import pytest
import torch
from tensordict import NonTensorData, TensorClass, TensorDict, lazy_stack

import transferable as tr

T, ALL = torch.tensor, slice(None)
NAMES = ["time", "env", "agent"]


class Step(TensorClass):
    x: torch.Tensor
    inner: TensorDict


def plain():
    x = torch.arange(48).view(3, 2, 4, 2)
    inner = TensorDict(y=x.clone(), batch_size=x.shape, names=[*NAMES, "side"])
    return TensorDict(x=x, inner=inner, batch_size=x.shape[:3], names=NAMES)


def with_strings():
    notes = [NonTensorData(note, batch_size=[2, 4]) for note in "abc"]
    steps = [step.set("note", note) for step, note in zip(plain(), notes, strict=True)]
    return torch.stack(steps).refine_names(*NAMES)


MAKERS = {
    "plain": plain,
    "locked": lambda: plain().lock_(),
    "strings": with_strings,
    "tensorclass": lambda: Step.from_tensordict(plain()),
    "lazy": lambda: lazy_stack(plain().unbind(0)).refine_names(*NAMES),
}
every_type = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
INDICES = [
    (ALL, 0),
    (0, ALL),
    (ALL, ALL, 0),
    (1, 1, 1),
    (T([2, 0]), 0),
    (ALL, T([[0, 1]])),
    (ALL, T([True, False])),
    (T([0, 1]), T([0, 1])),
    (T([0, 1]), ALL, T([0, 1])),
    (0, ALL, T([0, 1])),
    T([[0, 1]]),
    T([[True, False]] * 3),
]


def check(found, expected):
    assert (found.names, found.get("inner").names) == (expected.names, expected.get("inner").names)
    assert found.get("x").equal(expected.get("x"))


@every_type
@pytest.mark.parametrize("index", INDICES, ids=str)
def test_take_and_put(make, index):
    batch, expected = make(), plain()
    taken = tr.take(batch, index)
    check(taken, expected[index])
    check(batch, expected)
    tr.put(batch, index, tr.apply(torch.neg, taken))
    expected["x"][index] *= -1
    check(batch, expected)


def test_an_index_that_picks_nothing():
    check(tr.take(plain(), (ALL, slice(0))), plain()[:, :0])


@every_type
def test_stack_where_and_reshape(make):
    batch, own = make(), plain()
    for dim in range(4):
        check(tr.stack([batch, batch], dim), torch.stack([batch, batch], dim))
    for ndim in (1, 2, 3):
        check(tr.where(torch.ones(own.shape[:ndim], dtype=torch.bool), batch, make()), own)
    check(tr.reshape(batch, -1, ndim=2), own.flatten(0, 1))
    check(tr.reshape(batch, (3, 2), ndim=2), own)
    assert tr.reshape(batch, (2, 3), ndim=2).names == [None, None, "agent"]
    check(batch, own)


def test_a_number_in_where():
    check(tr.where(torch.ones(3, 2, dtype=torch.bool), plain(), 0), plain())


@every_type
@pytest.mark.parametrize("shape", [(5,), (5, 2)])
def test_a_buffer_has_the_names_of_its_sample(make, shape):
    stacked = make()
    for size in shape[::-1]:
        stacked = torch.stack([stacked] * size)
    assert tr.allocate(make(), shape).names == stacked.names


def test_names_that_only_an_entry_has():
    batch = TensorDict(inner=plain(), batch_size=[3, 2])
    assert tr.take(batch, (ALL, 0))["inner"].names == ["time", "agent"]


def test_a_map_that_drops_a_dimension_leaves_no_name_on_another():
    batch = TensorDict(x=torch.ones(3, 2), batch_size=[3, 2], names=NAMES[:2])
    assert tr.apply(lambda x: x[:, 0], batch).names == ["time"]
    assert tr.apply(lambda x: x[0], batch).names == [None]
    assert tr.apply(lambda x: x[0], batch[:2]).names == [None]
    assert tr.apply(lambda x: x[:1], batch).names == NAMES[:2]
