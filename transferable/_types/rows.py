"""`Rows`."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from transferable._private_torch import SequenceKey, register_pytree_node

T = TypeVar("T")


class Rows(list[T]):
    """A list with one item per sample, whatever the items are.

    It carries ``Keep.LIST`` in the value itself, for batches that have no class to annotate.
    """

    __slots__ = ()

    def __reduce__(self) -> tuple[object, ...]:
        # A default `torch.load` appends only to a plain list.
        return type(self), (list(self),)


def _unflatten(items: Iterable[Any], context: None) -> Rows[Any]:
    return Rows(items)


Rows.__module__ = "transferable"
torch.serialization.add_safe_globals([Rows])
register_pytree_node(
    Rows,
    lambda rows: (list(rows), None),
    _unflatten,
    flatten_with_keys_fn=lambda rows: ([(SequenceKey(i), x) for i, x in enumerate(rows)], None),
    serialized_type_name="transferable.Rows",
)
