import copy
import random
from collections import deque

import numpy as np
import pytest
import torch

import transferable as tr
from tests.samples import Box, Frozen, Graph
from tests.support import same, t, unmarked
from transferable import Axis, Keep, Rows, StructureError, ops, put, take


def batch_of(ids):
    ids = list(ids)
    return {
        "x": torch.tensor(ids, dtype=torch.float).view(-1, 1) * torch.ones(2),
        "inner": Frozen(torch.tensor(ids, dtype=torch.long), [f"s{n}" for n in ids]),
        "array": np.array(ids, dtype=np.int64),
        "boxes": Rows(torch.ones(n, 4) for n in ids),
        "scale": torch.tensor(2.0),
        "size": torch.Size([224]),
        "none": None,
    }


@pytest.mark.parametrize(
    ("index", "ids"),
    [
        ([2, 0, 2], [2, 0, 2]),
        ([-1, -4], [3, 0]),
        ([], []),
        (range(2), [0, 1]),
        (np.array([3, 1], np.uint16)[::-1], [1, 3]),
        (torch.tensor([1, -1], dtype=torch.int32), [1, 3]),
        ([True, False, False, True], [0, 3]),
        (torch.arange(4) > 8, []),
        (np.arange(4) > 1, [2, 3]),
        (slice(1, 3), [1, 2]),
        (slice(None, None, 2), [0, 2]),
        (slice(None, None, -1), [3, 2, 1, 0]),
        (slice(3, 1), []),
    ],
    ids=str,
)
def test_every_value_stays_in_step(index, ids):
    assert same(unmarked(take(batch_of(range(4)), index)), unmarked(batch_of(ids)))
    buffer, expected = batch_of([9] * 4), [n if n in ids else 9 for n in range(4)]
    put(buffer, index, batch_of(ids))
    assert same(buffer, batch_of(expected))


@pytest.mark.parametrize("index", [1, -3, np.int64(1), torch.tensor(1)], ids=repr)
def test_an_int_is_one_sample(index):
    batch, buffer = batch_of(range(4)), batch_of([0, 9, 2, 3])
    assert same(take(batch, index), tr.uncollate(batch)[1])
    put(buffer, index, take(batch, index))
    assert same(buffer, batch)


def test_a_sample_may_hold_numbers_and_arrays():
    buffer = {"state": torch.zeros(2, 2), "reward": torch.zeros(2), "done": torch.zeros(2).bool()}
    put(buffer, 1, {"state": np.arange(2.0)[::-1], "reward": 0.5, "done": True})
    assert [each[1].tolist() for each in buffer.values()] == [[1, 0], 0.5, True]


def test_a_list_copies_and_a_slice_shares():
    x = torch.zeros(3)
    take(x, [0, 1, 2]).add_(1)
    assert x.tolist() == [0, 0, 0]
    take(x, slice(1, None)).add_(1)
    assert x.tolist() == [0, 1, 1]


def test_autograd_flows_through():
    x = t().requires_grad_()
    take({"x": x}, [1, 1])["x"].sum().backward()
    assert x.grad.tolist() == [0, 2]


def test_an_index_on_a_device_is_not_read():
    assert take({"x": torch.ones(3, device="meta")}, t(0, -1).to("meta"))["x"].shape == (2,)
    assert take({"x": torch.ones(3, device="meta")}, [0])["x"].is_meta


@pytest.mark.parametrize(
    ("index", "error"),
    [
        *[(index, IndexError) for index in (4, [0, -5], [True], torch.tensor([4]))],
        *[(index, IndexError) for index in (range(10**12), np.array([2**64 - 1], np.uint64))],
        *[(index, TypeError) for index in ("x", 1.0, [0.5], True, None, {0}, t(), (), ...)],
        *[(index, TypeError) for index in (t(1).byte(), np.ones(4, np.uint8))],
    ],
    ids=str,
)
def test_bad_indices(index, error):
    with pytest.raises(error, match=r"index|mask"):
        take(batch_of(range(4)), index)


def test_put_converts_and_leaves_alone_what_is_kept_as_it_is():
    buffer = {"x": torch.zeros(3, dtype=torch.half), "name": "buffer", "mean": t()}
    keep = {"name": Keep.AS_IS, "mean": Keep.AS_IS}
    put(buffer, [2], {"x": t(7), "name": "other", "mean": t(0.0)}, keep=keep)
    assert same(buffer, {"x": t(0, 0, 7).half(), "name": "buffer", "mean": t()})


def test_the_last_of_a_repeated_row_wins():
    buffer = batch_of([0, 0])
    put(buffer, [1, 0, 1], batch_of([3, 4, 5]))
    assert same(buffer, batch_of([4, 5]))


