"""Whether two tensors or arrays have a byte in common.

It goes by address, since an array and the tensors made from it have storages of their own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Region(NamedTuple):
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

    def extent(self) -> tuple[int, int]:
        """Its first byte, and the one after its last."""
        reaches = [stride * (size - 1) for stride, size in self.steps]
        low, high = sum(min(each, 0) for each in reaches), sum(max(each, 0) for each in reaches)
        is_empty = any(size == 0 for _, size in self.steps)
        return (self.start, self.start) if is_empty else (self.start + low, self.start + high + 1)

    def meets(self, other: "Region") -> bool:
        """Interleaved regions, such as two columns of one matrix, do not."""
        (start, stop), (other_start, other_stop) = self.extent(), other.extent()
        if max(start, other_start) >= min(stop, other_stop):
            return False
        # How many steps of each length the one may take, less those that the other takes.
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


def any_overlap(extents: list[tuple[int, int]]) -> bool:
    extents.sort()
    end = 0
    for start, stop in extents:
        if start < end:
            return True
        end = stop
    return False


def _adds_up(distance: int, terms: Sequence[tuple[int, int, int]]) -> bool:
    """Whether some steps of each stride, within its range, come to `distance`."""
    if not terms:
        return distance == 0
    (stride, low, high), *rest = terms
    least, most = (sum(term[0] * term[end] for term in rest) for end in (1, 2))
    counts = range(
        max(low, -((most - distance) // stride)), min(high, (distance - least) // stride) + 1
    )
    return any(_adds_up(distance - count * stride, rest) for count in counts)
