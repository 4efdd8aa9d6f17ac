"""`Rows` and `Fields`: lists that say whether their items are samples or fields."""

from typing import Any, Self, SupportsIndex, TypeVar, overload

import torch

from transferable._dispatch.form import Form, Handler, Kind
from transferable._dispatch.register import register_collection
from transferable._dispatch.storage import Positions
from transferable._private_torch import SequenceKey, register_pytree_node
from transferable._types.builders import sequence

T = TypeVar("T")


class _Marked(list[T]):
    """A list that keeps its class when it is sliced, added to, multiplied or copied."""

    __slots__ = ()

    @overload
    def __getitem__(self, index: SupportsIndex, /) -> T: ...
    @overload
    def __getitem__(self, index: slice, /) -> Self: ...
    def __getitem__(self, index: Any, /) -> Any:
        picked = list.__getitem__(self, index)
        return type(self)(picked) if type(index) is slice else picked

    def __add__(self, other: list[Any], /) -> Any:
        return type(self)([*self, *other]) if isinstance(other, list) else NotImplemented

    def __radd__(self, other: list[Any], /) -> Self:
        return type(self)([*other, *self]) if isinstance(other, list) else NotImplemented

    def __mul__(self, times: SupportsIndex, /) -> Self:
        return type(self)(list.__mul__(self, times))

    __rmul__ = __mul__

    def copy(self) -> Self:
        return type(self)(self)

    def __reduce__(self) -> tuple[object, ...]:
        # The items go to the constructor, since `torch.load` with `weights_only` refuses to append
        # to a subclass of list.
        return type(self), (list(self),)


class Rows(_Marked[T]):
    """A list with one item for each sample, whatever the items are.

    It carries ``Keep.LIST`` in the value itself, for batches that have no class to annotate. A
    slice, a sum, a multiple or a copy of it is ``Rows`` too.

    Example:
        >>> import torch, transferable as tr
        >>> boxes = tr.Rows([torch.rand(5, 4), torch.rand(1, 4)])  # one tensor for each image
        >>> batch = {"image": torch.rand(2, 3, 8, 8), "boxes": boxes}
        >>> [each.shape for each in tr.take(batch, [1])["boxes"]]
        [torch.Size([1, 4])]
    """

    __slots__ = ()


class Fields(_Marked[T]):
    """A list whose items are separate fields, such as the feature maps of a batch of images.

    It is the twin of :class:`Rows`, and keeps its class in the same ways.

    Example:
        >>> import torch, transferable as tr
        >>> maps = tr.Fields([torch.rand(2, 8, 8), torch.rand(2, 4, 4)])  # each has both samples
        >>> [each.shape for each in tr.take({"maps": maps}, [1])["maps"]]
        [torch.Size([1, 8, 8]), torch.Size([1, 4, 4])]
    """

    __slots__ = ()


@register_collection(_Marked)
class _MarkedLists(Handler[_Marked[Any]]):
    def form(self, cls: type) -> Form:
        if cls not in (Rows, Fields):
            return sequence(cls)
        positions = Positions(cls)
        return Form(Kind.SEQUENCE, positions.open, positions.close, is_transparent=True)


def _register_with_torch(cls: type[_Marked[Any]]) -> None:
    """Let `torch.load` and torch's pytrees accept `cls`, under its public name."""
    cls.__module__ = "transferable"
    torch.serialization.add_safe_globals([cls])
    register_pytree_node(
        cls,
        lambda items: (list(items), None),
        lambda items, context: cls(items),
        flatten_with_keys_fn=lambda xs: ([(SequenceKey(i), x) for i, x in enumerate(xs)], None),
        serialized_type_name=f"transferable.{cls.__name__}",
    )


_register_with_torch(Rows)
_register_with_torch(Fields)
