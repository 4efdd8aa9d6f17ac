"""No sample's value stands for another's, and no field's rows fall out of step with the rest."""

import threading
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pytest
import torch
from torch.utils.data._utils.collate import default_collate_fn_map

import transferable as tr
from tests.samples import Box, NamedDict
from tests.support import same, t
from transferable import Axis, Keep, Rows, StructureError, collate, concat, put, take
from transferable._rows.writing.overlap import Region


@dataclass
class WithMeta:
    x: torch.Tensor
    meta: Annotated[object, Keep.AS_IS]


@dataclass
class WithMetaForEach:
    x: torch.Tensor
    meta: Annotated[object, Keep.LIST]


@dataclass
class WithPath:
    x: torch.Tensor

    def __post_init__(self):
        self._path = f"{self.x.sum():.0f}.png"
        self._lock, self._load = threading.Lock(), lambda: None


JOINS = {
    "collate": lambda a, b, **keep: collate([a, b], **keep),
    "concat": lambda a, b, **keep: concat([a, b], **keep),
    "stack": lambda a, b, **keep: tr.stack([a, b], **keep),
    "where": lambda a, b, **keep: tr.where([True, False], a, b, **keep),
    "put": lambda a, b, **keep: put(a, [0, 1], b, **keep) or a,
}
every_join = pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)


@every_join
def test_an_annotation_does_not_drop_values_that_differ(join):
    first, second = WithMeta(t(), {"id": 1}), WithMeta(t(3.0, 4.0), {"id": 2})
    with pytest.raises(StructureError, match=r"At batch\.meta: the values differ") as caught:
        join(first, second)
    assert ("AS_IS" in str(caught.value), first.x.tolist()) == (False, [1, 2])
    assert join(first, WithMeta(t(), {"id": 1})).meta is first.meta
    assert join(first, second, keep={"meta": Keep.AS_IS}).meta is first.meta


def test_the_cures_keep_each_samples_value():
    assert collate([WithMetaForEach(t(), {"id": n}) for n in (1, 2)]).meta == [{"id": 1}, {"id": 2}]
    batches = [{"x": t(n), "meta": Rows([{"id": n}])} for n in (1, 2)]
    assert concat(batches)["meta"] == [{"id": 1}, {"id": 2}]
    with pytest.raises(StructureError, match="must be one shared object"):
        collate([WithMeta(t(), Box(1, 2)), WithMeta(t(), Box(1, 2))])
    shared = Box(1, 2)
    assert collate([WithMeta(t(), shared), WithMeta(t(), shared)]).meta is shared


@every_join
def test_a_private_value_must_be_equal_but_a_tool_need_not(join):
    with pytest.raises(StructureError, match=r"At batch\._path: the values differ"):
        join(WithPath(t()), WithPath(t(3.0, 4.0)))
    assert join(WithPath(t()), WithPath(t()))._path == "3.png"


def test_a_private_value_follows_its_sample_under_keep_list():
    batch = collate([WithPath(t(n * 1.0)) for n in range(3)], keep={"_path": Keep.LIST})
    assert take(batch, [2, 0])._path == ["2.png", "0.png"]


def test_an_attribute_beside_items_follows_its_sample_under_keep_list():
    """A torchio subject is such a dict, and has the history of its transforms beside its items."""
    samples = [NamedDict(["flip"] * n, x=t(n)) for n in range(3)]
    with pytest.raises(StructureError, match=r"At batch\.name: .*mark it Keep\.LIST"):
        collate(samples)
    assert take(collate(samples, keep={"name": Keep.LIST}), [2, 0]).name == [["flip"] * 2, []]


@pytest.mark.parametrize("kind", [lambda x: x, torch.Tensor.numpy])
def test_an_index_that_lies_in_the_buffer_is_read_before_the_writes(kind):
    buffer = {"next": kind(t(1, 0, 2)), "array": np.zeros(3), "tensor": torch.zeros(3)}
    new = {"next": t(2, 1, 0), "array": np.array([7.0, 8, 9]), "tensor": t(7.0, 8.0, 9.0)}
    put(buffer, buffer["next"], new)
    assert [each.tolist() for each in buffer.values()] == [[1, 2, 0], [8, 7, 9], [8, 7, 9]]


@pytest.mark.parametrize("kind", [lambda x: x, torch.Tensor.numpy])
@pytest.mark.parametrize(
    "cut",
    [
        lambda batch: tr.split(batch, 2)[1],
        lambda batch: take(batch, slice(2, 4)),
        lambda batch: take(tr.reshape(batch, (2, 2)), (1, slice(None))),
        lambda batch: tr.reshape(tr.reshape(batch, (2, 2)), -1, ndim=2),
    ],
)
def test_a_put_into_a_view_with_strings_is_refused(cut, kind):
    batch = {"text": list("abcd"), "x": kind(torch.arange(4))}
    part, new = cut(batch), {"text": "z", "x": 9}
    with pytest.raises(StructureError, match=r"At batch\['x'\]: this is a view"):
        put(part, -1, new)
    put(copy := tr.transfer(part, copy=True), -1, new)
    assert (copy["text"][-1], copy["x"][-1], batch["x"].tolist()) == ("z", 9, [0, 1, 2, 3])
    put(batch, -1, new)
    assert (batch["text"][-1], batch["x"][-1]) == ("z", 9)


