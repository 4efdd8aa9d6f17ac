"""Mapping, zipping and flattening."""
