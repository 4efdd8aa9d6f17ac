"""A file's elements as a torch storage, which stays on the file wherever it is sent."""

import mmap
import os
import sys
import weakref
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, NamedTuple

import torch
from attrs import frozen
from torch import UntypedStorage
from torch.multiprocessing.reductions import reduce_storage

from transferable._rows.writing.read_only import mark_read_only
from transferable._storage.buffers.refusals import refusal

# The attribute in which a storage keeps its `MappedFile`.
_MAPPED_FILE = "_transferable_file"
# Without this flag, Linux refuses a private mapping that is larger than its memory. Python names
# the flag from 3.13 on.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


class FileIdentity(NamedTuple):
    """What is equal for all the paths and links to one file."""

    device: int
    inode: int

    @classmethod
    def of(cls, file: Path) -> "FileIdentity":
        status = file.stat()
        return cls(status.st_dev, status.st_ino)


@frozen
class MappedFile:
    """All that a process needs to map the elements in one file.

    Attributes:
        offset: Where the elements start, in bytes.
        is_read_ahead: Whether the system may read more than the pages that are asked for.
        why_read_only: The reason and the cure for a refused `put`, or None if it may write.
    """

    path: Path
    identity: FileIdentity
    offset: int
    byte_count: int
    is_read_ahead: bool
    why_read_only: str | None


# `put` finds an overlap by address, so all the paths to one file must lead to one mapping.
_storages: weakref.WeakValueDictionary[object, UntypedStorage] = weakref.WeakValueDictionary()


def storage_of(file: MappedFile) -> UntypedStorage:
    key = (file.identity, file.offset, file.byte_count, file.why_read_only)
    if (storage := _storages.get(key)) is None:
        storage = _storages.setdefault(key, _new_storage(file))
    # The newest path is the likeliest to be right, since the folder may have been renamed.
    setattr(storage, _MAPPED_FILE, file)
    return storage


def _new_storage(file: MappedFile) -> UntypedStorage:
    import numpy as np

    pages = _map(file)
    if not file.is_read_ahead and hasattr(mmap, "MADV_RANDOM"):  # Windows takes no advice.
        pages.madvise(mmap.MADV_RANDOM)
    elements = np.frombuffer(pages, np.uint8, file.byte_count, file.offset)
    storage = torch.from_numpy(elements).untyped_storage()
    if file.why_read_only is not None:
        start = storage.data_ptr()
        complaint = f"this lies in a buffer on disk that is read-only, since {file.why_read_only}"
        mark_read_only(elements, (start, start + file.byte_count), complaint)
    _keep_on_its_file(storage)
    return storage


def _map(file: MappedFile) -> mmap.mmap:
    if file.why_read_only is None:
        with file.path.open("r+b") as stream:
            return mmap.mmap(stream.fileno(), 0)
    # torch has no read-only tensors, and would crash on writing to read-only pages. So the pages
    # are private: a write that goes around `put` changes this process's copy alone.
    with file.path.open("rb") as stream:
        if sys.platform == "win32":
            return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)
        return mmap.mmap(stream.fileno(), 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)


def _keep_on_its_file(storage: UntypedStorage) -> None:
    """Stop torch from moving `storage` into shared memory, where no write would reach the file.

    torch does that in `share_memory_`, and on sending a tensor to another process. A mapped file
    is shared already. A subclass would be neater, but `torch.save` knows storages by exact class.
    """
    vars(storage).update(share_memory_=weakref.ref(storage), is_shared=lambda: True)
    ForkingPickler.register(UntypedStorage, _reduce_storage)


def _reduce_storage(storage: UntypedStorage) -> Any:
    if (file := getattr(storage, _MAPPED_FILE, None)) is None:
        return reduce_storage(storage)  # type: ignore[no-untyped-call]
    return _receive, (file,)


def _receive(file: MappedFile) -> UntypedStorage:
    if not os.path.exists(file.path) or FileIdentity.of(file.path) != file.identity:
        problem = "was moved or replaced while its buffer was open"
        raise refusal(file.path.parent, problem, "Open the buffer again where it now lies.")
    return storage_of(file)
