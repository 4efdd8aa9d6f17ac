"""Most files here run on the real accelerator if there is one.

`test_launch.py` runs them again, with `test_counts.py`, in a process that simulates one.
"""

import contextlib
import os

import pytest
import torch

IS_SIMULATED = os.environ.get("TRANSFERABLE_SIMULATE") == "1"

if IS_SIMULATED:
    from tests.devices import scheduling, simulated

    collect_ignore = ["test_launch.py", "test_cuda.py"]

    @pytest.fixture(autouse=True)
    def _worst_case():
        simulated.COPIES.clear()
        # Otherwise a module that moves here gets new parameters, which on CUDA it does not.
        torch.__future__.set_swap_module_params_on_conversion(True)
        with scheduling.late():
            yield

    @contextlib.contextmanager
    def _forbidding_waits():
        def count():
            return len(simulated.WAITS) + sum(stream.waits for stream in scheduling.STREAMS)

        simulated.WAITS.clear()
        before = count()
        yield
        if count() > before:
            raise RuntimeError(f"called a synchronizing operation: {simulated.WAITS}")
else:

    @contextlib.contextmanager
    def _forbidding_waits():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    collect_ignore = ["test_counts.py"]
    if not torch.accelerator.is_available():
        collect_ignore.extend(["test_accelerator.py", "test_sequences.py"])
    if not torch.accelerator.is_available() or torch.backends.mps.is_available():
        collect_ignore.append("test_ordering.py")
    if not torch.cuda.is_available():
        collect_ignore.extend(["test_cuda.py", "test_waits.py"])


@pytest.fixture
def device():
    """Without an index, as users write it."""
    return torch.accelerator.current_accelerator().type


@pytest.fixture
def without_waiting():
    """Returns what a function returns, and raises if that made the host wait for the device."""

    def call(function):
        function()  # A first call may load kernels.
        with _forbidding_waits():
            return function()

    return call
