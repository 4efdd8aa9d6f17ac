"""The cures that errors name for TensorDicts."""

import pytest
import torch
from tensordict import TensorClass, TensorDict, UnbatchedTensor, lazy_stack

import transferable as tr
from tests.libraries.cures.following import check_listed, refused
from tests.support import t


class Tokens(TensorClass):
    x: torch.Tensor


@pytest.mark.parametrize("cls", [TensorDict, Tokens])
@pytest.mark.parametrize("keep", [None, {"x": tr.Keep.LIST}])
def test_ragged_entries(cls, keep):
    samples = [cls(x=t(1)), cls(x=t(2, 3))]
    batches = [tr.collate([each]) for each in samples]
    for join, parts in ((tr.collate, samples), (tr.concat, batches)):
        with refused(r"x.*: the samples are ragged.*pad=.*one whole object for each sample"):
            join(parts, keep=keep)
        assert join(parts, pad={"x": 0}).get("x").tolist() == [[1, 0], [2, 3]]
    check_listed(samples)


def test_entries_of_other_ranks():
    samples = [TensorDict(x=t(1, 2)), TensorDict(x=t(3, 4)[None])]
    with refused(r"Reshape them.*Keep.LIST"):
        tr.collate(samples, pad=0)
    assert tr.collate(tr.apply(torch.flatten, samples))["x"].tolist() == [[1, 2], [3, 4]]
    check_listed(samples)


def test_an_empty_batch_size():
    batch = {"x": t(1, 2), "it": TensorDict(y=t(3, 4))}
    with refused(r"If its entries have rows.*auto_batch_size_\(1\). If not.*Keep.WHOLE"):
        tr.take(batch, [1])
    assert tr.take(batch, [1], keep={"it": tr.Keep.WHOLE})["it"]["y"].tolist() == [3, 4]
    batch["it"].auto_batch_size_(1)
    assert tr.take(batch, [1])["it"]["y"].tolist() == [4]


def test_too_few_batch_dimensions():
    line = TensorDict(x=torch.arange(6).view(2, 3), batch_size=[2])
    with refused("in its batch_size if it has one, or by stacking"):
        tr.take(line, (0, 1))
    assert tr.take(tr.stack([line]), (0, 1))["x"].tolist() == [3, 4, 5]
    line.batch_size = [2, 3]
    assert tr.take(line, (0, 1))["x"].item() == 1


def test_an_axis_above_it():
    rollout = TensorDict(x=torch.arange(4).view(2, 2), batch_size=[2, 2])
    batch = {"h": torch.arange(4).view(2, 2), "it": rollout}
    with refused(r"Axis\(0\), or reach its later batch dimensions with a tuple index"):
        tr.take(batch, 1, keep=tr.Axis(1))
    taken = tr.take(batch, 1, keep={"h": tr.Axis(1), "it": tr.Axis(0)})
    assert (taken["h"].tolist(), taken["it"]["x"].tolist()) == ([1, 3], [2, 3])
    assert tr.take(batch, (slice(None), 1))["it"]["x"].tolist() == [1, 3]


def test_unbatched_tensors_that_differ():
    with refused("Give each row its own"):
        tr.concat([TensorDict(y=UnbatchedTensor(t(n)), batch_size=[2]) for n in (1, 2)])
    joined = tr.concat([TensorDict(y=t(n).expand(2, 1), batch_size=[2]) for n in (1, 2)])
    assert joined["y"].tolist() == [[1], [1], [2], [2]]


@pytest.mark.parametrize("dim", [0, 1])
def test_a_stack_that_put_cannot_write(dim):
    buffer = lazy_stack([TensorDict(x=torch.zeros(2), batch_size=[2]) for _ in range(2)], dim)
    new = TensorDict(x=t(1.0, 2.0), batch_size=[2])
    with refused("Use TensorDict's own assignment"):
        tr.put(buffer if dim else buffer.share_memory_(), 1, new)
    buffer[1] = new
    assert buffer["x"].tolist() == [[0, 0], [1, 2]]
