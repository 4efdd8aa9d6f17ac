"""Making a buffer's folder, so that neither a second process nor a kill can spoil it.

Under a lock on the folder, every file is written as a draft, the manifest last. Then the drafts
get their names, the manifest last again. Whoever finds a whole draft of the manifest finishes that
renaming, and whoever finds less starts afresh. Only drafts are ever removed, and none holds a row.
"""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from transferable._messages.errors import StructureError
from transferable._messages.formatting import size_text
from transferable._storage.buffers import npy
from transferable._storage.buffers.manifest import MANIFEST, Manifest
from transferable._storage.buffers.needs import Needs
from transferable._storage.buffers.refusals import RESTORE, refusal
from transferable._storage.buffers.space import NO_ROOM, free_bytes

_DRAFT = ".draft"
_DRAFT_NAME = re.compile(r"(\d+\.npy|manifest\.json)\.draft")
# What systems and tools put into a folder that its user thinks of as empty.
_CLUTTER = re.compile(r"\..*|lost\+found|Thumbs\.db|desktop\.ini")


def create_if_new(folder: Path, needs: Needs) -> None:
    """See to it that `folder` has a manifest, or refuse a folder that holds something else."""
    if (folder / MANIFEST).exists():
        return
    # The space is tested before the folder. Another process that makes this same buffer makes the
    # folder before it takes the space, so that space is never the reason for a refusal here.
    if _byte_count(needs) > free_bytes(folder) and not folder.exists():
        raise _no_room(folder, needs)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise refusal(folder, "is no folder", "Choose a missing or empty folder.") from None
    with _locked(folder):
        if (folder / MANIFEST).exists():
            return
        if not _are_drafts_whole(folder):
            _check_empty(folder)
            _write_drafts(folder, needs)
        for draft in sorted(_drafts_in(folder), key=lambda each: each.stem == MANIFEST):
            draft.rename(draft.with_suffix(""))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Wait for any other process that is making the buffer. A killed one loses its lock."""
    if sys.platform == "win32":  # Windows cannot lock a folder.
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        # Closing alone would leave the lock with a worker that another thread forked meanwhile.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _drafts_in(folder: Path) -> list[Path]:
    return [file for file in folder.iterdir() if _DRAFT_NAME.fullmatch(file.name)]


def _are_drafts_whole(folder: Path) -> bool:
    try:
        json.loads((folder / (MANIFEST + _DRAFT)).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return True


def _check_empty(folder: Path) -> None:
    for name in sorted(os.listdir(folder)):
        if not (_DRAFT_NAME.fullmatch(name) or _CLUTTER.fullmatch(name)):
            problem = f"holds {name!r} and no {MANIFEST}, so it is damaged or no buffer"
            raise refusal(folder, problem, RESTORE)


def _write_drafts(folder: Path, needs: Needs) -> None:
    _remove_drafts(folder)
    if _byte_count(needs) > free_bytes(folder):
        raise _no_room(folder, needs)
    try:
        for position, tensor in enumerate(needs.tensors.values()):
            npy.write_new(folder / (npy.file_name(position) + _DRAFT), tensor)
        text = json.dumps(Manifest.of(needs).to_json(), indent=1)
        (folder / (MANIFEST + _DRAFT)).write_text(text)
    except BaseException as error:
        _remove_drafts(folder)
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            raise _no_room(folder, needs, f"the system says {error.strerror!r}") from None
        raise


def _remove_drafts(folder: Path) -> None:
    # The manifest goes first, since a whole draft of it vouches for all the others.
    for draft in sorted(_drafts_in(folder), key=lambda each: each.stem != MANIFEST):
        draft.unlink()


def _byte_count(needs: Needs) -> int:
    return sum(tensor.byte_count for tensor in needs.tensors.values())


def _no_room(folder: Path, needs: Needs, reason: str | None = None) -> StructureError:
    reason = reason or f"its disk has {size_text(free_bytes(folder))} free"
    problem = f"would need {size_text(_byte_count(needs))}, and {reason}"
    return refusal(folder, problem, "Choose a smaller shape, or make room.")
