"""Collectives on whole batches, on top of ``torch.distributed``.

Each costs a fixed number of collectives and one more for each dtype, however many tensors there
are. Without a process group they behave as in a world of one. What is sent is detached, except
under ``sync_grads``. Plain values travel by pickle, so the ranks must trust each other.
"""

from transferable._dispatch.inlining import inline_only as _inline_only
from transferable._distributed.collectives import all_gather, broadcast
from transferable._distributed.reduce import all_reduce
from transferable._distributed.rows import gather_rows

__all__ = ["all_gather", "all_reduce", "broadcast", "gather_rows"]

_inline_only("transferable._distributed")