def test_a_put_into_a_view_without_lists_reaches_its_batch():
    batch = {"x": torch.arange(4)}
    put(tr.split(batch, 2)[1], 0, {"x": 9})
    assert batch["x"].tolist() == [0, 1, 9, 3]


def test_a_put_into_sliding_windows_is_refused():
    array = np.lib.stride_tricks.sliding_window_view(np.arange(5), 3, writeable=True)
    for windows in (torch.arange(5).unfold(0, 3, 1), array):
        with pytest.raises(StructureError, match="share their memory"):
            put(windows, 0, t(7, 7, 7))
        put(copy := tr.transfer(windows, copy=True), 0, t(7, 7, 7))
        assert copy.tolist() == [[7, 7, 7], [1, 2, 3], [2, 3, 4]]


def test_a_dimension_of_one_may_have_any_stride():
    array = np.zeros((2, 4))
    put(torch.from_numpy(array[:, None, ::2]), 1, torch.ones(1, 2))
    assert array.tolist() == [[0, 0, 0, 0], [1, 0, 1, 0]]


def test_one_tensor_under_two_axes_is_refused():
    square = torch.zeros(2, 2)
    with pytest.raises(StructureError, match="two fields"):
        put({"a": square, "b": square}, 0, {"a": t(), "b": t()}, keep={"b": Axis(1)})


@pytest.mark.parametrize("make", [lambda: torch.zeros(500, 4), lambda: torch.zeros(4, 500).T])
def test_fields_are_compared_only_with_their_neighbours_in_memory(make, monkeypatch):
    comparisons, meets = [], Region.meets
    monkeypatch.setattr(Region, "meets", lambda *both: comparisons.append(1) or meets(*both))
    memory, source = make(), torch.ones(1)
    put(dict(enumerate(memory)), [2], dict.fromkeys(range(500), source))
    assert (memory.sum(0).tolist(), len(comparisons)) == ([0, 0, 500, 0], 0)


@pytest.mark.parametrize(
    "call",
    [
        lambda batch, keep: tr.stack([batch] * 2, keep=keep),
        lambda batch, keep: tr.reshape(batch, (1, 2), keep=keep),
        lambda batch, keep: take(batch, t([0, 1], [1, 0]), keep=keep),
        lambda batch, keep: tr.allocate(take(batch, 0, keep=keep), (2, 2), keep=keep),
    ],
)
def test_an_axis_from_the_end_has_one_batch_dimension(call):
    batch = {"id": t(0, 1), "x": t([0, 1], [0, 1])}
    with pytest.raises(StructureError, match="counts from the start"):
        call(batch, {"x": Axis(-1)})
    result = call(batch, {"x": Axis(1)})
    assert same(result["x"][0], result["id"])


def test_a_loss_is_not_stacked_where_rows_would_be():
    steps = [{"x": t(1, 2), "loss": torch.tensor(n / 2)} for n in range(2)]
    with pytest.raises(StructureError, match=r"At batch\['loss'\]: .*a value for each row"):
        tr.stack(steps, dim=1)
    by_row = [{**step, "loss": step["loss"].expand(2)} for step in steps]
    assert tr.stack(by_row, dim=1)["loss"].tolist() == [[0, 0.5], [0, 0.5]]
    assert tr.stack(steps)["loss"].tolist() == [0, 0.5]


def test_where_takes_none_for_a_list_on_either_side():
    empty, full = {"x": t(), "t": None}, {"x": t(), "t": ["a", "b"]}
    assert tr.where([True, False], empty, full)["t"] == [None, "b"]
    assert tr.where([True, False], full, empty)["t"] == ["a", None]


def test_keys_that_differ_name_the_sample():
    samples = [{"x": 1}, {"x": 2}, {"x": 3, "y": 4}]
    with pytest.raises(StructureError, match=r"\['y'\].* sample that differs is number 2"):
        collate(samples)
    with pytest.raises(StructureError, match=r"\['y'\].* batch that differs is number 2"):
        concat([collate([sample]) for sample in samples])


@pytest.mark.parametrize("at", [0, 1])
def test_a_sample_that_is_none_is_to_be_left_out(at):
    samples = [{"x": 1}]
    samples.insert(at, None)
    with pytest.raises(StructureError, match=f"sample {at} is None.*Leave it out"):
        collate(samples)
    assert collate([sample for sample in samples if sample is not None])["x"].tolist() == [1]


def test_stack_of_samples_suggests_collate():
    samples = [{"x": t(), "label": n} for n in range(2)]
    with pytest.raises(StructureError, match="use collate"):
        tr.stack(samples)
    assert collate(samples)["label"].tolist() == [0, 1]


def test_a_stock_function_of_torchs_may_be_replaced(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, np.ndarray, lambda arrays, **_: np.stack(arrays))
    assert type(collate([np.ones(2)] * 2)) is np.ndarray


def test_an_absurd_number_of_empty_lists_is_refused():
    with pytest.raises(StructureError, match="cannot have the shape"):
        tr.reshape({"text": tr.Rows()}, (10**9, -1))
    with pytest.raises(StructureError, match="cannot have the shape"):
        tr.allocate({"text": "a"}, (10**9, 0))
