"""The cures that errors name for a type whose own batching operations are missing or wrong."""

from dataclasses import dataclass

import pytest
import torch

import transferable as tr
from tests.core.following import ByRows
from tests.support import t
from transferable import RebuildError, StructureError, ops


@pytest.fixture
def cls():
    """A new class with its rows in the last dimension, which has only its own `batch_size`."""

    @dataclass
    class TimeMajor:
        x: torch.Tensor

    ops.batch_size.register(TimeMajor)(lambda obj: obj.x.shape[1])
    return TimeMajor


def steps():
    return torch.arange(6).view(3, 2)


def take(obj, rows):
    return type(obj)(obj.x[:, rows])


def concat(obj, others):
    return type(obj)(torch.cat([each.x for each in (obj, *others)], 1))


def split(obj, sizes):
    return list(map(type(obj), obj.x.split(sizes, 1)))


@pytest.mark.parametrize(
    ("name", "faulty", "error", "cure"),
    [
        ("take", None, StructureError, "Register a `take`"),
        ("take", lambda obj, rows: obj, StructureError, "`take` and `concat` that agree"),
        ("take", lambda obj, rows: obj.x, RebuildError, "Return an object of the class"),
        ("split", lambda obj, sizes: [obj], StructureError, "must return one part for each"),
    ],
)
def test_a_cut(cls, name, faulty, error, cure):
    if faulty is not None:
        getattr(ops, name).register(cls)(faulty)
    with pytest.raises(error, match=cure):
        tr.take(cls(steps()), slice(1, 2))
    getattr(ops, name).register(cls, replace=True)({"take": take, "split": split}[name])
    assert tr.take(cls(steps()), slice(1, 2)).x.tolist() == [[1], [3], [5]]


def test_a_join(cls):
    with pytest.raises(StructureError, match=r"needs its own `concat`. Register one"):
        tr.concat([cls(steps())] * 2)
    ops.concat.register(cls)(concat)
    assert tr.concat([cls(steps())] * 2).x[0].tolist() == [0, 1, 0, 1]


def test_a_size_that_is_no_number(cls):
    ops.batch_size.register(cls, replace=True)(lambda obj: obj.x.shape)
    with pytest.raises(StructureError, match="must return a number of samples"):
        tr.batch_size(cls(steps()))
    ops.batch_size.register(cls, replace=True)(lambda obj: obj.x.shape[1])
    assert tr.batch_size(cls(steps())) == 2


@pytest.mark.parametrize("name", ["form", "put"])
def test_a_put_into_a_type_with_no_structure(name):
    class Column:
        def __init__(self, x):
            self.x = x

    cures = {
        "form": lambda self, cls: tr.forms.record(cls),
        "put": lambda self, obj, rows, other: tr.put(obj.x, rows, other.x),
    }
    tr.register_collection(Column)(ByRows)
    buffer = Column(t(1, 2))
    with pytest.raises(StructureError, match="a `form` or a `put`"):
        tr.put(buffer, [0], Column(t(3)))
    tr.register_collection(Column, replace=True)(type("Cured", (ByRows,), {name: cures[name]}))
    tr.put(buffer, [0], Column(t(3)))
    assert buffer.x.tolist() == [3, 2]
