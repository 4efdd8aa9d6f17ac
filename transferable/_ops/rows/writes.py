"""The writes of one `put`, each checked as it is added. Only a type's own can still fail."""

import sys
from collections.abc import Callable, MutableSequence, Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import Any

import torch
from torch import Size, Tensor, strided

from transferable._core.cache import holds_tensors
from transferable._core.errors import StructureError
from transferable._core.formatting import brief
from transferable._ops.apply import apply
from transferable._ops.devices.transfer import transfer
from transferable._ops.equality import same_value
from transferable._ops.leaves import leaves
from transferable._ops.rows.index import INDEXED_AS, One, Picks, Span
from transferable._ops.rows.roles import wrong_count
from transferable._ops.rows.runs import Run, Tripwire
from transferable._private_torch import is_view

Write = Callable[[], object]


class Writes(Run):
    # Which of the types' own writes has begun and not ended.
    own_at: int | None = None

    def __init__(self, picks: Picks) -> None:
        self.picks = picks
        self.count = len(picks.positions) if isinstance(picks, Span) else picks.indices.numel()
        self._rows = None if type(picks) is One else self.count
        self._tensors: list[tuple[Tensor, Tensor, int, Picks | None]] = []
        self._sources: dict[int, Tensor] = {}
        self._others: list[Write] = []
        self._own: list[tuple[Write, Callable[[], Write]]] = []

    def for_rows(self, picks: Picks) -> "Writes":
        """A way to add writes to other rows."""
        writes = Writes(picks)
        writes.doubts, writes._tensors, writes._others = self.doubts, self._tensors, self._others
        writes._own = self._own
        return writes

    def raising(self, index: int, error: Exception) -> "Writes":
        """For planning again, to give an error from one of the types' own writes its path."""
        writes = Writes(self.picks)
        writes._own = Tripwire(index, error)
        return writes

    def add(self, write: Write) -> None:
        self._others.append(write)

    def add_own(self, write: Write, save: Callable[[], Write]) -> None:
        """A type's own `put` can still refuse. `save` returns the write that undoes it."""
        self._own.append((write, save))

    def add_tensor(self, target: Tensor, source: Tensor, dim: int) -> None:
        picks = self.picks
        _check_writable(target)
        _check_shapes(target.shape, source.shape, dim, picks.total, self._rows)
        if source.layout is not strided:
            raise StructureError("a put needs dense tensors, and this one is not dense.")
        dtype, is_on_host = target.dtype, target.is_cpu
        if source.dtype is not dtype or not (is_on_host and source.is_cpu):
            if source.is_cpu and _drops_fractions(source, dtype):
                self._question_fractions(dtype)
            source = source.to(target.device, dtype)
        if is_on_host and not picks.is_on_host:
            picks.beside(target)  # This checks the index, while nothing is written.
        if source.requires_grad or target.requires_grad:
            _check_recordable(target)
        elif dtype in INDEXED_AS:
            target, source = (each.view(INDEXED_AS[dtype]) for each in (target, source))
        if self._sources.setdefault(id(target), source) is not source:
            self._check_twin(target, source)
        self._tensors.append((target, source, dim, picks))

    def _question_fractions(self, dtype: object) -> None:
        self.doubts.meet(
            f"these values were read as the buffer's {dtype}, but they have fractions, and the "
            "buffer could be meant to hold floats. Cast the buffer, or round them."
        )

    def _check_twin(self, target: Tensor, source: Tensor) -> None:
        if not same_value(self._sources[id(target)], source):
            raise StructureError(
                "the buffer holds this tensor in two fields, and the batch has different values "
                "for them. Clone it."
            )

    def add_whole(self, target: Tensor, source: Tensor) -> None:
        _check_writable(target)
        if source.shape != target.shape:
            raise StructureError(f"a put cannot turn {brief(target)} into {brief(source)}.")
        self._tensors.append((target, source, 0, None))

    def add_items(self, target: MutableSequence[Any], source: Sequence[Any]) -> None:
        if len(source) != self.count:
            raise StructureError(f"the index picks {self.count} rows, but this has {len(source)}.")
        positions, items = self.picks.positions, list(source)
        if holds_tensors(items):
            items = [
                _placed_like(new, target[at]) for new, at in zip(items, positions, strict=True)
            ]
        self.add(lambda: list(map(target.__setitem__, positions, items)))

    def add_array(self, target: Any, source: Sequence[Any]) -> None:
        new, expected = _as_array(source, like=target), (self.count, *target.shape[1:])
        if new.shape != expected:
            raise StructureError(
                f"the picked rows have the shape {list(expected)}, but got "
                f"{list(new.shape)}. Nothing is broadcast."
            )
        if not target.flags.writeable:
            raise StructureError("this array is read-only.")
        if new.dtype.kind in "biu":
            given = sys.modules["numpy"].asarray(source)
            if given.dtype.kind == "f" and (given != given.round()).any():
                self._question_fractions(new.dtype)
        positions = list(self.picks.positions)
        self.add(lambda: target.__setitem__(positions, new))

    def commit(self) -> None:
        # A source that is a view of the buffer would change on the way.
        memory = {write[0].untyped_storage() for write in self._tensors}
        sources = [
            source.clone() if source.untyped_storage() in memory else source
            for _, source, _, _ in self._tensors
        ]
        if type(self.picks) is Picks and self.picks.indices.untyped_storage() in memory:
            self.picks.indices = self.picks.indices.clone()
        if self._own:
            self._commit_own()
        for write in self._others:
            write()
        # Of two writes to one row, the last wins on one thread, and either on several.
        is_in_order = torch.get_num_threads() == 1
        for (target, _, dim, picks), source in zip(self._tensors, sources, strict=True):
            if picks is None or type(picks) is not Picks:
                (target if picks is None else picks.of_tensor(target, dim)).copy_(source)
            elif is_in_order and target.is_cpu and picks.is_on_host:
                target.index_copy_(dim, picks.indices, source)
            elif (last := picks.last_of_each) is None:
                target.index_copy_(dim, picks.beside(target), source)
            else:
                last = last.to(target.device)
                target.index_copy_(dim, picks.beside(target)[last], source.index_select(dim, last))

    def _commit_own(self) -> None:
        """They go first, and if one refuses, those before it are undone."""
        with ExitStack() as undos:
            for index, (write, save) in enumerate(self._own):
                self.own_at = index
                undo = save() if index + 1 < len(self._own) else None
                write()
                if undo is not None:
                    undos.callback(undo)
            undos.pop_all()
        self.own_at = None


