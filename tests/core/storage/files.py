"""What the tests of `save` and `load` share.

To store the file of a new format, save `every_kind()` into `stored/`. Never rewrite one there.
"""

import enum
import math
import tempfile
from collections import defaultdict, deque
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import torch
from safetensors import safe_open

from tests.samples import Frozen, MirrorDict, Point, SelfDict, TaggedList, Wrapped
from tests.support import t
from transferable import Fields, Rows, load, save


class Color(enum.Enum):
    RED = "red"


class Rights(enum.IntFlag):
    READ = 1
    WRITE = 2


def every_kind():
    """A batch with each kind of node of format 1."""
    tied = t()
    return {
        "tensors": Fields([tied, tied, t(1j).cdouble(), torch.nn.Parameter(t(3.0).bfloat16())]),
        "arrays": (np.arange(2), np.array(["a", "bc"]), np.array([None, 1], object)),
        "scalars": [np.float32(0.5), np.datetime64("2001-02-03")],
        "numbers": Rows([None, True, 1, 2**64, 0.5, math.inf, 1j, range(3)]),
        "text": ["é", b"\xff", bytearray(b"a")],
        # In a set, which goes by `==`. The attributes of equal paths differ by what they cached.
        "paths": {Path("a"), PurePosixPath("b"), PureWindowsPath("c")},
        "torch": [torch.half, torch.device("cpu"), torch.Size([2, 3])],
        "keys": {1: {2}, ("a", None): frozenset([3]), Color.RED: Rights.READ | Rights.WRITE},
        "records": Frozen(Point(t(4), 5), TaggedList("tag", [t(6)])),
        "mappings": [MirrorDict(x=t(7)), SelfDict(x=8), Wrapped("tag", {"x": t(9)})],
        "settings": [deque([1], 2), defaultdict(list, x=[1])],
    }


def reloaded(batch, *classes, **options):
    with tempfile.TemporaryDirectory() as folder:
        save(batch, Path(folder, "batch.safetensors"))
        return load(Path(folder, "batch.safetensors"), *classes, **options)


def metadata_of(file):
    with safe_open(file, "pt") as opened:
        return opened.metadata()["transferable"]
