"""Walks, their loops, and pairing the children of several batches. Begin with `walk.py`."""
