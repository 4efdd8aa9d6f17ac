"""Runs this folder on the simulated accelerator, which needs a process of its own."""

import os

from tests.support import run_python


def test_on_the_simulated_accelerator():
    environment = {**os.environ, "TRANSFERABLE_DEVICE": "simulated"}
    summary = run_python("-m", "pytest", "-q", "tests/devices", env=environment).splitlines()[-1]
    assert "passed" in summary
    assert "skipped" not in summary
