"""`same`, by which the other tests judge results, must notice whatever a rebuild can lose."""

from collections import OrderedDict, UserDict, defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.samples import Box, Graph, Point, Slotted, TaggedList
from tests.support import same, t


def with_note(obj, note):
    obj.note = note
    return obj


# A maker of the expected value, and a value that differs from it in the one way that is named.
LOSSES = {
    "class": (lambda: Point(t(), 1), (t(), 1)),
    "class of a number": (lambda: [1], [True]),
    "class of a tensor": (lambda: torch.nn.Parameter(t()), t()),
    "order": (lambda: {"a": 1, "b": 1}, {"b": 1, "a": 1}),
    "item of a wrapper": (lambda: UserDict(a=t()), UserDict(a=-t())),
    "maxlen": (lambda: deque([t()], 5), deque([t()])),
    "factory": (lambda: defaultdict(list, a=t()), defaultdict(None, a=t())),
    "attribute": (lambda: with_note(OrderedDict(), 1), OrderedDict()),
    "attribute of a list": (lambda: TaggedList("a", [t()]), TaggedList("b", [t()])),
    "attribute of a tensor": (lambda: with_note(t(), 1), t()),
    "attribute that is no child": (lambda: Graph(t(), 1, "a"), Graph(t(), 1, "b")),
    "slot": (lambda: Slotted(x=t(), y=1), Slotted(x=t(), y=2)),
    "inside an unknown object": (lambda: Box(t(), 1), Box(-t(), 1)),
    "dtype": (t, t().double()),
    "shape": (t, t()[None]),
    "device": (t, t().to("meta")),
    "layout": (lambda: t().to_sparse(), t()),
    "sparse values": (lambda: t().to_sparse(), -t().to_sparse()),
    "dtype of an array": (lambda: np.ones(2), np.ones(2, int)),
    "values of an array": (lambda: np.array([np.nan, 1]), np.array([np.nan, 2])),
    "set": (lambda: {1}, {2}),
}


@pytest.mark.parametrize(("make", "damaged"), LOSSES.values(), ids=LOSSES)
def test_a_loss_is_noticed(make, damaged):
    assert same([make()], [make()])
    assert not same([damaged], [make()])
    assert not same([make()], [damaged])


def test_a_cycle_ends_and_a_difference_is_printed_with_its_path(capsys):
    def cyclic(n):
        batch = SimpleNamespace(counts=[n])
        batch.itself = batch
        return batch

    assert same(cyclic(1), cyclic(1))
    assert not same(cyclic(1), cyclic(2))
    assert capsys.readouterr().out == "batch.counts[0]: 1 against 2\n"
