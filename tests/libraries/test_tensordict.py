"""TensorDict, its lazy stacks, and tensorclasses."""

import pickle

import pytest
import torch
from tensordict import (
    NonTensorData,
    NonTensorStack,
    TensorClass,
    TensorDict,
    TensorDictParams,
    TypedTensorDict,
    UnbatchedTensor,
    lazy_stack,
    tensorclass,
)

import transferable as tr
from transferable.testing import assert_close, check_collection


def plain():
    entries = {"x": torch.rand(3, 2), "inner": {"ids": torch.arange(3)}, "note": "text"}
    return TensorDict({**entries, "names": NonTensorStack(*"abc")}, [3], names=["sample"])


def lazy():
    return lazy_stack([TensorDict(x=torch.rand(n), ids=torch.tensor(n)) for n in (1, 2, 3)])


@tensorclass(frozen=True)
class Decorated:
    x: torch.Tensor
    ids: torch.Tensor
    note: str
    missing: torch.Tensor | None = None


class Subclassed(TensorClass):
    x: torch.Tensor
    inner: TensorDict


class Typed(TypedTensorDict):
    x: torch.Tensor
    ids: torch.Tensor


MAKERS = {
    "typed": lambda: Typed(x=torch.rand(3), ids=torch.arange(3), batch_size=[3]),
    "plain": plain,
    "locked on a device": lambda: plain().to("cpu").lock_(),
    "lazy": lazy,
    "decorated": lambda: Decorated(torch.rand(3), torch.arange(3), "text", batch_size=[3]),
    "subclassed": lambda: Subclassed(torch.rand(3), plain(), batch_size=[3]),
    "lazy tensorclass": lambda: lazy_stack([Decorated(torch.rand(2), torch.tensor(1), "a")] * 3),
}
every_type = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


@every_type
def test_moves_casts_floats_and_keeps_its_metadata(make):
    data = make()
    check_collection(data)
    for moved in (
        tr.transfer(data, "meta", torch.half, strict=True),
        tr.pack(data).to("meta", torch.half).unpack(),
    ):
        assert type(moved) is type(data)
        assert {x.dtype for x in tr.leaves(moved)} == {torch.half, torch.long}
        assert moved.device == torch.device("meta")
        assert (moved.batch_size, moved.names) == (data.batch_size, data.names)
        assert bool(moved.is_locked) == bool(data.is_locked)
    assert {(x.is_cpu, x.dtype) for x in tr.leaves(data)} == {
        (True, torch.float),
        (True, torch.long),
    }


@every_type
def test_batching(make):
    data = make()
    assert tr.batch_size(data) == 3
    assert [part.batch_size for part in tr.split(data, 2)] == [(2,), (1,)]
    assert [each.batch_size for each in tr.uncollate(data)] == [()] * 3
    found, structure = tr.flatten(data)
    assert tr.unflatten(pickle.loads(pickle.dumps(structure)), found).batch_size == (3,)


def test_round_trips_keep_plain_entries():
    data = plain()
    for result in (tr.concat(tr.split(data, 2)), tr.collate(tr.uncollate(data)), tr.detach(data)):
        assert torch.equal(result["x"], data["x"])
        assert list(result["names"]) == ["a", "b", "c"]
    assert tr.transfer(data, "meta")["note"] == "text"
    moved = tr.transfer(MAKERS["decorated"](), "meta")
    assert (moved.note, moved.missing) == ("text", None)


def test_metadata_follows_what_a_function_did():
    data = TensorDict({"x": torch.rand(3, 2), "inner": {"y": torch.rand(3)}}, [3], device="cpu")
    assert tr.apply(lambda x: x[:2], data).batch_size == (2,)
    assert tr.apply(torch.sum, data).batch_size == ()
    assert tr.apply(lambda x: x.to("meta"), data).device == torch.device("meta")
    mixed = tr.transfer(data, "meta", keep={"y": tr.Keep.DEVICE})
    assert (mixed.device, mixed["x"].is_meta, mixed["inner", "y"].is_cpu) == (None, True, True)


def test_no_batch_dimension():
    with pytest.raises(tr.StructureError, match="empty batch_size"):
        tr.batch_size(TensorDict(x=torch.ones(3)))


def test_padding():
    samples = [TensorDict(inner={"ids": torch.ones(n)}) for n in (1, 2)]
    assert tr.collate(samples, pad={"ids": 0})["inner", "ids"].tolist() == [[1, 0], [1, 1]]
    with pytest.raises(tr.StructureError, match=r"\['inner'\]\['ids'\].*pad="):
        tr.collate(samples)


