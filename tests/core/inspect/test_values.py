"""`describe(values=True)`: ranges, means, and where the NaNs are."""

import re
import textwrap
from math import inf, nan

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.samples import Box
from tests.support import same, t
from transferable import Rows, describe
from transferable._inspect import statistics

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def said_of(value):
    """What the line of a tensor or an array says after its size."""
    line = describe(value, values=True).splitlines()[0]
    return re.split(r" (?:B|KiB|MiB|GiB)\b", line)[1].strip()


def detections(count):
    targets = [{"boxes": torch.full((3, 4), n / 2), "scores": t(0.0, 1.0)} for n in range(count)]
    return {"targets": Rows(targets)}


def test_the_row_with_a_nan_is_shown():
    batch = detections(64)
    batch["targets"][37]["boxes"][2, 1] = nan
    assert describe(batch, values=True) == textwrap.dedent("""\
        batch                            dict
          ['targets']                    Rows    64 items
            ['targets'][0]               dict
              ['targets'][0]['boxes']    Tensor  f32[3,4]  cpu     48 B  0 to 0, mean 0
              ['targets'][0]['scores']   Tensor  f32[2]    cpu      8 B  0 to 1, mean 0.5
            ['targets'][1]               dict
              ['targets'][1]['boxes']    Tensor  f32[3,4]  cpu     48 B  0.5 to 0.5, mean 0.5
              ['targets'][1]['scores']   Tensor  f32[2]    cpu      8 B  0 to 1, mean 0.5
            ['targets'][37]              dict
              ['targets'][37]['boxes']   Tensor  f32[3,4]  cpu     48 B  18.5 to 18.5, mean 18.5  \
<-- 1 NaN at [2,1]
              ['targets'][37]['scores']  Tensor  f32[2]    cpu      8 B  0 to 1, mean 0.5
            ... 61 more like these                         cpu  3.3 KiB  0 to 31.5
        total: 128 tensors, 3.5 KiB on cpu""")
    assert "[37]" not in describe(batch)


@pytest.mark.parametrize(("field", "fault"), [("boxes", -inf), ("scores", nan)])
def test_a_fault_in_every_row_does_not_hide_another(field, fault):
    batch = detections(64)
    for target in batch["targets"]:
        target["scores"][0] = -inf
    batch["targets"][50][field][1] = fault
    text = describe(batch, values=True)
    assert re.findall(r"\[(\d+)\] +dict", text) == [*"01234567", "50"]
    assert "<-- 55 with NaN or infinity" in text


@pytest.mark.parametrize(
    "make", [float, np.float32, np.array, torch.tensor, lambda x: Box(t(x), 0)]
)
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"score": x}], ids=["bare", "in a dict"])
def test_a_nan_is_found_in_any_kind_of_value(make, wrap):
    batch = [wrap(make(nan if n == 21 else 1.0)) for n in range(40)]
    (line,) = [line for line in describe(batch, values=True).splitlines() if "NaN" in line]
    assert line.lstrip().startswith("[21]")


def test_plain_numbers():
    batch = {"ids": [5, 10**400, None], "rate": np.float32(0.5), "text": ["a"], "z": 1j}
    ids, rate, text, z = (line.split() for line in describe(batch, values=True).splitlines()[1:-1])
    assert (ids[-3:], rate[-1], text[-1], z[-1]) == (["5", "to", str(10**400)], "0.5", "str", "1j")


