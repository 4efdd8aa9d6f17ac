"""Remembering the walk that a call's arguments gave, for the next call with the same arguments.

Parsing the arguments again would cost more than walking a small batch. Each function in
`transfer.py` makes a *key* of its arguments, in a shape that no other's keys have. It asks
`known_walk` first, and then `walk_for_current_device`.
"""

import torch

from transferable._devices.accelerator import is_fixed_device
from transferable._devices.move import Move

# The walk for each of the first keys seen.
_walks: dict[object, Move] = {}
known_walk = _walks.get  # The dict's own method, so that a lookup costs no call of Python code.
_MAX_KNOWN_WALKS = 256
# The keys whose device has no index, like "cuda", and so means the current device. The walk for
# such a key is found under `(key, index of the current device)`.
_keys_for_current_device: set[object] = set()


def walk_for_current_device(key: object) -> Move | None:
    """The known walk for a key whose device has no index. None for any other key."""
    if key not in _keys_for_current_device:
        return None
    return _walks.get((key, torch.accelerator.current_device_index()))


def remember_walk(key: object, device: object, walk: Move) -> None:
    """Keep `walk` for later calls with the arguments in `key`.

    A tensor as the target is never kept, since it can change and its memory must be freed.
    """
    if key is None or len(_walks) >= _MAX_KNOWN_WALKS or isinstance(device, torch.Tensor):
        return
    if is_fixed_device(device):
        _walks[key] = walk
    elif (index := getattr(walk.setting.target.device, "index", None)) is not None:
        _keys_for_current_device.add(key)
        _walks[key, index] = walk
