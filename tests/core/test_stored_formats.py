"""What a release stored opens in every later one. Never rewrite a file in `stored/`."""

import pickle
from collections import OrderedDict, UserDict, defaultdict, deque
from pathlib import Path
from types import MappingProxyType, SimpleNamespace

import torch

from tests.core.test_module_mixin import Net
from tests.samples import Frozen, Graph, Point, TaggedList
from tests.support import same, t
from transferable import unflatten

STORED = Path(__file__).with_name("stored")


def stored_batch():
    shared, image = t(), torch.arange(24.0).view(1, 2, 3, 4)
    return {
        "records": [Frozen(shared, Point(t(1), "text")), SimpleNamespace(a=torch.tensor(True))],
        "custom": Graph(shared, [image.to(memory_format=torch.channels_last)], "name"),
        "sequences": (deque([t(1j)], 3), TaggedList(t(5.0), [None])),
        "mappings": [OrderedDict(a=1), defaultdict(list), UserDict(a=t()), MappingProxyType({})],
        "kept": t(1001.0),
    }


def load(name):
    return pickle.loads((STORED / name).read_bytes())


def test_packed_format_1():
    packed = load("packed-1.pickle")  # pack(stored_batch(), keep={"kept": Keep.DTYPE})
    batch = packed.unpack()
    assert same(batch, stored_batch())
    assert batch["custom"].x is batch["records"][0].x
    assert (batch["custom"].name, batch["sequences"][0].maxlen) == ("name", 3)
    assert packed.to(torch.bfloat16).unpack()["kept"].item() == 1001


def test_structure_format_1():
    found, structure = load("structure-1.pickle")  # flatten(stored_batch())
    assert same(unflatten(structure, found), stored_batch())


def test_module():
    module = load("module-1.pickle")  # Net().half()
    assert (type(module), module.dtype) == (Net, torch.half)
    assert module.double().anchors[0].dtype == torch.double
