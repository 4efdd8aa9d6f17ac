import pytest
import torch
from hypothesis import HealthCheck, settings

import transferable

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def temporary():
    """Call it with a class, name or predicate to have it unregistered after the test."""
    subjects = []
    yield lambda subject: (subjects.append(subject), subject)[1]
    for subject in subjects:
        transferable.unregister(subject)


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
