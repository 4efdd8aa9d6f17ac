"""`all_gather`, `all_reduce` and `broadcast`."""

import pickle
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from transferable._core.errors import StructureError
from transferable._core.formatting import brief
from transferable._engine.entry import entry_point
from transferable._ops.leaves import leaves, leaves_with_paths
from transferable._ops.loading.buffers import Layout, element_count, fuse, is_dense, unfuse
from transferable._ops.loading.pack import Packed
from transferable._ops.ranks.world import World, local_device
from transferable._ops.structure import flatten, unflatten

T = TypeVar("T")

_SUM: Any = dist.ReduceOp.SUM if dist.is_available() else None


class _Manifest(NamedTuple):
    """All that another rank needs, besides the buffers, to rebuild a batch."""

    dtypes: list[torch.dtype]
    layout: Layout
    # For each leaf, its index among the fused tensors (or ~index among the others), and the
    # kind of device that it is on.
    places: list[tuple[int, str]]
    # The structure and the tensors that fit no buffer. They are unpickled only after the last
    # collective, as a failure on one rank would otherwise leave the rest waiting.
    rest: Any

    def byte_count(self, dtype: torch.dtype) -> int:
        if dtype not in self.dtypes:
            return 0
        return element_count(self.layout[self.dtypes.index(dtype)]) * dtype.itemsize


@entry_point
def all_gather(batch: T, *, group: "dist.ProcessGroup | None" = None) -> list[T]:
    """Every rank's batch, in rank order. Sizes and structures may differ between ranks."""
    world = World(group)
    if not world.is_real:
        return [_copy(batch)]
    mine, manifests = world.announce(lambda: _take_apart(batch, world))
    received: list[dict[torch.dtype, Tensor]] = [{} for _ in manifests]
    for dtype in dict.fromkeys(dtype for manifest in manifests for dtype in manifest.dtypes):
        data = mine.get(dtype, torch.empty(0, dtype=torch.uint8, device=world.device))
        lengths = [manifest.byte_count(dtype) for manifest in manifests]
        for buffers, each in zip(received, world.all_gather(data, lengths), strict=True):
            buffers[dtype] = each
    return list(map(_put_together, manifests, received))


@entry_point
def broadcast(batch: T | None, src: int = 0, *, group: "dist.ProcessGroup | None" = None) -> T:
    """The batch of the global rank `src`, on every rank. The others may pass ``None``."""
    world = World(group)
    if src not in world.ranks:
        raise ValueError(f"src must be one of the ranks {world.ranks}, not {src!r}.")
    result: T
    if not world.is_real:
        result = _copy(batch)
        return result
    mine, manifests = world.announce(
        lambda: _take_apart(batch if world.rank == src else None, world)
    )
    manifest = manifests[world.ranks.index(src)]
    buffers = {
        dtype: world.broadcast(mine.get(dtype), manifest.byte_count(dtype), src)
        for dtype in manifest.dtypes
    }
    result = _put_together(manifest, buffers)
    return result


@entry_point
def all_reduce(batch: T, op: Any = _SUM, *, group: "dist.ProcessGroup | None" = None) -> T:
    """A new batch with each tensor reduced across ranks. Plain values are this rank's own.

    Raises:
        StructureError: On every rank, if their tensors differ in path, shape or dtype.
    """
    if isinstance(op, str):
        raise TypeError(f"op must be a torch.distributed.ReduceOp, such as AVG, not {op!r}.")
    world = World(group)
    (paths, tensors, structure), signatures = world.announce(lambda: _sign(batch))
    _require_agreement(signatures, world.ranks)

    # Sorted by path, since mappings pair by key and ranks may have filled them in any order.
    order = sorted(range(len(tensors)), key=paths.__getitem__)
    buffers, layout = fuse([_staged(tensors[index], world).contiguous() for index in order])
    buffers = [_reduced(buffer, op, world) for buffer in buffers]
    reduced = dict(
        zip(order, _unfuse_to(buffers, layout, [tensors[i].device for i in order]), strict=True)
    )
    result: T = unflatten(structure, [reduced[index] for index in range(len(tensors))])
    return result