def test_a_buffer_can_be_put_into_itself():
    buffer = batch_of(range(4))
    put(buffer, [1, 2, 3], take(buffer, slice(3)))
    put(buffer, slice(1, None), take(buffer, slice(3)))
    assert same(buffer, batch_of([0, 0, 0, 1]))


@pytest.mark.parametrize(
    ("target", "source", "complaint"),
    [
        (torch.zeros(3, 2), torch.ones(1, 2), "Nothing is broadcast"),
        (torch.zeros(3, 2), torch.ones(2), "Nothing is broadcast"),
        (torch.zeros(3), None, "None"),
        (None, t(), "None"),
        ("text", ["d", "e"], "cannot be paired"),
        (torch.tensor(0.0), t(), "cannot resize"),
        (torch.zeros(3), t().requires_grad_(), "Detach it"),
        ("text", "other", "one value here for all its rows"),
        ({"a": torch.zeros(3)}, {"b": t()}, "keys differ"),
        (["a", "b", "c"], ["d"], "picks 2 rows"),
        (["a", "b", "c"], "de", "cannot be paired"),
        (("a", "b", "c"), ("d", "e"), "in place"),
        (np.array(["a", "b", "c"]), np.array(["long", "e"]), "cannot hold"),
        (np.zeros((3, 2)), np.zeros(2), "Nothing is broadcast"),
        (np.zeros(3), ["a", "b"], "cannot hold"),
        (np.array(["a", "b", "c"]), [None, "e"], "cannot hold"),
        (np.zeros(3, int), np.array([0.7, 1]), "cannot hold"),
        (np.zeros(3, np.uint8), [300, 1], "cannot hold"),
        (np.zeros(3), np.ma.array([1.0, 2.0], mask=[True, False]), "mask"),
        (t(0, 0, 0), t(0.7, 1), "cannot hold"),
        (t(0, 0, 0), t(float("nan"), 1), "cannot hold"),
        (t(0, 0, 0).byte(), t(300, 1), "cannot hold"),
        (t(0, 0, 0).byte(), t(-1, 1).char(), "cannot hold"),
        (t(0, 0, 0).bool(), t(5, 1), "cannot hold"),
        (torch.zeros(3), t(1j, 1), "cannot hold"),
        (torch.zeros(3).half(), t(1e6, 1), "cannot hold"),
        (np.zeros(3, np.half), np.array([1e6, 1]), "cannot hold"),
        (torch.zeros(3).bfloat16(), t(1001, 1), "cannot hold"),
        (np.zeros(3, [("a", "i4")]), np.ones(2, [("b", "f4")]), "cannot hold"),
        (0, 1, "one value here for all its rows"),
        (torch.tensor(0), torch.tensor(1), "one value here for all its rows"),
        (Rows([None] * 3), [t().requires_grad_(), None], "Detach it"),
        ([None] * 3, [t(), t()], "Make it Rows"),
        (torch.quantize_per_tensor(torch.zeros(3), 0.1, 0, torch.qint8), t(), "quantized"),
        (np.broadcast_to(0.0, 3), np.ones(2), "read-only"),
        (torch.zeros(1).expand(3), t(), "expanded"),
        (torch.zeros(3, requires_grad=True), t(), "requires grad"),
        (torch.zeros(3).to_sparse(), t(), "not dense"),
        (Box(torch.zeros(3), 0), Box(t(), 0), "no known structure"),
    ],
)
def test_a_refused_put_names_the_path_and_writes_nothing(target, source, complaint):
    buffer = {"x": torch.zeros(3), "names": ["a", "b", "c"], "bad": target}
    with pytest.raises(StructureError, match=rf"At batch\['bad'\]: .*{complaint}"):
        put(buffer, [0, 1], {"x": t(), "names": ["d", "e"], "bad": source})
    assert (buffer["x"].tolist(), buffer["names"]) == ([0, 0, 0], ["a", "b", "c"])


@pytest.mark.parametrize(
    "dtype", [torch.uint16, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.bool]
)
def test_dtypes_that_torch_cannot_index(dtype):
    buffer = (t(0, 1).to(dtype),)
    put(buffer, [0], take(buffer, [1]))
    assert (buffer[0].dtype, buffer[0].float().tolist()) == (dtype, [1, 1])


def test_the_index_may_be_in_the_buffer():
    buffer = {"order": t(2, 0, 1), "x": torch.zeros(3)}
    put(buffer, buffer["order"], {"order": t(0, 1, 2), "x": t(0, 1, 2)})
    assert buffer["order"].tolist() == buffer["x"].tolist() == [1, 2, 0]


