"""The row functions refuse the types of a library that is too old."""

from tests.support import run_code


def test_an_older_release_moves_and_refuses_rows():
    code = """
        import pytest, tensordict, torch, transferable as tr

        tensordict.__version__ = "0.9.1"
        batch = {"it": tensordict.TensorDict(x=torch.ones(2), batch_size=[2])}
        for call in (tr.concat, tr.collate, lambda pair: tr.put(pair[0], [0, 1], pair[1])):
            with pytest.raises(tr.StructureError, match="need tensordict 0.14 or later"):
                call([batch, batch])
        keep, samples = {"it": tr.Keep.LIST}, [{"it": each} for each in batch["it"].unbind(0)]
        assert tr.take(tr.collate(samples, keep=keep), 1, keep=keep)["it"] is samples[1]["it"]
        print(tr.transfer(batch, "meta")["it"].device)
    """
    assert run_code(code) == "meta"
