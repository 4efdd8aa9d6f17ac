import pytest
from accelerate.utils import send_to_device

from tests.core.test_batch_mixin import MIXED_IN, make
from tests.support import all_meta


@pytest.mark.parametrize("cls", MIXED_IN)
def test_accelerate_moves_a_mixin(cls):
    moved = send_to_device({"batch": make(cls)}, "meta", non_blocking=True)["batch"]
    assert all_meta(moved)
    assert (type(moved), moved.name) == (cls, "name")
