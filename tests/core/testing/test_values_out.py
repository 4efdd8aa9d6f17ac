"""`to_numpy` and `assert_close`."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import transferable as tr
from tests.samples import Box, Frozen, Graph, Point
from tests.support import t
from transferable import Keep, to_numpy
from transferable.testing import assert_close


def test_a_models_outputs_become_arrays():
    logits = torch.nn.Linear(2, 2)(t())
    result = to_numpy(Frozen({"logits": logits, "again": logits}, [torch.arange(2), "name"]))
    assert type(result) is Frozen
    assert result.x["logits"] is result.x["again"]
    assert result.x["logits"].tolist() == logits.tolist()
    assert (result.y[0].dtype, result.y[1]) == (np.int64, "name")


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (torch.bfloat16, np.float32),
        (torch.float8_e4m3fn, np.float32),
        (torch.chalf, np.complex64),
        (torch.half, np.float16),
        (torch.uint8, np.uint8),
    ],
)
def test_only_what_numpy_lacks_is_widened(dtype, expected):
    array = to_numpy(t().to(dtype))
    assert (array.dtype, array.tolist()) == (expected, [1, 2])


def test_what_needs_tensors_becomes_a_dict():
    class Checked(Graph):
        def __init__(self, x, y, name=None):
            super().__init__(x.contiguous(), y, name)

    class Converting(Graph):
        def __init__(self, x, y, name=None):
            super().__init__(torch.as_tensor(x), y, name)

    normal, packed = torch.distributions.Normal(t(), t()), pack_sequence([t()])
    a = t().numpy()
    assert_close(to_numpy(normal), {"loc": a, "scale": a})
    assert_close(to_numpy((Checked(t(), 3), Converting(t(), 3))), ({"x": a, "y": 3},) * 2)
    assert_close(to_numpy(packed)["batch_sizes"], np.array([1, 1]))
    assert type(to_numpy(Graph(t(), 3))) is Graph
    assert_close(to_numpy([tr.pack({"x": t()})]), [{"x": a}])


def test_what_has_no_array_names_its_path():
    with pytest.raises(TypeError, match="dense") as caught:
        to_numpy({"adjacency": t().to_sparse()})
    assert "batch['adjacency']" in caught.value.__notes__[0]


def test_a_tensor_out_of_reach_is_refused_unless_a_rule_keeps_it():
    @dataclass
    class Kept:
        box: Annotated[Box, Keep.AS_IS]

    with pytest.raises(tr.LeftBehindError, match=r"batch\['box'\]\.x.*would stay a tensor"):
        to_numpy({"box": Box(t(), 0)})
    assert torch.is_tensor(to_numpy(Kept(Box(t(), 0))).box.x)


def differences(actual, expected, **tolerances):
    with pytest.raises(AssertionError) as caught:
        assert_close(actual, expected, **tolerances)
    return [line.strip() for line in str(caught.value).splitlines()[1:]]


def test_rounding_passes_and_every_other_difference_is_named():
    expected = Frozen({"a": t(), "b": np.ones(2), "c": "text"}, [t(), 1.0])
    assert_close(
        Frozen({"c": "text", "b": np.ones(2) + 1e-9, "a": t()}, [t() + 1e-7, 1.0]), expected
    )
    found = differences(
        Frozen({"a": t() + 1, "b": np.zeros(2), "c": ""}, [t(), 1.0 + 1e-12]), expected
    )
    paths = [line.partition(":")[0] for line in found]
    assert paths == ["batch.x['a']", "batch.x['b']", "batch.x['c']", "batch.y[1]"]


def test_tolerances_are_torchs():
    assert_close([t() + 0.1], [t()], atol=0.2, rtol=0)
    assert_close([t().double()], [t()], check_dtype=False)
    assert_close([t(np.nan)], [t(np.nan)], equal_nan=True)
    assert "dtype" in differences([t().double()], [t()])[0]
    with pytest.raises(TypeError, match="tolerance"):
        assert_close([], [], tolerance=1)


class Tagged(torch.Tensor):
    @classmethod
    def of(cls, tag):
        tensor = t().as_subclass(cls)
        tensor.tag = tag
        return tensor


def jagged(*lengths):
    return torch.nested.nested_tensor([torch.ones(n) for n in lengths], layout=torch.jagged)


@pytest.mark.parametrize(
    ("make", "expected", "text"),
    [
        (lambda: [t()], (t(),), "class list, expected tuple"),
        (lambda: Point(1, 2), (1, 2), "class Point"),
        (lambda: t(), t().numpy(), "class Tensor, expected ndarray"),
        (lambda: [1], [True], "class int, expected bool"),
        (lambda: [None], [[t()]], "class NoneType"),
        (lambda: {"a": 1}, {}, "surplus keys ['a']"),
        (lambda: [t()], [t(), t()], "lacks the keys [1]"),
        (lambda: np.array(["a"]), np.array(["b"]), "expected array(['b']"),
        (lambda: np.arange(2)[::-1], np.arange(2), "not equal"),
        (lambda: Graph(t(), 0, "a"), Graph(t(), 0, "b"), "besides its children"),
        (lambda: Tagged.of("a"), Tagged.of("b"), "batch.tag: got 'a'"),
        (lambda: jagged(1, 2), jagged(2, 1), "shape"),
        (lambda: tr.pack({"a": t()}), tr.pack({"b": t()}), "surplus keys ['a']"),
    ],
)
def test_kinds_of_difference(make, expected, text):
    assert_close(make(), make())
    assert text in differences(make(), expected)[0]


def test_a_long_list_of_differences_is_cut_short():
    assert differences(list(range(25)), [-1] * 25)[-1] == "and 15 more"


def test_ragged_arrays_are_compared_one_by_one():
    def ragged(last):
        return np.array([np.zeros(1), np.array([0, last])], dtype=object)

    assert_close(ragged(1.0), ragged(1 + 1e-9))
    with pytest.raises(AssertionError, match=r"batch\[1\]: .*not close"):
        assert_close(ragged(1.0), ragged(2.0))


@pytest.mark.parametrize(
    ("actual", "expected", "reason"),
    [(0.1 + 0.2, 0.3, "Tolerances apply only"), (torch.nn.ReLU(), torch.nn.ReLU(), "only itself")],
)
def test_values_that_look_the_same_say_why_they_are_not(actual, expected, reason):
    with pytest.raises(AssertionError, match=reason):
        assert_close({"it": actual}, {"it": expected})
