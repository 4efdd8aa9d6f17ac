"""`Rows`."""

from collections.abc import Iterable
from typing import Any, SupportsIndex, TypeVar, overload

import torch

from transferable._core.form import Form, Kind
from transferable._core.handler import Handler
from transferable._core.register import register_collection
from transferable._core.storage import Positions
from transferable._private_torch import SequenceKey, register_pytree_node
from transferable._types.builders import sequence

T = TypeVar("T")


class Rows(list[T]):
    """A list with one item per sample, whatever the items are.

    It carries ``Keep.LIST`` in the value itself, for batches that have no class to annotate. A
    slice, a sum, a multiple or a copy of it is ``Rows`` too.
    """

    __slots__ = ()

    @overload
    def __getitem__(self, index: SupportsIndex, /) -> T: ...
    @overload
    def __getitem__(self, index: slice, /) -> "Rows[T]": ...
    def __getitem__(self, index: Any, /) -> Any:
        picked = list.__getitem__(self, index)
        return Rows(picked) if type(index) is slice else picked

    def __add__(self, other: list[Any], /) -> "Rows[Any]":
        return Rows([*self, *other]) if isinstance(other, list) else NotImplemented

    def __radd__(self, other: list[Any], /) -> "Rows[Any]":
        return Rows([*other, *self]) if isinstance(other, list) else NotImplemented

    def __mul__(self, times: SupportsIndex, /) -> "Rows[T]":
        return Rows(list.__mul__(self, times))

    __rmul__ = __mul__

    def copy(self) -> "Rows[T]":
        return Rows(self)

    def __reduce__(self) -> tuple[object, ...]:
        # A default `torch.load` appends only to a plain list.
        return type(self), (list(self),)


@register_collection(Rows)
class _RowsHandler(Handler[Rows[Any]]):
    def form(self, cls: type) -> Form:
        if cls is not Rows:
            return sequence(cls)
        positions = Positions(Rows)
        return Form(Kind.SEQUENCE, positions.open, positions.close, is_transparent=True)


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
