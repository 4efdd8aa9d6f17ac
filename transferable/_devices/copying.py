"""Transfers whose results share no memory with their inputs.

`Copy` is the walk of `prefetch`, `DataCopy` that of `to_torch`, and `DeepCopy` that of a transfer
with `copy=True`. Each copies more than the one before. The *memo* is the dict of one transfer's
results (see `tensors.py`), by which an object that occurs twice is copied once.
"""

import sys
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from torch import Tensor, strided
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.optim import Optimizer

from transferable._arrays import array_classes, is_numpy
from transferable._devices.accelerator import HOST
from transferable._devices.move import BoundMover, Move, Order
from transferable._devices.pandas_copy import copy_pandas, pandas_classes
from transferable._devices.tensors import Memo, Mover
from transferable._dispatch.cache import plan_of
from transferable._dispatch.form import Target
from transferable._dispatch.plan import Plan
from transferable._dispatch.search import is_searchable, search
from transferable._rules.rules import Rules
from transferable._walk.depth import Depth
from transferable._walk.walk import Step, leave

# The memo's keys for the memos of `deepcopy` and of `search`, which one transfer's objects share.
_DEEPCOPY_MEMO, _BARREN = "deep copies", "barren"


class Copy(Move):
    """A move that also copies the tensors and arrays that need no change."""

    def __init__(self, setting: Order, rules: Rules) -> None:
        super().__init__(setting, rules)
        move = self.mover

        def mover(memo: Memo, tensor: Tensor) -> Tensor:
            moved = move(memo, tensor)
            # A cast of a sparse tensor can keep the old indices.
            is_new = moved is not tensor and moved.layout is strided
            # torch's clone of a jagged tensor shares its offsets, which nothing writes to.
            return moved if is_new else _copy_once(memo, moved, lambda x: x.clone())

        self.mover = mover

    def derive(self, plan: Plan) -> Step:
        mover = self.mover
        if plan.is_tensor and not plan.moves_itself:
            return lambda obj, run, depth: mover(run.__self__, obj)
        return super().derive(plan)

    def passing_on(self, cls: type) -> Step:
        if plan_of(cls).is_array:
            return _at_array
        if is_dynamo_compiling():
            return leave
        if is_numpy(cls, "void"):  # The row of a structured array is a view of it.
            return _at_unknown
        return _at_pandas if issubclass(cls, pandas_classes()) else leave


class DataCopy(Copy):
    """A `Copy` that also copies the children of a container that has its own `.to`."""

    def by_own_transfer(self, plan: Plan) -> Step:
        return super().by_own_transfer(plan) if plan.is_leaf else self._copying_first(plan)

    def _copying_first(self, plan: Plan) -> Step:
        """The step that copies an object and then moves the copy, which may change in place."""
        move, own_to = Move.of(self.setting, self.rules), plan.own_to
        # A module or an optimizer is copied straight to the host, since its device may be full.
        goes_to_host = plan.has_shipped_transfer and self.target.device is HOST
        copy_order = Order(Target(HOST if goes_to_host else None))

        def copied_first(obj: object, run: BoundMover, depth: Depth) -> object:
            if depth == 0 and own_to is not None and own_to.is_running_on(obj):
                return self.derived_step(plan.cls)(obj, run, depth)
            memo = run.__self__
            if plan.is_leaf:
                new = _deep_copy(obj, memo, Copy.of(copy_order).mover)
            else:
                copy = self.of(Order(Target())).under(self.rules)
                new = copy.cached(Move.enter, plan.cls)(obj, copy.bound(memo), depth)
            return move.step(type(new))(new, move.bound(memo), depth)

        return self.only_once(copied_first)


class DeepCopy(DataCopy):
    """A `DataCopy` that also copies modules and the like, and unknown objects that hold data."""

    copies = True

    def by_own_transfer(self, plan: Plan) -> Step:
        return self._copying_first(plan)

    def passing_on(self, cls: type) -> Step:
        if is_dynamo_compiling() or issubclass(cls, pandas_classes()):
            return super().passing_on(cls)
        return _at_unknown if is_searchable(cls) or plan_of(cls).is_array else leave


def _copy_once(memo: Memo, obj: Any, copy: Callable[[Any], Any]) -> Any:
    """`copy(obj)`, or the copy that this transfer has made of `obj` before."""
    key = (obj, 0) if is_dynamo_compiling() else id(obj)
    if key not in memo:
        memo[key] = (obj, copy(obj))
    return memo[key][1]


