"""Buffers in memory and on disk, and batches in files."""
