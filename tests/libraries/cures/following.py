"""Helpers for the tests that provoke an adapter's error, and then do what it advises."""

import pytest

import transferable as tr


def refused(words):
    return pytest.raises(tr.StructureError, match=words)


def check_listed(samples):
    """Assert that a Keep.LIST field takes each of the samples through a join and a cut."""
    keep = {"it": tr.Keep.LIST}
    parts = [tr.collate([{"it": each}], keep=keep) for each in samples]
    backwards = tr.take(tr.concat(parts, keep=keep), list(range(len(samples)))[::-1], keep=keep)
    found = [each["it"] for each in tr.uncollate(backwards, keep=keep)]
    assert list(map(id, found)) == list(map(id, samples[::-1]))
