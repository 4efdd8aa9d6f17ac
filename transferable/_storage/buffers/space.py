"""Space on the disk for a buffer's files.

A write to a mapped file cannot fail with an error: if the disk has no block for it, the process
dies of SIGBUS. So a file gets all its blocks before it is mapped for writing.
"""

import errno
import os
import shutil
from pathlib import Path

# What a system answers when the disk is full, or a quota or a limit on a file's size is reached.
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_CANNOT_RESERVE = (errno.EOPNOTSUPP, errno.EINVAL)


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
