"""`same`, by which the other tests judge results, must notice what a TensorDict can lose."""

import pytest
import torch
from tensordict import TensorDict, lazy_stack

from tests.libraries.ordinary import Fields
from tests.support import same


def entries(**options):
    return TensorDict({"x": torch.ones(2, 2)}, **{"batch_size": [2, 2], **options})


def fields(batch_size):
    return Fields(x=torch.ones(2), y=torch.ones(2), batch_size=batch_size)


LOSSES = {
    "batch_size": (entries, entries(batch_size=[2])),
    "names": (lambda: entries(names=["row", "step"]), entries()),
    "device": (lambda: entries(device="cpu"), entries()),
    "lock": (lambda: entries().lock_(), entries()),
    "values": (entries, entries() * 2),
    "plain entry": (lambda: entries().set("note", "a"), entries().set("note", "b")),
    "stack_dim": (lambda: lazy_stack([entries()] * 2, 1), lazy_stack([entries()] * 2, 0)),
    "batch_size of a tensorclass": (lambda: fields([2]), fields([])),
}


@pytest.mark.parametrize(("make", "damaged"), LOSSES.values(), ids=LOSSES)
def test_a_loss_is_noticed(make, damaged):
    assert same([make()], [make()])
    assert not same([damaged], [make()])