FAULTY = t([1.0, nan, inf], [-inf, 4.0, nan])
OF_FAULTY = "1 to 4, mean 2.5  <-- 2 NaN at [0,1], [1,2]; 1 inf at [0,2]; 1 -inf at [1,0]"
CASES = {
    "float": (lambda: FAULTY.clone().requires_grad_(), OF_FAULTY),
    "double": (lambda: t(1.0, 2.0).double() * 1e300, "1e+300 to 2e+300, mean 1.5e+300"),
    "half": (FAULTY.half, OF_FAULTY),
    "bfloat16": (FAULTY.bfloat16, OF_FAULTY),
    "float8": (lambda: FAULTY.to(torch.float8_e5m2), OF_FAULTY),
    "transposed": (lambda: FAULTY.T.contiguous().T, OF_FAULTY),
    "large floats": (lambda: torch.full((9,), 3e38), "3e+38 to 3e+38, mean 3e+38"),
    "only NaN": (lambda: torch.full((5,), nan), "none finite  <-- 5 NaN at [0], [1], [2], ..."),
    "large ints": (lambda: t(-1, 2**62 + 1), f"-1 to {2**62 + 1}, mean 2.306e+18"),
    "uint16": (lambda: t(0, 65535).to(torch.uint16), "0 to 65535, mean 3.277e+04"),
    "uint64": (lambda: np.array([0, 2**63], np.uint64), "0 to 9.223e+18, mean 4.612e+18"),
    "bool": (lambda: t(True, False, False, False), "0 to 1, mean 0.25"),
    "complex": (
        lambda: t(3 + 4j, 1, complex(inf, nan), complex(0, -inf)).conj(),
        "abs 1 to 5, mean 3  <-- 1 NaN at [2]; 1 inf at [3]",
    ),
    "complex32": (lambda: t(3 + 4j, 1).chalf(), "abs 1 to 5, mean 3"),
    "one float": (lambda: torch.tensor(0.25), "0.25"),
    "one int": (lambda: t([2**40 + 1]), str(2**40 + 1)),
    "one bool": (lambda: torch.tensor(True), "True"),
    "one complex": (lambda: torch.tensor(1 - 2j), "1-2j"),
    "one -inf": (lambda: torch.tensor(-inf), "-inf  <-- -inf"),
    "empty": (lambda: torch.ones(0, 4), ""),
    "sparse": (lambda: t(0.0, 2.0, nan).to_sparse(), "stored: 2 to 2, mean 2  <-- 1 NaN at [1]"),
    "compressed": (lambda: t([0.0, 2.0], [4.0, 0.0]).to_sparse_csr(), "stored: 2 to 4, mean 3"),
    "sparse zeros": (lambda: torch.zeros(3).to_sparse(), ""),
    "nested": (lambda: torch.nested.nested_tensor([t(3.0), t()]), "stored: 1 to 3, mean 2"),
    "jagged": (
        lambda: torch.nested.nested_tensor([t(nan), t()], layout=torch.jagged),
        "stored: 1 to 2, mean 1.5  <-- 1 NaN at [0]",
    ),
    "parameter": (lambda: torch.nn.Parameter(t()), "1 to 2, mean 1.5"),
    "meta": (lambda: t().to("meta"), "not read"),
    "fake": (lambda: FakeTensorMode().from_tensor(t()), "not read"),
    "lazy": (torch.nn.UninitializedParameter, "not read"),
    "bits": (lambda: t().view(torch.bits8), "not read"),
    "array": (FAULTY.numpy, OF_FAULTY),
    "reversed array": (
        lambda: np.array([nan, 1, 3], ">f4")[::-1],
        "1 to 3, mean 2  <-- 1 NaN at [2]",
    ),
    "masked array": (lambda: np.ma.masked_invalid([nan, 1]), "not read"),
    "array of text": (lambda: np.array(["a", "b"]), "not read"),
}


@pytest.mark.parametrize(("make", "expected"), CASES.values(), ids=CASES)
def test_each_kind_of_data(make, expected):
    assert said_of(make()) == expected


@pytest.mark.parametrize("chunk", [1, 2, 5, 12, 25])
def test_the_size_of_a_chunk_changes_nothing(chunk, monkeypatch):
    x = torch.arange(60.0).view(5, 4, 3).transpose(1, 2)
    x[0, 2, 3] = x[3, 0, 0] = x[3, 0, 1] = x[4, 2, 3] = nan
    before = x.nan_to_num()
    monkeypatch.setattr(statistics, "_CHUNK", chunk)
    faults = "4 NaN at [0,2,3], [3,0,0], [3,0,1], ..."
    assert said_of(x) == f"0 to 58, mean {x.nanmean():.4g}  <-- {faults}"
    assert same(x.nan_to_num(), before)
