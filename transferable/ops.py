"""The generic functions behind every walk. Each works on one level of a batch.

Like a ``functools.singledispatch`` function, each has ``.register(cls)`` and ``.dispatch(cls)``.
"""

from transferable._ops import (
    batch_size,
    children,
    collate,
    concat,
    map,
    put,
    rebuild,
    sample,
    split,
    take,
    transfer,
    uncollate,
    zip,
)

__all__ = [
    "batch_size",
    "children",
    "collate",
    "concat",
    "map",
    "put",
    "rebuild",
    "sample",
    "split",
    "take",
    "transfer",
    "uncollate",
    "zip",
]
