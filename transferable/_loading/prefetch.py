"""`prefetch`: copying each batch on a side stream, and all that must be waited for around it.

- The *source* yields the batches, and the *consumer* is the loop that uses them.
- The *side stream* runs the copies, while the consumer computes on the current stream.
- A *flight* is one batch whose copy has been started, but which the consumer does not have yet.
- *Users* are the tensors and objects that must be recorded on a stream. See `recording.py`.

A source may refill the memory of a batch as soon as it is asked for the next. So a tensor that
needs no move is copied all the same, and the source is not asked while a copy still reads memory
that the source holds.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from functools import cache
from itertools import islice
from typing import Any, Generic, TypeVar, overload
from weakref import ref

import attrs
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from transferable._devices.accelerator import has_streams, parse_target, target_for
from transferable._devices.copying import Copy
from transferable._devices.move import Move, Order
from transferable._devices.recording import memory_users_in, plain_tensors_of, record_users
from transferable._devices.transfer import Device, transfer
from transferable._dispatch.cache import plan_of
from transferable._dispatch.form import Target
from transferable._loading.pack import Packed, unpacked
from transferable._messages.formatting import instance_of
from transferable._rules.arguments import rules_for
from transferable._rules.keep import KeepRules
from transferable._walk.keys import check_keys
from transferable._walk.walk import entry_point

T = TypeVar("T")


@overload
def prefetch(
    batches: Iterable[Packed[T]],
    device: Device | Tensor,
    dtype: torch.dtype | None = None,
    *,
    depth: int = 2,
    keep: None = None,
) -> Prefetcher[T]: ...
@overload
def prefetch(
    batches: Iterable[T],
    device: Device | Tensor,
    dtype: torch.dtype | None = None,
    *,
    depth: int = 2,
    keep: KeepRules | None = None,
) -> Prefetcher[T]: ...
def prefetch(
    batches: Iterable[Any],
    device: Device | Tensor,
    dtype: torch.dtype | None = None,
    *,
    depth: int = 2,
    keep: KeepRules | None = None,
) -> Prefetcher[Any]:
    """Yield each batch on `device`, copying later ones on a side stream in the meantime.

    Where there are no streams it is a plain :func:`transfer`. A :class:`Packed` is unpacked. The
    result can be iterated again, and has a ``len()``, if `batches` can and does.

    Args:
        batches: A DataLoader, or any other iterable. Copies overlap only from pinned memory.
        device: Where the batches go.
        dtype: As for :func:`transfer`.
        depth: How many batches may be on their way beyond the one in use.
        keep: Rules for single fields. See :class:`transferable.Keep`.

    Example:
        >>> import torch, transferable as tr
        >>> loader = torch.utils.data.DataLoader([{"x": torch.rand(3)} for _ in range(6)], 4)
        >>> for batch in tr.prefetch(loader, "cpu", torch.half):  # or "cuda"
        ...     print(batch["x"].shape, batch["x"].dtype)
        torch.Size([4, 3]) torch.float16
        torch.Size([2, 3]) torch.float16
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


@attrs.define(eq=False, repr=False, slots=False)
class Prefetcher(Generic[T]):
    """The iterable that `prefetch` returns. Each iteration reads the source anew."""

    _batches: Iterable[Any]
    _target: Target
    _depth: int
    _keep: KeepRules | None

    def __iter__(self) -> Iterator[T]:
        # The device gets its index only now, since a process may choose its device after it has
        # made its loaders.
        target = target_for(self._target.device, self._target.dtype, non_blocking=True)
        device = target.device
        # Before torch 2.8, a stream cannot be entered without naming its backend.
        if device is not None and has_streams(device) and hasattr(torch.Stream, "__enter__"):
            yield from self._overlapped(_Route(self._batches, device, target, self._keep))
            return
        # With `map`, a StopIteration from a user's `.to` would pass for the end of the source.
        # The list is popped so that no variable keeps the source's batch alive.
        source = iter(self._batches)
        while waiting := list(islice(source, 1)):
            yield self._moved(waiting.pop(), target)

    def _moved(self, batch: Any, target: Target) -> Any:
        device, dtype, is_overlapped = target
        moved = transfer(batch, device, dtype, non_blocking=is_overlapped, keep=self._keep)
        return unpacked(moved, rules_for(self._keep))

    def _overlapped(self, route: _Route) -> Iterator[T]:
        """Yield the batches with up to `depth` flights ahead.

        An error is raised only after the good batches before it have been yielded.
        """
        source, ahead = iter(self._batches), deque[_Flight]()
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
                # `last` must not hold the batch, which the consumer may free before `release`.
                last = attrs.evolve(ahead[-1], batch=None, users=[])
                while len(ahead) > (0 if last.shares_source_memory else self._depth):
                    yield route.arrive(ahead.popleft())
                route.release(last)
            while ahead:
                yield route.arrive(ahead.popleft())
        finally:
            ahead.clear()


