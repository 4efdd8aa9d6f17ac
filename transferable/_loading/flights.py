"""Copying one batch on a side stream, and all that must be waited for around it.

A source may refill the memory of a batch as soon as it is asked for the next. So what stays behind
is copied, and the source is not asked while a copy still reads memory that it holds.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from transferable._devices.copying import Copy
from transferable._devices.move import Move, Order
from transferable._devices.recording import record, tensors_of, users_in
from transferable._dispatch.protocols import Target
from transferable._loading.pack import unpacked
from transferable._rules.arguments import rules_for
from transferable._rules.keep import KeepRules
from transferable._walk.entry import entry_point
from transferable._walk.keys import check_keys


class Hold(NamedTuple):
    """What a copy needs of the source's memory."""

    done: torch.Event
    # For each piece of pinned memory that is read: whether the source may still hold it.
    pinned: list[Callable[[], object]]
    reads_the_device: bool
    # Whether the result still has some of the source's tensors, in an object that moves itself.
    is_shared: bool


class Flight(NamedTuple):
    batch: Any
    users: list[Any]
    hold: Hold


class Route:
    """The way from one source to one device."""

    def __init__(
        self, source: Iterable[Any], device: torch.device, target: Target, keep: KeepRules | None
    ) -> None:
        self._device, self._side = device, _side_stream(device)
        self._is_loader = isinstance(source, DataLoader)
        self._may_refill = not (isinstance(source, DataLoader) and source.num_workers)
        self._rules = rules_for(keep)
        self._order = Order(target, may_overlap=True, refuses=True)

    @entry_point
    def start(self, batch: Any) -> Flight:
        rules = check_keys(batch, self._rules)
        walk = (Copy if self._may_refill else Move).of(self._order).under(rules)
        users = users_in(batch, rules)
        read = list(tensors_of(users))
        reads_the_device = any(tensor.device == self._device for tensor in read)
        if reads_the_device:
            # The consumer's stream may still be computing them, and may reuse their memory.
            self._side.wait_stream(torch.accelerator.current_stream(self._device))
            _record(users, self._side)
        with self._side:
            moved = walk.move(batch, {})
        done, users = self._side.record_event(), users_in(moved, rules)
        if not self._may_refill:
            return Flight(moved, users, Hold(done, [], False, False))
        is_shared = not set(map(id, read)).isdisjoint(map(id, tensors_of(users)))
        return Flight(moved, users, Hold(done, self._pinned(read), reads_the_device, is_shared))

    def _pinned(self, read: list[Tensor]) -> list[Callable[[], object]]:
        pinned = (tensor for tensor in read if tensor.is_cpu and tensor.is_pinned())
        if self._is_loader:  # Once it has let go, torch guards the memory until the copy is done.
            return [ref(tensor.untyped_storage()) for tensor in pinned]
        return [] if next(pinned, None) is None else [lambda: True]

    def release(self, hold: Hold) -> None:
        """Make it safe to ask the source for more."""
        if hold.reads_the_device:
            torch.accelerator.current_stream(self._device).wait_event(hold.done)
        if any(held() is not None for held in hold.pinned):
            hold.done.synchronize()

    def arrive(self, flight: Flight) -> Any:
        consumer = torch.accelerator.current_stream(self._device)
        consumer.wait_event(flight.hold.done)
        _record(flight.users, consumer)
        return unpacked(flight.batch, self._rules)


@cache
def _side_stream(device: torch.device) -> torch.Stream:
    """One for good, since torch keeps a pool of memory for each stream."""
    return torch.Stream(device)


def _record(users: list[Any], stream: torch.Stream) -> None:
    """An object's own `record_stream` would fail on its host tensors, so those are passed by."""
    safe = list[Any]()
    for user in users:
        inside = [] if isinstance(user, Tensor) else list(tensors_of([user]))
        safe += inside if any(tensor.is_cpu for tensor in inside) else [user]
    record(safe, stream)
