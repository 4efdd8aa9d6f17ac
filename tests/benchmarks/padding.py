"""Padding, against `pad_sequence` and Hugging Face's collator."""

import random
from functools import partial

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DataCollatorForSeq2Seq

from tests.benchmarks.timing import micros, race, table
from tests.tokenizing import tokenizer
from transferable import apply, collate

TOKENS = {"input_ids": 4, "attention_mask": 0, "labels": -100}


def by_pad_sequence(samples, pad):
    return {
        key: pad_sequence([sample[key] for sample in samples], True, value)
        for key, value in pad.items()
    }


def against_peers():
    rng = random.Random(0)
    lengths = [rng.randint(16, 128) for _ in range(32)]
    lists = [{key: [rng.randrange(30000) for _ in range(n)] for key in TOKENS} for n in lengths]
    tensors = [{key: torch.tensor(ids) for key, ids in sample.items()} for sample in lists]
    clips = [{"audio": torch.rand(rng.randint(80_000, 160_000))} for _ in range(16)]
    collator = DataCollatorForSeq2Seq(tokenizer())
    workloads = {
        "32 samples of 3 token tensors": (tensors, TOKENS, "`pad_sequence`", by_pad_sequence),
        "16 audio clips of 5 to 10 seconds": (
            clips,
            {"audio": 0},
            "`pad_sequence`",
            by_pad_sequence,
        ),
        "32 samples of 3 token lists": (
            *(lists, TOKENS, "`DataCollatorForSeq2Seq`"),
            lambda samples, _: dict(collator(samples)),
        ),
    }
    rows = []
    for name, (samples, pad, peer, theirs) in workloads.items():
        calls = {
            "ours": partial(collate, samples, pad=pad),
            "theirs": partial(theirs, samples, pad),
        }
        assert all(apply(torch.equal, calls["ours"](), calls["theirs"]()).values())
        times = race(calls, rounds=45)
        rows.append([name, micros(times["ours"]), peer, f"{times['theirs'] / times['ours']:.2f}x"])
    yield "## Padding"
    yield table(["workload", "`collate`, in microseconds", "peer", "speed-up"], rows)