class _SizedPrefetcher(Prefetcher[T]):
    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]


@attrs.frozen
class _Flight:
    """A batch on its way, and what its copy needs of the source's memory."""

    batch: Any
    users: list[Any]
    # Marks the end of the copy on the side stream.
    done: torch.Event
    # A function for each piece of pinned memory that the copy reads. It returns None once the
    # source has let go of that memory.
    pinned: Sequence[Callable[[], object]] = ()
    # Whether the copy reads tensors that were on the device already.
    reads_the_device: bool = False
    # Whether the result still has some of the source's tensors, in an object that moves itself.
    # If so, the consumer must get this batch before the source is asked again.
    shares_source_memory: bool = False


class _Route:
    """Starts and ends the flights from one source to one device."""

    def __init__(
        self, source: Iterable[Any], device: torch.device, target: Target, keep: KeepRules | None
    ) -> None:
        self._device, self._side = device, _side_stream(device)
        self._is_dataloader = isinstance(source, DataLoader)
        # Workers send each batch in new memory. Any other source may reuse its own.
        self._may_refill = not (isinstance(source, DataLoader) and source.num_workers)
        self._rules = rules_for(keep)
        self._order = Order(target, may_overlap=True, refuses_strays=True)

    @entry_point
    def start(self, batch: Any) -> _Flight:
        """Queue the copy of `batch` on the side stream."""
        rules = check_keys(batch, self._rules)
        walk = (Copy if self._may_refill else Move).of(self._order).under(rules)
        users = memory_users_in(batch, rules)
        read = list(plain_tensors_of(users))
        reads_the_device = any(tensor.device == self._device for tensor in read)
        if reads_the_device:
            # The consumer's stream may still be computing those tensors, or reuse their memory.
            self._side.wait_stream(torch.accelerator.current_stream(self._device))
            _record_device_tensors(users, self._side)
        with self._side:
            moved = walk.move(batch, {})
        done, users = self._side.record_event(), memory_users_in(moved, rules)
        if not self._may_refill:
            return _Flight(moved, users, done)
        shares_source_memory = not set(map(id, read)).isdisjoint(map(id, plain_tensors_of(users)))
        return _Flight(
            moved,
            users,
            done,
            self._pinned_memory_checks(read),
            reads_the_device,
            shares_source_memory,
        )

    def _pinned_memory_checks(self, read: list[Tensor]) -> list[Callable[[], object]]:
        """The `pinned` of a flight whose copy reads the tensors in `read`."""
        pinned = (tensor for tensor in read if tensor.is_cpu and tensor.is_pinned())
        if self._is_dataloader:
            # Once a loader has let go of pinned memory, torch guards it until the copy is done.
            return [ref(tensor.untyped_storage()) for tensor in pinned]
        return [] if next(pinned, None) is None else [lambda: True]

    def release(self, flight: _Flight) -> None:
        """Make it safe to ask the source for its next batch, which may overwrite this one."""
        if flight.reads_the_device:
            torch.accelerator.current_stream(self._device).wait_event(flight.done)
        if any(held() is not None for held in flight.pinned):
            flight.done.synchronize()

    def arrive(self, flight: _Flight) -> Any:
        """The flight's batch, once the consumer's stream has been told to wait for the copy."""
        consumer = torch.accelerator.current_stream(self._device)
        consumer.wait_event(flight.done)
        _record_device_tensors(flight.users, consumer)
        return unpacked(flight.batch, self._rules)


@cache
def _side_stream(device: torch.device) -> torch.Stream:
    """The one side stream of a device. Each new stream would get a pool of memory of its own."""
    return torch.Stream(device)


def _record_device_tensors(users: list[Any], stream: torch.Stream) -> None:
    """Record `users` on `stream`.

    An object's own `record_stream` would fail on a host tensor. If an object holds one, its tensors
    are recorded one by one instead.
    """
    safe = list[Any]()
    for user in users:
        inside = [] if isinstance(user, Tensor) else list(plain_tensors_of([user]))
        safe += inside if any(tensor.is_cpu for tensor in inside) else [user]
    record_users(safe, stream)