def test_one_tensor_in_two_fields_takes_one_value():
    x = torch.zeros(2)
    put((x, x), [0], (t(1.0), t(1.0)))
    with pytest.raises(StructureError, match="two fields"):
        put((x, x), [0], (t(2.0), t(3.0)))
    assert x.tolist() == [1, 0]


def test_arrays_take_what_collate_made():
    buffer = {"x": np.zeros((2, 2))}
    put(buffer, [1], tr.collate([{"x": np.ones(2)}]))
    assert buffer["x"].tolist() == [[0, 0], [1, 1]]


def test_a_bounded_deque_never_drops_rows():
    batch = {"x": t(), "names": deque("ab", maxlen=2)}
    for grow in (lambda: take(batch, [0, 1, 0]), lambda: tr.concat([batch, batch])):
        with pytest.raises(StructureError, match="only 2 of"):
            grow()


class Unread(str):
    """An item that fails if a function looks at it."""

    __transfer__ = lambda self, visit: 1 / 0  # noqa: E731


def test_rows_that_are_not_picked_are_never_scanned():
    for items, keep in ((Rows, None), (list, {"items": Keep.LIST})):
        buffer = {"x": torch.zeros(3), "items": items(["old", "new", Unread()])}
        put(buffer, [0], take(buffer, [1], keep=keep), keep=keep)
        assert buffer["items"][:2] == ["new", "new"]


@pytest.fixture
def time_major():
    cls = type("TimeMajor", (Graph,), {})
    ops.batch_size.register(cls)(lambda obj: obj.x.shape[1])
    ops.split.register(cls)(lambda obj, sizes: [cls(x, None) for x in obj.x.split(sizes, 1)])
    return cls


def test_a_type_gets_take_and_put_from_its_split_and_concat(time_major):
    x = torch.rand(2, 4)
    batch = time_major(x, None)
    with pytest.raises(StructureError, match="own `concat`"):
        take(batch, [0])
    ops.concat.register(time_major)(
        lambda obj, others: time_major(torch.cat([each.x for each in (obj, *others)], 1), None)
    )
    for index in ([3, 0, 3], [], slice(1, 3)):
        assert torch.equal(take(batch, index).x, x[:, index])
    buffer = copy.deepcopy(batch)
    put(buffer, [2, 0], take(batch, [0, 1]))
    assert torch.equal(buffer.x, x[:, [1, 1, 0, 3]])
    with pytest.raises(StructureError, match="picks 1 rows, but this has 2"):
        put(buffer, [0], time_major(torch.rand(2, 2), None))


def test_a_type_can_have_its_own_take_put_and_uncollate(time_major):
    ops.take.register(time_major)(lambda obj, indices: time_major(obj.x[:, indices], None))
    ops.put.register(time_major)(lambda obj, indices, other: obj.x.index_copy_(1, indices, other.x))
    ops.uncollate.register(time_major)(lambda obj: list(obj.x.unbind(1)))
    x = torch.rand(2, 3)
    batch = (time_major(x.clone(), None),)
    assert torch.equal(take(batch, -1)[0], x[:, 2])
    put(batch, [-1], take(batch, [0]))
    ops.put(batch[0], [0], ops.take(batch[0], [1]))
    assert torch.equal(batch[0].x, x[:, [1, 1, 0]])
    with pytest.raises(StructureError, match="picks 2 rows"):
        put(batch, [0, 1], take(batch, [0]))


def test_the_operations_have_derived_forms():
    batch = Frozen(t(), ["a", "b"])
    assert same(ops.take(batch, [1]), Frozen(t(2.0), ["b"]))
    assert ops.uncollate(batch)[1].y == "b"
    ops.put(batch, [0], ops.take(batch, [1]))
    assert batch.y == ["b", "b"]


def test_new_items_go_where_those_that_they_replace_were():
    def target(boxes):
        return {"boxes": torch.rand(boxes, 4), "labels": torch.arange(boxes)}

    buffer = tr.transfer(Rows([target(1), target(2), target(0), None]), "meta", torch.half)
    put(buffer, slice(None), Rows([target(3), {"mask": t()}, target(1), target(1)]))
    assert tr.leaves(buffer[0])[0].shape == (3, 4)
    assert [[(x.device.type, x.dtype) for x in tr.leaves(item)] for item in buffer] == [
        [("meta", torch.half), ("meta", torch.long)],
        [("meta", torch.float)],
        [("meta", torch.half), ("meta", torch.long)],
        [("cpu", torch.float), ("cpu", torch.long)],
    ]


