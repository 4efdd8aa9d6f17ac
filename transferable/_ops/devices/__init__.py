"""Moving batches between devices and dtypes."""
