"""The generic functions behind every walk. Each works on one level of a batch.

Like a ``functools.singledispatch`` function, each has ``.register(cls)`` and ``.dispatch(cls)``.

Example:
    >>> import torch, transferable as tr
    >>> from dataclasses import dataclass
    >>> @dataclass
    ... class Clip:
    ...     frames: torch.Tensor
    >>> derived = tr.ops.transfer.dispatch(Clip)
    >>> @tr.ops.transfer.register(Clip)
    ... def transfer_clip(clip, target):
    ...     return derived(clip, target._replace(dtype=None))  # moved, but never cast
    >>> tr.transfer([Clip(torch.rand(2))], "cpu", torch.half)[0].frames.dtype
    torch.float32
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
