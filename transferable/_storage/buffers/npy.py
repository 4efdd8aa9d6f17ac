"""The `.npy` file of one tensor: a header that NumPy can read, and then the elements."""

import io
from pathlib import Path
from typing import Any

import torch

from transferable._rows.indexing.index import INTEGER_OF_SIZE
from transferable._storage.buffers.constants import bytes_of
from transferable._storage.buffers.needs import NeededTensor
from transferable._storage.buffers.refusals import RESTORE, refusal
from transferable._storage.buffers.space import reserve

# A header is a signature, two bytes for the length of its text, and that text, padded with spaces.
_SIGNATURE, _LENGTH, _TEXT_START = slice(0, 8), slice(8, 10), 10


def file_name(position: int) -> str:
    return f"{position}.npy"


def write_new(file: Path, tensor: NeededTensor) -> None:
    """Make the file of `tensor`, with all its space reserved."""
    header = _header_for(tensor)
    with file.open("xb") as stream:
        stream.write(header)
        if tensor.initial is not None:
            stream.write(bytes_of(tensor.initial))
        stream.truncate(len(header) + tensor.byte_count)
    reserve(file)


def checked_offset(file: Path, field: str, tensor: NeededTensor) -> int:
    """Where the elements start in `file`, which must hold the whole of `tensor`.

    The header is compared with the one that we would write. NumPy's parser answers a damaged
    header with errors of many classes, and with warnings.
    """
    lost = refusal(file.parent, f"has lost all or part of {file.name}, {field}", RESTORE)
    if not file.is_file():
        raise lost
    with file.open("rb") as stream:
        start = stream.read(_TEXT_START)
        length = int.from_bytes(start[_LENGTH], "little")
        text = stream.read(length)
    if len(start + text) < _TEXT_START + length:
        raise lost
    expected = _header_for(tensor)
    # Releases of NumPy pad the text to different lengths.
    is_same_text = text.endswith(b"\n") and text.split() == expected[_TEXT_START:].split()
    if start[_SIGNATURE] != expected[_SIGNATURE] or not is_same_text:
        problem = f"has a damaged header in {file.name}, or another array than {field}"
        raise refusal(file.parent, problem, RESTORE)
    if file.stat().st_size < _TEXT_START + length + tensor.byte_count:
        raise lost
    return _TEXT_START + length


def _header_for(tensor: NeededTensor) -> bytes:
    import numpy as np

    stream, dtype = io.BytesIO(), _numpy_dtype(tensor.dtype)
    description = {"descr": dtype.str, "fortran_order": False, "shape": tuple(tensor.shape)}
    np.lib.format.write_array_header_1_0(stream, description)
    return stream.getvalue()


def _numpy_dtype(dtype: torch.dtype) -> Any:
    """A dtype that NumPy lacks is stored as integers of the same bits."""
    empty = torch.empty(0, dtype=dtype, device="cpu")
    try:
        return empty.numpy().dtype
    except TypeError:
        return empty.view(INTEGER_OF_SIZE[dtype.itemsize]).numpy().dtype
