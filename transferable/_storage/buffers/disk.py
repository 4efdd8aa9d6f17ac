"""Opening a buffer on disk: make it if it is new, check all of it, and then map its files."""

import errno
import os
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from transferable._rows.columns.column import Column, Memory
from transferable._rows.indexing.index import Shape
from transferable._rows.table import Table
from transferable._storage.buffers import npy
from transferable._storage.buffers.constants import digest_of
from transferable._storage.buffers.creation import create_if_new
from transferable._storage.buffers.manifest import Manifest, check_match, read_manifest
from transferable._storage.buffers.mapping import FileIdentity, MappedFile, storage_of
from transferable._storage.buffers.needs import NeededTensor, Needs, field_of
from transferable._storage.buffers.refusals import OPEN_AS_MADE, refusal
from transferable._storage.buffers.space import fill_holes

# Reading ahead fetches hundreds of KiB around each page that is missed. That is waste for a small
# row that was picked at random. For a row of this many bytes it is quicker than reading by page.
_LEAST_ROW_TO_READ_AHEAD = 64 * 1024


def on_disk(table: Table, shape: Shape, path: str | os.PathLike[str]) -> Any:
    """The buffer in the folder `path`, whose rows are like those of `table`."""
    folder, needs = Path(os.path.expanduser(path)).absolute(), Needs(shape)
    table.allocate(shape, needs)
    create_if_new(folder, needs)
    stored, wanted = read_manifest(folder), Manifest.of(needs)
    check_match(folder, stored, wanted)
    files = {field: folder / npy.file_name(at) for at, field in enumerate(stored.tensors)}
    tensors = _mapped_tensors(files, needs)
    for field in stored.digests.keys() & wanted.digests.keys():
        # A `put` to all the rows refills a tensor of the whole batch, so the sample may have either
        # the value that the tensor started with, or the one that it has now.
        if wanted.digests[field] not in (stored.digests[field], digest_of(tensors[field])):
            raise refusal(folder, f"has other values at {field} than this sample", OPEN_AS_MADE)
    return table.allocate(shape, _MappedMemory(tensors))


class _MappedMemory(Memory):
    """A `Memory` that hands out tensors which lie in files."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors

    def tensor(self, column: Column, shape: Shape) -> Tensor:
        return self.tensors[field_of(column)]

    def constant(self, column: Column) -> Any:
        return self.tensors.get(field_of(column), column.value)


def _mapped_tensors(files: dict[str, Path], needs: Needs) -> dict[str, Tensor]:
    offsets = {
        field: npy.checked_offset(file, field, needs.tensors[field])
        for field, file in files.items()
    }
    why_read_only = _prepare_for_writing(list(files.values()))
    tensors = {}
    for field, file in files.items():
        needed = needs.tensors[field]
        mapped = MappedFile(
            path=file,
            identity=FileIdentity.of(file),
            offset=offsets[field],
            byte_count=needed.byte_count,
            is_read_ahead=_is_worth_reading_ahead(needed, len(needs.shape)),
            why_read_only=why_read_only,
        )
        flat = torch.empty(0, dtype=needed.dtype, device="cpu").set_(storage_of(mapped))
        tensors[field] = flat.view(needed.shape)
    return tensors


def _prepare_for_writing(files: list[Path]) -> str | None:
    """Reserve any space that `files` lack. If they cannot be written, return the reason."""
    if not all(map(_is_writable, files)):
        return "its files may not be written. Give them write permission, and open it again."
    if not fill_holes(files):
        return "its disk has no room for the unwritten rows. Make room, and open it again."
    return None


def _is_writable(file: Path) -> bool:
    """Whether this process may write `file`. `os.access` would answer for the real user only."""
    try:
        file.open("r+b").close()
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        return False
    return True


def _is_worth_reading_ahead(tensor: NeededTensor, batch_dimensions: int) -> bool:
    if tensor.initial is not None:  # A tensor of the whole batch is read whole.
        return True
    row_shape = tensor.shape[tensor.axis % len(tensor.shape) + batch_dimensions :]
    return prod(row_shape) * tensor.dtype.itemsize >= _LEAST_ROW_TO_READ_AHEAD
