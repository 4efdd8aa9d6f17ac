"""`test_accelerator.py` and `test_ordering.py` run on the real accelerator if there is one.

`test_launch.py` runs them again, with `test_counts.py`, in a process that simulates one.
"""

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
else:
    collect_ignore = ["test_counts.py"]
    if not torch.accelerator.is_available():
        collect_ignore.append("test_accelerator.py")
    if not torch.accelerator.is_available() or torch.backends.mps.is_available():
        collect_ignore.append("test_ordering.py")
    if not torch.cuda.is_available():
        collect_ignore.append("test_cuda.py")


@pytest.fixture
def device():
    """Without an index, as users write it."""
    return torch.accelerator.current_accelerator().type