def test_a_subclass_keeps_its_attributes():
    data = type("Tagged", (TensorDict,), {})(x=torch.ones(1))
    data.tag = "tag"
    assert tr.transfer(data, torch.half).tag == "tag"


def test_parameters_move_as_a_module():
    parameters = TensorDictParams(TensorDict(w=torch.ones(2, 3), batch_size=[2]))
    assert tr.leaves(parameters) == []
    assert tr.transfer(parameters, torch.half)["w"].dtype == torch.half


@every_type
def test_takes_and_puts(make):
    data = make()
    assert [tr.take(data, index).batch_size for index in ([2, 0], slice(1), 1)] == [(2,), (1,), ()]
    assert tr.batch_size(tr.take(data, [])) == 0


def test_plain_entries_follow_the_rows():
    buffer = tr.take(plain(), [2, 2, 0])
    tr.put(buffer, [1], tr.take(plain(), [1]))
    assert (list(buffer["names"]), buffer["inner", "ids"].tolist()) == (["c", "b", "a"], [2, 1, 0])
    tr.put(buffer, 0, tr.take(buffer, 2))
    assert list(buffer["names"]) == ["a", "b", "a"]
    with pytest.raises(tr.StructureError, match=r"Axis\(0\)"):
        tr.take(buffer, [0], keep=tr.Axis(1))


def test_a_pad_reaches_the_entries():
    samples = [TensorDict(ids=torch.ones(n)) for n in (1, 2)]
    batch = tr.collate(samples, pad=tr.Pad(side="left", length=3))
    assert batch["ids"].tolist() == [[0, 0, 1], [0, 1, 1]]


def test_an_unbatched_tensor_has_no_say_in_the_batch_size():
    data = TensorDict(x=torch.ones(3), shared=UnbatchedTensor(torch.ones(5)), batch_size=[3])
    moved = tr.transfer(data, torch.half)
    assert (moved.batch_size, moved.get("shared").dtype) == ((3,), torch.half)
    tr.put(data, [0], tr.take(data, [1]))
    assert data.get("shared").shape == (5,)


def test_features_never_become_batch_dimensions():
    data = TensorDict(x=torch.rand(5, 3, 4), batch_size=[5, 3])
    assert tr.apply(lambda x: x[0], data).batch_size == (3,)
    assert tr.apply(lambda x: x.flatten(0, 1), data).batch_size == (15,)
    assert tr.apply(lambda x: x.sum(-1), data).batch_size == (5, 3)


def test_the_integers_among_parameters_are_not_cast():
    parameters = TensorDictParams(TensorDict(w=torch.ones(2), inner={"ids": torch.tensor([30521])}))
    moved = tr.transfer(parameters, "cpu", torch.bfloat16)
    assert (type(moved), moved["w"].dtype) == (TensorDictParams, torch.bfloat16)
    assert (moved["inner", "ids"].item(), parameters["w"].dtype) == (30521, torch.float)


def test_strings_compare_equal_after_a_take():
    batch = tr.collate([TensorDict(x=torch.ones(1), name=name) for name in "ab"])
    assert_close(tr.take(batch, [0, 1]), batch)
    with pytest.raises(AssertionError, match="got 'b', expected 'a'"):
        assert_close(tr.take(batch, [1, 0]), batch)


def named(number, name):
    return TensorDict(number=torch.tensor(number), name=name)


def contents(batch):
    return batch["number"].tolist(), batch.get("name").tolist()


@pytest.mark.parametrize("is_locked", [False, True])
def test_a_put_leaves_the_strings_of_other_rows_and_batches_alone(is_locked):
    sample = named(0, "old")
    first = tr.collate([sample, named(1, "other"), sample])
    buffer = tr.concat([first, first])
    tr.put(buffer.lock_() if is_locked else buffer, 0, named(9, "new"))
    assert contents(buffer) == ([9, 1, 0, 0, 1, 0], ["new", "other", "old", "old", "other", "old"])
    assert (contents(first), sample["name"]) == (([0, 1, 0], ["old", "other", "old"]), "old")
    assert buffer.get("name").tensordicts[0].is_locked == is_locked


def test_a_put_of_strings_with_two_batch_dimensions():
    line = tr.collate([named(0, "a"), named(1, "b")])
    buffer = torch.stack([line, line])
    numbers, names = contents(buffer[1])
    tr.put(buffer, 0, tr.collate([named(8, "y"), named(9, "z")]))
    assert contents(buffer) == ([[8, 9], numbers], [["y", "z"], names])
    assert contents(line) == ([0, 1], ["a", "b"])


