"""A process group, or the world of one process that stands in for it.

Every collective has three phases. First the ranks *announce* their call: each prepares its batch,
and all exchange small pickled messages, so that an error on one rank is raised on all. Then they
exchange flat buffers. Last they *conclude*: each rebuilds its result, and learns whether all the
others could. A tensor is *staged* once it is detached and on the device where the backend wants
the buffers.
"""

import pickle
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from transferable._devices.accelerator import HOST, accelerator_type, target_for
from transferable._messages.errors import StructureError, TransferableError
from transferable._walk.walk import entry_point

T = TypeVar("T")

SUM: Any = dist.ReduceOp.SUM if dist.is_available() else None


class World:
    """The ranks that take part in one call.

    `ranks` and `rank` are global ranks. `is_real` is false if `torch.distributed` is not
    initialized; then this process is the only rank, and nothing is sent.
    """

    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        self.group = group
        self.is_real = dist.is_available() and dist.is_initialized()
        if self.is_real and dist.get_rank(group) < 0:
            raise ValueError("this rank is not a member of the group. Call on its members only.")
        self.ranks = (
            dist.get_process_group_ranks(group or dist.group.WORLD) if self.is_real else [0]
        )
        self.rank = dist.get_rank() if self.is_real else 0
        self.choose_device([])

    def choose_device(self, tensors: Sequence[Tensor]) -> None:
        """Set `device`. The rank's own `tensors` show which of several accelerators it uses."""
        self._used_devices = [tensor.device for tensor in tensors if not tensor.is_cpu]
        # Where buffers must be for the backend, or None if they go nowhere.
        self.device: torch.device | None = None
        if self.is_real:
            bound = getattr(self.group or dist.group.WORLD, "bound_device_id", None)
            self._used_devices = self._used_devices if bound is None else [bound]
            self.device = buffer_device(dist.get_backend_config(self.group), self._used_devices)

    def announce(self, call: str, prepare: Callable[[], tuple[T, Any]]) -> tuple[T, list[Any]]:
        """Run `prepare` for `(local, message)`, and return `local` and every rank's message.

        `call` is the text of the call, which must be the same on all ranks. If it is not, or if
        `prepare` fails on any rank, all ranks raise, so that none waits for the others for ever.
        """
        if not self.is_real:
            local, message = prepare()
            return local, [message]
        try:
            local, message = entry_point(prepare)()  # `entry_point` gives an error its path.
            payload = pickle.dumps(message)
        except Exception as error:
            self._gather_objects(f"{type(error).__name__}: {error}")
            raise
        received = self._gather_objects((call, self.device == HOST, payload))
        for rank, each in zip(self.ranks, received, strict=True):
            if isinstance(each, str):
                raise TransferableError(f"rank {rank} could not send its batch. {each}")
        calls, are_on_the_host, payloads = zip(*received, strict=True)
        for rank, other in zip(self.ranks, calls, strict=True):
            if other != calls[0]:
                raise StructureError(
                    f"the ranks disagree: rank {self.ranks[0]} called {calls[0]}, and rank {rank} "
                    f"called {other}."
                )
        if any(are_on_the_host):  # If one rank has no accelerator, all use the host's backend.
            self.device = HOST
        return local, [
            message if rank == self.rank else pickle.loads(each)
            for rank, each in zip(self.ranks, payloads, strict=True)
        ]

    def conclude(self, rebuild: Callable[[], T]) -> T:
        """The result of `rebuild`. If `rebuild` fails on any rank, all ranks raise."""
        if not self.is_real:
            return rebuild()
        try:
            result = entry_point(rebuild)()  # `entry_point` gives an error its path.
        except Exception as error:
            self._failures(f"{type(error).__name__}: {error}")
            raise
        if failures := self._failures(None):
            rank, failure = next(iter(failures.items()))
            raise TransferableError(f"rank {rank} could not rebuild the batch. {failure}")
        return result

    def _failures(self, mine: str | None) -> dict[int, str]:
        """The text of each rank's failure, by rank. Where none failed, only a count is sent."""
        count = torch.full((1,), mine is not None, dtype=torch.int32, device=self.device)
        if not self.all_reduce(count, SUM).item():
            return {}
        texts = zip(self.ranks, self._gather_objects(mine), strict=True)
        return {rank: text for rank, text in texts if text is not None}

    def _gather_objects(self, payload: object) -> list[Any]:
        received: list[Any] = [None] * len(self.ranks)
        device = self.device or HOST
        # torch sends objects from the current device.
        with nullcontext() if device == HOST else torch.get_device_module(device).device(device):
            dist.all_gather_object(received, payload, group=self.group)
        return received

    def device_of_kind(self, kind: str) -> torch.device:
        """This rank's device for a tensor that its sender had on a `kind` of device, as "cuda"."""
        if kind == accelerator_type():
            return own_device(self._used_devices)
        # torch does not count some devices as accelerators, such as XLA's.
        return next(
            (device for device in self._used_devices if device.type == kind != "meta"), HOST
        )

    def staged(self, tensor: Tensor) -> Tensor:
        """`tensor`, detached and on the device that the backend needs."""
        tensor = tensor.detach() if tensor.requires_grad or type(tensor) is not Tensor else tensor
        return tensor if self.device in (None, tensor.device) else tensor.to(self.device)

    def all_gather(self, data: Tensor, lengths: list[int]) -> list[Tensor]:
        """Every rank's byte buffer. `lengths` has the length of each, in rank order."""
        if not max(lengths):
            return [data] * len(lengths)
        # Backends want equal sizes.
        padded = torch.nn.functional.pad(data.to(self.device), (0, max(lengths) - len(data)))
        received = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(received, padded, group=self.group)
        return [each[:length] for each, length in zip(received, lengths, strict=True)]

    def broadcast(self, data: Tensor | None, length: int, src: int) -> Tensor:
        """The byte buffer of rank `src`. The other ranks pass None for `data`."""
        if data is None:
            data = torch.empty(length, dtype=torch.uint8, device=self.device)
        if length:
            data = data.to(self.device)
            dist.broadcast(data, src, group=self.group)
        return data

    def all_reduce(self, buffer: Tensor, op: Any) -> Tensor:
        """`buffer`, reduced across the ranks. The argument may be overwritten."""
        if self.is_real and buffer.numel():
            buffer = buffer.to(self.device)
            dist.all_reduce(buffer, op, group=self.group)
        return buffer


def buffer_device(backends: str, used: Sequence[torch.device] = ()) -> torch.device:
    """The device for buffers, under `backends` such as "cpu:gloo,cuda:nccl".

    All ranks must choose the same kind of device, so `used`, the devices of this rank's tensors,
    decides only the index.
    """
    by_device = dict(entry.split(":", 1) for entry in backends.split(","))
    return HOST if by_device.get(accelerator_type() or "", "gloo") == "gloo" else own_device(used)


def own_device(used: Sequence[torch.device]) -> torch.device:
    """This rank's accelerator, or the host if it has none.

    That is the current device, unless the current one is number 0, as it is by default, and the
    rank's tensors are all on others.
    """
    kind = accelerator_type()
    if kind is None or not torch.accelerator.is_available():
        return HOST
    current = target_for(kind, None, non_blocking=False).device or HOST
    if current.index or current in used:
        return current
    return next((device for device in used if device.type == kind), current)
