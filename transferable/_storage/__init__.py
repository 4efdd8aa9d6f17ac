"""Buffers in memory and on disk."""