def test_a_lazy_stack_takes_ragged_samples_whole():
    first = lazy_stack([TensorDict(x=torch.zeros(n)) for n in (1, 2)])
    buffer = tr.concat([first, first])
    tr.put(buffer, 1, TensorDict(x=torch.ones(1, dtype=torch.double)))
    tr.put(buffer, [0], lazy_stack([TensorDict(x=torch.ones(3))]))
    assert [row["x"].tolist() for row in buffer] == [[1, 1, 1], [1], [0], [0, 0]]
    assert {x.dtype for x in tr.leaves(buffer)} == {torch.float}
    assert [row["x"].tolist() for row in first] == [[0], [0, 0]]
    with pytest.raises(tr.StructureError, match=r"batch size \[\], but got \[1\]"):
        tr.put(buffer, [0], TensorDict(x=torch.ones(1, 1), batch_size=[1, 1]))


def test_a_stack_along_another_dimension_is_not_written():
    def stack(value, rows, *widths):
        members = [TensorDict(x=torch.full((rows, n), value), batch_size=[rows]) for n in widths]
        return lazy_stack(members, 1)

    buffer = stack(0.0, 2, 1, 2)
    with pytest.raises(tr.StructureError, match="later dimension"):
        tr.put(buffer, [1], stack(1.0, 1, 1, 2))
    assert not any(x.any() for x in tr.leaves(buffer))


def test_a_put_reaches_a_memory_map(tmp_path):
    buffer = TensorDict(number=torch.arange(2), name="a", batch_size=[2]).memmap_(tmp_path)
    tr.put(buffer, 1, named(9, "a"))
    with pytest.raises(tr.StructureError, match=r"At batch\['name'\]: .*one value"):
        tr.put(buffer, 0, named(7, "other"))
    assert rows_of(TensorDict.load_memmap(tmp_path)) == [(0, "a"), (9, "a")]


def test_a_put_refuses_another_value_for_a_string_that_the_buffer_holds_once():
    buffer = TensorDict(number=torch.zeros(2), name="old", batch_size=[2])
    tr.put(buffer, 0, named(1, "old"))
    tr.put(buffer, 0, named(2, "new"), keep={"name": tr.Keep.AS_IS})
    with pytest.raises(tr.StructureError, match=r"At batch\['name'\]: .*one value"):
        tr.put(buffer, 1, named(3, "new"))
    assert (buffer["number"].tolist(), buffer["name"]) == ([2, 0], "old")


@every_type
def test_a_snapshot_joins_with_what_it_was_made_from(make):
    data = make()
    snapshot = tr.transfer(data, "cpu", copy=True)
    assert tr.concat([snapshot, data]).batch_size == (6,)
    assert tr.collate([data, snapshot]).batch_size == (2, 3)
    assert snapshot.device == torch.device("cpu")


def test_to_numpy_leaves_the_strings_a_stack():
    arrays = tr.to_numpy(tr.collate([named(0, "a"), named(1, "b")]))
    assert {key: each.tolist() for key, each in arrays.items()} == {
        "number": [0, 1],
        "name": ["a", "b"],
    }


@pytest.fixture(params=["private", "shared", "mapped"])
def store(request, tmp_path):
    """A function that moves a batch to private, shared or mapped memory, as a buffer may have."""
    return {
        "private": lambda batch: batch,
        "shared": lambda batch: batch.share_memory_(),
        "mapped": lambda batch: batch.memmap(tmp_path),
    }[request.param]


def rows_of(batch):
    return [(row["number"].item(), row["name"]) for row in batch.unbind(0)]


@pytest.mark.parametrize("stack", [torch.stack, lazy_stack])
@pytest.mark.parametrize(
    "derive",
    [
        lambda buffer: tr.take(buffer, [0, 1, 0]),
        lambda buffer: tr.concat([buffer, buffer]),
        lambda buffer: tr.concat([buffer, tr.transfer(buffer, copy=True)]),
        lambda buffer: tr.transfer(buffer, copy=True),
    ],
)
def test_a_result_and_its_buffer_do_not_see_each_others_writes(store, stack, derive):
    buffer = store(stack([named(0, "a"), named(1, "b")]))
    result = derive(buffer)
    expected = ([(0, "a"), (1, "b")] * 2)[: len(result)]
    if buffer.is_shared() or buffer.is_memmap():
        buffer[0] = named(1, "b")
    else:
        tr.put(buffer, [0], tr.take(buffer, [1]))
    assert rows_of(pickle.loads(pickle.dumps(result))) == expected
    tr.put(result, 1, named(9, "new"))
    expected[1] = (9, "new")
    assert (rows_of(result), rows_of(buffer)) == (expected, [(1, "b")] * 2)
    assert rows_of(tr.concat([buffer, result]))[2:] == expected