def _reduced(buffer: Tensor, op: Any, world: World) -> Tensor:
    if not (dist.is_available() and op == dist.ReduceOp.AVG):
        return world.all_reduce(buffer, op)
    # Not every backend has AVG. The sum is taken in a dtype in which it does not overflow.
    is_inexact = buffer.is_floating_point() or buffer.is_complex()
    wide = buffer.to(torch.promote_types(buffer.dtype, torch.float) if is_inexact else torch.long)
    mean = world.all_reduce(wide, _SUM) / len(world.ranks)
    return mean.to(buffer.dtype) if is_inexact else mean


def _copy(batch: Any) -> Any:
    tensors, structure = flatten(batch)
    copies = {id(tensor): tensor.detach().clone() for tensor in tensors}
    return unflatten(structure, [copies[id(tensor)] for tensor in tensors])


def _staged(tensor: Tensor, world: World) -> Tensor:
    tensor = tensor.detach() if tensor.requires_grad or type(tensor) is not Tensor else tensor
    return tensor if world.device in (None, tensor.device) else tensor.to(world.device)


def _take_apart(batch: Any, world: World) -> tuple[dict[torch.dtype, Tensor], _Manifest]:
    tensors, structure = flatten(batch)
    fused, others, place_of = list[Tensor](), list[Tensor](), dict[int, tuple[int, str]]()
    for tensor in tensors:
        if id(tensor) not in place_of:
            staged = _staged(tensor, world)
            fits = is_dense(staged)
            place_of[id(tensor)] = (len(fused) if fits else ~len(others), tensor.device.type)
            (fused if fits else others).append(staged if fits else staged.cpu())
    buffers, layout = fuse(fused)
    places = [place_of[id(tensor)] for tensor in tensors]
    manifest = _Manifest(
        [b.dtype for b in buffers], layout, places, pickle.dumps((structure, others))
    )
    # As bytes, since no backend knows every dtype.
    return {buffer.dtype: buffer.view(torch.uint8) for buffer in buffers}, manifest


def _put_together(manifest: _Manifest, data: dict[torch.dtype, Tensor]) -> Any:
    structure, others = pickle.loads(manifest.rest)
    homes = {kind: local_device(kind) for kind in {kind for _, kind in manifest.places}}
    device_of = {place: homes[kind] for place, kind in manifest.places}
    buffers = [
        data[dtype].view(dtype) if len(data[dtype]) else data[dtype].to(dtype)
        for dtype in manifest.dtypes
    ]
    pool = _unfuse_to(
        buffers, manifest.layout, [device_of[i] for i in range(len(device_of) - len(others))]
    )
    pool += [tensor.to(device_of[~index]) for index, tensor in enumerate(others)][::-1]
    return unflatten(structure, [pool[place] for place, _ in manifest.places])


def _unfuse_to(buffers: list[Tensor], layout: Layout, devices: list[torch.device]) -> list[Tensor]:
    """Each tensor on its device, at the cost of one copy for each buffer and device."""
    on = {
        device: unfuse([buffer.to(device) for buffer in buffers], layout) for device in set(devices)
    }
    return [on[device][index] for index, device in enumerate(devices)]


def _sign(batch: Any) -> tuple[Any, dict[str, str]]:
    if leaves(batch, on=Packed):
        raise StructureError("a Packed has no fields to pair across ranks. Call .unpack() first.")
    tensors, structure = flatten(batch)
    paths = [f"batch{path}" for path, _ in leaves_with_paths(batch)]
    for path, tensor in zip(paths, tensors, strict=True):
        if not is_dense(tensor.detach() if type(tensor) is not Tensor else tensor):
            raise StructureError(f"{path} is not a plain dense tensor, so it cannot be reduced.")
    return (paths, tensors, structure), dict(zip(paths, map(brief, tensors), strict=True))


def _require_agreement(signatures: list[dict[str, str]], ranks: list[int]) -> None:
    first = signatures[0]
    for rank, other in zip(ranks, signatures, strict=True):
        for path in {**first, **other} if other != first else ():
            if first.get(path) != other.get(path):
                raise StructureError(
                    f"the ranks disagree at {path}: rank {ranks[0]} has "
                    f"{first.get(path, 'no tensor')} and rank {rank} has "
                    f"{other.get(path, 'no tensor')}. A reduce needs the same tensors on every "
                    "rank. Use all_gather for batches that differ."
                )
