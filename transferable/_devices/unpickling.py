"""Reading the pickle in a saved export, which may name only what is known to be safe.

`torch.export.save` stores the `Structure` of each registered batch as a pickle (see `pytree.py`).
Plain `pickle.loads` would run any function that such a file names.
"""

import io
import pickle
from collections import ChainMap, UserDict, UserList, defaultdict, deque
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from torch.serialization import get_safe_globals

from transferable._messages.paths import Attr
from transferable._private_torch import default_safe_globals, load_pickled_storage
from transferable._stored import find_stored_name
from transferable._tree.structure import Structure
from transferable._types.mappings import mapping_proxy_type

# The classes that this library itself puts into a structure, and that torch does not allow.
_PARTS_OF_A_STRUCTURE = (
    *(Structure, Attr, mapping_proxy_type, str, dict, list, tuple),
    *(deque, defaultdict, ChainMap, UserDict, UserList, SimpleNamespace),
)


def restricted_loads(data: bytes) -> Any:
    """Like `pickle.loads`, but the pickle may name only what `torch.load` allows by default."""
    return _RestrictedUnpickler(io.BytesIO(data)).load()


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed, full_name = _allowed_by_name(), f"{module}.{name}"
        if full_name in allowed:
            return allowed[full_name]
        if module.partition(".")[0] == "transferable":  # An older release had other modules.
            with suppress(AttributeError):
                found = find_stored_name(name)
                if any(found is each for each in allowed.values()):
                    return found
        raise pickle.UnpicklingError(
            f"this export names {full_name}, which is not known to be safe. If you trust it, load "
            f"the export inside torch.serialization.safe_globals([{name}])."
        )


def _allowed_by_name() -> dict[str, Any]:
    """All that a pickle may name now, with what the user has added to the safe globals."""
    allowed = {**default_safe_globals(), "torch.storage._load_from_bytes": _load_storage}
    for entry in (*_PARTS_OF_A_STRUCTURE, *get_safe_globals()):
        if isinstance(entry, tuple):
            obj, name = entry
        else:
            obj, name = entry, f"{entry.__module__}.{entry.__qualname__}"
        allowed[name] = obj
    return allowed


def _load_storage(data: bytes) -> Any:
    """Load a tensor's bytes. They are an inner pickle, which torch would read unrestricted."""
    restricted_pickle = SimpleNamespace(
        Unpickler=_RestrictedUnpickler,
        load=lambda file, **options: _RestrictedUnpickler(file, **options).load(),
    )
    return load_pickled_storage(io.BytesIO(data), restricted_pickle)