def test_rows_of_a_lazy_tensorclass_have_their_own_memory():
    buffer = MAKERS["lazy tensorclass"]()
    taken = tr.take(buffer, [0, 0])
    taken[0].ids.add_(1)
    assert (taken.ids.tolist(), buffer.ids.tolist()) == ([2, 1], [1, 1, 1])


@pytest.mark.parametrize("store", ["shared", "mapped"], indirect=True)
@pytest.mark.parametrize("stack", [torch.stack, lazy_stack])
@pytest.mark.parametrize("name", ["long" * 50, None])
def test_a_shared_stack_is_not_written(store, stack, name):
    buffer = store(stack([named(0, "a"), named(1, "b")]))
    with pytest.raises(tr.StructureError, match="shared, memory-mapped"):
        tr.put(buffer, 1, named(9, NonTensorData(name)))
    assert rows_of(buffer) == [(0, "a"), (1, "b")]


@pytest.mark.parametrize("value", [None, 9, 2.5, False, {"k": 9}, [8, 9], [], (3, 4)], ids=repr)
def test_one_sample_can_bring_any_value(value):
    def step(number, info):
        return TensorDict(number=torch.tensor(number), name=NonTensorData(info))

    buffer = tr.collate([step(n, "old") for n in range(3)])
    tr.put(buffer, 0, step(9, value))
    tr.put(buffer, 2, tr.take(buffer, 0))
    assert rows_of(buffer) == [(9, value), (1, "old"), (9, value)]
    assert type(buffer[0]["name"]) is type(value)


def test_one_string_holds_for_all_the_new_rows():
    buffer = tr.collate([named(0, "old")] * 3)
    tr.put(buffer, [0, 2], TensorDict(number=torch.ones(2), name="go", batch_size=[2]))
    tr.put(buffer, [], TensorDict(number=torch.ones(0), name="none", batch_size=[0]))
    assert contents(buffer) == ([1, 0, 1], ["go", "old", "go"])
    episodes = tr.collate([buffer, buffer])
    tr.put(episodes, 0, TensorDict(number=torch.ones(3), name="stop", batch_size=[3]))
    tr.put(episodes, [1], {"number": torch.ones(1, 3), "name": [["a", "b", "c"]]})
    assert episodes.get("name").tolist() == [["stop"] * 3, ["a", "b", "c"]]


def test_a_plain_value_does_not_replace_tensors():
    buffer = TensorDict(ragged=lazy(), batch_size=[3])
    with pytest.raises(tr.StructureError, match=r"At batch\['ragged'\]: only one"):
        tr.put(buffer, 0, TensorDict(ragged="text"))


def test_a_lazy_stack_of_episodes():
    def episode(*names):
        return lazy_stack([TensorDict(x=torch.ones(n + 1), name=x) for n, x in enumerate(names)])

    buffer = lazy_stack([episode("a", "b"), episode("c", "d")])
    tr.put(buffer, 1, episode("y", "z"))
    assert [[step["name"] for step in each] for each in buffer] == [["a", "b"], ["y", "z"]]


@tensorclass
class Noted:
    x: torch.Tensor
    note: object


@pytest.mark.parametrize("cls", [TensorDict, Noted])
@pytest.mark.parametrize("shape", [(), (3,), (5,)])
def test_a_tensor_in_a_plain_entry_has_no_rows(cls, shape):
    data = cls(x=torch.ones(3), note=NonTensorData(torch.ones(shape)), batch_size=[3])
    moved = tr.transfer(data, "meta", strict=True)
    assert moved.batch_size == (3,)
    assert [(x.is_meta, x.shape) for x in tr.leaves(moved[:2])] == [(True, (2,)), (True, shape)]


@pytest.mark.parametrize("join", [tr.concat, tr.collate])
def test_unbatched_tensors_join_only_if_they_are_equal(join):
    def batch(value):
        inner = TensorDict(shared=UnbatchedTensor(torch.full((5,), value)), batch_size=[3])
        return TensorDict(x=torch.ones(3), inner=inner, batch_size=[3])

    assert join([batch(1), batch(1)])["inner", "shared"].tolist() == [1] * 5
    with pytest.raises(tr.StructureError, match=r"\['inner'\]\['shared'\]: .*differ"):
        join([batch(1), batch(1), batch(2)])


