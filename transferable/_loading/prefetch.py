"""`prefetch`."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any, Generic, TypeVar, overload

import torch
from torch import Tensor

from transferable._devices.accelerator import has_streams, parse_target, target_for
from transferable._devices.transfer import Device, transfer
from transferable._dispatch.cache import plan_of
from transferable._dispatch.protocols import Target
from transferable._loading.flights import Flight, Route
from transferable._loading.pack import Packed, unpacked
from transferable._messages.formatting import instance_of
from transferable._rules.arguments import rules_for
from transferable._rules.keep import KeepRules

T = TypeVar("T")


@overload
def prefetch(
    batches: Iterable[Packed[T]],
    device: Device | Tensor,
    dtype: torch.dtype | None = None,
    *,
    depth: int = 2,
    keep: None = None,
) -> "Prefetcher[T]": ...
@overload
def prefetch(
    batches: Iterable[T],
    device: Device | Tensor,
    dtype: torch.dtype | None = None,
    *,
    depth: int = 2,
    keep: KeepRules | None = None,
) -> "Prefetcher[T]": ...
def prefetch(
    batches: Iterable[Any],
    device: Device | Tensor,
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
    if isinstance(batches, Mapping) and "split" not in plan_of(type(batches)).operations:
        raise TypeError(
            f"prefetch takes an iterable of batches, but {instance_of(type(batches))} yields its "
            "keys. Put one batch in a list, or call transfer."
        )
    rules_for(keep)  # So that bad rules are reported here, and not at the first batch.
    cls = _SizedPrefetcher if isinstance(batches, Sized) else Prefetcher
    return cls(batches, Target(*parse_target(device, dtype)), depth, keep)


class Prefetcher(Generic[T]):
    def __init__(
        self, batches: Iterable[Any], target: Target, depth: int, keep: KeepRules | None
    ) -> None:
        self._batches = batches
        self._target = target
        self._depth = depth
        self._keep = keep

    def __iter__(self) -> Iterator[T]:
        # Only now, since a process may choose its device after it has made its loaders.
        target = target_for(*self._target[:2], non_blocking=True)
        device = target.device
        # Before torch 2.8, a stream cannot be entered without naming its backend.
        if device is not None and has_streams(device) and hasattr(torch.Stream, "__enter__"):
            yield from self._overlapped(Route(self._batches, device, target, self._keep))
            return
        # Not `map`, which would take a StopIteration from a user's `.to` for the end.
        source = iter(self._batches)
        while waiting := list(islice(source, 1)):
            yield self._moved(waiting.pop(), target)

    def _moved(self, batch: Any, target: Target) -> Any:
        device, dtype, is_overlapped = target
        moved = transfer(batch, device, dtype, non_blocking=is_overlapped, keep=self._keep)
        return unpacked(moved, rules_for(self._keep))

    def _overlapped(self, route: Route) -> Iterator[T]:
        source, ahead = iter(self._batches), deque[Flight]()
        try:
            while True:
                try:
                    if not (waiting := list(islice(source, 1))):
                        break
                    ahead.append(route.start(waiting.pop()))
                except Exception:
                    while ahead:
                        yield route.arrive(ahead.popleft())
                    raise
                last = ahead[-1].hold
                while len(ahead) > (0 if last.is_shared else self._depth):
                    yield route.arrive(ahead.popleft())
                route.release(last)
            while ahead:
                yield route.arrive(ahead.popleft())
        finally:
            ahead.clear()


class _SizedPrefetcher(Prefetcher[T]):
    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]
