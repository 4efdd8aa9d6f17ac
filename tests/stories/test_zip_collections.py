"""Two collections are zipped, and mismatches raise the errors that callers already catch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import make_dataclass

import pytest
from torch.utils.data import DataLoader

from tests.samples import Plain
from transferable import apply_to_collections


def test_metrics_with_their_values():
    class Metric:
        def update(self, value, weight):
            return value * weight

    metrics = {"train": [Metric(), Metric()], "val": Metric()}
    values = {"val": 3, "train": (1, 2)}
    result = apply_to_collections(metrics, values, Metric, Metric.update, weight=10)
    assert result == {"train": [10, 20], "val": 30}


def test_dataloaders_with_their_state():
    loaders = {"a": DataLoader(range(4)), "b": [DataLoader(range(6))]}
    state = {"a": {"done": 1}, "b": [{"done": 2}]}
    remaining = apply_to_collections(
        loaders,
        state,
        Iterable,
        lambda loader, saved: len(loader) - saved["done"],
        wrong_dtype=(Sequence, Mapping),
    )
    assert remaining == {"a": 3, "b": [4]}


@pytest.mark.parametrize(
    ("first", "second", "error", "text"),
    [
        ({"a": 1}, {"b": 1}, KeyError, "'a'"),
        ({"a": 1}, {"a": 1, "b": 1}, KeyError, "'b'"),
        ([1], [1, 2], ValueError, "Sequence collections have different sizes"),
        ([1], (1, 2), AssertionError, "Sequence collections have different sizes"),
        (Plain(1, 2), {"x": 1}, TypeError, "Expected inputs to be dataclasses of the same type"),
        (Plain(1, 2), make_dataclass("Other", "xz")(1, 2), TypeError, "fields do not match"),
        ({"a": 1}, [1], ValueError, "cannot be paired"),
    ],
)
def test_mismatches(first, second, error, text):
    with pytest.raises(error, match=text):
        apply_to_collections([first], [second], int, max)
