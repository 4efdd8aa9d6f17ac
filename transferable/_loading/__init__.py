"""Packing and prefetching."""
