"""`to_numpy` and `to_torch`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, overload

import torch
from torch import Tensor

from transferable._devices.transfer import Device, data_copy_for, transfer
from transferable._dispatch.cache import holds_tensors
from transferable._dispatch.form import SEQUENCE, Children
from transferable._dispatch.plan import Plan
from transferable._inspect.unreached import refuse_unreached
from transferable._loading.pack import unpacked
from transferable._messages.paths import is_state, name_of
from transferable._rows.marks import marked
from transferable._rows.row_walk import RowWalk
from transferable._rows.rule import Reading, reading_of
from transferable._rules.rules import NO_RULES
from transferable._signatures import Key, PlainDict, Record
from transferable._tree.apply import Map, leaves
from transferable._walk.depth import Depth
from transferable._walk.map_loops import folding, rebuilding
from transferable._walk.selector import TENSORS
from transferable._walk.walk import Step, entry_point, leave

Convert = Callable[[Tensor], Any]

_IN_NUMPY = (torch.half, torch.float, torch.double, torch.cfloat, torch.cdouble)


@entry_point
def to_numpy(batch: Any) -> Any:
    """Return the batch with a NumPy array in place of each tensor.

    Tensors are detached, and come to the host with one wait. Those that were there already share
    their memory with the arrays. bfloat16 and float8 become float32. A type that can hold only
    tensors, such as a TensorDict, becomes a dict of its children.

    Raises:
        LeftBehindError: A tensor is inside an unknown object.

    Example:
        >>> import torch, transferable as tr
        >>> tr.to_numpy({"score": torch.tensor([0.5, 2.0], requires_grad=True), "name": ["a", "b"]})
        {'score': array([0.5, 2. ], dtype=float32), 'name': ['a', 'b']}
    """
    batch = unpacked(batch)
    refuse_unreached(batch, "it would stay a tensor")
    away = {id(x): x for x in leaves(batch) if not (x.is_cpu or x.is_meta)}
    detached = {key: x.detach() for key, x in away.items()}
    arrived = transfer(detached, "cpu", non_blocking=True) if away else {}
    arrays: dict[int, tuple[Tensor, Any]] = {}

    def convert(tensor: Tensor) -> Any:
        if id(tensor) not in arrays:
            # Arrays are kept for long, and what an overlapped copy arrives in is page-locked.
            source = arrived.pop(id(tensor)).clone() if id(tensor) in arrived else tensor
            arrays[id(tensor)] = (tensor, _as_array(source))
        return arrays[id(tensor)][1]

    return _ToArrays.of(TENSORS).walk(batch, convert)


def _as_array(tensor: Tensor) -> Any:
    dtype = tensor.dtype
    if (dtype.is_floating_point or dtype.is_complex) and dtype not in _IN_NUMPY:
        tensor = tensor.to(torch.cfloat if dtype.is_complex else torch.float)
    if hasattr(tensor, "__tensor_flatten__") and not tensor.is_nested:
        # A subclass that only wraps other tensors has no memory of its own to show.
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    return tensor.numpy(force=True)


class _ToArrays(Map):
    def enter(self, plan: Plan) -> Step:
        if plan.cls is list:
            return partial(_keeping_fields, super().enter(plan))
        if not (plan.form.needs_tensors or plan.is_its_own_frame):
            return super().enter(plan)
        loop = folding(plan, self.lanes(plan), lambda results, frame: (results, frame))

        def step(obj: object, convert: Convert, depth: Depth) -> object:
            results, frame = loop(obj, convert, depth)
            if not plan.form.needs_tensors:
                # A user's constructor that needs tensors fails on arrays, or converts them back.
                with suppress(TypeError, AttributeError, ValueError, AssertionError):
                    if not leaves(new := plan.form.close(dict(results), frame)):
                        return new
            return _as_dict(plan.form.open(obj)[0], results, convert)

        return step


def _keeping_fields(step: Step, items: list[Any], convert: Convert, depth: Depth) -> object:
    """Unlike tensors can become like arrays, and a list of those would be read as samples."""
    new, is_outermost = step(items, convert, depth), depth == 0
    were_fields = reading_of(items, is_outermost=is_outermost) is Reading.FIELDS
    return marked(new, Reading.FIELDS, NO_RULES, is_outermost=is_outermost) if were_fields else new


def _as_dict(children: Children, results: Children, convert: Convert) -> Children:
    """A rule that keeps a tensor as it is serves the type, which the dict no longer is."""
    return {
        name_of(key): convert(new) if isinstance(new, Tensor) else new
        for key, new in results.items()
        if not is_state(key) or holds_tensors(children[key])
    }


# Each array that has been converted and its tensor, by the array's id.
_Memo = dict[int, tuple[Any, Tensor]]


@overload
def to_torch(
    batch: Record,
    device: Device | torch.dtype | Tensor | None = None,
    dtype: torch.dtype | None = None,
    *,
    copy: bool = True,
) -> Record: ...
@overload
def to_torch(
    batch: PlainDict[Key],
    device: Device | torch.dtype | Tensor | None = None,
    dtype: torch.dtype | None = None,
    *,
    copy: bool = True,
) -> dict[Key, Any]: ...
@overload
def to_torch(
    batch: object,
    device: Device | torch.dtype | Tensor | None = None,
    dtype: torch.dtype | None = None,
    *,
    copy: bool = True,
) -> Any: ...
@entry_point
def to_torch(
    batch: Any,
    device: Device | torch.dtype | Tensor | None = None,
    dtype: torch.dtype | None = None,
    *,
    copy: bool = True,
) -> Any:
    """Return the batch with a tensor in place of each numeric NumPy array.

    Other values stay, and a list of arrays that was samples becomes :class:`Rows`. `device` and
    `dtype` are as for :func:`transfer`.

    Every tensor and array of the result has memory of its own, so the source may refill its
    buffers. With ``copy=False``, those that need no move or cast share memory where they can.

    Example:
        >>> import torch, transferable as tr
        >>> import numpy as np
        >>> step = {"obs": np.array([0.5, 2.0]), "done": np.array([False, True])}
        >>> tr.to_torch(step, "cpu", torch.float32)
        {'obs': tensor([0.5000, 2.0000]), 'done': tensor([False,  True])}
    """
    tensors = _ToTensors.of(None).walk(batch, {})
    if copy:  # The tensors still lie in the arrays' memory, so a move or a cast is their only copy.
        return data_copy_for(device, dtype).move(tensors, {})
    return tensors if device is None and dtype is None else transfer(tensors, device, dtype)


class _ToTensors(RowWalk):
    def derive(self, plan: Plan) -> Step:
        if plan.is_leaf:
            return partial(_convert, plan.leaf_kind) if plan.is_array else leave
        loop, rules = rebuilding(plan, self.lanes(plan)), self.rules
        is_plain_tuple = plan.cls is tuple and rules == NO_RULES

        def sequence(obj: object, memo: _Memo, depth: Depth) -> object:
            new = loop(obj, memo, depth)
            if depth == 0 and is_plain_tuple:  # The outermost is read alike, arrays or tensors.
                return new
            meant = reading_of(obj, rules, is_outermost=depth == 0)
            is_read = meant is Reading.ITEMS or meant is Reading.FIELDS
            return marked(new, meant, rules, is_outermost=depth == 0) if is_read else new

        def state(obj: object, memo: _Memo, depth: Depth) -> object:
            return obj if self.is_carried_along(obj) else step(obj, memo, depth)

        step = sequence if plan.kind == SEQUENCE else loop
        return state if rules.flags else step


def _convert(kind: Any, array: Any, memo: _Memo, depth: Depth) -> object:
    if not kind.is_numeric(array):
        return array
    if id(array) not in memo:
        memo[id(array)] = array, kind.as_tensor(array)
    return memo[id(array)][1]