def test_a_placeholder_item_does_not_make_ids_floats():
    buffer = Rows([torch.empty(0)] * 2)
    put(buffer, 0, torch.tensor([30521]))
    assert buffer[0].dtype == torch.long


def test_one_sample_may_hold_lists_of_numbers():
    buffer = {"ids": torch.zeros(2, 3, dtype=torch.long), "at": torch.zeros(2, 1).double()}
    put(buffer, 1, {"ids": [4, 5, 6], "at": [1700000001.5]})
    assert (buffer["ids"][1].tolist(), buffer["at"][1].item()) == ([4, 5, 6], 1700000001.5)
    with pytest.raises(StructureError, match=r"batch\['ids'\].*Pad\(length"):
        put(buffer, 0, {"ids": [4], "at": [1.0]})
    with pytest.raises(StructureError, match="make no tensor"):
        put(buffer, 0, {"ids": [[4], [5, 6]], "at": [1.0]})


@pytest.mark.parametrize("where", [torch.where, np.where])
def test_what_where_gives_is_an_index(where):
    mask = torch.tensor([True, False, True])
    assert same(take(batch_of(range(3)), where(mask)), batch_of([0, 2]))


@pytest.mark.parametrize("make", [torch.tensor, np.array])
def test_an_empty_index_may_have_the_default_dtype(make):
    assert same(take(batch_of(range(3)), make([])), take(batch_of(range(3)), []))


@pytest.mark.parametrize(
    ("index", "shape", "advice"),
    [
        ([0, 1], (3, 2), "one sample for each row"),
        ([0], (2,), "an int index takes one sample"),
        (0, (1, 2), "an int index takes one sample"),
        ([0], (1, 1), "Pad"),
    ],
)
def test_the_advice_for_a_wrong_shape_fits_the_mistake(index, shape, advice):
    with pytest.raises(StructureError, match=advice):
        put({"x": torch.zeros(3, 2)}, index, {"x": torch.ones(shape)})


def test_a_write_to_all_rows_refills_a_tensor_of_the_whole_batch():
    static = {"x": torch.zeros(2), "n_tokens": torch.tensor(0), "anchors": torch.zeros(3)}
    counter, keep = static["n_tokens"], {"anchors": Keep.WHOLE}
    put(static, slice(None), {"x": t(), "n_tokens": 7, "anchors": torch.ones(3)}, keep=keep)
    assert (counter.item(), static["anchors"].tolist()) == (7, [1, 1, 1])
    put(static, 0, {"x": 0, "n_tokens": 7, "anchors": torch.ones(3)}, keep=keep)
    assert static["x"].tolist() == [0, 2]


def test_a_list_gets_copies():
    buffer = {"obs": Rows([None] * 3), "info": [None] * 3, "any": np.empty(3, object)}
    obs, info = torch.zeros(2), {"seen": [], "state": np.zeros(1)}
    for step in range(3):
        info["seen"].append(step)
        info["state"] += 1
        put(buffer, step, {"obs": obs.add_(1), "info": info, "any": info["seen"]})
    assert [each[0].item() for each in buffer["obs"]] == [1, 2, 3]
    assert [(len(x["seen"]), x["state"][0]) for x in buffer["info"]] == [(1, 1), (2, 2), (3, 3)]
    assert buffer["any"].tolist() == [[0], [0, 1], [0, 1, 2]]


def test_a_buffer_that_requires_grad_records_the_write():
    x = t().requires_grad_()
    buffer = torch.zeros(3, requires_grad=True) * 1
    put(buffer, [1, 1], x)
    buffer.sum().backward()
    assert x.grad.tolist() == [0, 1]
    with torch.no_grad():
        put(torch.zeros(2), [0, 1], x)


@pytest.mark.parametrize("index", [[1, 2, 3], slice(1, None)], ids=str)
def test_a_source_may_share_memory_through_an_array(index):
    for buffer in (torch.arange(4.0), np.arange(4.0)):
        put(buffer, index, tr.to_numpy(take(torch.as_tensor(buffer), slice(3))))
        assert buffer.tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize("make", [torch.clone, lambda x: torch.distributions.Normal(x, 1.0)])
def test_a_source_may_be_another_field_of_the_buffer(make):
    buffer = {"cur": make(t(1.0, 2.0)), "prev": make(t(0.0, 0.0))}
    put(buffer, slice(None), {"cur": make(t(3.0, 4.0)), "prev": buffer["cur"]})
    assert [tr.leaves(each)[0].tolist() for each in buffer.values()] == [[3, 4], [1, 2]]


