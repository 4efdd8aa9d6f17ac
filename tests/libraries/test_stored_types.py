"""Every kind of handled type opens as a release stored it. Never rewrite a file in `stored/`.

To store a release's file, run this module under that release, with the name of a new file.
"""

import pickle
import sys
from collections import ChainMap
from functools import cache
from pathlib import Path

import pytest
import torch
from mmengine.structures import InstanceData
from monai.data import MetaTensor
from tensordict import NonTensorStack, TensorDict, lazy_stack
from transformers import BatchFeature
from transformers.modeling_outputs import BaseModelOutput

import transferable as tr
from tests import samples
from tests.libraries import ordinary, test_columns, test_records
from tests.support import run_code, same, t, unmarked

STORED = Path(__file__).with_name("stored")


class Mixed(tr.BatchMixin, samples.Plain):
    pass


def with_state(record):
    record.derived, record.note = {"w": t(), "n": 1}, "text"
    return record


MAKERS = {
    **samples.MAKERS,
    **{f"ordinary {name}": make for name, make in ordinary.ORDINARY.items()},
    "record with state": lambda x, y: with_state(samples.Plain(x, y)),
    "mapping with state": lambda x, y: with_state(samples.NamedDict("name", x=x, y=y)),
    "protocol over a record": lambda x, y: samples.Graph(x, y, samples.Plain(1, [2])),
    "mixin": Mixed,
    "hidden layer": lambda x, y: ChainMap({"a": x}, {"a": y}),
    "state dict": lambda x, y: torch.nn.BatchNorm1d(2).state_dict(),
    "full model": lambda x, y: test_records.Model(x=x, lengths=y, bonus=[t()]),
    "full struct": lambda x, y: test_records.Struct(x=x, lengths=y),
    "named TensorDict": lambda x, y: TensorDict(
        {"x": x, "note": "text", "names": NonTensorStack(*"abcd")}, [4], "cpu", ["row"]
    ).lock_(),
    "lazy tensorclass": lambda x, y: lazy_stack([ordinary.Fields(x=x, y=y)] * 2),
}
# Batches of four rows that releases store since 0.4.
WITH_ROWS = {
    "detection labels": lambda x, y: BatchFeature(
        {"pixel_values": x, "class_labels": [y[:n] for n in range(4)]}
    ),
    "layers": lambda x, y: BaseModelOutput(last_hidden_state=x, attentions=[x + 1, x + 2]),
    "instances": lambda x, y: InstanceData(metainfo={"size": [8, 8]}, x=x, names=list("abcd")),
    "list of graphs": lambda x, y: [ordinary.Data(x=x + n) for n in range(4)],
}
ALL_MAKERS = MAKERS | WITH_ROWS
TEXTS = [{"x": t(), "qa": [f"q{n}", f"a{n}"]} for n in range(2)]


def with_columns(rows=range(4)):
    """Each kind of column of pandas and Arrow, beside a tensor."""
    columns = {name: make(rows) for name, make in test_columns.MAKERS.items()}
    return {"row": torch.tensor(rows), **columns}


def store(file):
    batches = {name: make(*ordinary.rows()) for name, make in ALL_MAKERS.items()}
    batches["columns"] = with_columns()
    batches["scans"] = tr.collate([MetaTensor(t(n), meta={"id": f"s{n}"}) for n in range(4)])
    stored = {name: pickle.dumps((tr.flatten(b), tr.pack(b))) for name, b in batches.items()}
    file.write_bytes(pickle.dumps({**stored, "collated": pickle.dumps(tr.collate(TEXTS))}))


@cache
def pickles(file):
    return pickle.loads(file.read_bytes())


FILES = sorted(STORED.glob("types-*.pickle"))
# These have no maker, and each has a test of its own.
TESTED_APART = ("collated", "columns", "scans")
CASES = [(file, name) for file in FILES for name in pickles(file) if name not in TESTED_APART]
since_columns = pytest.mark.parametrize("file", FILES[3:], ids=lambda file: file.stem)


def test_each_release_stored_every_type():
    assert [len(pickles(file)) > 90 for file in FILES] == [True] * 4


@pytest.mark.parametrize(("file", "name"), CASES, ids=lambda each: getattr(each, "stem", each))
def test_a_structure_and_a_packed_open(file, name):
    batch = ALL_MAKERS[name](*ordinary.rows())
    (found, structure), packed = pickle.loads(pickles(file)[name])
    if isinstance(batch, tr.Packed):
        assert same(tr.unflatten(structure, found).unpack(), batch.unpack())
        assert same(packed.unpack().unpack(), batch.unpack())
        return
    assert structure == tr.flatten(batch)[1]
    assert same(tr.unflatten(structure, found), batch)
    assert ordinary.alike(packed.unpack(), batch)


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_collated_batch_still_tells_fields_from_rows(file):
    assert same(unmarked(tr.uncollate(pickle.loads(pickles(file)["collated"]))), TEXTS)


def both_opened(file, name):
    """A batch from its stored `Structure`, and from its stored `Packed`."""
    (found, structure), packed = pickle.loads(pickles(file)[name])
    return tr.unflatten(structure, found), packed.unpack()


@since_columns
@pytest.mark.parametrize("name", WITH_ROWS)
def test_the_rows_need_no_rule(file, name):
    expected = tr.take(WITH_ROWS[name](*ordinary.rows()), [3, 1])
    for batch in both_opened(file, name):
        assert same(tr.take(batch, [3, 1]), expected)


@since_columns
def test_columns_follow_their_rows(file):
    for batch in both_opened(file, "columns"):
        taken, expected = tr.take(batch, [3, 1]), with_columns([3, 1])
        assert list(taken) == list(expected)
        assert same(taken.pop("row"), expected["row"])
        assert [name for name, column in taken.items() if not column.equals(expected[name])] == []


@since_columns
def test_each_scan_keeps_its_metadata(file):
    for batch in both_opened(file, "scans"):
        scans = [(scan.item(), scan.meta["id"]) for scan in tr.uncollate(batch)]
        assert scans == [(n, f"s{n}") for n in range(4)]


def test_old_names_open_before_anything_is_imported():
    code = f"""
        import pickle
        stored = pickle.load(open({str(STORED / "types-0.1.pickle")!r}, "rb"))
        print(pickle.loads(stored["collated"])["qa"], pickle.loads(stored["mapping proxy"])[1])
    """
    assert run_code(code).startswith("[['q0', 'q1'], ['a0', 'a1']] Packed(")


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_what_frames_hold_opens_too(file):
    def opened(name):
        return pickle.loads(pickles(file)[name])[1].unpack()

    assert [g.y.item() for g in opened("ordinary PyG Batch").to_data_list()] == [0, 1, 2, 3]
    entries = opened("named TensorDict")
    assert (entries.names, entries.is_locked, entries.device.type) == (["row"], True, "cpu")
    assert opened("full model").model_fields_set == {"x", "lengths", "bonus"}
    assert opened("ordinary cache").layers[0].device.type == "cpu"
    assert opened("ordinary distribution").batch_shape == (4,)
    assert (opened("deque subclass").maxlen, opened("Lists").default_factory) == (3, list)
    assert vars(own := opened("SelfDict")) is own


if __name__ == "__main__":
    # Through the module's own name, by which the pickles must know its classes.
    from tests.libraries.test_stored_types import store as store_by_name

    with (STORED / sys.argv[1]).open("xb"):
        store_by_name(STORED / sys.argv[1])
