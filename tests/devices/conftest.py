"""The same tests run on a real accelerator, on a simulated one, and on XLA.

`TRANSFERABLE_DEVICE` is "simulated" under `test_launch.py`, and "xla" under `nox -s xla`. Without
that variable, the tests run on the accelerator that torch finds, if any.
"""

import contextlib
import os

import pytest
import torch

CHOSEN = os.environ.get("TRANSFERABLE_DEVICE")
IS_SIMULATED, IS_XLA = CHOSEN == "simulated", CHOSEN == "xla"

if IS_SIMULATED:
    from tests.devices import scheduling, simulated
    from transferable._devices.accelerator import DEVICES_THAT_CHECK_INDICES

    DEVICES_THAT_CHECK_INDICES.add(simulated.NAME)  # The simulator checks indices, as CUDA does.
    collect_ignore = ["test_launch.py", "test_cuda.py", "test_xla.py"]

    @pytest.fixture(autouse=True)
    def _worst_case():
        simulated.COPIES.clear()
        # Otherwise a module gets new parameters on the simulator, which on CUDA it does not.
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
elif IS_XLA:
    import torch_xla  # noqa: F401 - Importing it adds the device.

    # XLA has no streams, and nothing that tells of a wait.
    collect_ignore = ["test_launch.py", "test_cuda.py", "test_counts.py", "test_ordering.py"]
    collect_ignore += ["test_waits.py", "test_lightning.py"]
else:

    @contextlib.contextmanager
    def _forbidding_waits():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    collect_ignore = ["test_counts.py", "test_xla.py"]
    if not torch.accelerator.is_available():
        collect_ignore.extend(["test_accelerator.py", "test_sequences.py", "test_describe.py"])
        collect_ignore.extend(["test_every_function.py", "test_dtypes.py", "test_training.py"])
    if not torch.accelerator.is_available() or torch.backends.mps.is_available():
        collect_ignore.append("test_ordering.py")
    if not torch.cuda.is_available():
        collect_ignore.extend(["test_cuda.py", "test_waits.py"])


@pytest.fixture
def device():
    """The kind of device under test, such as "cuda": without an index, as users write it."""
    return "xla" if IS_XLA else torch.accelerator.current_accelerator().type


@pytest.fixture
def without_waiting():
    """Calls a function and gives its result, but raises if the host had to wait for the device."""

    def call(function):
        function()  # A first call may load kernels.
        with _forbidding_waits():
            return function()

    return call
