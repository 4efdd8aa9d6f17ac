import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread():
    """On a busy machine, threads wait for each other at each of the many small calls."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
