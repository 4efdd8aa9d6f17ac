"""The reader's and the table's loops, unrolled for a structure that keeps coming back.

A training loop gives a row function the same containers and keys thousands of times. For such a
structure, Python source is generated that has one line for each place, as attrs writes an
`__init__`. It makes the very table that the reader would, so no row function knows of it.
"""
