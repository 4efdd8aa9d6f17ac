"""What `assert_close` must tell apart, and what it must not."""

import threading

import numpy as np
import pytest
import torch

from tests.samples import Box, Graph, Plain
from tests.support import t
from transferable.testing import assert_close


def with_attribute(value):
    record = Plain(t(), 0)
    record.note = value
    return record


def looped(x):
    box = Box(x, threading.Lock())
    box.itself = [box]
    return box


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda x: with_attribute(Box(x, 0)), r"batch\.note\.x: .*not close"),
        (lambda x: with_attribute({"k": [Box(x, 0)]}), r"batch\.note\['k'\]\[0\]\.x"),
        (lambda x: with_attribute(Box(x.tolist(), 0)), r"batch\.note\.x\[0\]: got 1"),
        (lambda x: with_attribute(looped(x)), r"batch\.note\.x"),
        (lambda x: Graph(t(), 0, name=Box(x, 0)), "besides its children"),
    ],
)
def test_an_unknown_object_in_an_attribute_is_compared_by_what_it_holds(make, text):
    assert_close(make(torch.ones(2)), make(torch.ones(2)))
    with pytest.raises(AssertionError, match=text):
        assert_close(make(torch.ones(2)), make(torch.zeros(2)))


def test_an_attribute_that_only_one_unknown_object_has_is_a_difference():
    with pytest.raises(AssertionError, match=r"batch\.note"):
        assert_close(with_attribute(looped(1)), with_attribute(Box(1, threading.Lock())))


@pytest.mark.parametrize(
    "make",
    [
        lambda *values: np.array(values, ">f4"),
        lambda *values: np.array(values, ">i8")[::-1],
        lambda *values: np.array(values, np.longdouble),
        lambda *values: np.array(values, np.uint16),
        lambda *values: np.array(values, np.ulonglong),
        lambda *values: np.float32(sum(values)),
        lambda *values: t(*values).to(torch.float8_e4m3fn),
        lambda *values: t(*values).to(torch.float8_e5m2fnuz),
    ],
)
def test_every_dtype_compares(make):
    assert_close([make(1, 2)], [make(1, 2)])
    with pytest.raises(AssertionError, match=r"batch\[0\]"):
        assert_close([make(1, 2)], [make(1, 3)])


def test_float8_obeys_the_options():
    narrow = t().to(torch.float8_e4m3fn)
    assert_close(narrow, (t() + 0.25).to(narrow.dtype), atol=0.3, rtol=0)
    assert_close(narrow, t(), check_dtype=False)
    with pytest.raises(AssertionError, match="dtype"):
        assert_close(narrow, t())


@pytest.mark.parametrize("dtype", [float, int, str, object])
def test_a_mask_counts_and_what_it_hides_does_not(dtype):
    def masked(values, mask):
        return np.ma.array(np.array(values).astype(dtype), mask=mask)

    assert_close(masked([1, 2], [0, 1]), masked([1, 9], [0, 1]))
    assert_close(masked([1, 2], np.ma.nomask), masked([1, 2], [0, 0]))
    with pytest.raises(AssertionError, match=r"batch\.mask"):
        assert_close(masked([1, 0], [0, 1]), masked([1, 0], [0, 0]))
    with pytest.raises(AssertionError, match=r"batch\.data"):
        assert_close(masked([1, 2], [0, 1]), masked([3, 2], [0, 1]))


@pytest.mark.parametrize("holder", [lambda x: {"k": x}, lambda x: Graph(x, 0), with_attribute])
def test_rounding_passes_and_a_difference_is_named_wherever_it_lies(holder):
    assert_close(holder([t() + 1e-6]), holder([t()]))
    with pytest.raises(AssertionError, match=r"1 place:\n.*\[0\]: .*not close"):
        assert_close(holder([t() + 1]), holder([t()]))


def test_batches_with_a_cycle_compare():
    def cyclic(x):
        batch = {"x": x}
        batch["self"] = batch
        return batch

    assert_close(cyclic(t()), cyclic(t()))
    with pytest.raises(AssertionError, match=r"1 place:\n  batch\['x'\]"):
        assert_close(cyclic(t()), cyclic(t() + 1))


class Image(torch.Tensor):
    pass


class Mask(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("first", "second", "text"),
    [
        (t().as_subclass(Image), t().as_subclass(Mask), "the class (Image|Mask), expected"),
        (torch.nested.nested_tensor([t()], layout=torch.jagged), t()[None], r"f32\[1,ragged\]"),
        (np.array([1, 2]), np.array(["1", "2"]), "the dtype .*<U1"),
        (np.array([1, 2]), np.array([1, 2], "M8[s]"), "the dtype .*datetime64"),
        (np.array([1, 2]), np.array([1, 2], object), "the dtype .*object"),
        (np.empty((0, 2), object), np.empty((0, 3), object), "got array"),
    ],
    ids=["subclasses", "nested", "text", "dates", "objects", "no objects"],
)
def test_a_pair_that_torch_cannot_compare_differs_in_either_order(first, second, text):
    for actual, expected in ((first, second), (second, first)):
        with pytest.raises(AssertionError, match=rf"1 place:\n  batch\['x'\]: .*{text}"):
            assert_close({"x": actual}, {"x": expected})


def test_numbers_and_objects_compare_without_check_dtype():
    numbers, objects = np.array([1, 2]), np.array([1, 2], object)
    for actual, expected in ((numbers, objects), (objects, numbers)):
        assert_close(actual, expected, check_dtype=False)
        with pytest.raises(AssertionError, match="differ"):
            assert_close(actual, expected + 1, check_dtype=False)


def test_a_subclass_is_a_difference_only_without_allow_subclasses():
    assert_close([t().as_subclass(Image)], [t()])
    with pytest.raises(AssertionError, match=r"batch\[0\]: got the class Image, expected Tensor"):
        assert_close([t().as_subclass(Image)], [t()], allow_subclasses=False)
