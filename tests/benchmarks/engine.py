"""What rules and carried objects cost, and the walks besides `apply`, on one small batch."""

from dataclasses import dataclass
from typing import Annotated

import optree
import torch
import transformers
from jax import tree_util as jax_tree
from torch import Tensor

import transferable as tr
from tests import tokenizing
from tests.benchmarks.rollouts import rollout
from tests.benchmarks.timing import micros, race, table
from tests.benchmarks.workloads import tensors
from transferable import Keep, transfer

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Plain(tr.BatchMixin):
    x: Tensor
    y: Tensor
    lengths: Tensor


@dataclass(frozen=True)
class Ruled:
    x: Tensor
    y: Tensor
    lengths: Annotated[Tensor, Keep.DEVICE]


def rules():
    nested, plain, ruled = rollout(4), Plain(*tensors(3)), Ruled(*tensors(3))
    calls = {
        "nested dict, with `keep=`": (
            lambda: transfer(nested, CPU, keep={"done": Keep.DEVICE}),
            lambda: transfer(nested, CPU),
        ),
        "nested dict, with `strict=True`": (
            lambda: transfer(nested, CPU, strict=True),
            lambda: transfer(nested, CPU),
        ),
        "record, with an annotated rule": (
            lambda: transfer(ruled, CPU),
            lambda: transfer(plain, CPU),
        ),
        "record, by `BatchMixin.to`": (lambda: plain.to(CPU), lambda: transfer(plain, CPU)),
        "record, with `strict=True`": (
            lambda: transfer(plain, CPU, strict=True),
            lambda: transfer(plain, CPU),
        ),
    }
    rows = []
    for name, (call, baseline) in calls.items():
        times = race({"call": call, "plain": baseline})
        rows.append([name, micros(times["call"]), f"{times['call'] / times['plain']:.1f}x"])
    yield "## What a rule costs"
    yield table(["`transfer` of a", "microseconds", "time against a plain `transfer`"], rows)


def carried_objects():
    objects = {
        "nothing": None,
        "a `LlamaConfig`": transformers.LlamaConfig(),
        "a fast tokenizer, with its vocabulary in Rust": tokenizing.tokenizer(),
        "a `GPT2Tokenizer` of 30,000 words and 15,000 merges": tokenizing.byte_pair_tokenizer(),
        "a Python tokenizer of 30,000 words": tokenizing.python_tokenizer(),
    }
    rows = []
    for name, obj in objects.items():
        batch = {**rollout(4), "carried": obj}
        times = race(
            {
                "searched": lambda b=batch: transfer(b, CPU),
                "spared": lambda b=batch: transfer(b, CPU, keep={"carried": Keep.AS_IS}),
            }
        )
        rows.append([name, micros(times["searched"]), micros(times["spared"])])
    yield "## What a tokenizer or a config in a batch costs"
    yield table(["`transfer` of a nested dict with", "microseconds", "under `Keep.AS_IS`"], rows)


def other_walks():
    batch = rollout(4)

    def first(x, y, z):
        return x

    def second(path, x):
        return x

    def round_trip():
        found, structure = tr.flatten(batch)
        return tr.unflatten(structure, found)

    def optree_round_trip():
        found, structure = optree.tree_flatten(batch)
        return optree.tree_unflatten(structure, found)

    calls = {
        "`leaves`": ("optree", lambda: tr.leaves(batch), lambda: optree.tree_leaves(batch)),
        "`flatten` and `unflatten`": ("optree", round_trip, optree_round_trip),
        "zip of three": (
            "JAX",
            lambda: tr.apply(first, batch, batch, batch),
            lambda: jax_tree.tree_map(first, batch, batch, batch),
        ),
        "`apply_with_path`": (
            "JAX",
            lambda: tr.apply_with_path(second, batch),
            lambda: jax_tree.tree_map_with_path(second, batch),
        ),
    }
    rows = []
    for name, (peer, ours, theirs) in calls.items():
        times = race({"ours": ours, "theirs": theirs})
        rows.append([name, micros(times["ours"]), peer, f"{times['theirs'] / times['ours']:.2f}x"])
    yield "## Other walks, on a nested dict of eight tensors"
    yield table(["call", "microseconds", "peer", "speed against it"], rows)
