"""Several batch dimensions: `stack`, `reshape`, indices, `where`, `allocate` and `to_torch`."""

import random
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pytest
import torch
from torch.distributions import Normal

import transferable as tr
from tests.samples import Frozen, Plain
from tests.support import same, t, unmarked
from transferable import Axis, Fields, Keep, Rows, StructureError, put, reshape, stack, take, where


@dataclass
class Step:
    obs: dict
    state: Annotated[torch.Tensor, Axis(1)]
    name: object
    task: Annotated[str, Keep.WHOLE] = "sort"


def names(ids):
    return f"s{int(ids)}" if ids.ndim == 0 else Rows(map(names, ids))


def batch_of(ids):
    """Every value of a sample shows its id, whatever the shape of `ids`."""
    wide = ids[..., None].repeat(*[1] * ids.ndim, 2)
    obs = {"x": wide.float(), "array": wide.numpy().copy(), "u16": ids.to(torch.uint16)}
    return Step(obs, torch.stack([wide, -wide, wide]), names(ids))


def equal(first, second):
    return same(unmarked(first), unmarked(second))


def grid(*shape):
    return torch.arange(torch.Size(shape).numel()).view(shape)


def test_a_rollout_is_stacked_flattened_and_shuffled():
    steps = [
        {"reward": torch.tensor([2.0 * n, 2 * n + 1]), "env": [f"s{2 * n}", f"s{2 * n + 1}"]}
        for n in range(3)
    ]
    rollout = stack(steps)
    assert same(rollout, {"reward": grid(3, 2).float(), "env": names(grid(3, 2))})
    order = torch.randperm(6)
    assert equal(
        take(reshape(rollout, -1, ndim=2), order), {"reward": order * 1.0, "env": names(order)}
    )


def draw_index(rng, shape):
    def ints(size, *sizes):
        return (
            torch.tensor([rng.randrange(-size, size) for _ in range(torch.Size(sizes).numel())])
            .long()
            .view(sizes)
        )

    parts, dim, together = [], 0, rng.choice([(2,), (3, 2), (0,)])
    while dim < len(shape) and (not parts or rng.random() < 0.8):
        kind, size = rng.choice(["int", "slice", "tensor", "column", "mask"]), shape[dim]
        if kind == "mask" and not any(isinstance(part, torch.Tensor) for part in parts):
            sizes = shape[dim : dim + rng.randint(1, 2)]
            return (*parts, ints(2, *sizes) > 0)
        if kind == "int":
            parts.append(rng.randrange(-size, size))
        elif kind in ("slice", "mask"):
            parts.append(
                slice(rng.choice([None, 1, -2]), rng.choice([None, 2, -1]), rng.randint(1, 2))
            )
        else:
            parts.append(ints(size, *together) if kind == "tensor" else ints(size, 1))
        dim += 1
    return tuple(parts) if len(parts) > 1 or rng.random() < 0.5 else parts[0]


@pytest.mark.parametrize("seed", range(300))
def test_an_index_means_what_it_does_in_torch(seed):
    rng = random.Random(seed)
    ids = grid(*[rng.randint(1, 4) for _ in range(rng.randint(1, 3))])
    index, batch = draw_index(rng, ids.shape), batch_of(ids)
    assert equal(take(batch, index), batch_of(ids[index]))

    new, expected = grid(*ids[index].shape) + 100, ids.flatten().tolist()
    for cell, value in zip(ids[index].flatten().tolist(), new.flatten().tolist(), strict=True):
        expected[cell] = value
    put(batch, index, batch_of(new))
    assert equal(batch, batch_of(torch.tensor(expected).view(ids.shape)))


@pytest.mark.parametrize("seed", range(100))
def test_reshape_stack_and_where_agree_with_torch(seed):
    rng = random.Random(seed)
    ids = grid(*[rng.randint(1, 4) for _ in range(rng.randint(1, 3))])
    batch, other, ndim = batch_of(ids), batch_of(ids + 100), rng.randint(1, ids.ndim)
    shape = rng.choice([(-1,), (1, -1), (-1, ids.shape[0]), ids.shape[:ndim][::-1]])
    total = ids.shape[:ndim].numel()
    expected = ids.reshape(*torch.empty(total).view(shape).shape, *ids.shape[ndim:])
    assert equal(reshape(batch, shape, ndim=ndim), batch_of(expected))
    dim = rng.randint(0, ids.ndim)
    assert equal(stack([batch, other], dim), batch_of(torch.stack([ids, ids + 100], dim)))
    mask = torch.tensor([rng.random() < 0.5 for _ in range(total)]).view(ids.shape[:ndim])
    picked = torch.where(mask.view(*mask.shape, *[1] * (ids.ndim - ndim)), ids, ids + 100)
    assert equal(where(mask, batch, other), batch_of(picked))


