"""Gathering, broadcasting and reducing batches across the ranks of a process group."""
