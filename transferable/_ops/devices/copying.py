"""Transfers whose results share no memory with their inputs."""

import sys
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from torch import Tensor, strided
from torch.compiler import is_dynamo_compiling

from transferable._core.depth import Depth
from transferable._core.hidden import may_hide_tensors, search
from transferable._core.keep import AS_IS
from transferable._core.plan import Plan
from transferable._core.protocols import Target
from transferable._core.rules import Rules
from transferable._engine.walk import Step
from transferable._ops.apply import apply
from transferable._ops.arrays import is_numpy
from transferable._ops.devices.move import Move, Order, Run
from transferable._ops.devices.tensors import Memo

# The memo's keys for the memos of `deepcopy` and of `search`, which one transfer's objects share.
_DEEP, _BARREN = "deep copies", "barren"


class Copy(Move):
    """It copies the tensors and arrays that a move would pass on as they are."""

    def __init__(self, setting: Order, rules: Rules) -> None:
        super().__init__(setting, rules)
        move = self.mover

        def mover(memo: Memo, tensor: Tensor) -> Tensor:
            moved = move(memo, tensor)
            # A cast of a sparse tensor can keep the old indices.
            is_new = moved is not tensor and moved.layout is strided
            return moved if is_new else _copied(memo, moved, _clone)

        self.mover = mover

    def derive(self, plan: Plan) -> Step:
        mover = self.mover
        if plan.is_tensor and not plan.moves_itself:
            return lambda obj, run, depth: mover(run.__self__, obj)
        if plan.is_leaf and is_numpy(plan.cls, "ndarray"):
            return _if_it_is_an_array
        return super().derive(plan)

    def inert(self) -> Step:
        return self.untouched() if self.rules.flags & AS_IS else _if_it_is_an_array


class DeepCopy(Copy):
    """It also copies objects that move themselves, and unknown ones that hold tensors."""

    def choose(self, plan: Plan) -> Step:
        if self.rules.flags & AS_IS or not plan.moves_itself:
            return super().choose(plan)
        move, own_to = Move.of(self.setting, self.rules), plan.own_to

        def copied_first(obj: object, run: Run, depth: Depth) -> object:
            if depth == 0 and own_to is not None and own_to.is_running_on(obj):
                return self.derived_step(plan.cls)(obj, run, depth)
            memo, copy = run.__self__, self.of(Order(Target())).under(self.rules)
            if plan.is_leaf:
                new = _deep_copy(obj, memo)
            else:
                new = copy.cached(Move.enter, plan.cls)(obj, copy.bound(memo), depth)
            return move.step(type(new))(new, move.bound(memo), depth)

        return copied_first if is_dynamo_compiling() else self.only_once(copied_first)

    def derive(self, plan: Plan) -> Step:
        is_known = plan.is_sealed or plan.is_users_choice or plan.moves_itself or not plan.is_leaf
        return super().derive(plan) if is_known else _if_it_hides_tensors

    def inert(self) -> Step:
        return self.untouched() if self.rules.flags & AS_IS else _if_it_hides_tensors


def _clone(tensor: Tensor) -> Tensor:
    return tensor.clone()


def _copied(memo: Memo, obj: Any, copy: Callable[[Any], Any]) -> Any:
    key = (obj, 0) if is_dynamo_compiling() else id(obj)
    if key not in memo:
        memo[key] = (obj, copy(obj))
    return memo[key][1]


def _if_it_is_an_array(obj: object, run: Run, depth: Depth) -> object:
    return _copied(run.__self__, obj, _copy_array) if is_numpy(type(obj), "ndarray") else obj


def _copy_array(array: Any) -> Any:
    """An array of objects is how NumPy holds ragged arrays, which `copy` alone would share."""
    numpy, new = sys.modules["numpy"], array.copy()
    for at, item in numpy.ndenumerate(array) if array.dtype.kind == "O" else ():
        new[at] = apply(_copy_array, item, on=numpy.ndarray)
    return new


def _if_it_hides_tensors(obj: object, run: Run, depth: Depth) -> object:
    if is_dynamo_compiling() or not may_hide_tensors(type(obj)):
        return obj
    if is_numpy(type(obj), "ndarray"):
        return _if_it_is_an_array(obj, run, depth)
    memo = run.__self__
    return _deep_copy(obj, memo) if search(obj, (), memo.setdefault(_BARREN, {})).tensors else obj


def _deep_copy(obj: object, memo: Memo) -> object:
    """`deepcopy` alone would refuse computed tensors, and copy all that a view is cut from."""
    deep = memo.setdefault(_DEEP, {})
    for _, tensor in search(obj).tensors:
        # What an optimizer may hold must stay a leaf.
        if type(tensor) is Tensor and not (tensor.is_leaf and tensor.requires_grad):
            deep[id(tensor)] = _copied(memo, tensor, _clone)
    return deepcopy(obj, deep)
