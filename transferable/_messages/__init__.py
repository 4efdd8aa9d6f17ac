"""Paths, errors, and how values are written in them."""
