"""`BatchMixin`, which offers `transfer`, `detach` and pinning as methods of a batch."""

from __future__ import annotations

from typing import Any, Self, TypeVar

import torch

from transferable._devices.detaching import detach
from transferable._devices.move import Move
from transferable._devices.pinning import pin_memory
from transferable._devices.pytree import register_pytree, require_structure
from transferable._devices.recording import record_stream
from transferable._devices.transfer import Device, move_for, run_checked, transfer
from transferable._dispatch.cache import plan_of
from transferable._dispatch.precedence import delegates
from transferable._rules.keep import KeepRules
from transferable._walk.keys import check_keys
from transferable._walk.walk import entry_point

T = TypeVar("T")


class BatchMixin:
    """A base class that gives your batch's class a tensor's methods, such as ``.to``.

    It also registers each subclass with :func:`register_pytree`. DataLoader pinning, accelerate,
    DDP, ``torch.func`` and ``torch.export`` then all work on it.

    Example:
        >>> import torch, transferable as tr
        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True)
        ... class Batch(tr.BatchMixin):
        ...     x: torch.Tensor
        ...     names: list[str]
        >>> Batch(torch.ones(2), ["a", "b"]).to("cpu", torch.half)  # or "cuda"
        Batch(x=tensor([1., 1.], dtype=torch.float16), names=['a', 'b'])
    """

    __slots__ = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        register_pytree(cls)

    @delegates
    def to(
        self,
        device: Device | torch.dtype | torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
        *,
        non_blocking: bool = False,
        copy: bool = False,
        keep: KeepRules | None = None,
        strict: bool = False,
    ) -> Self:
        """Return the batch on another device, in another dtype, or both, as :func:`transfer` does.

        An override may call it through ``super()``. For `keep`, see :class:`transferable.Keep`.
        """
        plan = plan_of(type(self))
        if plan.is_leaf and "transfer" not in plan.operations:
            require_structure(self)
        if plan.own_to is None:
            return transfer(
                self, device, dtype, non_blocking=non_blocking, copy=copy, keep=keep, strict=strict
            )
        return _move_children(self, move_for(device, dtype, non_blocking, copy, strict, keep))

    def cpu(self) -> Self:
        """Return the batch on the host."""
        return _checked_transfer(self, torch.device("cpu"), non_blocking=False)

    def cuda(self, device: Device | None = None, non_blocking: bool = False) -> Self:
        """Return the batch on a CUDA device, by default the current one."""
        if device is None or isinstance(device, int):
            device = "cuda" if device is None else f"cuda:{device}"
        if torch.device(device).type != "cuda":
            raise ValueError(f"{device} is not a CUDA device. Use .to({str(device)!r}).")
        return _checked_transfer(self, device, non_blocking=non_blocking)

    def detach(self) -> Self:
        """Return the batch with its tensors detached, as :func:`transferable.detach` does."""
        require_structure(self)
        return detach(self)

    @delegates
    def pin_memory(self) -> Self:
        """Return the batch in pinned memory, as :func:`transferable.pin_memory` does."""
        require_structure(self)
        return pin_memory(self)

    @delegates
    def record_stream(self, stream: torch.Stream) -> None:
        """Mark the tensors as in use on `stream`, as :func:`transferable.record_stream` does."""
        require_structure(self)
        record_stream(self, stream)


@entry_point
def _move_children(batch: T, walk: Move) -> T:
    """Move what is inside `batch`, for a subclass's `.to` that has called `super().to`.

    `transfer` would have to notice that the override is running, or else call it again. Traced code
    has no stack in which to notice that.
    """
    walk = walk.under(check_keys(batch, walk.rules))
    return run_checked(walk, batch, walk.derived_step(type(batch)))


def _checked_transfer(batch: T, device: Device, *, non_blocking: bool) -> T:
    """`transfer`, but a class with neither a structure nor its own `.to` is an error."""
    if not plan_of(type(batch)).moves_itself:
        require_structure(batch)
    return transfer(batch, device, non_blocking=non_blocking)
