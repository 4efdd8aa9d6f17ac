"""`save`."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transferable._messages.errors import StructureError
from transferable._messages.formatting import instance_of, size_text
from transferable._storage.files.library import safetensors
from transferable._storage.files.nodes import METADATA_KEY
from transferable._storage.files.writer import write_batch


def save(batch: Any, path: str | os.PathLike[str]) -> None:
    """Write a batch to one safetensors file, which :func:`load` reads without running any code.

    Tensors and arrays lie under readable names, and the rest is JSON. A view stores only its own
    elements, and tied weights are stored once. A `save` that fails or is killed leaves the old
    file as it was. It needs the ``safetensors`` extra.

    Args:
        batch: Any nesting of containers, records and mappings, with tensors on any device, arrays
            and plain values.
        path: The file to make or replace. Missing folders are made.

    Raises:
        StructureError: A part of the batch cannot be stored whole.
        OSError: The file cannot be written.

    Example:
        >>> import torch, transferable as tr
        >>> tr.save({"ids": torch.arange(2), "text": ["a", "b"]}, "batch.safetensors")
        >>> tr.load("batch.safetensors")
        {'ids': tensor([0, 1]), 'text': ['a', 'b']}
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"save takes the batch first and then a path, but got {instance_of(type(path))} second."
        )
    if os.fspath(path).endswith(("/", os.sep)):  # `Path` would drop the slash, and name a file.
        raise OSError(f"{os.fspath(path)!r} names a folder. Give save the path of a file.")
    library, target = safetensors(), Path(os.path.expanduser(path))
    text, tensors = write_batch(batch)
    with _replacing(target) as draft:
        try:
            library.torch.save_file(tensors, draft, {METADATA_KEY: text})
        except library.SafetensorError as error:
            if "header too large" not in str(error):
                raise OSError(f"{str(target)!r} could not be written: {error}") from None
            raise StructureError(
                f"the keys and plain values take {size_text(len(text))} as JSON, and safetensors "
                "allows 100 MB in all. Make long lists and bytes tensors, or save several files."
            ) from None


@contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """Give a path to write to, and then put that file in the place of `target` in one step."""
    if target.is_symlink():
        target = target.resolve()
    if target.exists() and not target.is_file():  # To rename over /dev/null would remove it.
        raise OSError(f"{str(target)!r} is a folder or a device. Give save the path of a file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    for place in (target.parent, target):  # A rename would replace even a file that is protected.
        if place.exists() and not os.access(place, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(place))
    # A folder, so that safetensors' own temporary file lies in it too, should the process die.
    with tempfile.TemporaryDirectory(".draft", ".transferable-", target.parent) as folder:
        draft, new_file = Path(folder, "draft"), Path(folder, "new")
        yield draft
        # safetensors lets only its owner read the draft. A new file shows what the umask allows.
        new_file.touch()
        shutil.copymode(target if target.exists() else new_file, draft)
        draft.replace(target)
