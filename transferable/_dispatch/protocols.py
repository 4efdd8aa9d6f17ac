"""What a type implements to describe its structure."""

from collections.abc import Hashable
from typing import (
    Any,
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
