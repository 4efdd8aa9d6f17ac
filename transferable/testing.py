"""Checks for tests of batches and of handlers."""

from transferable._testing.closeness import assert_close
from transferable._testing.laws import check_collection

__all__ = ["assert_close", "check_collection"]
