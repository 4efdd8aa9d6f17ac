"""The cures that errors name for pandas and Arrow."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import transferable as tr
from tests.libraries.cures.following import refused


@pytest.mark.parametrize("make", [pd.Series, pd.Categorical, pd.Index, pa.array])
@pytest.mark.parametrize("convert", [np.array, lambda column: column.tolist()])
def test_a_put(make, convert):
    with refused("Give the buffer arrays or lists"):
        tr.put({"it": make([1, 2])}, [0], {"it": make([3])})
    tr.put(buffer := {"it": convert(make([1, 2]))}, [0], {"it": convert(make([3]))})
    assert list(buffer["it"]) == [3, 2]


@pytest.mark.parametrize("make", [pd.Series, pd.array, pd.Index])
def test_values_that_no_dtype_holds(make):
    parts = [make([2**53 + 1]), make([0.5])]
    with refused(r"Call .astype\(object\)"):
        tr.concat(parts)
    assert tr.concat([each.astype(object) for each in parts]).tolist() == [2**53 + 1, 0.5]


def test_columns_of_one_name():
    frame, table = pd.DataFrame([[1, 2]], columns=["a", "a"]), pa.table([[1], [2]], ["a", "a"])
    for twice in (frame, table):
        with refused("Give it distinct columns"):
            tr.uncollate(twice)
    for distinct in (frame.set_axis(["a", "b"], axis=1), table.rename_columns(["a", "b"])):
        assert tr.uncollate(distinct) == [{"a": 1, "b": 2}]


def test_parts_that_differ():
    frames = [pd.DataFrame({"a": [1]}), pd.DataFrame({"a": [2], "b": [3]})]
    with refused("Align them"):
        tr.concat(frames)
    aligned = frames[0].align(frames[1], axis=1, fill_value=0)
    assert tr.concat(aligned).to_dict("list") == {"a": [1, 2], "b": [0, 3]}

    indexes = [pd.Index([1]), pd.MultiIndex.from_tuples([(2, 3)])]
    with refused("Align them"):
        tr.concat(indexes)
    assert tr.concat([indexes[0], indexes[1].to_flat_index()]).tolist() == [1, (2, 3)]

    arrays = [pd.array([1]), pd.Series([2])]
    with refused("Call pd.array on all"):
        tr.concat(arrays)
    assert tr.concat(map(pd.array, arrays)).tolist() == [1, 2]

    arrows = [pa.array([1]), pa.array([0.5])]
    with refused("Cast them"):
        tr.concat(arrows)
    assert tr.concat([each.cast(pa.float64()) for each in arrows]).to_pylist() == [1, 0.5]
