"""`load`."""

from __future__ import annotations

import json
import os
import reprlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from transferable._devices.transfer import Device, transfer
from transferable._messages.errors import RebuildError, StructureError
from transferable._storage.files.library import safetensors
from transferable._storage.files.nodes import FORMAT, METADATA_KEY, expect
from transferable._storage.files.reader import SIGNS_OF_DAMAGE, read_batch

_RESTORE = "Restore it from a copy, or save the batch again."


def load(path: str | os.PathLike[str], *classes: type, device: Device | None = None) -> Any:
    """Read the batch that :func:`save` wrote. Nothing is imported or unpickled.

    Tensors on the host are mapped from the file and read as they are used. A write to one does not
    change the file.

    Args:
        path: The file.
        classes: The records, mappings and enums to rebuild, without their constructors. Any other
            record or mapping comes back as a dict, and any other enum as its value.
        device: Where the tensors go, as by :func:`transfer`. By default they are on the host.

    Raises:
        StructureError: The file is damaged, is of a newer format, or was not written by `save`.
        RebuildError: One of `classes` has changed too much since the file was written.

    Example:
        >>> import torch, transferable as tr
        >>> from collections import namedtuple
        >>> Pair = namedtuple("Pair", ["x", "name"])
        >>> tr.save(Pair(torch.ones(2), "first"), "pair.safetensors")
        >>> tr.load("pair.safetensors", Pair)
        Pair(x=tensor([1., 1.]), name='first')
        >>> tr.load("pair.safetensors")
        {'x': tensor([1., 1.]), 'name': 'first'}
    """
    for cls in classes:
        if not isinstance(cls, type):
            raise TypeError(
                f"load takes classes after the path, but got {reprlib.repr(cls)}. Give each class "
                "as an argument of its own, and a device as device=."
            )
    file = Path(os.path.expanduser(path))
    batch = _batch_from(file, *_contents_of(file), classes)
    return batch if device is None else transfer(batch, device)


def _contents_of(file: Path) -> tuple[str, dict[str, Tensor]]:
    """The JSON and the tensors of a file."""
    library = safetensors()
    with _held(file) as name:
        try:
            with library.safe_open(name, "pt") as opened:
                text = (opened.metadata() or {}).get(METADATA_KEY)
                tensors = {} if text is None else opened.get_tensors()
        except (library.SafetensorError, *SIGNS_OF_DAMAGE) as error:
            problem = f"is cut short, damaged or no safetensors file ({str(error)[:200]})"
            raise _refusal(file, problem, _RESTORE) from None
    if text is None:
        raise _refusal(file, "was not written by save", "Read it with safetensors.torch.load_file.")
    return text, tensors


@contextmanager
def _held(file: Path) -> Iterator[str]:
    """A path that leads to the present `file`, even after a `save` has put another in its place.

    safetensors opens a path once for the header and again for the tensors, and so could pair the
    header of one file with the tensors of the next. Windows lets nobody replace an open file.
    """
    with file.open("rb") as stream:
        yield str(file) if sys.platform == "win32" else f"/dev/fd/{stream.fileno()}"


def _batch_from(file: Path, text: str, tensors: dict[str, Tensor], classes: Sequence[type]) -> Any:
    try:
        content = json.loads(text)
        if (version := expect(int, content["format"])) <= FORMAT:
            return read_batch(content, tensors, classes)
    except RebuildError:
        raise
    except RecursionError:
        raise _refusal(file, "has metadata that is nested too deeply", _RESTORE) from None
    except SIGNS_OF_DAMAGE as error:
        problem = f"has damaged metadata ({type(error).__name__}: {str(error)[:200]})"
        raise _refusal(file, problem, _RESTORE) from None
    raise _refusal(file, f"has format {version}", "Upgrade transferable to read it.")


def _refusal(file: Path, problem: str, cure: str) -> StructureError:
    return StructureError(f"{str(file)!r} {problem}. {cure}")
