"""Checks for the authors of handlers."""

from transferable._laws import check_collection

__all__ = ["check_collection"]
