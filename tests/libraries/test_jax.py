"""A new kind of array needs no edit to the package. This file adds JAX's, which are immutable."""

from dataclasses import dataclass
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import transferable as tr
from tests.support import same, t
from transferable import Axis, Keep, Pad, StructureError
from transferable._dispatch.leaf_kind import LeafKind, register_kind


class JaxKind(LeafKind):
    def as_tensor(self, value):
        return torch.from_numpy(np.array(value))

    def from_tensor(self, tensor):
        return jnp.asarray(tensor.numpy())


register_kind("jaxlib._jax.ArrayImpl", JaxKind())


@dataclass(frozen=True)
class Step:
    tokens: Annotated[object, Pad(0)]
    state: Annotated[object, Axis(1)]
    weights: Annotated[object, Keep.WHOLE]
    text: list


def steps(array, start=0, width=4):
    tokens = [[0, 1, 2, 0, 0], [0, 3, 0, 0, 0], [0, 4, 5, 0, 0]]
    return Step(
        array(np.array(tokens, np.int32)[:, :width] * (start + 1)),
        array(np.arange(12, dtype=np.float32).reshape(2, 3, 2) + start),
        array(np.ones(5, np.float32)),
        [f"text {start + n}" for n in range(3)],
    )


def rollout(array):
    return tr.stack([steps(array), steps(array, 10)])


def unpadded(batch):
    flat, sequences = tr.unpad(batch, batch.tokens)
    return flat, sequences.pad(flat.tokens, -1)


MASK = [True, False, True]
# Each is given the function that makes an array, of JAX or of torch.
CALLS = {
    "batch_size": lambda array: tr.batch_size(steps(array)),
    "take": lambda array: tr.take(steps(array), [2, 0, -1]),
    "take by an array": lambda array: tr.take(steps(array), array(np.array([2, 0]))),
    "take by a mask": lambda array: tr.take(steps(array), array(np.array(MASK))),
    "take a slice": lambda array: tr.take(steps(array), slice(1, None)),
    "take a sample": lambda array: tr.take(steps(array), 1),
    "take cells": lambda array: tr.take(rollout(array), (t(0, 1), t(2, 0))),
    "take a column": lambda array: tr.take(rollout(array), (slice(None), 1)),
    "split": lambda array: tr.split(steps(array), 2),
    "uncollate": lambda array: tr.uncollate(steps(array)),
    "concat": lambda array: tr.concat([steps(array), steps(array, 10)]),
    "concat with padding": lambda array: tr.concat([steps(array, width=2), steps(array, 10)]),
    "concat with pad=": lambda array: tr.concat(
        [steps(array, width=2), steps(array, 10)], pad={"tokens": Pad(-1, side="left")}
    ),
    "concat of losses": lambda array: tr.concat([array(np.array(n, np.float32)) for n in (1, 2)]),
    "counted rows": lambda array: tr.take(
        {"n": array(np.array([2, 0, 1], np.int32)), "x": steps(array).tokens},
        [2, 0],
        keep={"x": Axis(counts="n")},
    ),
    "stack": lambda array: tr.stack([steps(array), steps(array, 10)], dim=1),
    "reshape": lambda array: tr.reshape(rollout(array), -1, ndim=2),
    "where": lambda array: tr.where(MASK, steps(array), steps(array, 10)),
    "where with a number": lambda array: tr.where(MASK, 0, steps(array), keep={"text": Keep.AS_IS}),
    "trim": lambda array: tr.trim(steps(array), steps(array).tokens),
    "trim to a side": lambda array: tr.trim(steps(array), steps(array).tokens, align="right"),
    "trim along an Axis": lambda array: tr.trim(
        steps(array).state, steps(array).tokens[:, :2], keep=Axis(1)
    ),
    "unpad": lambda array: unpadded(steps(array)),
    "copy": lambda array: tr.transfer(steps(array), copy=True),
}


def with_tensors(batch):
    return tr.apply(JaxKind().as_tensor, batch, on=jax.Array)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_the_result_is_that_for_tensors_in_arrays_of_jax(call):
    result = call(jnp.asarray)
    assert tr.leaves(result) == []
    assert same(with_tensors(result), call(torch.from_numpy))


@pytest.mark.parametrize("pad", [None, {"tokens": Pad(7, multiple_of=8)}])
def test_collate_makes_tensors_of_them_as_of_numpys(pad):
    def samples(array):
        return [tr.take(steps(array, start, width), 0) for start, width in ((0, 2), (10, 4))]

    batch = tr.collate(samples(jnp.asarray), pad=pad)
    assert (type(batch.tokens), batch.state.shape) == (torch.Tensor, (2, 2, 2))
    assert same(with_tensors(batch), tr.collate(samples(torch.from_numpy), pad=pad))


def test_a_list_of_them_follows_the_rule_for_arrays():
    images, labels = jnp.zeros((3, 2)), jnp.arange(3)
    assert tr.batch_size([images, labels]) == 3
    assert tr.batch_size({"samples": [images, images]}) == 2


def test_the_rule_for_dtypes_holds():
    with pytest.raises(StructureError, match="would change some values"):
        tr.concat([jnp.array([2**24 + 1]), jnp.array([0.5])])


def test_they_join_no_other_kind():
    with pytest.raises(StructureError, match="cannot be paired"):
        tr.concat([jnp.ones(2), np.ones(2, np.float32)])


def test_a_put_is_refused_before_any_write():
    buffer = {"x": torch.zeros(2), "y": jnp.zeros(2)}
    with pytest.raises(StructureError, match=r"At batch\['y'\]: this array is read-only"):
        tr.put(buffer, 0, {"x": 1.0, "y": 1.0})
    assert not buffer["x"].any()
