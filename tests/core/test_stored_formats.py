"""What a release stored opens in every later one. Never rewrite a file in `stored/`.

To store a release's files, run this module under that release, with its version as the argument.
"""

import pickle
import sys
from collections import OrderedDict, UserDict, defaultdict, deque
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType, SimpleNamespace
from typing import Annotated

import pytest
import torch

import transferable as tr
from tests.core.devices.test_module_mixin import Net
from tests.samples import Frozen, Graph, Point, TaggedList
from tests.support import TRACES_WHOLE, same, t, unmarked
from transferable import Axis, Fields, Keep, Pad, Rows, unflatten

STORED = Path(__file__).with_name("stored")
# The stored modules know their class by the name that its file had then.
sys.modules["tests.core.test_module_mixin"] = sys.modules[Net.__module__]
every_release = pytest.mark.parametrize("release", ["0.1", "0.2", "0.3", "0.4"])
since_rows = pytest.mark.parametrize("release", ["0.2", "0.3", "0.4"])
since_fields = pytest.mark.parametrize("release", ["0.4"])


def stored_batch():
    shared, image = t(), torch.arange(24.0).view(1, 2, 3, 4)
    return {
        "records": [Frozen(shared, Point(t(1), "text")), SimpleNamespace(a=torch.tensor(True))],
        "custom": Graph(shared, [image.to(memory_format=torch.channels_last)], "name"),
        "sequences": (deque([t(1j)], 3), TaggedList(t(5.0), [None])),
        "mappings": [OrderedDict(a=1), defaultdict(list), UserDict(a=t()), MappingProxyType({})],
        "kept": t(1001.0),
    }


@dataclass(frozen=True)
class Example(tr.BatchMixin):
    ids: Annotated[torch.Tensor, Pad(-1)]
    boxes: Annotated[torch.Tensor, Keep.LIST]
    extra: dict


RULES = {"state": Axis(1), "image": Keep.LIST, "mean": (Keep.WHOLE, Keep.DTYPE)}


def examples():
    def extra(n):
        state, image = torch.full((3, 2), float(n)), torch.ones(3, n, 2)
        return {"state": state, "image": image, "mean": t(1.0), "qa": [f"q{n}", f"a{n}"]}

    return [Example(torch.arange(n), torch.ones(n, 4), extra(n)) for n in (1, 2)]


FIELD_RULES = {"maps": Keep.FIELDS, "patches": Axis(counts="grid")}


def with_fields():
    """Two rows, whose lists and counts can be read only by `FIELD_RULES`."""
    maps = [torch.arange(2.0 * width).view(2, width) for width in (1, 2, 3)]
    return {"maps": maps, "grid": torch.tensor([[1, 2], [3, 1]]), "patches": torch.arange(5)}


def uneven():
    """Sizes that leave gaps in a buffer, or are flattened to avoid wide ones."""
    shapes = [(3,), (1, 3), (), (1, 101), (2, 101), (0, 2), (5,)]
    return [torch.arange(torch.Size(shape).numel() * 1.0).view(shape) for shape in shapes]


class Scaled(torch.nn.Module):
    def forward(self, batch):
        return tr.apply(lambda x: x * 2, batch)


def exported_input():
    return Example(t(), t(3.0), {"tag": "text", "rows": Rows([t()]), "at": Point(1, None)})


def store(release):
    batch = tr.collate(examples(), keep=RULES)
    pairs = tr.collate([[t(1.0), t(2.0)]] * 3)
    ids = torch.tensor([[0, 5, 6], [7, 0, 0]])
    contents = {
        "packed": tr.pack(stored_batch(), keep={"kept": Keep.DTYPE}),
        "structure": tr.flatten(stored_batch()),
        "module": Net().half(),
        "rows": (batch, tr.pack(batch, keep=RULES), tr.flatten(batch), RULES, Pad(1, side="left")),
        "uneven": tr.pack(uneven()),
        "fields": (pairs, tr.pack(with_fields(), keep=FIELD_RULES), FIELD_RULES),
        "pads": (Pad(0), Pad(0, side="left", multiple_of=4)),
        "sequences": tr.unpad(ids, ids != 0),
    }
    for name, content in contents.items():
        with (STORED / f"{name}-{release}.pickle").open("xb") as file:
            pickle.dump(content, file)
    program = torch.export.export(Scaled(), (exported_input(),), strict=False)
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It names the folders of whoever ran this.
    with (STORED / f"export-{release}.pt2").open("xb") as file:
        torch.export.save(program, file)


