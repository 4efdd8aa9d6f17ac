"""The writes of one `put`. Each is checked as it is added, and none is made until all are.

A "target" is a value of the buffer, and its "source" is what the caller gave for it.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from transferable._dispatch.leaf_kind import LeafKind
from transferable._messages.errors import StructureError
from transferable._private_torch import copy_all
from transferable._rows.indexing.index import Picks, along
from transferable._rows.writing.overlap import (
    Extent,
    Region,
    any_overlap,
    are_apart,
    extent_of,
    extent_of_array,
    near_pairs,
)
from transferable._rows.writing.read_only import READ_ONLY, complaint_finder
from transferable._rows.writing.tensors import (
    OVERLAPS_ITSELF,
    is_plain_write,
    prepared,
    scatter,
    wrong_shape,
)
from transferable._tree.equality import same_value
from transferable._types.layout import layout_of

Write: TypeAlias = Callable[[], object]
# A target, its source, the picks unless all of the target is written, and the dimension of rows.
_Claim: TypeAlias = tuple[Any, Any, Picks | None, int]
# A write into a tensor that is made by a call of its own: a claim, and whether it is a plain write.
_Scatter: TypeAlias = tuple[Tensor, Tensor, Any, int, bool]


class Writes:
    """The writes that the columns have added so far.

    Attributes:
        collate: The public function. A type's own `put` takes a batch, even for one sample.
        own: Calls of types' own `put`, which can still refuse, and so are made first.
        others: Writes into arrays, lists and attributes, which cannot fail.
        place: The column that is adding its writes, whose path an error in them gets.
    """

    def __init__(self, collate: Callable[..., Any]) -> None:
        self.collate = collate
        self.own: list[Write] = []
        self.others: list[Write] = []
        self.place: Any = None
        # Plain writes into views of the buffer, which one call of torch makes together.
        self._views: list[Tensor] = []
        self._sources_of_views: list[Tensor] = []
        self._scatters: list[_Scatter] = []
        # The memory of all targets and sources. If none overlaps, `commit` needs no closer look.
        self._extents: list[Extent] = []
        # The targets that are arrays. An array's address is slow to get, and often not needed.
        self._arrays: list[Any] = []
        self._claims_on_data: list[tuple[Any, _Claim]] = []
        self._claims_on_objects: dict[int, _Claim] = {}

    def add_rows(self, target: Tensor, dim: int, picks: Picks | None, source: Any) -> None:
        """Write into a tensor. With no `picks`, all of it is written."""
        if is_plain := is_plain_write(target, source):
            start, origin = target.data_ptr(), source.data_ptr()
            self._extents += (start, start + target.nbytes), (origin, origin + source.nbytes)
        else:
            source = prepared(source, target)
            self._extents += extent_of(target), extent_of(source)
        self._claims_on_data.append((self.place, (target, source, picks, dim)))

        view = target if picks is None else picks.view_of(target, dim)
        if view is None:
            assert picks is not None
            _check_scatter(target, source, dim, picks)
            self._scatters.append((target, source, picks, dim, is_plain))
        elif not view.is_same_size(source):
            raise wrong_shape(view.shape, source.shape, dim, picks)
        elif is_plain:
            self._views.append(view)
            self._sources_of_views.append(source)
        else:
            self._scatters.append((view, source, None, dim, False))

    def add_array(
        self, target: Any, kind: LeafKind, dim: int, picks: Picks | None, new: Any
    ) -> None:
        """Write into an array. `new` has been checked, and has memory of its own."""
        if not target.flags.forc and Region.of(target).overlaps_itself():
            raise StructureError(f"this array cannot be written in place: it {OVERLAPS_ITSELF}.")
        self._arrays.append(target)
        self._claims_on_data.append((self.place, (target, new, picks, dim)))
        self.others.append(partial(_write_array, target, kind, dim, picks, new))

    def claim(self, target: object, source: object, picks: Picks) -> None:
        """Note a write into what is no tensor or array. A buffer may hold it in two fields."""
        claim = (target, source, picks, 0)
        if (earlier := self._claims_on_objects.setdefault(id(target), claim)) is not claim:
            _check_same_write(earlier, claim)

    def drop_cached(self, container: object) -> None:
        """Forget the container's cached properties, which were worked out from the old rows."""
        cls: Any = type(container)
        for name in layout_of(cls).cached:
            self.others.append(partial(_forget, container, name))

    def commit(self, index: Picks) -> None:
        """Make the writes. `index` holds the picks that the caller gave."""
        if not index.is_basic:
            self._extents.append(extent_of(index.indices()))
        if self._arrays and (self._extents or not are_apart(self._arrays)):
            self._extents += map(extent_of_array, self._arrays)
        if is_tangled := any_overlap(self._extents):
            self._check_shared_memory()
        if READ_ONLY:
            is_tangled |= self._check_read_only()
        if self.own or is_tangled:
            self._copy_inputs(index)
        for write in self.own:
            write()
        if self._views:
            copy_all(self._views, self._sources_of_views)
        if self._scatters:
            self._scatter_all(index)
        for write in self.others:
            write()

    def _copy_inputs(self, index: Picks) -> None:
        """An earlier write could change a source or the index before a later one reads it."""
        index.copy_indices()
        self._sources_of_views = [source.clone() for source in self._sources_of_views]
        self._scatters = [(each[0], each[1].clone(), *each[2:]) for each in self._scatters]

    def _scatter_all(self, index: Picks) -> None:
        # If an index repeats a row, torch lets the last write win only on a single-threaded CPU.
        is_in_order = type(index) is Picks and index.is_on_host and torch.get_num_threads() == 1
        for target, source, picks, dim, is_plain in self._scatters:
            if picks is None:
                target.copy_(source)
            elif is_plain and is_in_order and picks is index:
                target.index_copy_(dim, index.indices(), source)
            else:
                scatter(target, source, dim, picks)

    def _check_read_only(self) -> bool:
        """Refuse a read-only target, and return whether a source or the index is read-only.

        Such an input may show the very file that a target lies in, at another address.
        """
        find = complaint_finder()
        for place, (target, *_) in self._claims_on_data:
            if (complaint := find(Region.of(target).start)) is not None:
                error = StructureError(complaint)
                place.blame(error, to_the_batch=True)
                raise error
        return any(find(start) for start, _ in self._extents)

    def _check_shared_memory(self) -> None:
        """Two fields of the buffer may be one tensor, but may not overlap in part."""
        claims = self._claims_on_data
        regions = [Region.of(claim[0]) for _, claim in claims]
        for earlier, later in _suspects([claim[0] for _, claim in claims], regions):
            place, claim = claims[later]
            try:
                if claims[earlier][1][0] is claim[0] or regions[earlier] == regions[later]:
                    _check_same_write(claims[earlier][1], claim)
                elif regions[earlier].meets(regions[later]):
                    raise StructureError(
                        "this shares memory with another field of the buffer, so one write would "
                        "undo the other. Give each field a copy of its own."
                    )
            except StructureError as error:
                place.blame(error, to_the_batch=True)
                raise