def cells(ids):
    """A TensorDict of the batch size `ids.shape`, whose entries all show each cell's id."""

    def names(ids):
        return NonTensorData(f"s{ids}") if ids.ndim == 0 else NonTensorStack(*map(names, ids))

    inner = {"x": ids[..., None] * torch.ones(2)}
    return TensorDict(ids=ids.clone(), inner=inner, name=names(ids), batch_size=ids.shape)


def check_cells(found, ids):
    assert (type(found), found.batch_size) == (TensorDict, ids.shape)
    assert found["ids"].tolist() == found["inner", "x"][..., 1].tolist() == ids.tolist()
    assert found.get("name").tolist() == cells(ids).get("name").tolist()


def test_several_batch_dimensions():
    ids = torch.arange(6).view(3, 2)
    rollout, mask = tr.stack(list(map(cells, ids))), ids % 3 == 0
    check_cells(rollout, ids)
    check_cells(tr.stack(list(map(cells, ids)), 1), ids.T)
    check_cells(tr.reshape(rollout, -1, ndim=2), ids.flatten())
    check_cells(tr.reshape(rollout, (1, 3)), ids[None])
    check_cells(tr.where(mask, rollout, cells(ids + 10)), ids.where(mask, ids + 10))
    windows = torch.tensor([[0, 1], [1, 2]])
    for index in ((1, 0), (slice(None), 1), windows, mask, (windows, torch.tensor([[1], [0]]))):
        batch, expected = cells(ids), ids.clone()
        check_cells(tr.take(batch, index), ids[index])
        expected[index] = ids[index] + 10
        tr.put(batch, index, cells(ids[index] + 10))
        check_cells(batch, expected)


@pytest.mark.parametrize(
    "index",
    [(torch.zeros(3, dtype=torch.bool), slice(None)), (slice(None), slice(0)), (slice(0), 1)],
)
def test_an_index_of_several_dimensions_may_pick_nothing(index):
    ids = torch.arange(6).view(3, 2)
    batch = cells(ids).exclude("name")
    taken = tr.take(batch, index)
    assert (taken.batch_size, taken["inner", "x"].shape[:-1]) == (ids[index].shape,) * 2
    tr.put(batch, index, taken)
    assert batch["ids"].tolist() == ids.tolist()


def test_a_missing_batch_dimension_is_named():
    with pytest.raises(tr.StructureError, match="fewer batch dimensions"):
        tr.take(TensorDict(x=torch.ones(2, 3), batch_size=[2]), (0, 1))


def test_a_buffer_is_allocated_filled_and_reset(tmp_path):
    ids = torch.arange(6).view(3, 2)
    named = tr.allocate(cells(ids[0, 0]), (3, 2))
    for time in range(3):
        tr.put(named, time, cells(ids[time]))
    check_cells(named, ids)
    sample = cells(ids[0, 1]).exclude("name")
    tr.put(tr.allocate(sample, (3, 2), path=tmp_path), (2, 1), sample)
    stored = tr.allocate(sample, (3, 2), path=tmp_path)
    assert (stored.batch_size, stored["ids"].flatten().tolist()) == ((3, 2), [0, 0, 0, 0, 0, 1])
    assert not tr.where(stored["ids"] > 0, 0, stored)["inner", "x"].any()
    with pytest.raises(tr.StructureError, match="a buffer on disk holds plain tensors"):
        tr.allocate(cells(ids[0, 0]), 2, path=tmp_path / "names")


def _with_an_unbatched_entry():
    return plain().set("scale", UnbatchedTensor(torch.rand(5)))


def _of_two_dimensions():
    return TensorDict({"x": torch.rand(3, 2), "note": "text"}, [3, 2], names=["time", "env"])


def _around_a_lazy_stack():
    return TensorDict({"x": torch.rand(3), "inner": lazy()}, [3])


@pytest.mark.parametrize(
    "make",
    [*MAKERS.values(), _with_an_unbatched_entry, _of_two_dimensions, _around_a_lazy_stack],
)
def test_one_sample_is_what_uncollate_gives(make):
    data = make()
    taken, expected = tr.take(data, -2), tr.uncollate(data)[1]
    assert_close(taken, expected, rtol=0, atol=0)
    for name in ("__class__", "batch_size", "names", "device", "is_locked"):
        assert getattr(taken, name) == getattr(expected, name)
    assert [x.data_ptr() for x in tr.leaves(taken)] == [x.data_ptr() for x in tr.leaves(expected)]
