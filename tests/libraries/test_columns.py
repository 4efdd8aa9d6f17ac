"""Other libraries' columns, beside tensors."""

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from scipy import sparse

import transferable as tr
from transferable.testing import check_collection


def frame(rows):
    columns = {"id": [2**53 + row for row in rows], "score": [row / 2 for row in rows]}
    return pd.DataFrame({**columns, "name": [f"n{row}" for row in rows]}, [9 - row for row in rows])


def table(rows):
    return pa.Table.from_pandas(frame(rows), preserve_index=False)


def chunked(rows):
    return pa.chunked_array([[[row] * row] for row in rows], pa.list_(pa.int64()))


MAKERS = {
    "Series": lambda rows: frame(rows)["name"],
    "categories": lambda rows: frame(rows)["name"].astype(
        pd.CategoricalDtype(frame(range(4)).name)
    ),
    "DataFrame": frame,
    "values": lambda rows: frame(rows)["name"].astype("string").values,
    "nullable": lambda rows: pd.array([row or None for row in rows], "Int64"),
    "objects": lambda rows: pd.array([f"n{row}" for row in rows], object),
    "Categorical": lambda rows: pd.Categorical(rows, range(4)),
    "Index": lambda rows: frame(rows).index,
    "dates": lambda rows: pd.to_datetime(list(rows), unit="D", utc=True),
    "MultiIndex": lambda rows: pd.MultiIndex.from_frame(frame(rows)),
    "Array": lambda rows: pa.array([row or None for row in rows], pa.int64()),
    "ChunkedArray": chunked,
    "Table": table,
    "RecordBatch": lambda rows: table(rows).to_batches()[0],
}
every_type = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


@every_type
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_it_follows_the_rows_by_position(make, size):
    batch = {"row": torch.arange(size), "it": make(range(size))}
    check_collection(batch)
    assert tr.batch_size(batch["it"]) == size
    for part in (
        tr.take(batch, [-1, 0, -1]),
        tr.take(batch, batch["row"] % 2 == 0),
        tr.take(batch, slice(size // 2, None)),
        tr.split(batch, 3)[-1],
        tr.concat([tr.take(batch, []), *tr.split(batch, 1)[::-1]]),
    ):
        assert type(part["it"]) is type(batch["it"])
        assert part["it"].equals(make(part["row"].tolist()))
    assert tr.transfer(batch, "meta", strict=True)["it"] is batch["it"]


@pytest.mark.parametrize("make", [frame, table])
def test_a_sample_holds_plain_values(make):
    batch = {"all": make(range(3)), "names": make(range(3))["name"]}
    expected = {"all": {"id": 2**53 + 1, "score": 0.5, "name": "n1"}, "names": "n1"}
    assert tr.take(batch, 1) == tr.uncollate(batch)[1] == expected


def test_samples_that_are_series_or_frames_are_gathered():
    samples = [{"row": frame(range(3)).iloc[n], "objects": frame(range(n))} for n in range(3)]
    taken = tr.take(tr.collate(samples), [2, 0])
    assert taken["row"][0] is samples[2]["row"]
    assert [len(objects) for objects in taken["objects"]] == [2, 0]


@every_type
def test_refusals(make):
    with pytest.raises(tr.StructureError, match=r"batch\['it'\] has 2"):
        tr.take({"row": torch.arange(3), "it": make([0, 1])}, [0])
    buffer = {"row": torch.arange(2), "it": make([0, 1])}
    for index in ([0], 0):
        with pytest.raises(tr.StructureError, match=r"At batch\['it'\]"):
            tr.put(buffer, index, tr.take(tr.take(buffer, [1]), index))
    assert buffer["row"].tolist() == [0, 1]


@pytest.mark.parametrize(
    "parts",
    [
        [frame([1]), frame([1]).drop(columns="id")],
        [frame([1]), frame([1])["id"]],
        [frame([1]), frame([1]).assign(id=0.5)],
        [pd.array([2**53 + 1]), pd.array([0.5])],
        [pd.array([1]), pd.Series([1])],
        [pd.Index([2**53 + 1]), pd.Index([0.5])],
        [pd.Index([1]), pd.MultiIndex.from_tuples([(1, 2)])],
        [pd.MultiIndex.from_tuples([(1, x)]) for x in (2**53 + 1, 0.5)],
        [table([1]), table([1]).drop_columns("id")],
        [pa.array([1]), pa.array(["a"])],
        [pa.array([1]), [2]],
    ],
)
def test_parts_that_do_not_join(parts):
    with pytest.raises(tr.StructureError, match=r"At batch\['it'\]"):
        tr.concat([{"it": part} for part in parts])


def test_pandas_joins_by_column_name_and_promotes_what_fits():
    parts = [pd.DataFrame({"a": [1], "b": ["x"]}), pd.DataFrame({"b": ["y"], "a": [0.5]})]
    assert tr.concat(parts).to_dict("list") == {"a": [1, 0.5], "b": ["x", "y"]}


@pytest.mark.parametrize("make", [pd.Categorical, pd.Index, lambda x: pd.Series(x).values])
def test_the_strings_of_a_column_have_rows(make):
    first, second = ({"text": make(list(text))} for text in ("ab", "cb"))
    assert tr.uncollate(first) == [{"text": "a"}, {"text": "b"}]
    assert list(tr.concat([first, second])["text"]) == list("abcb")
    assert list(tr.where([False, True], first, second)["text"]) == list("cb")
    assert list(map(list, tr.collate([first, second])["text"])) == [list("ab"), list("cb")]


def test_a_range_index_becomes_a_plain_one_but_a_users_class_is_not_lost():
    assert tr.concat([pd.RangeIndex(2), pd.Index([7])]).tolist() == [0, 1, 7]
    named = pd.MultiIndex.from_tuples([(1, "a")], names=["id", "text"])
    assert tr.concat([named, named]).names == ["id", "text"]
    assert tr.concat([named.droplevel("text")] * 2).name == "id"
    assert tr.take(pd.RangeIndex(4), [3, 0, 1]).tolist() == [3, 0, 1]

    class Mine(pd.Series):
        pass

    with pytest.raises(tr.RebuildError, match="came back as its parent"):
        tr.concat([Mine([1]), Mine([2])])


def test_columns_of_one_name_make_no_sample():
    for twice in (pd.DataFrame([[1, 2]], columns=["a", "a"]), pa.table([[1], [2]], ["a", "a"])):
        assert len(tr.concat([twice, twice])) == 2
        with pytest.raises(tr.StructureError, match="distinct columns"):
            tr.uncollate(twice)


def test_scipy_matrices_and_hdf5_datasets_are_refused(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        kinds = (sparse.csr_matrix, sparse.coo_matrix, sparse.csr_array, sparse.dok_array)
        for it in (file.create_dataset("x", data=np.eye(2)), *(kind(np.eye(2)) for kind in kinds)):
            batch = {"row": torch.arange(2), "it": it}
            for call in (tr.uncollate, lambda b: tr.take(b, [1, 0]), lambda b: tr.concat([b, b])):
                with pytest.raises(tr.StructureError, match=r"At batch\['it'\]"):
                    call(batch)
            assert tr.take(batch, [1], keep={"it": tr.Keep.WHOLE})["it"] is it
