"""Batches as rows of samples: counting, joining, splitting, packing and prefetching."""
