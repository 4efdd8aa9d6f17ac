"""Turning an index into the rows that it picks."""
