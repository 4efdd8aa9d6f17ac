"""`allocate`."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Sequence
from math import prod
from typing import Any, overload

import torch

from transferable._devices.transfer import Device, transfer
from transferable._messages.errors import StructureError
from transferable._rows.collate import collate
from transferable._rows.columns.column import Memory
from transferable._rows.dimensions import MOST_ROWS, as_shape, stack
from transferable._rows.operations import table_of
from transferable._rules.keep import KeepRules
from transferable._signatures import Key, PlainDict, Record
from transferable._storage.buffers.disk import on_disk
from transferable._walk.walk import entry_point


@overload
def allocate(
    sample: Record,
    shape: int | Sequence[int],
    *,
    device: Device | None = None,
    path: str | os.PathLike[str] | None = None,
    keep: KeepRules | None = None,
) -> Record: ...
@overload
def allocate(
    sample: PlainDict[Key],
    shape: int | Sequence[int],
    *,
    device: Device | None = None,
    path: str | os.PathLike[str] | None = None,
    keep: KeepRules | None = None,
) -> dict[Key, Any]: ...
@overload
def allocate(
    sample: object,
    shape: int | Sequence[int],
    *,
    device: Device | None = None,
    path: str | os.PathLike[str] | None = None,
    keep: KeepRules | None = None,
) -> Any: ...
@entry_point
def allocate(
    sample: Any,
    shape: int | Sequence[int],
    *,
    device: Device | None = None,
    path: str | os.PathLike[str] | None = None,
    keep: KeepRules | None = None,
) -> Any:
    """Make a batch of zeros with room for many samples, as a buffer for :func:`put`.

    The buffer has the structure that :func:`collate` gives to such samples.

    Args:
        sample: One sample, which shows the structure, the shapes and the dtypes.
        shape: The sizes of the batch dimensions. Lists are ``Rows`` of ``None``.
        device: Where the tensors go. By default they are where the sample's are.
        path: A folder that holds each tensor as a memory-mapped file. A missing or empty folder is
            new. Otherwise the same call opens it again, with all that was put into it.
        keep: Rules for single fields. See :class:`transferable.Keep`.

    Raises:
        StructureError: With `path`, the sample has a list, the folder holds something else, or the
            disk has no room. The folder is left as it is.

    Example:
        >>> import torch, transferable as tr
        >>> buffer = tr.allocate({"obs": torch.rand(8), "action": 0}, 4)
        >>> tr.put(buffer, 1, {"obs": torch.rand(8), "action": 7})
        >>> buffer["obs"].shape, buffer["action"]
        (torch.Size([4, 8]), tensor([0, 7, 0, 0]))
    """
    sizes = as_shape(shape)
    if not sizes or min(sizes) < 0 or prod(filter(None, sizes)) > MOST_ROWS:
        raise StructureError(f"a buffer cannot have the shape {reprlib.repr(shape)}.")
    if path is not None and device is not None and torch.device(device).type != "cpu":
        raise ValueError("a buffer on disk is on the host. Move the batches that you take from it.")
    batch = collate([sample], keep=keep)
    if device is not None:
        batch = transfer(batch, device, keep=keep)
    for _ in sizes[1:]:
        batch = stack([batch], keep=keep)
    table = table_of(batch, keep)
    return table.allocate(sizes, Memory()) if path is None else on_disk(table, sizes, path)
