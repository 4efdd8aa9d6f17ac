"""Batches as rows of samples: counting, joining and splitting."""
