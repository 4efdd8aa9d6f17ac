"""Every join and `put` has one rule for two dtypes: no value changes, or the call is refused."""

import math
from itertools import product

import numpy as np
import pytest
import torch

import transferable as tr
from tests.support import t
from transferable import Keep, StructureError

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32]
DTYPES = [torch.bool, *INTEGERS, torch.int64, torch.uint64]
DTYPES += [torch.half, torch.bfloat16, torch.float, torch.double, torch.cfloat, torch.cdouble]
IN_NUMPY = [dtype for dtype in DTYPES if dtype is not torch.bfloat16]
every_pair = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def twice(data):
    return np.concatenate([data] * 2) if isinstance(data, np.ndarray) else torch.cat([data] * 2)


JOINS = {
    "collate": lambda a, b: tr.collate([a, b]),
    "collate with padding": lambda a, b: tr.collate([a, twice(b)], pad=0)[:, 0],
    "stack": lambda a, b: tr.stack([a, b]),
    "concat": lambda a, b: tr.concat([a, b]),
    "concat with padding": lambda a, b: tr.concat([a[None], twice(b)[None]], pad=0)[:, 0],
    "concat of losses": lambda a, b: tr.concat([a.reshape(()), b.reshape(())]),
    "where": lambda a, b: tr.where([True, False], twice(a), twice(b)),
}


def edges(dtype):
    """Values of the dtype, each as a tensor of one element: a harmless one, and then hard ones."""
    if dtype is torch.bool:
        values = [True]
    elif dtype.is_complex:
        values = [1, 0.1j]
    elif dtype.is_floating_point:
        values = [1, 0.1, -torch.finfo(dtype).max, math.inf]
    else:
        values = [1, torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    return [torch.tensor([value], dtype=dtype) for value in values]


def as_arrays(tensor):
    return tensor.numpy()


def outcome(function, *arguments):
    """The result's numbers, or None if it is refused."""
    try:
        return tr.transfer(function(*arguments), "cpu").reshape(-1).tolist()
    except StructureError:
        return None


def written(target, source):
    buffer = tr.transfer({"x": target}, copy=True)
    tr.put(buffer, [0], {"x": source})
    return buffer["x"]


def fits(value, dtype):
    """Whether `put` must take the value. Plain Python decides, and floats may round."""
    if value.imag and not dtype.is_complex:
        return False
    if not (dtype.is_floating_point or dtype.is_complex):
        info = None if dtype is torch.bool else torch.iinfo(dtype)
        low, high = (0, 1) if info is None else (info.min, info.max)
        return low <= value.real <= high and value.real == int(value.real)
    widest = torch.cdouble if isinstance(value, complex) else torch.double
    stored = torch.tensor([value], dtype=widest).to(dtype)
    return (
        stored.item() == value
        if isinstance(value, int)
        else stored.isfinite().item() or (abs(value) == math.inf)
    )


def pairs(dtype, kind):
    others = DTYPES if kind is None else IN_NUMPY
    for other in others if dtype in others else ():
        for a, b in product(edges(dtype), edges(other)):
            yield (a, b) if kind is None else (kind(a), kind(b))


@every_pair
@pytest.mark.parametrize("kind", [None, as_arrays], ids=["tensors", "arrays"])
def test_a_join_keeps_every_value_or_refuses(dtype, kind):
    for a, b in pairs(dtype, kind):
        expected = [a.item(), b.item()]
        found = {name: outcome(join, a, b) for name, join in JOINS.items()}
        assert all(each in (expected, None) for each in found.values()), (a, b, found)
        if expected == [1, 1] or a.dtype == b.dtype:
            assert None not in found.values(), (a, b, found)
        if kind is None:  # NumPy's promotion is wider than torch's, and `collate` makes tensors.
            assert len({each is None for each in found.values()}) == 1, (a, b, found)


@every_pair
@pytest.mark.parametrize("kind", [None, as_arrays], ids=["tensors", "arrays"])
def test_put_only_rounds_floats(dtype, kind):
    for target, source in pairs(dtype, kind):
        value, found = source.item(), outcome(written, target, source)
        is_complex_lost = isinstance(value, complex) and not dtype.is_complex
        if is_complex_lost or not fits(value, dtype):
            assert found is None, (target, source)
        else:
            assert found == [pytest.approx(complex(value), rel=0.01)], (target, source)


def test_the_cure_for_mixed_dtypes():
    samples = [torch.tensor(2**24 + 1), torch.tensor(0.5)]
    with pytest.raises(StructureError, match="Cast them to one dtype"):
        tr.collate(samples)
    assert tr.collate([each.double() for each in samples]).tolist() == [2**24 + 1, 0.5]
    with pytest.raises(StructureError, match="Give it a dtype that can"):
        tr.put(t(0.0), 0, 1e39)
    assert written(t(0.0).double(), [1e39]).item() == 1e39


@pytest.mark.parametrize("big", [2**53 + 1, np.int64(2**53 + 1)])
def test_numbers_are_held_to_it_too(big):
    for samples in ([big, 0.5], [{"x": [big, 1]}, {"x": [0.5, 1]}]):
        with pytest.raises(StructureError, match=r"be rounded|change some values"):
            tr.collate(samples)
    assert tr.collate([2**53, 0.5]).tolist() == [2**53, 0.5]


@pytest.mark.parametrize("samples", [[1, 2**63 + 5], [[1], [2**63 + 5]]])
def test_an_integer_that_is_too_large(samples):
    with pytest.raises(StructureError, match=r"9223372036854775813 does not fit int64"):
        tr.collate([{"id": each} for each in samples])
    assert tr.collate([{"id": x} for x in samples], keep={"id": Keep.LIST})["id"] == samples


@pytest.mark.parametrize("kind", [lambda x: x, as_arrays])
def test_a_number_in_where_must_fit(kind):
    with pytest.raises(StructureError, match="cannot hold"):
        tr.where([True, False], -1e9, kind(t().half()))
    assert tr.where([True, False], -math.inf, kind(t().half())).tolist() == [-math.inf, 2]


def test_strings_that_are_objects_go_into_text_if_they_fit():
    assert written(np.zeros(1, "U2"), np.array(["ab"], object)).tolist() == ["ab"]
    for other in ("abc", None):
        with pytest.raises(StructureError, match="cannot hold"):
            written(np.zeros(1, "U2"), np.array([other], object))
