"""The buffer that the tests of buffers on disk share. Release 0.3 wrote it into `STORED`.

To store a release's buffer, call `filled` under that release, with a new folder beside `STORED`.
"""

from pathlib import Path

import numpy as np
import torch

from tests.samples import Frozen
from tests.support import t
from transferable import Axis, Keep, allocate, collate, put

STORED = Path(__file__).parent.with_name("stored") / "buffer-0.3"
KEEP = {"state": Axis(1), "mean": Keep.WHOLE, "task": Keep.WHOLE}


def sample(n=0):
    obs = {"pixels": np.full((2, 2), n, np.uint8), "../up/and away": torch.tensor(n).bfloat16()}
    rest = {"state": torch.full((3, 2), n), "done": n == 2, "mean": t(), "task": "sort", "no": None}
    return Frozen(obs, rest)


def opened(folder):
    return allocate(sample(), 4, path=folder, keep=KEEP)


def filled(folder):
    buffer = opened(folder)
    for n in range(4):
        put(buffer, n, sample(n), keep=KEEP)
    return buffer


EXPECTED = collate(map(sample, range(4)), keep=KEEP)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}