def test_views_where_torch_gives_them():
    batch = {"x": torch.zeros(2, 3), "array": np.zeros((2, 3))}
    for view in (reshape(batch, -1, ndim=2), take(batch, (slice(None), 0))):
        view["x"][0] += 1
        view["array"][0] += 1
    assert batch["x"][0, 0] == batch["array"][0, 0] == 2


def test_rows_of_rows_follow_every_function():
    ids, keep = grid(3, 2), Axis(1)

    def of(ids):
        return {"x": ids.clone(), "names": names(ids)}

    batch = of(ids)
    assert same(take(batch, [1, 1, 0], keep=keep), of(ids[:, [1, 1, 0]]))
    assert same(tr.concat(tr.split(batch, 1, keep=keep), keep=keep), batch)
    assert same(tr.collate(tr.uncollate(batch, keep=keep), keep=keep), batch)
    assert same(tr.collate(tr.uncollate(batch)), batch)
    assert same(stack([batch, batch], keep=keep), of(torch.stack([ids, ids], 1)))
    put(batch, 0, of(t(7, 8, 9)), keep=keep)
    assert same(batch, of(t([7, 1], [8, 3], [9, 5])))
    with pytest.raises(StructureError, match=r"\['names'\]: .*Rows of Rows"):
        take(unmarked(batch), [0], keep=keep)


def test_a_put_into_one_row_of_a_list_leaves_the_others():
    for lists in (Rows([Rows("ab")] * 2), take(Rows([Rows("ab")]), [0, 0])):
        put(lists, (0, 1), "x")
        put(lists, 1, ("c", "d"))
        assert same(lists, Rows([Rows("ax"), Rows("cd")]))


def test_inner_lengths_are_checked_when_they_are_used():
    ragged = {"x": torch.zeros(2, 2), "names": Rows([Rows("ab"), Rows("c")])}
    assert take(ragged, [1])["names"] == [["c"]]
    for call in (lambda: reshape(ragged, -1, ndim=2), lambda: take(ragged, (1, 0))):
        with pytest.raises(StructureError, match=r"\['names'\]: a row of this list has 1 items"):
            call()


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        (torch.zeros(2), "lacks 2 batch dimensions"),
        (["a", "b"], "Rows of Rows"),
        ([[1, 2, 3], [4, 5, 6]], "Rows of Rows"),
        (torch.zeros(2, 3).to_sparse(), "has one batch dimension"),
        (torch.nn.utils.rnn.pack_sequence([t(), t()]), "has one batch dimension"),
    ],
)
def test_what_has_no_second_dimension_says_so(value, complaint):
    batch = {"x": torch.zeros(2, 3), "it": value}
    for call in (lambda: reshape(batch, -1, ndim=2), lambda: take(batch, (0, 0))):
        with pytest.raises(StructureError, match=rf"At batch\['it'\]: .*{complaint}"):
            call()


def test_a_counted_field_has_one_dimension():
    batch, keep = {"n": t(1, 2), "x": t(1, 2, 3)}, {"x": Axis(counts="n")}
    for call in (
        lambda: stack([batch], keep=keep),
        lambda: reshape(batch, (1, 2), keep=keep),
        lambda: take(batch, [[0]], keep=keep),
    ):
        with pytest.raises(StructureError, match=r"\['x'\]: a counted field has one batch dim"):
            call()
    other = {"n": t(2, 0), "x": t(8, 9)}
    assert same(where([False, True], batch, other, keep=keep), {"n": t(2, 2), "x": t(8, 9, 2, 3)})


def test_stack_stacks_losses_and_needs_the_rest_to_agree():
    def step(loss, task="a", size=2):
        return {"x": torch.ones(size), "loss": torch.tensor(loss), "task": task}

    assert stack([step(1), step(2)])["loss"].tolist() == [1, 2]
    with pytest.raises(StructureError, match=r"\['task'\]: the values differ"):
        stack([step(1), step(1, "b")])
    with pytest.raises(StructureError, match="differ in size"):
        stack([step(1), step(1, size=3)])
    with pytest.raises(StructureError, match=r"\[0\]: the shapes differ"):
        stack([(torch.ones(2, 1),), (torch.ones(2, 2),)])
    with pytest.raises(StructureError, match=r"\['names'\]: .*Axis\(0\)"):
        stack([{"x": torch.ones(3, 2), "names": ["a", "b"]}], keep=Axis(1))


