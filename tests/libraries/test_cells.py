"""Tensors in the cells of pandas' objects and of structured arrays, which no walk enters."""

import numpy as np
import pandas as pd
import pytest
import torch

import transferable as tr
from tests.samples import Box


def objects(*cells):
    return np.fromiter(cells, object, len(cells))


def structured(cell):
    array = np.zeros(2, [("id", int), ("cell", object)])
    array["cell"] = objects("first", cell)
    return array


def frame(cell):
    return pd.DataFrame({"id": [1, 2], "cell": objects("first", cell), "text": ["a", "b"]}, [5, 5])


# How to make each holder of a cell, and how to read the cell.
HOLDERS = {
    "frame": (frame, lambda it: it["cell"].iloc[1]),
    "series": (lambda cell: frame(cell)["cell"], lambda it: it.iloc[1]),
    "pandas array": (lambda cell: frame(cell)["cell"].array, lambda it: it[1]),
    "frame in an object": (lambda cell: Box(frame(cell), None), lambda it: it.x["cell"].iloc[1]),
    "structured array": (structured, lambda it: it["cell"][1]),
    "row": (lambda cell: structured(cell)[1], lambda it: it["cell"]),
}
every_holder = pytest.mark.parametrize(("make", "read"), HOLDERS.values(), ids=HOLDERS)


@every_holder
@pytest.mark.parametrize(
    "call",
    [
        lambda batch: tr.transfer(batch, "meta"),
        lambda batch: tr.transfer(batch, torch.half, strict=True),
        lambda batch: tr.transfer(batch, torch.half, copy=True),
        tr.detach,
        tr.to_numpy,
    ],
)
def test_a_tensor_in_a_cell_is_not_left_behind(make, read, call):
    holder = make(torch.ones(2, requires_grad=True))
    with pytest.raises(tr.LeftBehindError, match=r"batch\['it'\]"):
        call({"it": holder})
    call({"it": make("no tensor")})


def test_the_cures_for_a_column_of_tensors():
    table = pd.DataFrame({"cell": objects(torch.ones(1), torch.ones(2))})
    with pytest.raises(tr.LeftBehindError, match=r"Hold the tensors in a list.*Keep.AS_IS"):
        tr.transfer({"it": table}, "meta")
    assert tr.transfer({"it": table}, "cpu", strict=True)["it"] is table
    assert tr.transfer({"it": table}, "meta", keep={"it": tr.Keep.AS_IS})["it"] is table
    assert [x.is_meta for x in tr.transfer(table.to_dict("list"), "meta")["cell"]] == [True] * 2


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_a_large_frame_of_strings_is_passed_on(dtype):
    table = pd.DataFrame({"text": map(str, range(200_000))}, dtype=dtype)
    batch = {"x": torch.ones(1), "it": table}
    assert tr.transfer(batch, "meta")["it"] is tr.detach(batch)["it"] is table


@every_holder
@pytest.mark.parametrize("cell", [lambda: np.zeros(2), lambda: torch.zeros(2), lambda: [0, 0]])
def test_a_copy_has_cells_of_its_own(make, read, cell):
    holder = make(cell := cell())
    copied = tr.transfer({"it": holder}, copy=True)["it"]
    cell[0] = 1
    assert (type(copied), list(read(copied))) == (type(holder), [0, 0])
    assert read(holder) is cell


@pytest.mark.parametrize("copy", [lambda batch: tr.transfer(batch, copy=True), tr.to_torch])
def test_a_copy_does_not_see_later_writes(copy):
    table, array = frame("second"), np.zeros(2, [("id", int)])
    text, values = pd.Series(["a", "b"], dtype="string"), pd.Categorical(["a", "b"])
    new = copy({"table": table, "again": table, "text": text, "values": values, "row": array[0]})
    table.iloc[0], text[0], values[0], array["id"] = [9, "z", "z"], "z", "b", 9
    pd.testing.assert_frame_equal(new["table"], frame("second"))
    assert (new["text"][0], new["values"][0], new["row"]["id"]) == ("a", "a", 0)
    assert new["again"] is new["table"]


def test_a_copy_keeps_the_dtype_of_a_column_of_objects():
    table = pd.DataFrame({"day": pd.to_datetime([0, 1])}).astype(object)
    pd.testing.assert_frame_equal(tr.transfer(table, copy=True), table)


def test_an_unknown_object_is_copied_for_its_series_or_its_row():
    text, array = pd.Series(["a"], dtype="string"), np.zeros(1, [("id", int)])
    first, second = tr.transfer([Box(text, None), Box(array[0], None)], copy=True)
    text[0], array["id"] = "z", 9
    assert (first.x[0], second.x["id"]) == ("a", 0)