def _at_array(obj: object, run: BoundMover, depth: Depth) -> object:
    return _copy_once(run.__self__, obj, _copy_by_kind)


def _copy_by_kind(array: object) -> object:
    kind = plan_of(type(array)).leaf_kind
    assert kind is not None
    return kind.copy(array)


def _data_classes() -> tuple[type, ...]:
    """The classes besides tensors whose instances must not be shared with the input."""
    rows = (sys.modules["numpy"].void,) if array_classes() else ()
    return *array_classes(), *rows, *pandas_classes()


def _at_pandas(obj: object, run: BoundMover, depth: Depth) -> object:
    return _copy_pandas(obj, run.__self__)


def _copy_pandas(obj: object, memo: Memo) -> object:
    deepcopy_memo = memo.setdefault(_DEEPCOPY_MEMO, {})
    return copy_pandas(obj, deepcopy_memo, lambda cells: _copy_unknown(cells, memo))


def _at_unknown(obj: Any, run: BoundMover, depth: Depth) -> object:
    if plan_of(type(obj)).is_plain_array(obj):
        return _at_array(obj, run, depth)
    return _copy_unknown(obj, run.__self__)


def _copy_unknown(obj: Any, memo: Memo) -> Any:
    """A deep copy of an unknown object, if it holds a tensor or an array.

    Any other object, such as a lock, is shared with the input. Only lists, dicts and sets around it
    are new.
    """
    finds = search(obj, (), memo.setdefault(_BARREN, {}), besides=_data_classes())
    if finds.tensors or finds.others:
        return _deep_copy(obj, memo, Copy.of(Order(Target())).mover)
    return _copy_containers(obj, memo)


def _copy_containers(obj: Any, memo: Memo) -> Any:
    """Copy nested lists, dicts and sets, which may have cycles, and share all else in them."""
    if type(obj) not in (list, dict, set):
        return obj
    if id(obj) not in memo:
        memo[id(obj)] = (obj, new := obj.copy())
        items = obj.items() if type(obj) is dict else enumerate(obj) if type(obj) is list else ()
        for key, item in items:
            new[key] = _copy_containers(item, memo)
    return memo[id(obj)][1]


def _deep_copy(obj: object, memo: Memo, copy: Mover) -> object:
    """`deepcopy(obj)`, with the tensors, arrays and optimizers in `obj` copied beforehand.

    `deepcopy` alone would refuse a tensor that autograd computed, and would copy the whole storage
    of a view. It takes the copies from its memo instead.
    """
    deepcopy_memo = memo.setdefault(_DEEPCOPY_MEMO, {})
    finds = search(obj, besides=(Optimizer, *_data_classes()))
    for _, tensor in finds.tensors:
        if type(tensor) is Parameter and id(tensor) not in deepcopy_memo:
            deepcopy_memo[id(tensor)] = Parameter(copy({}, tensor.detach()), tensor.requires_grad)
        # A leaf that requires grad is left to `deepcopy`: an optimizer needs it to stay a leaf.
        elif type(tensor) is Tensor and not (tensor.is_leaf and tensor.requires_grad):
            deepcopy_memo[id(tensor)] = copy(memo, tensor)
    for other in finds.others:
        if plan_of(type(other)).is_plain_array(other):
            deepcopy_memo[id(other)] = _copy_once(memo, other, _copy_by_kind)
        elif issubclass(type(other), pandas_classes()):
            _copy_pandas(other, memo)
    _copy_optimizers([x for x in finds.others if issubclass(type(x), Optimizer)], deepcopy_memo)
    return deepcopy(obj, deepcopy_memo)


def _copy_optimizers(optimizers: list[Optimizer], deepcopy_memo: dict[int, Any]) -> None:
    """Put a full copy of each optimizer into `deepcopy_memo`.

    `deepcopy` would keep only `defaults`, `state` and `param_groups`, and lose hooks and the other
    attributes that many optimizers have.
    """
    fresh = [each for each in optimizers if id(each) not in deepcopy_memo]
    deepcopy_memo.update({id(each): object.__new__(type(each)) for each in fresh})
    for optimizer in fresh:
        # A scheduler patches in a `step` that is bound to the original.
        state = {name: value for name, value in vars(optimizer).items() if name != "step"}
        # A process group cannot be copied, so the two optimizers share it.
        deepcopy_memo.update(
            {id(x): x for x in state.values() if type(x).__name__ == "ProcessGroup"}
        )
        vars(deepcopy_memo[id(optimizer)]).update(deepcopy(state, deepcopy_memo))
