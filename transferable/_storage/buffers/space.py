"""Space on the disk for a buffer's files.

A write to a mapped file cannot fail with an error: if the disk has no block for it, the process
dies of SIGBUS. So a file gets all its blocks before it is mapped for writing.
"""

import errno
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

# What a system answers when the disk is full, or a quota or a limit on a file's size is reached.
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_CANNOT_RESERVE = (errno.EOPNOTSUPP, errno.EINVAL)
_BYTES_IN_A_BLOCK = 512


def free_bytes(path: Path) -> int:
    """The free space on the disk where `path` lies, or would lie."""
    return shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free


def reserve(file: Path) -> None:
    """Give `file` blocks for all its length, where the system can. Its contents do not change."""
    if hasattr(os, "posix_fallocate"):  # macOS and Windows lack it.
        with file.open("r+b") as stream:
            try:
                os.posix_fallocate(stream.fileno(), 0, file.stat().st_size)
            except OSError as error:
                if error.errno not in _CANNOT_RESERVE:
                    raise


def fill_holes(files: Sequence[Path]) -> bool:
    """Reserve the blocks that `files` lack, and return whether the disk had room for them.

    Release 0.3 left holes for the rows that were not yet written, and so do some tools that copy.
    """
    holes = {file: size for file in files if (size := _size_of_holes(file)) > 0}
    if holes and sum(holes.values()) > free_bytes(files[0]):
        return False
    try:
        for file in holes:
            reserve(file)
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        return False
    return True


def _size_of_holes(file: Path) -> int:
    status = file.stat()
    # Windows counts no blocks, and gives a file all its space.
    return status.st_size - getattr(status, "st_blocks", status.st_size) * _BYTES_IN_A_BLOCK
