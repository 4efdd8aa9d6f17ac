"""Whether two tensors or arrays have a byte in common.

It goes by address, since an array and the tensors made from it have storages of their own.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

# The address of a first byte, and of the one after the last.
Extent: TypeAlias = tuple[int, int]


class Region(NamedTuple):
    """The bytes of a tensor or an array, which need not be contiguous."""

    start: int
    # For each dimension, its stride in bytes and its size. The bytes of an element are the last.
    steps: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, data: Any) -> "Region":
        if isinstance(data, Tensor):
            start, strides = data.data_ptr(), [step * data.itemsize for step in data.stride()]
        else:
            start, strides = data.__array_interface__["data"][0], data.strides
        return cls(start, (*zip(strides, data.shape, strict=True), (1, data.itemsize)))

    def extent(self) -> Extent:
        reaches = [stride * (size - 1) for stride, size in self.steps]
        low, high = sum(min(each, 0) for each in reaches), sum(max(each, 0) for each in reaches)
        is_empty = any(size == 0 for _, size in self.steps)
        return (self.start, self.start) if is_empty else (self.start + low, self.start + high + 1)

    def overlaps_itself(self) -> bool:
        """Whether two elements may lie in one place, as after `expand` or `unfold`."""
        reach = 1  # The bytes that the dimensions with shorter strides span.
        for stride, size in sorted((abs(stride), size) for stride, size in self.steps if size != 1):
            if stride < reach:
                return all(size for _, size in self.steps)
            reach += stride * (size - 1)
        return False

    def meets(self, other: "Region") -> bool:
        """Whether they share a byte. Interleaved regions, such as two matrix columns, do not."""
        (start, stop), (other_start, other_stop) = self.extent(), other.extent()
        if max(start, other_start) >= min(stop, other_stop):
            return False
        # For each stride, the range of this region's number of steps less the other's.
        ranges: dict[int, tuple[int, int]] = {}
        for sign, region in ((1, self), (-1, other)):
            for stride, size in region.steps:
                low, high = ranges.get(abs(stride), (0, 0))
                is_forward = sign * stride > 0
                ranges[abs(stride)] = (
                    (low, high + size - 1) if is_forward else (low - size + 1, high)
                )
        terms = [(stride, *ranges[stride]) for stride in sorted(ranges, reverse=True) if stride]
        return _adds_up(other.start - self.start, terms)


def extent_of(tensor: Tensor) -> Extent:
    if tensor.is_contiguous():
        return (start := tensor.data_ptr()), start + tensor.nbytes
    return Region.of(tensor).extent()


def extent_of_array(array: Any) -> Extent:
    if array.flags.forc:  # It is contiguous, in C's order or in Fortran's.
        return (start := array.__array_interface__["data"][0]), start + array.nbytes
    return Region.of(array).extent()


def are_apart(arrays: Sequence[Any]) -> bool:
    """Whether each array owns its memory and comes only once, so that no two can overlap."""
    return len({id(array) for array in arrays if array.flags.owndata}) == len(arrays)


def any_overlap(extents: list[Extent]) -> bool:
    """Whether two of the extents overlap. The list is sorted in place."""
    extents.sort()
    end = 0
    for start, stop in extents:
        if start < end:
            return True
        end = stop
    return False


def near_pairs(regions: Mapping[int, Region]) -> Iterator[tuple[int, int]]:
    """The keys of each two regions that may meet, the lower key first.

    The columns of one matrix all lie within its extent. So where regions repeat with one stride,
    they are compared by their places within that period, and the time stays near linear.
    """
    for cluster in _clusters({key: region.extent() for key, region in regions.items()}):
        for group in _clusters(_within_period({key: regions[key] for key in cluster})):
            yield from combinations(sorted(group), 2)


def _clusters(extents: Mapping[int, Extent]) -> list[list[int]]:
    """The keys, in groups whose extents overlap in a chain. Those that stand alone are left out."""
    groups: list[list[int]] = []
    end = 0
    for key in sorted(extents, key=extents.__getitem__):
        start, stop = extents[key]
        if not groups or start >= end:
            groups.append([])
        groups[-1].append(key)
        end = max(end, stop)
    return [group for group in groups if len(group) > 1]


def _within_period(regions: Mapping[int, Region]) -> dict[int, Extent]:
    """The extent of each region's first row, if all rows of all regions repeat without crossing."""
    firsts = {key: Region(each.start, each.steps[1:]).extent() for key, each in regions.items()}
    periods = {each.steps[0][0] for each in regions.values()}
    span = max(stop for _, stop in firsts.values()) - min(start for start, _ in firsts.values())
    is_periodic = len(periods) == 1 and span <= abs(periods.pop())
    return firsts if is_periodic else {key: each.extent() for key, each in regions.items()}


def _adds_up(distance: int, terms: Sequence[tuple[int, int, int]]) -> bool:
    """Whether `distance` is a sum of multiples of the strides.

    Each term is a stride, and the least and the greatest number of times that it may be taken.
    """
    if not terms:
        return distance == 0
    (stride, low, high), *rest = terms
    least, most = (sum(term[0] * term[end] for term in rest) for end in (1, 2))
    counts = range(
        max(low, -((most - distance) // stride)), min(high, (distance - least) // stride) + 1
    )
    return any(_adds_up(distance - count * stride, rest) for count in counts)