@pytest.mark.parametrize(
    "make",
    [list, np.array, lambda x: torch.tensor(x).to(torch.uint16)],
    ids=["list", "array", "u16"],
)
@pytest.mark.parametrize("rule", [Axis(0), Axis(counts="n")])
def test_anything_in_two_fields_takes_one_value(make, rule):
    shared, keep = make([0, 0]), {"a": rule, "b": rule}
    buffer = {"a": shared, "b": shared, "n": [1, 1]}
    put(buffer, [0], {"a": make([1]), "b": make([1]), "n": [1]}, keep=keep)
    with pytest.raises(StructureError, match=r"At batch\['b'\]: .*two fields"):
        put(buffer, [0], {"a": make([2]), "b": make([3]), "n": [1]}, keep=keep)
    assert list(map(int, shared)) == [1, 0]


def test_a_masked_buffer_takes_the_mask():
    buffer = np.ma.array([1.0, 2.0], mask=[True, False])
    put(buffer, [1, 0], np.ma.array([3.0, 4.0], mask=[True, False]))
    assert buffer.tolist() == [4, None]


def test_the_last_sample_wins_on_several_threads():
    threads, buffer = torch.get_num_threads(), torch.zeros(2, 64)
    torch.set_num_threads(4)
    try:
        put(buffer, [1] * 4096, torch.arange(4096.0)[:, None].repeat(1, 64))
    finally:
        torch.set_num_threads(threads)
    assert (buffer[1] == 4095).all()


def test_an_own_put_that_refuses_finds_nothing_written():
    buffer = {name: torch.distributions.Normal(t(), 1.0) for name in "ab"}
    new = {"a": take(buffer["a"], [1]), "b": torch.distributions.Laplace(t(1.0), 1.0)}
    with pytest.raises(StructureError, match=r"At batch\['b'\]"):
        put(buffer, [0], new)
    assert buffer["a"].loc.tolist() == [1, 2]


def test_three_operations_give_a_type_every_row_function():
    cls = type("TimeMajor", (Graph,), {})
    ops.batch_size.register(cls)(lambda obj: obj.x.shape[1])
    ops.take.register(cls)(lambda obj, at: cls(obj.x[:, at], take(obj.y, at)))
    ops.concat.register(cls)(
        lambda *given: cls(
            torch.cat([each.x for each in (given[0], *given[1])], 1),
            [name for each in (given[0], *given[1]) for name in each.y],
        )
    )
    batch = cls(torch.rand(2, 3), ["a", "b", "c"])
    assert same(tr.concat(tr.split(batch, 2)), batch)
    assert same(tr.collate(tr.uncollate(batch)), batch)
    expected = take(batch, [2, 1, 2])
    put(batch, 0, take(batch, 2))
    assert same(batch, expected)
    with pytest.raises(StructureError, match="batch of one"):
        tr.collate([batch])


def test_a_refill_reaches_no_other_batch():
    batch, keep = {"x": t(), "n": torch.tensor(3), "w": {"a": np.ones(1)}}, {"w": Keep.WHOLE}
    sample = {**take(batch, 0, keep=keep), "n": 3}
    buffers = [take(batch, [0, 1], keep=keep), tr.collate([sample] * 2, keep=keep)]
    for buffer in buffers:
        new = {**buffer, "n": buffer["n"] * 0, "w": {"a": np.zeros(1)}}
        put(buffer, slice(None), new, keep=keep)
        assert buffer["w"]["a"] == 0
    assert (batch["n"], batch["w"]["a"]) == (3, 1)


@pytest.mark.parametrize("seed", range(100))
def test_fields_that_share_memory_are_refused_and_no_others(seed):
    rng, whole = random.Random(seed), torch.zeros(6, 6)

    def some_view():
        row, column, step = rng.randrange(3), rng.randrange(4), rng.randint(1, 2)
        view = (whole.T if rng.random() < 0.3 else whole)[row::step, column : column + 2][:2]
        return view.numpy()[::-1] if rng.random() < 0.3 else view

    buffer, new = (some_view(), some_view()), (torch.ones(2, 2), torch.full((2, 2), 2.0))
    if np.shares_memory(*map(np.asarray, buffer)):
        with pytest.raises(StructureError, match=r"At batch\[1\]: .*a copy of its own"):
            put(buffer, slice(None), new)
        assert not whole.any()
    else:
        put(buffer, slice(None), new)
        assert [each.tolist() for each in buffer] == [each.tolist() for each in new]


def test_an_empty_item_has_no_say_in_a_dtype():
    buffer = Rows([torch.tensor([])])
    put(buffer, 0, torch.tensor([1767000000.5], dtype=torch.double))
    assert buffer[0].item() == 1767000000.5
