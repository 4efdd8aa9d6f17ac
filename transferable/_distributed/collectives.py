"""`all_gather` and `broadcast`, which send whole batches.

A batch travels in two parts. Its dense tensors are *fused* into one buffer for each dtype, which
takes one collective each. All else is in its *manifest*, which is pickled and sent first, when the
ranks announce the call (see `world.py`).
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from transferable._distributed.gradients import (
    GradNeeds,
    grad_needs_of,
    link_gathered,
    sync_grads_text,
)
from transferable._distributed.world import World
from transferable._inspect.unreached import refuse_unreached
from transferable._loading.buffers import Grouping, fuse, is_dense, unfuse_to
from transferable._messages.errors import RebuildError, StructureError, TransferableError
from transferable._rules.rules import NO_RULES, Rules
from transferable._tree.apply import Map, leaves
from transferable._tree.structure import Flatten, Structure, unflatten
from transferable._walk.selector import TENSORS
from transferable._walk.walk import entry_point

T = TypeVar("T")
# The buffer for each dtype, viewed as bytes, since no backend knows every dtype.
Buffers: TypeAlias = dict[torch.dtype, Tensor]
# A flattened batch.
Flat: TypeAlias = tuple[list[Tensor], Structure]


class _Manifest(NamedTuple):
    """All that another rank needs, besides the buffers, to rebuild a batch."""

    byte_counts: dict[torch.dtype, int]
    grouping: Grouping
    # For each leaf, its index among the fused tensors (or ~index among the others), and the
    # kind of device that it is on.
    places: list[tuple[int, str]]
    # The structure and the tensors that fit no buffer. They are unpickled only when the ranks
    # conclude, where a failure on one rank reaches the others.
    rest: bytes


_NOTHING = _Manifest({}, [], [], b"")


@entry_point
def all_gather(
    batch: T, *, sync_grads: bool = False, group: dist.ProcessGroup | None = None
) -> list[T]:
    """Return a list of every rank's batch, in rank order. Sizes and structures may differ.

    With `sync_grads`, a rank's tensors get the sum of all ranks' gradients, and every rank must
    call backward. Without it, the results are detached.

    Example:
        >>> import torch, transferable as tr
        >>> outputs = tr.distributed.all_gather({"score": torch.tensor([0.5]), "name": ["a"]})
        >>> outputs[0]  # what rank 0 passed; without a process group, there is no other rank
        {'score': tensor([0.5000]), 'name': ['a']}
    """
    return gather("all_gather", batch, World(group), sync_grads, lambda: (NO_RULES, None))[0]


def gather(
    call: str, batch: T, world: World, sync_grads: bool, check: Callable[[], tuple[Rules, Any]]
) -> tuple[list[T], dict[int, Any]]:
    """Every rank's batch, and by rank each extra value that is not None, such as its ids.

    `check` returns this rank's rules and extra value. If it raises on one rank, all ranks raise.
    """

    def prepare() -> tuple[Any, tuple[_Manifest, GradNeeds, Any]]:
        rules, extra = check()
        flat = _flatten(batch, rules, sync_grads)
        buffers, manifest = _take_apart(flat, world) if world.is_real else ({}, _NOTHING)
        return (flat, buffers), (manifest, grad_needs_of(*flat) if carries_gradients else [], extra)

    carries_gradients = sync_grads and torch.is_grad_enabled()
    (flat, buffers), messages = world.announce(call + sync_grads_text(sync_grads), prepare)
    manifests, needs, extras = map(list, zip(*messages, strict=True))
    received = _exchange(buffers, manifests, world)

    def rebuild() -> list[T]:
        parts = zip(manifests, received, strict=True)
        flats = [_put_together(*each, world) for each in parts] if world.is_real else [_copy(flat)]
        tensors, structures = map(list, zip(*flats, strict=True))
        if carries_gradients:
            tensors = link_gathered(flat[0], tensors, needs, world)
        return list(map(unflatten, structures, tensors))

    by_rank = zip(world.ranks, extras, strict=True)
    return world.conclude(rebuild), {rank: extra for rank, extra in by_rank if extra is not None}


@entry_point
def broadcast(batch: T | None, src: int = 0, *, group: dist.ProcessGroup | None = None) -> T:
    """Return the batch of the global rank `src`, on every rank. The others may pass ``None``.

    Example:
        >>> import torch, transferable as tr
        >>> is_first = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
        >>> plan = {"order": torch.tensor([2, 0, 1]), "task": "sort"} if is_first else None
        >>> tr.distributed.broadcast(plan, src=0)
        {'order': tensor([2, 0, 1]), 'task': 'sort'}
    """
    world = World(group)

    def prepare() -> tuple[Buffers, _Manifest]:
        if src not in world.ranks:
            raise ValueError(f"src must be one of the ranks {world.ranks}, not {src!r}.")
        if world.is_real and world.rank == src:
            return _take_apart(_flatten(batch), world)
        with suppress(TransferableError):  # A receiver may pass anything, even a broken batch.
            world.choose_device(leaves(batch))
        return {}, _NOTHING

    mine, manifests = world.announce(f"broadcast with src={src}", prepare)
    manifest = manifests[world.ranks.index(src)]
    buffers = {
        dtype: world.broadcast(mine.get(dtype), count, src)
        for dtype, count in manifest.byte_counts.items()
    }

    def rebuild() -> Any:
        tensors, structure = (
            _put_together(manifest, buffers, world) if world.is_real else _copy(_flatten(batch))
        )
        return unflatten(structure, tensors)

    result: T = world.conclude(rebuild)
    return result


def _flatten(batch: object, rules: Rules = NO_RULES, sync_grads: bool = False) -> Flat:
    """The tensors and structure of a batch. Refuses what could not arrive as it was sent."""
    tensors, structure = Flatten.of(TENSORS).under(rules).flatten(batch, [])

    def survives_a_pickle(tensor: Tensor, flags: int) -> bool:
        return tensor.is_cpu and tensor.is_leaf and not (sync_grads and tensor.requires_grad)

    fate = "it would arrive on the sender's device, and with no way back for its gradient"
    refuse_unreached(batch, fate, rules, survives_a_pickle)
    if any(type(tensor) is not Tensor for tensor in tensors):
        Map.of(TENSORS).under(rules).walk(batch, _refuse_shard)
    return tensors, structure


def _refuse_shard(tensor: Tensor) -> Tensor:
    """Refuse a DTensor of which this rank holds only a part."""
    if not all(each.is_replicate() for each in getattr(tensor, "placements", ())):
        raise StructureError(
            f"each rank holds only its own part of this {type(tensor).__qualname__}. Send its "
            ".full_tensor() or its .to_local()."
        )
    return tensor


def _copy(flat: Flat) -> Flat:
    """What a world of one receives: detached copies, which are shared where the tensors were."""
    tensors, structure = flat
    copies = {id(tensor): tensor.detach().clone() for tensor in tensors}
    return [copies[id(tensor)] for tensor in tensors], structure


def _take_apart(flat: Flat, world: World) -> tuple[Buffers, _Manifest]:
    """The buffers and the manifest that are sent for a flattened batch."""
    tensors, structure = flat
    world.choose_device(tensors)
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
    data = {buffer.dtype: buffer.view(torch.uint8) for buffer in buffers}
    byte_counts = {dtype: len(each) for dtype, each in data.items()}
    places = [place_of[id(tensor)] for tensor in tensors]
    return data, _Manifest(byte_counts, grouping, places, pickle.dumps((structure, others)))


def _exchange(mine: Buffers, manifests: list[_Manifest], world: World) -> list[Buffers]:
    """Every rank's buffers, by one collective for each dtype that any rank has."""
    received: list[Buffers] = [{} for _ in manifests]
    for dtype in dict.fromkeys(dtype for manifest in manifests for dtype in manifest.byte_counts):
        data = mine.get(dtype, torch.empty(0, dtype=torch.uint8, device=world.device))
        lengths = [manifest.byte_counts.get(dtype, 0) for manifest in manifests]
        for buffers, each in zip(received, world.all_gather(data, lengths), strict=True):
            buffers[dtype] = each
    return received


def _put_together(manifest: _Manifest, data: Buffers, world: World) -> Flat:
    """The inverse of `_take_apart`, with each tensor on this rank's device of its kind."""
    structure, others = _unpickle(manifest.rest)
    homes = {kind: world.device_of_kind(kind) for kind in {kind for _, kind in manifest.places}}
    device_of = {place: homes[kind] for place, kind in manifest.places}
    buffers = [
        data[dtype].view(dtype) if count else data[dtype].to(dtype)
        for dtype, count in manifest.byte_counts.items()
    ]
    pool = unfuse_to(
        buffers, manifest.grouping, [device_of[i] for i in range(len(device_of) - len(others))]
    )
    # Reversed, so that the negative place `~i` is the index of `others[i]`.
    pool += [tensor.to(device_of[~index]) for index, tensor in enumerate(others)][::-1]
    return [pool[place] for place, _ in manifest.places], structure


def _unpickle(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        raise RebuildError(
            f"a value that was sent cannot be unpickled here ({type(error).__name__}: {error}). "
            "Define its class on every rank, or send plain values in its place."
        ) from error
