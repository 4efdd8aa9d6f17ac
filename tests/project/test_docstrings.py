"""The examples in the docstrings run, and print what they show."""

import doctest
import sys

import pytest

import transferable  # noqa: F401


def examples():
    """Those of every module that importing the package loads."""
    modules = [sys.modules[name] for name in sorted(sys.modules) if name.startswith("transferable")]
    finder = doctest.DocTestFinder()
    return [test for module in modules for test in finder.find(module, globs={}) if test.examples]


@pytest.mark.parametrize("example", examples(), ids=lambda example: example.name)
def test_the_example_prints_what_it_shows(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = []
    results = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert not results.failed, "".join(report)
