"""The writes of one `put`. Each is checked as it is added, and none is made until all are."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, strided

from transferable._arrays import is_array
from transferable._dispatch.cache import holds_tensors, plan_of
from transferable._dispatch.form import Children
from transferable._messages.errors import StructureError, passed
from transferable._messages.formatting import brief
from transferable._private_torch import copy_all, is_view
from transferable._rows.indexing.index import INDEXABLE, Picks, indexable
from transferable._rows.joining.numbers import array_like, as_tensor, tensor_like
from transferable._rows.rule import holds_data
from transferable._rows.writing.overlap import Region, any_overlap
from transferable._tree.apply import leaves
from transferable._tree.equality import same_constant, same_value
from transferable._types.layout import layout_of
from transferable._walk.pairing import different_kinds, opposites

Write: TypeAlias = Callable[[], object]
# A target, its source and the picks.
_Claim: TypeAlias = tuple[Any, Any, Picks | None]


class Writes:
    def __init__(self, collate: Callable[..., Any]) -> None:
        # A type's own `put` takes a batch, even where the caller gave one sample.
        self.collate = collate
        # The types' own, which can still refuse and so go first.
        self.own: list[Write] = []
        self.others: list[Write] = []
        self._plain_rows: list[Tensor] = []
        self._plain_sources: list[Tensor] = []
        # A target, its source, the dimension, the picks unless all is written, and if it is plain.
        self._scatters: list[tuple[Tensor, Tensor, int, Any, bool]] = []
        # The column that is adding its writes, and that an error in them is put down to.
        self.place: Any = None
        self._data: list[tuple[Any, _Claim]] = []
        self._extents: list[tuple[int, int]] = []
        self._claims: dict[int, _Claim] = {}

    def add_rows(self, target: Tensor, dim: int, picks: Picks | None, source: Any) -> None:
        """With no `picks`, all of `target` is written."""
        is_plain = (  # Then there is nothing more to check but the shape.
            type(source) is type(target) is Tensor
            and source.layout is strided
            and (dtype := target.dtype) is source.dtype
            and dtype in INDEXABLE
            and target.is_cpu
            and source.is_cpu
            and not (target.requires_grad or source.requires_grad or target.is_inference())
            and target.is_contiguous()
            and source.is_contiguous()
        )
        if not is_plain:
            source = _prepared(source, target)
        rows = target if picks is None else picks.view_of(target, dim)
        if rows is not None:
            if not rows.is_same_size(source):
                raise wrong_shape(rows.shape, source.shape, dim, picks)
        elif picks is not None:
            shape = list(target.shape)
            shape[dim : dim + picks.ndim] = picks.shape
            if shape != list(source.shape):
                raise wrong_shape(shape, source.shape, dim, picks)
            if not picks.is_on_host:
                picks.on(target.device)  # For the host this checks the index, before any write.

        if is_plain:
            start, origin = target.data_ptr(), source.data_ptr()
            self._extents += (start, start + target.nbytes), (origin, origin + source.nbytes)
        else:
            self._extents += _extent_of(target), _extent_of(source)
        self._data.append((self.place, (target, source, picks)))
        if rows is None:
            self._scatters.append((target, source, dim, picks, is_plain))
        elif is_plain:
            self._plain_rows.append(rows)
            self._plain_sources.append(source)
        else:
            self._scatters.append((rows, source, dim, None, False))

    def add_array(self, target: Any, at: Any, new: Any, picks: Picks | None) -> None:
        self._extents.append(Region.of(target).extent())
        self._data.append((self.place, (target, new, picks)))
        self.others.append(partial(target.__setitem__, at, new))

    def add_whole(
        self, target: Any, source: Any, *, may_differ: bool, has_rows: bool = False
    ) -> None:
        """Make `target` equal to `source`, in place, or with no `may_differ` require that it is.

        A list is changed only if `has_rows`, since other batches share a constant one.
        """
        plan = plan_of(type(target))
        if target is source:
            return
        if plan.is_tensor:
            self._add_whole_tensor(target, source, may_differ=may_differ)
        elif same_constant(target, source) and not (may_differ and holds_tensors(target)):
            return
        elif may_differ and _can_take_whole(target, source):
            self.add_array(target, ..., array_like(target, source), None)
        elif has_rows and type(target) is type(source) is list and not holds_tensors(target):
            self.others.append(partial(target.__setitem__, slice(None), list(source)))
        elif has_rows and is_array(target) and is_array(source) and target.shape != source.shape:
            raise _cannot_resize(brief(target), brief(source))
        elif plan.is_leaf or (target is None) != (source is None):
            raise _differs(target, source)
        else:
            children = plan.form.open(target)[0]
            twins = opposites(plan, children, source)
            for key, child in children.items():
                try:
                    self.add_whole(child, twins[key], may_differ=may_differ, has_rows=has_rows)
                except Exception as error:
                    passed(error, target, key, plan.label(key))
                    raise
            self.drop_cached(target)
            if has_rows and plan.has_unknown_frame and type(source) is plan.cls:
                self._add_frame(target, source, children)

    def claim(self, target: object, source: object, picks: Picks) -> None:
        """For what is no tensor or array. A buffer may hold one object in two fields."""
        write = (target, source, picks)
        if (earlier := self._claims.setdefault(id(target), write)) is not write:
            _check_twins(earlier, write)

    def drop_cached(self, obj: object) -> None:
        cls: Any = type(obj)
        for name in layout_of(cls).cached:
            self.others.append(partial(_forget, obj, name))

    def commit(self, index: Picks) -> None:
        sources, scatters = self._plain_sources, self._scatters
        if not index.is_basic:
            self._extents.append(_extent_of(index.indices()))
        if is_tangled := any_overlap(self._extents):
            self._check_shared_memory()
        if self.own or is_tangled:  # A source or the index could change before it is read.
            index.keep_apart()
            sources = [source.clone() for source in sources]
            scatters = [(x, new.clone(), dim, at, plain) for x, new, dim, at, plain in scatters]
        for write in self.own:
            write()
        if sources:
            copy_all(self._plain_rows, sources)
        # Of two writes to one row, torch lets the last win only on one thread of the host.
        is_in_order = type(index) is Picks and index.is_on_host and torch.get_num_threads() == 1
        for target, source, dim, picks, is_plain in scatters:
            if picks is None:
                target.copy_(source)
            elif is_plain and is_in_order and picks is index:
                target.index_copy_(dim, index.indices(), source)
            else:
                _scatter(target, source, dim, picks)
        for write in self.others:
            write()

    def _check_shared_memory(self) -> None:
        seen: list[tuple[Region, _Claim]] = []
        for place, write in self._data:
            region = Region.of(target := write[0])
            try:
                for other, earlier in seen:
                    # A tensor on the meta device, or a wrapper of others, has no address.
                    if earlier[0] is target or (region.start and region == other):
                        _check_twins(earlier, write)
                    elif region.start and region.meets(other):
                        raise StructureError(
                            "this shares memory with another field of the buffer, so one write "
                            "would undo the other. Give each field a copy of its own."
                        )
            except StructureError as error:
                place.blame(error, to_the_batch=True)
                raise
            seen.append((region, write))

    def _add_frame(self, target: object, source: object, children: Children) -> None:
        """An attribute that is no child may describe the rows, as their greatest length does."""
        cls: Any = type(target)
        layout, written = layout_of(cls), set(map(id, children.values()))
        old = layout.read(target)
        state = {
            name: value
            for name, value in layout.read(source).items()
            if name in old and not (id(old[name]) in written or holds_data([value]))
        }
        self.others.append(partial(layout.write, target, state))

    def _add_whole_tensor(self, target: Tensor, source: Any, *, may_differ: bool) -> None:
        source = as_tensor(source, like=target)
        if source.shape != target.shape:
            raise _cannot_resize(brief(target), brief(source))
        if target.is_cpu or not may_differ:
            if same_constant(
                target.as_subclass(Tensor), source.as_subclass(Tensor).to(target.dtype)
            ):
                return
            if not may_differ:
                raise _differs(target, source)
        self.add_rows(target, 0, None, source)


def _check_twins(first: _Claim, second: _Claim) -> None:
    (_, source, rows), (_, other, other_rows) = first, second
    is_in_step = rows is other_rows or (
        rows and other_rows and list(rows.positions()) == list(other_rows.positions())
    )
    if not (is_in_step and same_value(source, other)):
        raise StructureError(
            "the buffer holds this in two fields, and the batch has different values for them. "
            "Give each field a copy of its own."
        )


def wrong_shape(
    expected: Sequence[int], found: Sequence[int], dim: int, picks: Picks | None
) -> StructureError:
    advice = "collate with Pad(length=...) for a buffer of fixed length"
    if len(found) != len(expected):
        advice = "an int index takes one sample, and any other a batch"
    elif picks and len(picks.shape) == 1 and found[dim] != picks.count:
        advice = "give one sample for each row that the index picks"
    return StructureError(
        f"the picked rows have the shape {list(expected)}, but got {list(found)}. Nothing is "
        f"broadcast or padded: {advice}."
    )


def check_detached(source: object, target: object) -> None:
    def requires_grad(value: object) -> bool:
        return any(tensor.requires_grad for tensor in leaves(value))

    if torch.is_grad_enabled() and requires_grad(source) and not requires_grad(target):
        raise StructureError(
            "this requires grad, so the buffer would keep its autograd graph alive. Detach it."
        )


def _scatter(target: Tensor, source: Tensor, dim: int, picks: Picks) -> None:
    """If a row is picked twice, the last source wins."""
    if len(picks.shape) > 1:
        source = source.flatten(dim, dim + len(picks.shape) - 1)
    indices = picks.on(target.device)
    if not picks.is_on_host:  # Without a wait: each repeat gets the last one's values.
        ordered, order = indices.sort(stable=True)
        last = order[torch.searchsorted(ordered, indices, right=True) - 1]
        source = indexable(source).index_select(dim, last).view(source.dtype)
    elif (kept := picks.last_of_each()) is not None:
        indices, source = kept.of_tensor(indices, 0), kept.of_tensor(source, dim)
    if target.dtype not in INDEXABLE:
        target, source = indexable(target), indexable(source)
    picks.write(target, dim, indices, source)


def _prepared(source: Any, target: Tensor) -> Tensor:
    """`source` as a tensor that can be written into `target`."""
    source, problem = as_tensor(source, like=target), None
    if source.layout is not strided or source.is_nested or source.is_quantized:
        raise StructureError("a put needs dense tensors that are not quantized.")
    if target.layout is not strided or target.is_quantized:
        problem = "is sparse or quantized"
    elif not target.is_contiguous() and 0 in target.stride():
        problem = "is expanded, so that its rows share their memory"
    elif target.is_inference() and not torch.is_inference_mode_enabled():
        problem = "was made in inference mode"
    elif (target.requires_grad or source.requires_grad) and torch.is_grad_enabled():
        check_detached(source, target)
        if target.is_leaf or is_view(target):
            problem = "requires grad, and is a leaf or a view"
    if problem is not None:
        raise StructureError(f"this tensor cannot be written in place: it {problem}.")
    return tensor_like(target, source)


def _extent_of(tensor: Tensor) -> tuple[int, int]:
    if tensor.is_contiguous():
        return (start := tensor.data_ptr()), start + tensor.nbytes
    return Region.of(tensor).extent()


def _can_take_whole(array: Any, source: object) -> bool:
    return is_array(array) and array.flags.writeable and array.shape == getattr(source, "shape", 0)


def _cannot_resize(old: str, new: str) -> StructureError:
    return StructureError(
        f"a put cannot resize the buffer's {old} to {new}. Give the buffer rows of that shape, or "
        "use take and concat."
    )


def _differs(target: object, source: object) -> StructureError:
    if (target is None) != (source is None) or not plan_of(type(source)).is_leaf:
        return different_kinds(type(target), source)
    return StructureError(
        "the buffer has one value here for all its rows, and the new rows have another. Give it "
        "one for each sample, as collate does, or mark the field Keep.AS_IS to leave it alone."
    )


def _forget(obj: object, name: str) -> None:
    with suppress(AttributeError):
        object.__delattr__(obj, name)
