"""A `put` into a part of a batch reaches all the fields of that batch, or is refused."""

import pytest
import torch
from tensordict import TensorDict
from torch.distributions import Normal
from torch.nn.utils.rnn import pack_sequence

import transferable as tr
from tests.support import same
from transferable import Axis, Rows, StructureError

CUTS = {
    "split": lambda batch, keep: tr.split(batch, 2, keep=keep)[0],
    "slice": lambda batch, keep: tr.take(batch, slice(2), keep=keep),
    "every other row": lambda batch, keep: tr.take(batch, slice(None, None, 2), keep=keep),
}
COUNTED = {"x": Axis(counts="n")}
# A field of four rows, its rule, and the cuts that give views of it.
FIELDS = {
    "distribution": (lambda: Normal(torch.arange(4.0), torch.ones(4)), None, ()),
    "packed": (lambda: pack_sequence(list(torch.arange(8.0).view(4, 2))), None, ()),
    "counted list": (lambda: Rows("abcd"), COUNTED, ()),
    "counted": (lambda: torch.arange(4.0), COUNTED, ("split", "slice")),
    "TensorDict": (lambda: TensorDict(a=torch.arange(4.0), batch_size=4), None, ("split", "slice")),
}


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("field", FIELDS)
def test_no_row_mixes_two_samples(field, cut):
    make, keep, viewing_cuts = FIELDS[field]
    batch = {"id": torch.arange(4), "n": torch.ones(4, dtype=torch.long), "x": make()}
    part, last = CUTS[cut](batch, keep), tr.take(batch, [3], keep=keep)
    if cut in viewing_cuts:
        tr.put(part, [0], last, keep=keep)
    else:
        with pytest.raises(StructureError, match="Write to that batch, or to a copy"):
            tr.put(part, [0], last, keep=keep)
        tr.put(copy := tr.transfer(part, copy=True), [0], last, keep=keep)
        assert same(tr.leaves(tr.take(copy, [0], keep=keep)), tr.leaves(last))
        assert batch["id"][0] == 0
        tr.put(batch, [0], last, keep=keep)
    assert same(tr.leaves(tr.take(batch, [0], keep=keep)), tr.leaves(last))
