"""`flatten`, `unflatten`, and what a `Structure` holds and compares."""

import copy
import gc
import pickle
import threading
import weakref

import numpy as np
import pytest
import torch

from tests.samples import MAKERS, Box, Frozen, Graph, Plain, TaggedList
from tests.support import t
from transferable import Structure, StructureError, flatten, unflatten


def structure(batch, **selection):
    return flatten(batch, **selection)[1]


class Careful:
    """A class whose constructor needs real tensors, and keeps them deep in its attributes."""

    def __init__(self, x, rest):
        self.rows = len(x) + sum(len(each) for each in rest)
        self.inner = Box(x, {"rest": list(rest)})
        self.lock = threading.Lock

    def __transfer__(self, visit):
        return Careful(visit("x", self.inner.x), visit("rest", tuple(self.inner.y["rest"])))


@pytest.mark.parametrize(
    "make", [*MAKERS.values(), lambda x, y: Careful(x, [y])], ids=[*MAKERS, "odd"]
)
def test_holds_no_leaves(make):
    x, y = t(), t()
    kept, watched = structure(make(x, y)), [weakref.ref(x), weakref.ref(y)]
    del x, y
    gc.collect()
    assert isinstance(kept, Structure)
    assert [ref() for ref in watched] == [None, None]


def test_no_constructor_gets_a_placeholder():
    loaded = pickle.loads(pickle.dumps(structure(Careful(t(), [t()]))))
    assert unflatten(loaded, [t(1.0), t(1.0, 2.0, 3.0)]).rows == 4


def test_a_leaf_that_is_also_a_setting():
    shared = 3
    kept = structure(Graph(shared, 4, name=shared), on=int)
    result = unflatten(kept, [5, 6])
    assert (result.x, result.y, result.name) == (5, 6, 3)
    assert kept == structure(Graph(8, 9, name=3), on=int)


def test_the_structure_is_a_copy():
    batch = Graph(t(), [1, 2])
    kept = structure(batch)
    batch.name = "renamed"
    batch.y.append(3)
    result = unflatten(kept, [t()])
    assert (result.name, result.y) == ("graph", [1, 2])


def test_equal_structures():
    def make(x):
        return {"a": Graph(x, np.ones(2)), "b": TaggedList(Box(1, 2), [x, float("nan")])}

    assert (
        structure(make(t(1.0)))
        == structure(make(t(2.0, 3.0)))
        == copy.deepcopy(structure(make(t())))
    )
    assert len({structure(make(t())), structure(make(t()))}) == 1
    assert structure(Graph(*[t()] * 2)) == structure(Graph(t(), t()))
    assert structure([t(), 1], on=int) == structure([t(), 2], on=int)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([t()], (t(),)),
        ([t()], [None]),
        ({"a": t(), "b": t()}, {"b": t(), "a": t()}),
        (Plain(t(), 1), Frozen(t(), 1)),
        (Plain(t(), 1), Plain(t(), 2)),
        (Graph(t(), 1, "a"), Graph(t(), 1, "b")),
        (Graph(t(), 1, torch.half), Graph(t(), 1, torch.float)),
        (Graph(t(), 1, [t(1.0)]), Graph(t(), 1, [t(1.0, 2.0)])),
        ([np.ones(2)], [np.zeros(2)]),
        ([np.ones(2)], [np.ones(3)]),
        ([Box(1, 2)], [Box(1, 2)]),
    ],
)
def test_unequal_structures(first, second):
    assert structure(first) != structure(second)


def test_repr():
    assert (
        repr(structure({"a": Graph(t(), [1])}))
        == "Structure(dict(['a']=Graph(.x=*, .y=list([0]=1))))"
    )


def test_bad_arguments():
    found, kept = flatten([t(), t()])
    with pytest.raises(StructureError, match="2 leaves, but 1"):
        unflatten(kept, found[:1])
    with pytest.raises(TypeError, match="Structure and then"):
        unflatten(found, kept)


def test_a_failing_constructor_gets_its_path():
    with pytest.raises(TypeError) as caught:
        unflatten(structure({"k": Graph(Careful(t(), []), 1)}), [None])
    assert caught.value.__notes__ == ["transferable: raised at batch['k'].x"]
