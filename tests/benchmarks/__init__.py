"""Benchmarks: `python -m tests.benchmarks`, or `nox -s bench`."""
