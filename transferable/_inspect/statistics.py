"""The range, the mean and the non-finite elements of many tensors, with one wait for each device.

Each tensor is measured on its own device, in *chunks* of bounded size, so that measuring needs
little memory. Only the measurements go to the host. A *fault* is a NaN, an inf or a -inf.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

_FAULTS = ("NaN", "inf", "-inf")
# How many positions are reported for each kind of fault.
_FIRST = 3
_CHUNK = 2**20


class Fault(NamedTuple):
    """The elements of one tensor that are, for example, NaN."""

    name: str
    total: int
    # The positions of the first few in the flattened tensor.
    first: list[int]


class Statistics(NamedTuple):
    """The measurements of one tensor. Those of complex numbers are of their magnitudes."""

    # The least, the greatest and the mean of the finite elements, or None if there are none.
    finite: tuple[float, float, float] | None
    faults: list[Fault]
    # The element itself, if the tensor has only one.
    single: complex | None


class _Measures(NamedTuple):
    """What is measured of one chunk: as tensors on its device, and then as lists on the host."""

    # The least and the greatest finite element.
    span: Any
    # The chunk's share of the tensor's mean, or the tensor's only element.
    share: Any
    # A row for each of `_FAULTS`: the count, and then the first positions. No rows if none can be.
    faults: Any


def statistics_of(tensors: Sequence[Tensor]) -> list[Statistics]:
    """The statistics of dense tensors that have elements."""
    measured = [list(_measure(tensor)) for tensor in tensors]
    fetched = _fetch([part for chunks in measured for chunk in chunks for part in chunk])
    return [
        _combine([_Measures(*(fetched[id(part)] for part in chunk)) for chunk in chunks], x.numel())
        for chunks, x in zip(measured, tensors, strict=True)
    ]


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    """The elements in order, as 1-D tensors. Flattening a whole view could copy all of it."""
    if tensor.numel() <= _CHUNK:
        yield _widened(tensor).reshape(-1)
        return
    rows = _CHUNK // (tensor.numel() // len(tensor))
    for part in torch.split(tensor, rows) if rows else tensor.unbind():
        yield from _chunks(part)


def _widened(tensor: Tensor) -> Tensor:
    """The tensor in a dtype that has all the kernels, which float8 and uint16 do not."""
    if tensor.dtype in (torch.float64, torch.complex128):
        return tensor
    if tensor.dtype is torch.uint64:  # int64 would make the greatest values negative.
        return tensor.double()
    if tensor.is_complex():
        return tensor.to(torch.complex64)
    return tensor.float() if tensor.is_floating_point() else tensor.long()


def _measure(tensor: Tensor) -> Iterator[_Measures]:
    """The measures of each chunk of `tensor`."""
    start, numel = 0, tensor.numel()
    for chunk in _chunks(tensor):
        real = chunk.abs() if chunk.is_complex() else chunk
        # A finite sum rules out faults. On the host, asking costs no wait and saves the search.
        if not real.is_floating_point() or (real.is_cpu and real.sum().isfinite()):
            lows = highs = terms = real
            faults = torch.empty(0, dtype=torch.long, device="cpu")
        else:
            is_finite = real.isfinite()
            lows, highs, terms = (torch.where(is_finite, real, fill) for fill in (inf, -inf, 0.0))
            faults = _find_faults(real, chunk.isnan(), start, numel)
        share = chunk if numel == 1 else _share_of_mean(terms, numel)
        yield _Measures(torch.stack([lows.min(), highs.max()]), share, faults)
        start += len(chunk)


def _share_of_mean(terms: Tensor, numel: int) -> Tensor:
    """The sum of `terms` over `numel`. Dividing first keeps large terms from overflowing."""
    return ((terms if terms.is_floating_point() else terms.float()) / numel).sum()


def _find_faults(real: Tensor, is_nan: Tensor, start: int, numel: int) -> Tensor:
    """`_Measures.faults` for the chunk at `start`. The position `numel` fills the unused places.

    Unlike that of `nonzero`, the result has a fixed size, so the host need not wait for it.
    """
    # The magnitude of a complex number with both a NaN and an inf is inf.
    masks = torch.stack([is_nan, (real == inf) & ~is_nan, real == -inf])
    positions = torch.arange(start, start + len(real), device=real.device)
    first = torch.where(masks, positions, numel).topk(min(_FIRST, len(real)), largest=False).values
    return torch.cat([masks.long().sum(1, keepdim=True), first], 1)


def _fetch(parts: list[Tensor]) -> dict[int, Any]:
    """The `tolist()` of each tensor, by the tensor's id."""
    groups = defaultdict[tuple[torch.device, torch.dtype], list[Tensor]](list)
    for part in parts:
        groups[part.device, part.dtype].append(part)
    joined = {key: torch.cat([x.reshape(-1) for x in group]) for key, group in groups.items()}
    # Only the last copy from a device blocks. It ends after the copies that were queued before it.
    last_dtype = dict(groups.keys())
    on_host = [
        flat.to("cpu", non_blocking=dtype is not last_dtype[device])
        for (device, dtype), flat in joined.items()
    ]
    fetched = {}
    for group, flat in zip(groups.values(), on_host, strict=True):
        pieces = flat.split_with_sizes([part.numel() for part in group])
        for part, piece in zip(group, pieces, strict=True):
            fetched[id(part)] = piece.view(part.shape).tolist()
    return fetched


def _combine(chunks: list[_Measures], numel: int) -> Statistics:
    """The statistics of a tensor with `numel` elements, from the measures of its chunks."""
    faults = _faults_in([chunk.faults for chunk in chunks if chunk.faults], numel)
    single = chunks[0].share[0] if numel == 1 else None
    finite_count = numel - sum(fault.total for fault in faults)
    if not finite_count:
        return Statistics(None, faults, single)
    lows, highs = zip(*(chunk.span for chunk in chunks), strict=True)
    mean = lows[0] if numel == 1 else sum(chunk.share for chunk in chunks) * (numel / finite_count)
    return Statistics((min(lows), max(highs), mean), faults, single)


def _faults_in(tables: list[list[list[int]]], numel: int) -> list[Fault]:
    """The kinds of fault that occur, from each chunk's `_Measures.faults`."""
    faults = []
    for kind, name in enumerate(_FAULTS):
        rows = [table[kind] for table in tables]
        first = [position for row in rows for position in row[1:] if position < numel]
        if first:
            faults.append(Fault(name, sum(row[0] for row in rows), first[:_FIRST]))
    return faults
