"""Batches as tables of rows."""

# Importing these registers the kinds of tensors, arrays and numbers.
from transferable._rows.columns import arrays as arrays
from transferable._rows.columns import tensors as tensors
