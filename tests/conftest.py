import pytest
import torch
from hypothesis import HealthCheck, settings

import transferable
from transferable._rows.unrolled import cache

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--unrolled", action="store_true", help="unroll each structure at first sight")


def pytest_configure(config):
    if config.getoption("--unrolled"):
        cache.SHORTEST_WAIT = 0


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
