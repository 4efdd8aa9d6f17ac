"""Batches as tables of rows."""
