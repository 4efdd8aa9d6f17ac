"""Map, zip, move, cast and batch any nested PyTorch batch.

A type describes its structure once, and every operation follows.
"""

from transferable import ops
from transferable._batching.collate import collate
from transferable._batching.concat import concat
from transferable._batching.pack import Packed, pack
from transferable._batching.prefetch import prefetch
from transferable._batching.size import batch_size
from transferable._batching.split import split, uncollate
from transferable._compat import apply_to_collection, apply_to_collections, move_data_to_device
from transferable._devices.batch_mixin import BatchMixin
from transferable._devices.memory import pin_memory, record_stream
from transferable._devices.module_mixin import DeviceDtypeModuleMixin
from transferable._devices.pytree import register_pytree
from transferable._devices.transfer import detach, transfer
from transferable._dispatch.register import register_collection, register_leaf, unregister
from transferable._errors import (
    DepthError,
    LeftBehindError,
    RebuildError,
    RegistrationError,
    StructureError,
    TransferableError,
)
from transferable._handlers.attributes import register_attributes
from transferable._inlining import inline_only as _inline_only
from transferable._keep import Keep
from transferable._paths import Path
from transferable._protocols import Handler, Target, Transferable, Visitor
from transferable._walk.apply import apply, apply_with_path
from transferable._walk.describe import describe
from transferable._walk.leaves import leaves
from transferable._walk.structure import Structure, flatten, unflatten

__version__ = "0.1.0"

__all__ = [
    "BatchMixin",
    "DepthError",
    "DeviceDtypeModuleMixin",
    "Handler",
    "Keep",
    "LeftBehindError",
    "Packed",
    "Path",
    "RebuildError",
    "RegistrationError",
    "Structure",
    "StructureError",
    "Target",
    "Transferable",
    "TransferableError",
    "Visitor",
    "apply",
    "apply_to_collection",
    "apply_to_collections",
    "apply_with_path",
    "batch_size",
    "collate",
    "concat",
    "describe",
    "detach",
    "flatten",
    "leaves",
    "move_data_to_device",
    "ops",
    "pack",
    "pin_memory",
    "prefetch",
    "record_stream",
    "register_attributes",
    "register_collection",
    "register_leaf",
    "register_pytree",
    "split",
    "transfer",
    "uncollate",
    "unflatten",
    "unregister",
]

_inline_only(__name__, but=[globals()[_name] for _name in __all__])

# Pickles and tracebacks name these by their public path, which leaves the private one free to move.
for _cls in (
    *(DepthError, LeftBehindError, RebuildError, RegistrationError, StructureError),
    *(TransferableError, Keep, Packed, Path, Structure, Target),
):
    _cls.__module__ = __name__
