"""A buffer on disk: a memory-mapped `.npy` file for each tensor, and a manifest, written last.

Users' data lies in these folders, so every format that a release wrote must stay readable.
"""

import json
import os
import re
import shutil
from math import prod
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from attrs import asdict, frozen
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import reduce_storage

from transferable._messages.errors import StructureError
from transferable._messages.formatting import instance_of, size_text
from transferable._rows.columns.column import Column, Memory
from transferable._rows.contents import has_rows, holds_data
from transferable._rows.indexing.index import INTEGER_OF_SIZE, Shape
from transferable._rows.table import Table
from transferable._rules.keep import AS_IS, PRIVATE

_FORMAT = 1
_MANIFEST = "manifest.json"
# The attribute by which a storage knows the file that it maps.
_FILE = "_transferable_file"
# The part of a default `repr` that differs from run to run.
_ADDRESS = re.compile(r" at 0x\w+")
_AS_MADE = "Open it with the sample and the shape that made it, or choose another folder."
_RESTORE = "Restore it from a copy, or choose a missing or empty folder."

_mapped: WeakValueDictionary[tuple[str, int], UntypedStorage] = WeakValueDictionary()


@frozen
class _Stored:
    """One tensor, as the manifest lists it. The first is in `0.npy`."""

    field: str
    dtype: str
    shape: list[int]
    axis: int

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}" + (f" under Axis({self.axis})" if self.axis else "")


class _Needs(Memory):
    """It notes what a buffer needs, and refuses what a file cannot hold."""

    def __init__(self) -> None:
        self.tensors: list[_Stored] = []
        self.dtypes: list[torch.dtype] = []
        self.initial: dict[int, Tensor] = {}
        self.constants: dict[str, str] = {}

    def tensor(self, column: Column, shape: Shape) -> Tensor:
        value, field = column.value, _field_of(column)
        if type(value) is not Tensor or value.is_quantized:
            self.require_ram(column)
        if any(each.field == field for each in self.tensors):
            raise StructureError("two keys here read alike, so a file could not tell them apart.")
        self.tensors.append(_Stored(field, str(value.dtype), list(shape), column.rules.dim))
        self.dtypes.append(value.dtype)
        return torch.empty(shape, dtype=value.dtype, device="meta")

    def constant(self, column: Column) -> Any:
        value = column.value
        if column.rules.flags & (AS_IS | PRIVATE):
            return value
        if isinstance(value, Tensor):
            self.initial[len(self.tensors)] = value
            return self.tensor(column, tuple(value.shape))
        if has_rows(value) or holds_data([value]):
            self.require_ram(column)
        self.constants[_field_of(column)] = _ADDRESS.sub("", repr(value))
        return value

    def require_ram(self, column: Column) -> None:
        raise StructureError(
            f"a buffer on disk holds plain tensors, and this is {instance_of(type(column.value))}. "
            "Store a tensor in its place, or keep the field in a buffer of its own, with no path."
        )


class _Opened(Memory):
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors

    def tensor(self, column: Column, shape: Shape) -> Tensor:
        return self.tensors[_field_of(column)]

    def constant(self, column: Column) -> Any:
        return self.tensors.get(_field_of(column), column.value)


def _field_of(column: Column) -> str:
    return f"batch{column.path()}"


def on_disk(table: Table, shape: Shape, path: str | os.PathLike[str]) -> Any:
    folder, needs = Path(path).absolute(), _Needs()
    table.allocate(shape, needs)
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        _create(folder, shape, needs)
    stored, tensors = _checked_manifest(folder, shape, needs), {}
    for wanted, dtype in zip(needs.tensors, needs.dtypes, strict=True):
        file = folder / f"{stored.index(wanted)}.npy"
        _check_file(file, wanted, dtype)
        data = torch.empty(0, dtype=dtype, device="cpu").set_(_mapping_of(str(file)))
        tensors[wanted.field] = data.view(wanted.shape)
    # Else torch would send a copy to another process, and leave this one with a copy as well.
    ForkingPickler.register(UntypedStorage, _reduce_storage)
    return table.allocate(shape, _Opened(tensors))


