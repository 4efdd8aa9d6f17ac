"""A buffer on disk: a folder with a memory-mapped `.npy` file for each tensor, and a manifest.

Users' data lies in these folders, so every format that a release wrote must stay readable.
"""