@pytest.mark.parametrize(
    "index", [(0, 3), (2, 0), (t(0), t(3)), torch.ones(3, 2).bool(), (t(0, 1), t(0, 1, 2))], ids=str
)
def test_an_index_that_does_not_fit(index):
    with pytest.raises(IndexError):
        take(batch_of(grid(2, 3)), index)


@pytest.mark.parametrize("shape", [5, (4, -1), (-1, -1), (-2, -3), (10**12, 0)])
def test_a_shape_that_does_not_fit(shape):
    with pytest.raises(StructureError, match="cannot take the shape"):
        reshape(torch.ones(6), shape)


def test_where_resets_finished_environments():
    state = {"h": torch.ones(2, 3, 4).half(), "steps": t(5, 6, 7).byte(), "on": t(1, 1, 1).bool()}
    state |= {"array": np.ones(3, np.int8), "layers": 2}
    reset = where(np.array([False, True, False]), 0, state, keep={"h": Axis(1)})
    assert [x.dtype for x in tr.leaves(reset)] == [torch.half, torch.uint8, torch.bool]
    assert (reset["h"].sum((0, 2)).tolist(), reset["steps"].tolist()) == ([8, 0, 8], [5, 0, 7])
    assert same(reset["array"], np.array([1, 0, 1], np.int8))
    assert same(where([True, False], t(1, 2), 3.0), t(1, 3))


@pytest.mark.parametrize(
    ("a", "b", "complaint"),
    [
        (t(1, 2**40 + 1), t(0.5, 1), "would change some values"),
        (t(), torch.ones(2, 1), "shapes differ"),
        (t(), None, "None"),
        (["a", "b"], ["c"], "this has 1"),
        (torch.tensor(1), torch.tensor(2), "values differ"),
    ],
)
def test_what_where_refuses(a, b, complaint):
    with pytest.raises(StructureError, match=rf"At batch\['it'\]: .*{complaint}"):
        where([True, False], {"x": t(), "it": a}, {"x": t(), "it": b})


def test_where_promotes_two_dtypes_as_torch_does():
    def batch(value, dtype):
        values = torch.full((2,), value, dtype=dtype)
        return {"tensor": values, "array": values.numpy(), "policy": Normal(values, 1.0)}

    picked = where([True, False], batch(0, torch.half), batch(1.7e9 + 1, torch.double))
    for found in (picked["tensor"], picked["array"], picked["policy"].loc):
        assert found.tolist() == [0, 1.7e9 + 1]


def test_what_a_number_cannot_stand_in_for():
    for value, number in ((["a", "b"], 0), (t(1, 2), 0.5), (np.array(["a", "b"]), 0)):
        with pytest.raises(StructureError, match=r"At batch\['it'\]"):
            where([True, False], {"it": value}, number)
    with pytest.raises(TypeError, match="must be boolean"):
        where(t(1, 0), t(), 0)
    with pytest.raises(IndexError, match="does not fit"):
        where([True], t(), 0)


def test_gradients_flow():
    x = torch.ones(2, 2, requires_grad=True)
    flat = reshape(stack([x, where([True, False], x, 0)]), -1, ndim=2)
    take(flat, [[0, 2], [3, 3]]).sum().backward()
    assert x.grad.tolist() == [[2, 2], [0, 0]]


def test_distributions_have_several_dimensions():
    def of(ids):
        return Normal(ids.float(), ids + 1.0)

    def check(found, ids):
        assert (found.batch_shape, found.loc.tolist()) == (ids.shape, ids.tolist())
        assert found.scale.tolist() == (ids + 1).tolist()

    ids = grid(3, 2)
    policy, mask = stack(list(map(of, ids))), ids % 3 == 0
    check(policy, ids)
    check(stack(list(map(of, ids)), 1), ids.T)
    check(reshape(policy, (2, 3), ndim=2), ids.view(2, 3))
    check(where(mask, policy, of(ids + 10)), ids.where(mask, ids + 10))
    for index in ((1, 0), (slice(None), 1), t([0, 2], [1, 1]), mask, (t([0], [2]), t(1, 0))):
        check(take(policy, index), ids[index])
    put(policy, (t(2, 0), 1), of(t(8, 9)))
    check(policy, t([0, 9], [2, 3], [4, 8]))
    assert tr.allocate(take(policy, (0, 0)), (4, 5)).batch_shape == (4, 5)


