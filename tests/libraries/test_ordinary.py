"""The ordinary form of each supported type, through every public function."""

import pickle

import numpy as np
import pytest
import torch
from tensordict import is_tensor_collection
from torch import Tensor

import transferable as tr
from tests.libraries.ordinary import ORDINARY, WITH_OWN_ROWS, WITH_ROWS, alike, rows
from tests.support import same
from transferable import distributed, ops
from transferable.testing import assert_close, check_collection


def each_of(makers):
    return pytest.mark.parametrize("make", makers.values(), ids=makers)


def doubled(tensor):
    return tensor + tensor


def flattened(batch):
    found, structure = tr.flatten(batch)
    return tr.unflatten(pickle.loads(pickle.dumps(structure)), map(doubled, found))


DOUBLINGS = {
    "apply": lambda b: tr.apply(doubled, b),
    "zip": lambda b: tr.apply(torch.add, b, b),
    "zip of three": lambda b: tr.apply(lambda _, x, y: x + y, b, b, b),
    "with path": lambda b: tr.apply_with_path(lambda _, x: x + x, b),
    "zip with path": lambda b: tr.apply_with_path(lambda _, x, y: x + y, b, b),
    "flatten": flattened,
    "drop-in": lambda b: tr.apply_to_collection(b, Tensor, doubled),
    "drop none": lambda b: tr.apply_to_collection(b, Tensor, doubled, include_none=False),
    "drop-in zip": lambda b: tr.apply_to_collections(b, b, Tensor, torch.add),
}
# The fields of these batches that hold plain numbers, which `all_reduce` asks about.
NUMBERS = ["is_initialized?", "offloading?"]
COPIES = {
    "detach": tr.detach,
    "copy": lambda b: tr.transfer(b, copy=True),
    "move": lambda b: tr.move_data_to_device(b, "cpu"),
    "pack": lambda b: pickle.loads(pickle.dumps(tr.pack(b))).unpack(),
    "prefetch": lambda b: next(iter(tr.prefetch([b], "cpu"))),
    "rebuild": lambda b: ops.rebuild(b, ops.children(b)),
    "map": lambda b: ops.map(b, lambda key, child: child),
    "zip": lambda b: ops.zip(b, [b], lambda key, child, other: other),
    "all_gather": lambda b: distributed.all_gather(b)[0],
    "all_reduce": lambda b: distributed.all_reduce(b, keep=dict.fromkeys(NUMBERS, tr.Keep.WHOLE)),
    "broadcast": distributed.broadcast,
}


@each_of(ORDINARY)
def test_every_map_reaches_every_tensor(make):
    batch = make(*rows())
    expected = [doubled(leaf) for leaf in tr.leaves(batch)]
    assert expected
    for name, double in DOUBLINGS.items():
        result = double(batch)
        assert type(result) is type(batch), name
        assert same(tr.leaves(result), expected), name
    assert same(tr.leaves(batch), tr.leaves(make(*rows())))


@each_of({name: make for name, make in ORDINARY.items() if name != "Packed"})
def test_every_copy_equals_its_input(make):
    batch = make(*rows())
    if is_tensor_collection(batch):  # A move names the device in a TensorDict, as its `.to` does.
        batch = batch.to("cpu")
    for name, copy in COPIES.items():
        assert alike(copy(batch), batch), name


@each_of(ORDINARY)
def test_moves_and_casts_floats_alone(make):
    batch = make(*rows())
    dtypes = [torch.half if x.is_floating_point() else x.dtype for x in tr.leaves(batch)]
    for moved in (
        tr.transfer(batch, "meta", torch.half),
        tr.transfer(batch, "meta", torch.half, strict=True),
        tr.pack(batch).to("meta", torch.half).unpack(),
        ops.transfer(batch, tr.Target(torch.device("meta"), torch.half)),
    ):
        assert [(x.is_meta, x.dtype) for x in tr.leaves(moved)] == [(True, d) for d in dtypes]
    assert "NOT REACHED" not in tr.describe(batch)
    check_collection(batch)


@each_of(ORDINARY)
def test_is_close_to_its_like_alone(make):
    x, y = rows()
    assert_close(make(x + 1e-7, y), make(x, y))
    with pytest.raises(AssertionError, match="not close"):
        assert_close(make(x * 2, y), make(x, y))


@each_of({name: make for name, make in ORDINARY.items() if "Packed" not in name})
def test_gives_an_array_for_every_tensor(make):
    batch = make(*rows())
    arrays = tr.to_numpy(batch)
    assert tr.leaves(arrays) == []
    assert_close(tr.leaves(arrays, on=np.ndarray), [x.numpy() for x in tr.leaves(batch)])


@each_of({**WITH_ROWS, **WITH_OWN_ROWS})
def test_splits_and_joins(make):
    batch, parts = make(*rows()), [make(*rows(0, 3)), make(*rows(3, 4))]
    assert tr.batch_size(batch) == 4
    assert alike(tr.split(batch, 3), parts)
    assert alike(tr.concat(parts), batch)
    assert len(tr.uncollate(batch)) == 4


@each_of(WITH_ROWS)
def test_collates(make):
    x, y = rows()
    assert alike(tr.collate(tr.uncollate(make(x, y))), make(x, y))


@each_of({**WITH_ROWS, **WITH_OWN_ROWS})
def test_takes_and_puts(make):
    x, y = rows()
    batch = make(x, y)
    assert alike(tr.take(batch, [3, 0, -1]), make(x[[3, 0, 3]], y[[3, 0, 3]]))
    assert alike(tr.take(batch, y > 1), make(x[2:], y[2:]))
    assert alike(tr.take(batch, slice(1, 3)), make(x[1:3], y[1:3]))
    assert alike(tr.take(batch, slice(None, None, 2)), make(x[::2], y[::2]))
    assert alike(tr.take(batch, 2), tr.uncollate(batch)[2])

    buffer = tr.take(batch, [0, 0, 0, 0])
    tr.put(buffer, [2, 1], tr.take(batch, [2, 1]))
    tr.put(buffer, -1, tr.take(batch, 3))
    assert alike(buffer, batch)
    assert alike(batch, make(*rows()))