def load(name, release):
    return pickle.loads((STORED / f"{name}-{release}.pickle").read_bytes())


@every_release
def test_packed(release):
    packed = load("packed", release)
    batch = packed.unpack()
    assert same(batch, stored_batch())
    assert batch["custom"].x is batch["records"][0].x
    assert (batch["custom"].name, batch["sequences"][0].maxlen) == ("name", 3)
    assert packed.to(torch.bfloat16).unpack()["kept"].item() == 1001


@every_release
def test_structure(release):
    found, structure = load("structure", release)
    assert same(unflatten(structure, found), stored_batch())


@every_release
def test_module(release):
    module = load("module", release)
    assert (type(module), module.dtype) == (Net, torch.half)
    assert module.double().anchors[0].dtype == torch.double


@since_rows
def test_a_collated_batch_keeps_its_rows(release):
    batch, packed, (found, structure), rules, pad = load("rows", release)
    assert (rules, pad.side, tr.batch_size(packed)) == (RULES, "left", 2)
    for each in (batch, packed.unpack(), unflatten(structure, found)):
        assert same(unmarked(tr.take(each, 1, keep=rules)), examples()[1])


@since_fields
def test_fields_stay_fields(release):
    pairs, packed, rules = load("fields", release)
    assert same(pairs, Fields([torch.ones(3, 1), torch.full((3, 1), 2.0)]))
    assert (rules, tr.batch_size(pairs), tr.batch_size(packed)) == (FIELD_RULES, 3, 2)
    assert same(unmarked(packed.unpack()), with_fields())
    assert tr.take(packed.unpack(), [1], keep=rules)["patches"].tolist() == [2, 3, 4]


@since_fields
def test_a_pad_knows_whether_its_side_and_size_were_given(release):
    plain, left = load("pads", release)
    assert (plain, left) == (Pad(0), Pad(0, side="left", multiple_of=4))
    samples = [Example(torch.arange(n), t(), {}) for n in (1, 2)]
    assert tr.collate(samples, pad=left).ids.tolist() == [[-1, -1, -1, 0], [-1, -1, 0, 1]]


@since_fields
def test_sequences_put_the_padding_back(release):
    flat, sequences = load("sequences", release)
    assert sequences.pad(flat).tolist() == [[0, 5, 6], [7, 0, 0]]
    assert (sequences.offsets.tolist(), sequences.position_ids.tolist()) == ([0, 2, 3], [0, 1, 0])
    assert (sequences.lengths.tolist(), sequences.max_length) == ([2, 1], 2)


@since_rows
def test_a_pad_gives_its_side_to_an_annotated_field(release):
    *_, pad = load("rows", release)
    samples = [Example(t(*ids), t(3.0), {}) for ids in ([5], [6, 7])]
    assert tr.collate(samples, pad=pad).ids.tolist() == [[-1, 5], [6, 7]]


@pytest.mark.parametrize(
    "name",
    [
        "_ops.devices.module_mixin.DeviceDtypeModuleMixin",
        "_ops.devices.batch_mixin.BatchMixin",
        "_ops.rows.collate.collate",
        "_core.handler.Handler",
        "_loading.arrays.to_torch",
        "_rows.sequences.trim",
    ],
)
def test_a_public_name_is_found_in_the_module_that_had_it(name):
    module, _, last = name.rpartition(".")
    assert pickle.loads(f"ctransferable.{module}\n{last}\n.".encode()) is getattr(tr, last)


@since_rows
def test_a_layout_with_gaps(release):
    assert same(load("uneven", release).unpack(), uneven())


@pytest.mark.skipif(not TRACES_WHOLE, reason="torch 2.13 wrote it, and older ones cannot read it")
@since_rows
def test_a_saved_export(release):
    with torch.serialization.safe_globals([Example, Point]):
        module = torch.export.load(STORED / f"export-{release}.pt2").module()
    assert same(module(exported_input()), Scaled()(exported_input()))


if __name__ == "__main__":
    # Through the module's own name, by which the pickles must know its classes.
    from tests.core.test_stored_formats import store as store_by_name

    store_by_name(sys.argv[1])
