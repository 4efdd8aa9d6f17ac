"""A process group, or the world of one that stands in for it."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from transferable._core.errors import TransferableError
from transferable._ops.devices.accelerator import HOST, accelerator_type, target_for

T = TypeVar("T")


class World:
    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        self.group = group
        self.is_real = dist.is_available() and dist.is_initialized()
        if self.is_real and dist.get_rank(group) < 0:
            raise ValueError("this rank is not a member of the group. Call on its members only.")
        self.ranks = (
            dist.get_process_group_ranks(group or dist.group.WORLD) if self.is_real else [0]
        )
        self.rank = dist.get_rank() if self.is_real else 0
        # Where buffers must be for the backend, or None if they go nowhere.
        self.device = buffer_device(dist.get_backend_config(group)) if self.is_real else None

    def announce(self, prepare: Callable[[], tuple[T, Any]]) -> tuple[T, list[Any]]:
        """Run `prepare` for `(something local, a message)`, and gather every rank's message.

        If it fails on any rank, it fails on all, so that none waits for the others for ever.
        """
        if not self.is_real:
            local, message = prepare()
            return local, [message]
        try:
            local, message = prepare()
            payload = pickle.dumps(message)
        except Exception as error:
            self._gather(f"{type(error).__name__}: {error}")
            raise
        received = self._gather(payload)
        for rank, each in zip(self.ranks, received, strict=True):
            if isinstance(each, str):
                raise TransferableError(f"rank {rank} could not send its batch. {each}")
        return local, [
            message if rank == self.rank else pickle.loads(each)
            for rank, each in zip(self.ranks, received, strict=True)
        ]

    def _gather(self, payload: bytes | str) -> list[Any]:
        received: list[Any] = [None] * len(self.ranks)
        dist.all_gather_object(received, payload, group=self.group)
        return received

    def all_gather(self, data: Tensor, lengths: list[int]) -> list[Tensor]:
        """Gather byte buffers of the given lengths."""
        if not self.is_real or not max(lengths):
            return [data] * len(lengths)
        # Backends want equal sizes.
        padded = torch.nn.functional.pad(data.to(self.device), (0, max(lengths) - len(data)))
        received = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(received, padded, group=self.group)
        return [each[:length] for each, length in zip(received, lengths, strict=True)]

    def broadcast(self, data: Tensor | None, length: int, src: int) -> Tensor:
        if data is None:
            data = torch.empty(length, dtype=torch.uint8, device=self.device)
        if self.is_real and length:
            data = data.to(self.device)
            dist.broadcast(data, src, group=self.group)
        return data

    def all_reduce(self, buffer: Tensor, op: Any) -> Tensor:
        if self.is_real and buffer.numel():
            buffer = buffer.to(self.device)
            dist.all_reduce(buffer, op, group=self.group)
        return buffer


def buffer_device(backends: str) -> torch.device:
    """`backends` is like "cpu:gloo,cuda:nccl". The choice must not depend on a rank's batch."""
    by_device = dict(entry.split(":", 1) for entry in backends.split(","))
    accelerator = accelerator_type()
    if accelerator is None or by_device.get(accelerator, "gloo") == "gloo":
        return HOST
    return local_device(accelerator)


def local_device(kind: str) -> torch.device:
    """This rank's device of the kind that another rank's tensor was on."""
    if kind not in ("cpu", accelerator_type()):
        return HOST
    return target_for(kind, None, non_blocking=False).device or HOST
