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

    def ragged(count, longest, *trailing):
        sizes = [rng.randint(longest // 2, longest) for _ in range(count)]
        samples = [{"x": torch.rand(size, *trailing)} for size in sizes]
        return samples, {"x": 0}, "`pad_sequence`", by_pad_sequence

    collator = DataCollatorForSeq2Seq(tokenizer())
    workloads = {
        "32 samples of 3 token tensors": (tensors, TOKENS, "`pad_sequence`", by_pad_sequence),
        "16 audio clips of 5 to 10 seconds": ragged(16, 160_000),
        "16 spectrograms of 500 to 1,000 frames": ragged(16, 1000, 80),
        "32 samples of 10 to 20 boxes": ragged(32, 20, 4),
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
