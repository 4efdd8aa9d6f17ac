"""Collectives on whole batches."""
