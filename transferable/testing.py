"""Checks for tests of batches and of handlers."""

from transferable._ops.closeness import assert_close
from transferable._ops.laws import check_collection

__all__ = ["assert_close", "check_collection"]
