"""Move, cast, collate, pad, index and split any nested PyTorch batch.

A *batch* holds several *samples* in one object, such as a dict or a dataclass. Its parts are its
*fields*, and a *row* is one sample's place in a field. Results keep the batch's own classes.

Example:
    >>> import torch, transferable as tr
    >>> batch = tr.collate([{"x": torch.rand(3), "name": name} for name in "abc"])
    >>> batch = tr.transfer(batch, "cpu", torch.half)  # or "cuda"
    >>> tr.take(batch, [2, 0])["name"]
    ['c', 'a']

Each name below has its own help with an example, as in ``help(tr.take)``. The argument ``keep=`` is
explained in ``help(tr.Keep)``, and ``pad=`` in ``help(tr.Pad)``::

    move and cast        transfer, detach, to_numpy, to_torch
    look inside          describe, leaves, batch_size
    call on each tensor  apply, apply_with_path, flatten, unflatten
    samples and batches  collate, uncollate
    rows                 take, put, split, concat, where
    rollouts, buffers    stack, reshape, allocate
    padded sequences     trim, unpad, partition
    rules for a field    Keep, Pad, Axis, Rows, Fields
    faster loading       pack, prefetch, pin_memory, record_stream
    files                save, load
    several processes    distributed
    base classes         BatchMixin, DeviceDtypeModuleMixin
    other classes        Transferable, register_attributes, register_collection, register_leaf,
                         unregister, register_pytree, Handler, forms, ops
    tests                testing
    errors               TransferableError
    drop-in functions    apply_to_collection, apply_to_collections, move_data_to_device

For Lightning itself, import ``transferable.integrations.lightning`` or
``transferable.integrations.fabric``.
"""

from transferable import distributed, forms, ops, testing
from transferable._conversion import to_numpy, to_torch
from transferable._devices.batch_mixin import BatchMixin
from transferable._devices.detaching import detach
from transferable._devices.module_mixin import DeviceDtypeModuleMixin
from transferable._devices.pinning import pin_memory
from transferable._devices.pytree import register_pytree
from transferable._devices.recording import record_stream
from transferable._devices.transfer import move_data_to_device, transfer
from transferable._dispatch.form import Handler, Target, Transferable, Visitor
from transferable._dispatch.inlining import inline_only as _inline_only
from transferable._dispatch.register import register_collection, register_leaf, unregister
from transferable._inspect.describe import describe
from transferable._loading.pack import Packed, pack
from transferable._loading.prefetch import prefetch
from transferable._messages.errors import (
    DepthError,
    LeftBehindError,
    RebuildError,
    RegistrationError,
    StructureError,
    TransferableError,
)
from transferable._messages.paths import Path
from transferable._rows.collate import collate
from transferable._rows.dimensions import reshape, stack, where
from transferable._rows.operations import batch_size, concat, put, split, take, uncollate
from transferable._rules.keep import Axis, Keep, Pad
from transferable._sequences.partition import partition
from transferable._sequences.trim import trim
from transferable._sequences.unpad import Sequences, unpad
from transferable._storage.allocate import allocate
from transferable._storage.files.load import load
from transferable._storage.files.save import save
from transferable._stored import keep_old_names as _keep_old_names
from transferable._tree.apply import apply, apply_with_path, leaves
from transferable._tree.drop_in import (
    apply_to_collection,
    apply_to_collections,
)
from transferable._tree.structure import Structure, flatten, unflatten
from transferable._types.families import register_attributes
from transferable._types.rows import Fields, Rows

__version__ = "0.4.0"

__all__ = [
    "Axis",
    "BatchMixin",
    "DepthError",
    "DeviceDtypeModuleMixin",
    "Fields",
    "Handler",
    "Keep",
    "LeftBehindError",
    "Packed",
    "Pad",
    "Path",
    "RebuildError",
    "RegistrationError",
    "Rows",
    "Sequences",
    "Structure",
    "StructureError",
    "Target",
    "Transferable",
    "TransferableError",
    "Visitor",
    "allocate",
    "apply",
    "apply_to_collection",
    "apply_to_collections",
    "apply_with_path",
    "batch_size",
    "collate",
    "concat",
    "describe",
    "detach",
    "distributed",
    "flatten",
    "forms",
    "leaves",
    "load",
    "move_data_to_device",
    "ops",
    "pack",
    "partition",
    "pin_memory",
    "prefetch",
    "put",
    "record_stream",
    "register_attributes",
    "register_collection",
    "register_leaf",
    "register_pytree",
    "reshape",
    "save",
    "split",
    "stack",
    "take",
    "testing",
    "to_numpy",
    "to_torch",
    "transfer",
    "trim",
    "uncollate",
    "unflatten",
    "unpad",
    "unregister",
    "where",
]

_keep_old_names()
_inline_only(__name__, but=[globals()[_name] for _name in __all__])

# Pickles and tracebacks name these by their public path, which leaves the private one free to move.
for _cls in (
    *(DepthError, LeftBehindError, RebuildError, RegistrationError, StructureError),
    *(TransferableError, Keep, Packed, Path, Structure, Target),
    *(Axis, Pad, Sequences),
):
    _cls.__module__ = __name__
forms.Attr.__module__ = forms.__name__