def _create(folder: Path, shape: Shape, needs: _Needs) -> None:
    import numpy as np

    needed = sum(
        prod(each.shape) * dtype.itemsize
        for each, dtype in zip(needs.tensors, needs.dtypes, strict=True)
    )
    disk = shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists()))
    if needed > disk.total:
        problem = f"would need {size_text(needed)}, more than its whole disk"
        raise _refusal(folder, problem, "Choose a smaller shape.")
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f"{_MANIFEST}.draft"
    try:
        draft.touch(exist_ok=False)
    except FileExistsError:
        return
    if len(list(folder.iterdir())) > 1:  # Another process has made it since we looked.
        draft.unlink()
        return
    for index, (each, dtype) in enumerate(zip(needs.tensors, needs.dtypes, strict=True)):
        array = np.lib.format.open_memmap(
            folder / f"{index}.npy", "w+", _numpy_dtype(dtype), tuple(each.shape)
        )
        if index in needs.initial:
            torch.from_numpy(array).view(dtype).copy_(needs.initial[index].detach())
    tensors = list(map(asdict, needs.tensors))
    manifest = {"format": _FORMAT, "shape": shape, "tensors": tensors}
    draft.write_text(json.dumps({**manifest, "constants": needs.constants}, indent=1))
    draft.rename(folder / _MANIFEST)


def _checked_manifest(folder: Path, shape: Shape, needs: _Needs) -> list[_Stored]:
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        if (found := manifest["format"]) != _FORMAT:
            raise _refusal(folder, f"has format {found}", "Upgrade transferable to read it.")
        stored = [_Stored(**each) for each in manifest["tensors"]]
        old_shape, constants = list(manifest["shape"]), dict(manifest["constants"])
    except StructureError:
        raise
    except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError):
        raise _refusal(
            folder, f"has no sound {_MANIFEST}: it is half made, being made, or no buffer", _RESTORE
        ) from None
    if old_shape != list(shape):
        raise _refusal(folder, f"holds a buffer of the shape {old_shape}, not {list(shape)}")
    old = {each.field: str(each) for each in stored}
    new = {each.field: str(each) for each in needs.tensors}
    for field in constants.keys() & needs.constants.keys():
        old[field], new[field] = constants[field], needs.constants[field]
    for field in {**old, **new}:
        if old.get(field) != new.get(field):
            raise _refusal(
                folder,
                f"has {old.get(field, 'nothing')} at {field}, where this sample needs "
                f"{new.get(field, 'nothing')}",
            )
    return stored


def _check_file(file: Path, wanted: _Stored, dtype: torch.dtype) -> None:
    import numpy as np

    try:  # To open it for writing would make a short file longer.
        array = np.lib.format.open_memmap(file, "r")
    except (FileNotFoundError, ValueError, EOFError):
        raise _refusal(
            file.parent, f"has lost all or part of {file.name}, {wanted.field}", _RESTORE
        ) from None
    found = (list(array.shape), array.dtype, array.flags.c_contiguous)
    if found != (wanted.shape, _numpy_dtype(dtype), True):
        raise _refusal(
            file.parent, f"has another array in {file.name} than {wanted.field}", _RESTORE
        )


def _mapping_of(file: str) -> UntypedStorage:
    """One for each file, since each keeps it open."""
    import numpy as np

    key = file, os.stat(file).st_ino
    if (storage := _mapped.get(key)) is None:
        array = np.lib.format.open_memmap(file, "r+").reshape(-1).view(np.uint8)
        _mapped[key] = storage = torch.from_numpy(array).untyped_storage()
        setattr(storage, _FILE, key)
    return storage


def _reduce_storage(storage: UntypedStorage) -> Any:
    key = getattr(storage, _FILE, None)
    return reduce_storage(storage) if key is None else (_received, key)  # type: ignore[no-untyped-call]


def _received(file: str, inode: int) -> UntypedStorage:
    if not os.path.exists(file) or os.stat(file).st_ino != inode:
        problem = "was moved or replaced while its buffer was open"
        raise _refusal(Path(file).parent, problem, "Open the buffer again where it now lies.")
    ForkingPickler.register(UntypedStorage, _reduce_storage)
    return _mapping_of(file)


def _numpy_dtype(dtype: torch.dtype) -> Any:
    """A dtype that NumPy lacks is stored as integers of the same bits."""
    empty = torch.empty(0, dtype=dtype, device="cpu")
    try:
        return empty.numpy().dtype
    except TypeError:
        return empty.view(INTEGER_OF_SIZE[dtype.itemsize]).numpy().dtype


def _refusal(folder: Path, problem: str, cure: str = _AS_MADE) -> StructureError:
    return StructureError(f"{str(folder)!r} {problem}. It is left as it is. {cure}")
