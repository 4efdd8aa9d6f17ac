"""Asking a value for its kind. "Data" means a tensor, or an array whose class has a kind."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from transferable._dispatch.cache import plan_of
from transferable._dispatch.leaf_kind import LeafKind
from transferable._dispatch.plan import Plan
from transferable._tree.apply import Leaves, Map
from transferable._walk.selector import TENSORS, Selecting


def kind_of(value: object) -> LeafKind:
    """The kind of a tensor, an array or a number."""
    kind = plan_of(type(value)).leaf_kind
    assert kind is not None
    return kind


def is_data(value: object) -> bool:
    return plan_of(type(value)).is_data


def is_array(value: object) -> bool:
    return plan_of(type(value)).is_array


def has_dimension(value: Any) -> bool:
    """Whether the value is data that can have rows, unlike a 0-dim tensor."""
    return plan_of(type(value)).is_data and value.ndim > 0


def is_number(cls: type) -> bool:
    kind = plan_of(cls).leaf_kind
    return kind is not None and not kind.has_shape


def is_numeric(value: object) -> bool:
    """Whether the value is a tensor, a number, or an array of numbers."""
    kind = plan_of(type(value)).leaf_kind
    return kind is not None and kind.is_numeric(value)


class _SelectingData(Selecting):
    def test_for(self, plan: Plan) -> bool | Callable[[Any], bool]:
        # In an attribute that is no field, only tensors are leaves, as for `apply`.
        return (plan.is_array and not self.rules.in_state) or super().test_for(plan)


class _MapData(_SelectingData, Map):
    pass


class _DataLeaves(_SelectingData, Leaves):
    pass


def map_data(function: Callable[[Any], Any], batch: object, *, besides: type = Tensor) -> Any:
    """`apply`, on a batch's arrays as well as its tensors, and on the instances of `besides`."""
    return _MapData.of(((Tensor, besides), ())).walk(batch, function)


def data_in(batch: object) -> list[Any]:
    found: list[Any] = []
    _DataLeaves.of(TENSORS).walk(batch, found.append)
    return found
