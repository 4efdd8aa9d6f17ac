"""Getting batches out of a loader: packing and prefetching."""
