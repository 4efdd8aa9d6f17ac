"""What a type implements to describe its structure."""

from collections.abc import Hashable, Mapping, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    NamedTuple,
    Protocol,
    Self,
    TypeVar,
    runtime_checkable,
)

import torch

T = TypeVar("T")


class Target(NamedTuple):
    """Where a transfer is going. ``None`` means "as it is".

    Attributes:
        device: The device. An accelerator always has its index.
        dtype: The dtype for floating tensors, or for complex ones if it is complex.
        non_blocking: Whether it is safe to return before a copy is complete.
    """

    device: torch.device | None = None
    dtype: torch.dtype | None = None
    non_blocking: bool = False


class Visitor(Protocol):
    """What a type hands its children to: ``visit(key, child)`` returns the new child."""

    @property
    def target(self) -> Target | None:
        """The destination while a transfer builds its result, else ``None``."""

    def __call__(self, key: Hashable, child: T, /, *others: Any) -> T:
        """Return the new child. Only a ``zip`` operation passes `others`."""


@runtime_checkable
class Transferable(Protocol):
    """A type that describes its own structure. It need not inherit from this class."""

    def __transfer__(self, visit: Visitor, /) -> Self:
        """Return a new object, each child replaced by ``visit(key, child)``.

        It must be pure, since one operation may call it more than once.
        """


class Handler(Generic[T]):
    """The operations of a type that you do not own, for :func:`register_collection`.

    Define ``children`` and ``rebuild``, or ``map``, and any others from
    :mod:`transferable.ops`. Names of helper methods start with an underscore.
    """

    # Declared for type checkers only: at run time, an operation exists if a subclass defines it.
    if TYPE_CHECKING:

        def children(self, obj: T, /) -> Mapping[Any, Any]: ...
        def rebuild(self, obj: T, children: Mapping[Any, Any], /) -> T: ...
        def map(self, obj: T, visit: Visitor, /) -> T: ...
        def zip(self, obj: T, others: Sequence[Any], visit: Visitor, /) -> T: ...
        def transfer(self, obj: T, target: Target, /) -> T: ...
        def batch_size(self, obj: T, /) -> int: ...
        def collate(self, obj: T, others: Sequence[T], /) -> Any: ...
        def split(self, obj: T, sizes: Sequence[int], /) -> Sequence[T]: ...
        def concat(self, obj: T, others: Sequence[T], /) -> T: ...