def _suspects(targets: list[Any], regions: list[Region]) -> Iterator[tuple[int, int]]:
    """The pairs of targets, by their numbers, that are one object or may share a byte."""
    firsts: dict[int, int] = {}
    for at, target in enumerate(targets):
        if (first := firsts.setdefault(id(target), at)) != at:
            yield first, at
    # A tensor on the meta device, or a wrapper of others, has no address.
    yield from near_pairs({at: regions[at] for at in firsts.values() if regions[at].start})


def _write_array(target: Any, kind: LeafKind, dim: int, picks: Picks | None, new: Any) -> None:
    # The index is made only now, from the copy that `commit` takes if it lies in the buffer.
    index = () if picks is None else picks.index_for(kind)
    target[along(dim, *index, ...) if dim else (*index, ...)] = new


def _check_scatter(target: Tensor, source: Tensor, dim: int, picks: Picks) -> None:
    shape = [*target.shape]
    shape[dim : dim + picks.ndim] = picks.shape
    if tuple(shape) != source.shape:
        raise wrong_shape(shape, source.shape, dim, picks)
    if not picks.is_on_host:
        picks.on(target.device)  # Bringing it to a host target checks its range, before any write.


def _check_same_write(first: _Claim, second: _Claim) -> None:
    """Two fields that hold one object must get the same values in the same rows."""
    (_, source, rows, dim), (_, other, other_rows, other_dim) = first, second
    is_in_step = rows is other_rows or (
        rows and other_rows and list(rows.positions()) == list(other_rows.positions())
    )
    if not (is_in_step and dim == other_dim and same_value(source, other)):
        raise StructureError(
            "the buffer holds this in two fields, and the batch has different values for them. "
            "Give each field a copy of its own."
        )


def _forget(container: object, name: str) -> None:
    with suppress(AttributeError):
        object.__delattr__(container, name)
