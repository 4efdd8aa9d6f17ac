"""torchrec requires a GPU build of fbgemm. Where it is not installed, a stand-in takes its name."""

from importlib.util import find_spec

from tests.support import run_code

STAND_IN = """
    import sys, types, torch

    class KeyedJaggedTensor:
        def __init__(self, keys, values, lengths):
            self.keys, self._values, self._lengths = keys, values, lengths

    KeyedJaggedTensor.__module__ = "torchrec.sparse.jagged_tensor"
    sys.modules["torchrec"] = types.ModuleType("torchrec")
    torch.utils._pytree.register_pytree_node(
        KeyedJaggedTensor,
        lambda it: ([it._values, it._lengths], it.keys),
        lambda tensors, keys: KeyedJaggedTensor(keys, *tensors),
    )
"""
REAL = """
    import torch
    from torchrec import KeyedJaggedTensor
"""
CHECK = """
    import pytest, transferable as tr

    ids = KeyedJaggedTensor(["user", "item"], torch.arange(4), lengths=torch.ones(4).long())
    batch = {"ids": ids}
    for call in (tr.concat, tr.collate, lambda pair: tr.take(pair[0], [1, 0])):
        with pytest.raises(tr.StructureError, match=r"ids.*with torchrec"):
            call([batch, batch])
    keep = {"ids": tr.Keep.LIST}
    listed = tr.collate([{"ids": None}, batch], keep=keep)
    assert tr.take(tr.concat([listed, listed], keep=keep), 3, keep=keep)["ids"] is ids
    print(tr.transfer(batch, "meta")["ids"]._values.device)
"""


def test_jagged_tensors_move_and_have_no_rows():
    assert run_code((REAL if find_spec("torchrec") else STAND_IN) + CHECK) == "meta"
