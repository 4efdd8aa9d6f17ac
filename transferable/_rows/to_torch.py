"""`to_torch`."""

from typing import Any

import torch
from torch import Tensor

from transferable._arrays import is_numpy
from transferable._devices.transfer import Device, transfer
from transferable._dispatch.form import SEQUENCE
from transferable._dispatch.plan import Plan
from transferable._rows.numbers import from_array, is_numeric_array
from transferable._rows.reader import RowWalk
from transferable._rows.rule import Reading, marked, reading_of
from transferable._walk.depth import Depth
from transferable._walk.map_loops import rebuilding
from transferable._walk.walk import Step, entry_point, leave

# Each array that has been converted and its tensor, by the array's id.
_Memo = dict[int, tuple[Any, Tensor]]


@entry_point
def to_torch(
    batch: Any,
    device: Device | torch.dtype | Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    """Return the batch with a tensor in place of each numeric NumPy array.

    A tensor shares its array's memory where it can. Other values stay, and a list of arrays that
    was samples becomes :class:`Rows`. `device` and `dtype` are as for :func:`transfer`.
    """
    tensors = _ToTensors.of(None).walk(batch, {})
    return tensors if device is None and dtype is None else transfer(tensors, device, dtype)


class _ToTensors(RowWalk):
    def derive(self, plan: Plan) -> Step:
        if plan.is_leaf:
            return _convert if is_numpy(plan.cls, "ndarray") else leave
        loop, rules = rebuilding(plan, self.lanes(plan)), self.rules

        def sequence(obj: object, memo: _Memo, depth: Depth) -> object:
            new, meant = loop(obj, memo, depth), reading_of(obj, rules, is_outermost=depth == 0)
            is_read = meant is Reading.ITEMS or meant is Reading.FIELDS
            return marked(new, meant, rules, is_outermost=depth == 0) if is_read else new

        def state(obj: object, memo: _Memo, depth: Depth) -> object:
            return obj if self.is_mere_state(obj) else step(obj, memo, depth)

        step = sequence if plan.kind == SEQUENCE else loop
        return state if rules.flags else step


def _convert(array: Any, memo: _Memo, depth: Depth) -> object:
    if not is_numeric_array(array):
        return array
    if id(array) not in memo:
        memo[id(array)] = array, from_array(array)
    return memo[id(array)][1]
