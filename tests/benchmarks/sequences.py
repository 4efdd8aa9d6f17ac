"""Taking padding off, against indexing each field with the mask."""

from functools import partial

import torch

from tests.benchmarks.timing import micros, race, table
from tests.support import same
from transferable import unpad


def by_hand(batch, mask):
    used = mask.bool()
    return {key: value[used] for key, value in batch.items()}


def by_hand_with_layout(batch, mask):
    used, lengths = mask.bool(), mask.sum(1)
    offsets = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return by_hand(batch, used), offsets, (mask.cumsum(1) - 1)[used], int(lengths.max())


def ours(batch, mask):
    return unpad(batch, mask, batch.keys())[0]


def ours_with_layout(batch, mask):
    flat, sequences = unpad(batch, mask, batch.keys())
    return flat, sequences.offsets, sequences.position_ids, sequences.max_length


def unpadding():
    torch.manual_seed(0)
    mask = (torch.arange(1024) < torch.randint(128, 1025, (16, 1))).long()
    batch = {key: torch.randint(30000, mask.shape) for key in ("input_ids", "labels")}
    batch |= {key: torch.rand(mask.shape) for key in ("log_probs", "advantages")}
    jobs = {
        "the fields": (ours, by_hand),
        "with offsets and position ids": (ours_with_layout, by_hand_with_layout),
    }
    rows = []
    for name, functions in jobs.items():
        mine, theirs = (partial(function, batch, mask) for function in functions)
        assert same(mine(), theirs())
        times = race({"ours": mine, "theirs": theirs}, rounds=45)
        speed_up = f"{times['theirs'] / times['ours']:.2f}x"
        rows.append([name, micros(times["ours"]), micros(times["theirs"]), speed_up])
    yield "## Unpadding four `[16, 1024]` fields"
    yield table(["result", "`unpad`, in microseconds", "indexing by hand", "speed-up"], rows)
