"""`test_accelerator.py` runs on the real accelerator if there is one.

`test_launch.py` runs it again, with `test_ordering.py`, in a process that simulates one.
"""

import os

import pytest
import torch

IS_SIMULATED = os.environ.get("TRANSFERABLE_SIMULATE") == "1"

if IS_SIMULATED:
    from tests.devices import scheduling, simulated

    collect_ignore = ["test_launch.py"]

    @pytest.fixture(autouse=True)
    def _worst_case():
        simulated.COPIES.clear()
        with scheduling.late():
            yield
else:
    collect_ignore = ["test_ordering.py"]
    if not torch.accelerator.is_available():
        collect_ignore.append("test_accelerator.py")


@pytest.fixture
def device():
    """Without an index, as users write it."""
    return torch.accelerator.current_accelerator().type
