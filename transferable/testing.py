"""Checks for the authors of handlers."""

from transferable._ops.laws import check_collection

__all__ = ["check_collection"]