@lru_cache(maxsize=256)
def _check_shapes(target: Size, source: Size, dim: int, total: int, rows: int | None) -> None:
    if target[dim] != total:
        raise wrong_count(target[dim], total)
    expected = list(target)
    if rows is None:
        del expected[dim]
    else:
        expected[dim] = rows
    if list(source) != expected:
        advice = "collate with Pad(length=...) for a buffer of fixed length"
        if len(source) != len(expected):
            advice = "an int index takes one sample, and any other a batch"
        elif rows is not None and source[dim] != rows:
            advice = "give one sample for each row that the index picks"
        raise StructureError(
            f"the picked rows have the shape {expected}, but got {list(source)}. Nothing is "
            f"broadcast or padded: {advice}."
        )


def _drops_fractions(source: Tensor, dtype: torch.dtype) -> bool:
    is_narrowed = source.is_floating_point() and not (dtype.is_floating_point or dtype.is_complex)
    return is_narrowed and bool(source.double().frac().any())


def _placed_like(new: object, old: object) -> object:
    """An item, on the devices and in the floating dtypes of the one that it replaces."""
    mine, theirs = ([(x.device, x.dtype) for x in leaves(item)] for item in (new, old))
    if not theirs or mine == theirs:
        return new
    try:
        return apply(lambda x, like: transfer(x, like) if isinstance(like, Tensor) else x, new, old)
    except StructureError:  # Items need not be alike.
        return apply(lambda x: transfer(x, theirs[0][0]), new)


def _as_array(source: Sequence[Any], like: Any) -> Any:
    numpy = sys.modules["numpy"]
    try:
        new = numpy.array(source, dtype=like.dtype)
    except (TypeError, ValueError) as problem:
        raise StructureError(f"this does not fit an array of {like.dtype}: {problem}") from None
    if like.dtype.kind in "SU" and not numpy.array_equal(new, numpy.array(source, like.dtype.kind)):
        raise StructureError(f"an array of {like.dtype} would cut these strings short. Use a list.")
    return new


def _check_recordable(tensor: Tensor) -> None:
    if torch.is_grad_enabled() and is_view(tensor):
        raise StructureError(
            "this tensor is a view, and autograd may refuse a write to it. Detach the batch."
        )


def _check_writable(tensor: Tensor) -> None:
    problem = None
    if tensor.layout is not strided or tensor.is_nested:
        problem = "is not dense"
    elif tensor.requires_grad and tensor.is_leaf and torch.is_grad_enabled():
        problem = "is a leaf that requires grad"
    elif not tensor.is_contiguous() and 0 in tensor.stride():
        problem = "is expanded, so that its rows share their memory"
    elif tensor.is_inference() and not torch.is_inference_mode_enabled():
        problem = "was made in inference mode"
    if problem is not None:
        raise StructureError(f"this tensor cannot be written in place: it {problem}.")
