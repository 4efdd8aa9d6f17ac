"""Helpers for tables of errors and their cures."""

from dataclasses import is_dataclass

import pytest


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