def test_allocate_gives_collates_structure_with_zeros():
    mean = t()
    sample = Frozen({"obs": np.ones(3, np.uint8), "reward": 1.0, "mean": mean}, ("name", None))
    keep = {"mean": Keep.WHOLE}
    buffer = tr.allocate(sample, (2, 4), keep=keep)
    zeros = {"obs": torch.zeros(2, 4, 3).byte(), "reward": torch.zeros(2, 4).double(), "mean": mean}
    assert same(buffer, Frozen(zeros, (Rows([Rows([None] * 4)] * 2), None)))
    assert buffer.x["mean"] is not mean
    put(buffer, 1, tr.collate([sample] * 4, keep=keep), keep=keep)
    assert same(
        take(buffer, (1, 3), keep=keep), take(tr.collate([sample], keep=keep), 0, keep=keep)
    )
    assert buffer.y[0][0] == [None] * 4


def test_allocate_obeys_the_rules():
    buffer = tr.allocate(take(batch_of(grid(1)), 0), (5, 4), device="meta")
    assert (buffer.state.shape, buffer.state.is_meta, buffer.task) == ((3, 5, 4, 2), True, "sort")
    assert tr.allocate({"boxes": t()}, 2, keep=Keep.LIST) == Rows([None, None])
    with pytest.raises(StructureError, match=r"\['x'\]: no put could fill this"):
        tr.allocate({"n": 2, "x": t()}, 2, keep={"x": Axis(counts="n")})
    for shape in ((), -1, (10**9, 10**9), (10**6, 10**5)):
        with pytest.raises(StructureError, match="cannot have the shape"):
            tr.allocate("name", shape)


def test_to_torch():
    image, text = np.ones((2, 3), np.uint8), np.array(["a", "b"])
    record = Plain(np.ones(2)[::-1], np.float32(1))
    record.extra = image
    batch = {"image": image, "text": text, "record": record, "ragged": [np.ones(1), np.ones(2)]}
    batch["maps"] = [np.ones((2, 1)), np.ones(2)]
    new = tr.to_torch(batch, copy=False)
    new["image"][0, 0] = 7
    assert (image[0, 0], new["text"] is text, new["record"].extra is new["image"]) == (
        7,
        True,
        True,
    )
    assert [type(new[key]) for key in ("ragged", "maps")] == [Rows, list]
    assert (type(new["record"].y), tr.batch_size(new)) == (np.float32, 2)
    moved = tr.to_torch(batch, "meta", torch.half)
    assert {(x.is_meta, x.dtype) for x in tr.leaves(moved)} == {
        (True, torch.half),
        (True, torch.uint8),
    }
    assert type(tr.to_torch(Fields([image] * 3))) is Fields
    with pytest.raises(StructureError, match=r"\['x'\]: .*mask"):
        tr.to_torch({"x": np.ma.array([1])})


def test_slices_give_views_without_numbering_their_cells():
    # A number for each of these cells would take 800 terabytes.
    batch = {"x": torch.zeros(()).expand(10**7, 10**7), "y": np.broadcast_to(0, (10**7, 10**7))}
    part = take(batch, (slice(None), slice(1, None, 2)))
    assert part["x"].shape == part["y"].shape == (10**7, 10**7 // 2)


def test_put_into_a_column_of_strings_keeps_the_inner_lists():
    buffer = {"text": Rows(Rows("abc") for _ in range(3))}
    before = list(map(id, buffer["text"]))
    put(buffer, (slice(None), 1), {"text": Rows("xyz")})
    assert list(map("".join, buffer["text"])) == ["axc", "ayc", "azc"]
    assert list(map(id, buffer["text"])) == before


def test_put_does_not_write_through_an_inner_list_that_another_batch_holds():
    other = Rows(Rows("abc") for _ in range(2))
    buffer = {"text": Rows(other)}
    put(buffer, (slice(None), 1), {"text": Rows("xy")})
    assert list(map("".join, buffer["text"])) == ["axc", "ayc"]
    assert list(map("".join, other)) == ["abc", "abc"]


def test_a_tuple_index_may_lie_in_the_arrays_that_it_writes():
    buffer = {"at": np.array([[1, 0], [0, 1]]), "x": np.zeros((2, 2), int)}
    rows, columns = torch.from_numpy(buffer["at"])
    put(buffer, (rows, columns), {"at": np.array([1, 1]), "x": np.array([7, 8])})
    assert buffer["x"].tolist() == [[0, 8], [7, 0]]
