"""What a batch holds, found in plain Python, so that no fault of a walk can hide itself."""

from collections.abc import Mapping

import numpy as np
import torch
from monai.data import MetaTensor
from torch_geometric.data.data import BaseData


def contents(value, path="batch"):
    """Each tensor, array and plain value by its path, and the class of what holds them.

    Lists and tuples have no class here, since `Rows` or `Fields` may take their place.
    """
    is_sequence = isinstance(value, list | tuple) and not hasattr(value, "_fields")
    found = {} if is_sequence else {f"type({path})": type(value)}
    parts = _parts(value)
    if parts is None or isinstance(value, torch.Tensor):
        found[path] = value
    for key, part in (parts or {}).items():
        found |= contents(part, f"{path}[{key!r}]")
    return found


def tensors(batch):
    return {path: x for path, x in contents(batch).items() if isinstance(x, torch.Tensor)}


def differences(first, second):
    """The paths at which two batches differ by more than a model's rounding does."""
    first, second = contents(first), contents(second)
    unshared = sorted(first.keys() ^ second.keys())
    return unshared or [path for path in first if not _are_close(first[path], second[path])]


def _parts(value):
    if isinstance(value, MetaTensor):
        files, history = value.meta["filename_or_obj"], value.applied_operations
        return {"affine": value.affine.tolist(), "files": files, "history": repr(history)}
    if isinstance(value, BaseData):
        return value.to_dict()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, type) or not hasattr(value, "__dict__"):
        return None
    return {name: part for name, part in vars(value).items() if not name.startswith("_")}


def _are_close(first, second):
    if not isinstance(first, torch.Tensor | np.ndarray):
        return first == second
    first, second = (torch.as_tensor(x).as_subclass(torch.Tensor) for x in (first, second))
    are_alike = (first.shape, first.dtype) == (second.shape, second.dtype)
    return are_alike and torch.allclose(first, second, rtol=1e-4, atol=1e-4)
