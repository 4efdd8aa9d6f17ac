"""Taking padding off against plain indexing, and planning groups of rows."""

import math
from functools import partial

import torch

from tests.benchmarks.timing import micros, race, table
from tests.support import same
from transferable import partition, trim, unpad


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


def four_fields(shape):
    batch = {key: torch.randint(30000, shape) for key in ("input_ids", "labels")}
    return batch | {key: torch.rand(shape) for key in ("log_probs", "advantages")}


def unpadding():
    torch.manual_seed(0)
    mask = (torch.arange(1024) < torch.randint(128, 1025, (16, 1))).long()
    batch = four_fields(mask.shape)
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


def flush_left_by_hand(batch, mask):
    """Unlike `trim`, it relies on rows that have tokens, with no gaps between them."""
    columns = (mask.argmax(1, keepdim=True) + torch.arange(int(mask.sum(1).max()))) % mask.shape[1]
    return {key: value.gather(1, columns) for key, value in batch.items()}


def aligning():
    torch.manual_seed(0)
    rows = []
    for count, width in ((16, 1024), (256, 4096)):
        prompts, completions = torch.randint(16, width // 2, (2, count, 1))
        from_middle = torch.arange(width) - width // 2
        mask = ((-prompts <= from_middle) & (from_middle < completions)).long()
        batch = four_fields(mask.shape)
        mine = partial(trim, batch, mask, batch.keys(), align="left")
        theirs = partial(flush_left_by_hand, batch, mask)
        assert same(mine(), theirs())
        times = race({"ours": mine, "theirs": theirs})
        speed_up = f"{times['theirs'] / times['ours']:.2f}x"
        rows.append([f"`[{count}, {width}]`", *map(micros, times.values()), speed_up])
    yield "## Aligning four fields on the left"
    yield table(["shape", "`trim(align=)`, in microseconds", "`gather` by hand", "speed-up"], rows)


def over_the_least(costs, groups, options):
    """How far a plan lies above a bound that no plan can beat, which counts no padding."""
    if "budget" in options:
        return len(groups) / math.ceil(costs.sum() / options["budget"]) - 1
    each = [costs[rows] for rows in groups]
    greatest = max(x.max() * len(x) if options.get("padded") else x.sum() for x in each)
    return int(greatest) * len(groups) / int(costs.sum()) - 1


def partitioning():
    torch.manual_seed(0)
    plans = [{"budget": 4096}, {"parts": 8}]
    plans += [{**options, "padded": True} for options in plans]
    rows = []
    for count in (512, 100_000):
        costs = torch.randint(10, 2001, (count,))
        for options in plans:
            plan = partial(partition, costs, **options)
            seconds, groups = race({"ours": plan}, rounds=3)["ours"], plan()
            written = ", ".join(f"{key}={value}" for key, value in options.items())
            excess = f"{over_the_least(costs, groups, options):.2%}"
            rows.append([f"`{written}`", f"{count:,}", f"{seconds * 1e3:.1f}", excess])
    yield "## Partitioning rows of 10 to 2,000 tokens"
    yield (
        "The excess is in the number of groups for a budget, and in the costliest group for parts. "
        "It is measured against a perfect split with no padding."
    )
    yield table(["plan", "rows", "milliseconds", "excess"], rows)
