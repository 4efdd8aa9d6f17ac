"""`all_gather` and `broadcast`."""

import pickle
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from transferable._distributed.world import World
from transferable._loading.buffers import Grouping, element_count, fuse, is_dense, unfuse_to
from transferable._messages.errors import StructureError, TransferableError
from transferable._tree.apply import apply, leaves
from transferable._tree.structure import flatten, unflatten
from transferable._walk.walk import entry_point

T = TypeVar("T")


class _Manifest(NamedTuple):
    """All that another rank needs, besides the buffers, to rebuild a batch."""

    dtypes: list[torch.dtype]
    grouping: Grouping
    # For each leaf, its index among the fused tensors (or ~index among the others), and the
    # kind of device that it is on.
    places: list[tuple[int, str]]
    # The structure and the tensors that fit no buffer. They are unpickled only after the last
    # collective, as a failure on one rank would otherwise leave the rest waiting.
    rest: Any

    def byte_count(self, dtype: torch.dtype) -> int:
        if dtype not in self.dtypes:
            return 0
        return element_count(self.grouping[self.dtypes.index(dtype)]) * dtype.itemsize


@entry_point
def all_gather(batch: T, *, group: "dist.ProcessGroup | None" = None) -> list[T]:
    """Every rank's batch, in rank order. Sizes and structures may differ between ranks."""
    world = World(group)
    if not world.is_real:
        return [_copy(batch)]
    mine, manifests = world.announce("all_gather", lambda: _take_apart(batch, world))
    received: list[dict[torch.dtype, Tensor]] = [{} for _ in manifests]
    for dtype in dict.fromkeys(dtype for manifest in manifests for dtype in manifest.dtypes):
        data = mine.get(dtype, torch.empty(0, dtype=torch.uint8, device=world.device))
        lengths = [manifest.byte_count(dtype) for manifest in manifests]
        for buffers, each in zip(received, world.all_gather(data, lengths), strict=True):
            buffers[dtype] = each
    return [_put_together(*each, world) for each in zip(manifests, received, strict=True)]


@entry_point
def broadcast(batch: T | None, src: int = 0, *, group: "dist.ProcessGroup | None" = None) -> T:
    """The batch of the global rank `src`, on every rank. The others may pass ``None``."""
    world = World(group)

    def prepare() -> tuple[dict[torch.dtype, Tensor], _Manifest]:
        _check_source(src, world)
        if world.rank == src:
            return _take_apart(batch, world)
        with suppress(TransferableError):  # What the others pass need not be a sound batch.
            world.settle_among(leaves(batch))
        return {}, _Manifest([], [], [], None)

    result: T
    if not world.is_real:
        _check_source(src, world)
        result = _copy(batch)
        return result
    mine, manifests = world.announce(f"broadcast with src={src}", prepare)
    manifest = manifests[world.ranks.index(src)]
    buffers = {
        dtype: world.broadcast(mine.get(dtype), manifest.byte_count(dtype), src)
        for dtype in manifest.dtypes
    }
    result = _put_together(manifest, buffers, world)
    return result


def _check_source(src: object, world: World) -> None:
    if src not in world.ranks:
        raise ValueError(f"src must be one of the ranks {world.ranks}, not {src!r}.")


def _copy(batch: Any) -> Any:
    tensors, structure = flatten(batch)
    copies = {id(tensor): tensor.detach().clone() for tensor in tensors}
    return unflatten(structure, [copies[id(tensor)] for tensor in tensors])


def _take_apart(batch: Any, world: World) -> tuple[dict[torch.dtype, Tensor], _Manifest]:
    tensors, structure = flatten(batch)
    world.settle_among(tensors)
    if any(type(tensor) is not Tensor for tensor in tensors):
        apply(_refuse_shard, batch)
    fused, others, place_of = list[Tensor](), list[Tensor](), dict[int, tuple[int, str]]()
    for tensor in tensors:
        if id(tensor) not in place_of:
            staged = world.staged(tensor)
            fits = is_dense(staged)
            place_of[id(tensor)] = (len(fused) if fits else ~len(others), tensor.device.type)
            if fits:
                fused.append(staged)
            else:  # The pickle of a view would hold all that it is a view of.
                others.append(staged.cpu().clone())
    buffers, grouping = fuse(fused)
    places = [place_of[id(tensor)] for tensor in tensors]
    manifest = _Manifest(
        [b.dtype for b in buffers], grouping, places, pickle.dumps((structure, others))
    )
    # As bytes, since no backend knows every dtype.
    return {buffer.dtype: buffer.view(torch.uint8) for buffer in buffers}, manifest


def _refuse_shard(tensor: Tensor) -> Tensor:
    if not all(each.is_replicate() for each in getattr(tensor, "placements", ())):
        raise StructureError(
            f"each rank holds only its own part of this {type(tensor).__qualname__}. Send its "
            ".full_tensor() or its .to_local()."
        )
    return tensor


def _put_together(manifest: _Manifest, data: dict[torch.dtype, Tensor], world: World) -> Any:
    structure, others = pickle.loads(manifest.rest)
    homes = {kind: world.home_of(kind) for kind in {kind for _, kind in manifest.places}}
    device_of = {place: homes[kind] for place, kind in manifest.places}
    buffers = [
        data[dtype].view(dtype) if len(data[dtype]) else data[dtype].to(dtype)
        for dtype in manifest.dtypes
    ]
    pool = unfuse_to(
        buffers, manifest.grouping, [device_of[i] for i in range(len(device_of) - len(others))]
    )
    pool += [tensor.to(device_of[~index]) for index, tensor in enumerate(others)][::-1]
    return unflatten(structure, [pool[place] for place, _ in manifest.places])
