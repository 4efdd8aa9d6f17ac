"""With two dtypes, a device gives the host's result or a refusal."""

from itertools import product

import pytest
import torch

import transferable as tr
from tests.core.rows.test_dtypes import JOINS, edges, outcome, written
from tests.support import t

# Those that every accelerator has.
DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.half, torch.float]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["collate", "concat", "where", "put"])
def test_it_gives_the_hosts_result_or_refuses(device, dtype, name):
    call = {**JOINS, "put": written}[name]
    for a, b in product(edges(dtype)[:1], [x for other in DTYPES for x in edges(other)]):
        found, expected = outcome(call, a.to(device), b.to(device)), outcome(call, a, b)
        is_refused_by_dtypes = name == "put" and b.is_floating_point() > a.is_floating_point()
        assert found == (None if is_refused_by_dtypes else expected), (a, b)


def test_floats_go_into_integers_once_they_are_converted(device):
    buffer, new = t(0, 0).to(device), t(0.75).to(device)
    with pytest.raises(tr.StructureError, match="convert them first"):
        tr.put(buffer, [1], new)
    tr.put(buffer, [1], new.round().long())
    assert buffer.tolist() == [0, 1]
