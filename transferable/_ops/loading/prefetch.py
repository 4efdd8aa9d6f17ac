"""`prefetch`."""

from collections import deque
from collections.abc import Iterable, Iterator, Sized
from typing import Any, Generic, NamedTuple, TypeVar, overload

import torch

from transferable._core.keep import KeepRules
from transferable._core.protocols import Target
from transferable._core.rules import rules_for
from transferable._ops.apply import apply
from transferable._ops.devices.accelerator import has_streams, target_for
from transferable._ops.devices.memory import record_stream, tensors_to_move
from transferable._ops.devices.transfer import Device, transfer
from transferable._ops.leaves import leaves
from transferable._ops.loading.pack import Packed

T = TypeVar("T")


@overload
def prefetch(
    batches: Iterable[Packed[T]],
    device: Device,
    dtype: torch.dtype | None = None,
    *,
    depth: int = 2,
    keep: None = None,
) -> "Prefetcher[T]": ...
@overload
def prefetch(
    batches: Iterable[T],
    device: Device,
    dtype: torch.dtype | None = None,
    *,
    depth: int = 2,
    keep: KeepRules | None = None,
) -> "Prefetcher[T]": ...
def prefetch(
    batches: Iterable[Any],
    device: Device,
    dtype: torch.dtype | None = None,
    *,
    depth: int = 2,
    keep: KeepRules | None = None,
) -> "Prefetcher[Any]":
    """Yield each batch on `device`, copying later ones on a side stream in the meantime.

    Where there are no streams it is a plain :func:`transfer`. A :class:`Packed` is unpacked. The
    result can be iterated again, and has a ``len()``, if `batches` can and does.

    Args:
        batches: A DataLoader, or any other iterable. Copies overlap only from pinned memory.
        device: Where the batches go.
        dtype: As for :func:`transfer`.
        depth: How many batches may be on their way beyond the one in use.
        keep: As for :func:`transfer`.
    """
    if not isinstance(depth, int) or depth < 1:
        raise ValueError(f"depth must be an int of at least 1, not {depth!r}.")
    rules_for(keep)  # So that bad rules are reported here, and not at the first batch.
    cls = _SizedPrefetcher if isinstance(batches, Sized) else Prefetcher
    return cls(batches, target_for(device, dtype, non_blocking=True), depth, keep)


class _Copy(NamedTuple):
    batch: Any
    done: torch.Event
    reads_pinned_memory: bool


class Prefetcher(Generic[T]):
    def __init__(
        self, batches: Iterable[Any], target: Target, depth: int, keep: KeepRules | None
    ) -> None:
        self._batches = batches
        self._target = target
        self._depth = depth
        self._keep = keep

    def __iter__(self) -> Iterator[T]:
        device = self._target.device
        # Before torch 2.8, a stream cannot be entered without naming its backend.
        if device is not None and has_streams(device) and hasattr(torch.Stream, "__enter__"):
            return self._overlapped(device)
        return self._one_by_one()

    def _one_by_one(self) -> Iterator[T]:
        yield from map(_unpacked, map(self._move, self._batches))

    def _overlapped(self, device: torch.device) -> Iterator[T]:
        source, side = iter(self._batches), torch.Stream(device)
        ahead: deque[_Copy] = deque()
        try:
            while True:
                # The source may fill the same pinned buffer again once it is asked for more.
                if ahead and ahead[-1].reads_pinned_memory:
                    side.synchronize()
                try:
                    ahead.append(self._start(next(source), side, device))
                except StopIteration:
                    break
                except Exception:
                    while ahead:
                        yield _arrive(ahead.popleft(), device)
                    raise
                if len(ahead) > self._depth:
                    yield _arrive(ahead.popleft(), device)
            while ahead:
                yield _arrive(ahead.popleft(), device)
        finally:
            ahead.clear()

    def _start(self, batch: Any, side: torch.Stream, device: torch.device) -> _Copy:
        tensors = tensors_to_move(batch)
        if any(tensor.device == device for tensor in tensors):
            # The consumer's stream may still be computing them, and may reuse their memory.
            side.wait_stream(torch.accelerator.current_stream(device))
            record_stream(batch, side)
        with side:
            moved = self._move(batch)
        return _Copy(moved, side.record_event(), any(tensor.is_pinned() for tensor in tensors))

    def _move(self, batch: Any) -> Any:
        device, dtype, _ = self._target
        return transfer(batch, device, dtype, non_blocking=True, keep=self._keep)


class _SizedPrefetcher(Prefetcher[T]):
    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]


def _arrive(copy: _Copy, device: torch.device) -> Any:
    consumer = torch.accelerator.current_stream(device)
    consumer.wait_event(copy.done)
    record_stream(copy.batch, consumer)
    return _unpacked(copy.batch)


def _unpacked(batch: Any) -> Any:
    return apply(Packed.unpack, batch, on=Packed) if leaves(batch, on=Packed) else batch
