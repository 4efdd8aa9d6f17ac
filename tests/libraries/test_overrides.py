"""An override that only calls the old implementation changes no result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import is_tensor_collection
from torch_geometric.data import TemporalData

import transferable as tr
from tests.libraries.ordinary import rows
from tests.libraries.test_stored_types import MAKERS
from transferable import Keep, ops


@dataclass
class Outer:
    it: object
    beside: torch.Tensor


@dataclass
class Uncast:
    batch: Annotated[Outer, Keep.DTYPE]


CONTENTS = {
    "tensors": rows,
    "a number": lambda: (rows()[0], 3),
    "text": lambda: ("question", "answer"),
    "a list of text": lambda: (rows()[0], list("abcd")),
    "a constant list": lambda: ([224, 224], None),
}


def put_into_a_copy(batch):
    buffer = tr.take(batch, [0, 0, 0])
    tr.put(buffer, [2], tr.take(batch, [1]))
    return buffer


FUNCTIONS = {
    "apply": lambda b: tr.apply(torch.neg, b),
    "on ints": lambda b: tr.apply(lambda n: n + 1, b, on=int),
    "zip": lambda b: tr.apply(lambda x, y: x + y, b, b, on=(int, torch.Tensor)),
    "zip of three": lambda b: tr.apply(lambda x, y, z: z, b, b, b),
    "with path": lambda b: tr.apply_with_path(lambda path, x: x + len(str(path)), b),
    "drop none": lambda b: tr.apply_to_collection(
        b, (int, str), lambda _: None, include_none=False
    ),
    "drop-in zip": lambda b: tr.apply_to_collections(b, b, torch.Tensor, torch.add),
    "leaves": lambda b: tr.leaves(b, on=(int, str, torch.Tensor)),
    "flatten": lambda b: tr.unflatten(*tr.flatten(b)[::-1]),
    "transfer": lambda b: tr.transfer(b, "meta", torch.half, strict=True),
    "rule above": lambda b: tr.transfer(Uncast(b), "meta", torch.half),
    "pack": lambda b: tr.pack(b).to(torch.double).unpack(),
    "batch_size": tr.batch_size,
    "split": lambda b: tr.split(b, 1),
    "uncollate": tr.uncollate,
    "take": lambda b: [tr.take(b, index) for index in ([1, 0, 1], [], slice(1, None), -1)],
    "put": put_into_a_copy,
    "concat": lambda b: tr.concat([b, b]),
    "collate": lambda b: tr.collate([b, b]),
}


def outcome(function, batch):
    """The result of the call, or the name of the error that it raises."""
    try:
        return function(batch)
    except (tr.TransferableError, RuntimeError, TypeError, ValueError, AttributeError) as error:
        return type(error).__name__


def summary(result):
    """A result's structure and tensors. Call it with no override in place, to read both alike."""
    found, structure = tr.flatten(result)
    values = [(x.dtype, x.device, x.shape if x.is_meta else x.tolist()) for x in found]
    return repr(structure), values


def is_changed_by_design(function, inner, operation, outcome):
    """Whether overriding `operation` for `inner` is meant to change what `function` gives."""
    cls, has_tensors = type(inner), bool(tr.leaves(inner))
    # A sequence that is described by operations may have state, so it never becomes Rows.
    if operation in (ops.children, ops.rebuild, ops.map):
        return function == "take" and issubclass(cls, Sequence) and not has_tensors
    # With its own `take` or `split`, a type's rows are no longer taken to be its children's.
    if operation not in (ops.take, ops.split):
        return False
    if function == "put":
        return isinstance(outcome, str) and outcome == "StructureError"
    # With its own `batch_size` as well, a sample is a batch of one.
    return cls is TemporalData and function in ("uncollate", "take")


def check(name, operation, contents, size):
    """Assert that a pass-through override of `operation` changes no function's outcome."""
    try:
        inner = MAKERS[name](*CONTENTS[contents]())
    except (AttributeError, AssertionError, IndexError, RuntimeError, TypeError, ValueError):
        assert contents != "tensors"
        return
    batch, cls = Outer(inner, torch.ones(size)), type(inner)
    before = {key: outcome(function, batch) for key, function in FUNCTIONS.items()}
    old = operation.dispatch(cls)
    # The override goes by another name for the class, so that `unregister` removes nothing else.
    subject = f"{__name__}.overridden"
    globals()["overridden"] = cls
    operation.register(subject, lambda *arguments: old(*arguments))
    try:
        after = {key: outcome(function, batch) for key, function in FUNCTIONS.items()}
    finally:
        globals()["overridden"] = None
        tr.unregister(subject)
    for key in FUNCTIONS:
        if not is_changed_by_design(key, inner, operation, after[key]):
            assert summary(after[key]) == summary(before[key]), key
    if is_tensor_collection(inner):
        assert after["transfer"].it.device == before["transfer"].it.device


OPERATIONS = [getattr(ops, name) for name in ops.__all__]


@pytest.mark.parametrize("name", MAKERS)
def test_every_operation_on_every_type(name):
    for operation in OPERATIONS:
        check(name, operation, "tensors", 4)


@settings(max_examples=300)
@given(
    st.sampled_from(sorted(MAKERS)),
    st.sampled_from(OPERATIONS),
    st.sampled_from(sorted(CONTENTS)),
    st.sampled_from([2, 4]),
)
def test_with_any_contents(name, operation, contents, size):
    check(name, operation, contents, size)
