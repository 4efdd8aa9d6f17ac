"""Helpers for tables of errors and their cures."""

from dataclasses import is_dataclass

import pytest
import torch

import transferable as tr


class ByRows(tr.Handler):
    """The three batching operations, for a class whose rows are those of its one field, `x`."""

    def batch_size(self, obj):
        return len(obj.x)

    def take(self, obj, rows):
        return type(obj)(obj.x[rows])

    def concat(self, obj, others):
        return type(obj)(torch.cat([each.x for each in (obj, *others)]))


def plain(value):
    """`value` as lists, dicts and numbers, by none of the library's own walks."""
    if hasattr(value, "tolist"):
        return (value.to_dense() if hasattr(value, "to_dense") else value).tolist()
    if isinstance(value, dict) or is_dataclass(value):
        fields = value if isinstance(value, dict) else vars(value)
        return {key: plain(each) for key, each in fields.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


def case(words, refused, *cures):
    """A call whose error matches `words`, and then for each cure a call and its `plain` result."""
    return pytest.param(words, refused, list(zip(cures[::2], cures[1::2], strict=True)), id=words)


def follow(error, words, refused, cures):
    with pytest.raises(error, match=words):
        refused()
    for number, (cured, expected) in enumerate(cures):
        assert plain(cured()) == expected, f"cure {number}"
