"""Taking over the casts of a Lightning or Fabric precision plugin."""

from collections.abc import Callable
from typing import Any

from torch import nn

from transferable._devices.module_move import dtype_of
from transferable._devices.move import Move, Order
from transferable._dispatch.inlining import inline_only
from transferable._dispatch.plan import Plan
from transferable._dispatch.protocols import Target
from transferable._walk.entry import entry_point
from transferable._walk.walk import Step, leave

PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")


def is_lightnings(function: object) -> bool:
    """Whether a hook is still the stock one. A user's override of it has the last word."""
    return str(getattr(function, "__module__", "")).partition(".")[0] in PACKAGES


class Cast(Move):
    def choose(self, plan: Plan) -> Step:
        # A module would be cast in place, and under mixed precision its weights must not be.
        is_module = plan.moves_itself and issubclass(plan.cls, nn.Module)
        return leave if is_module else super().choose(plan)

    def enter(self, plan: Plan) -> Step:
        return leave if plan.form.is_updated_in_place else super().enter(plan)


@entry_point
def cast_like(convert: Callable[[Any], Any], batch: Any, cast: type[Cast] = Cast) -> Any:
    """Cast `batch` as `convert`, a plugin's method, casts a tensor."""
    dtype = dtype_of(convert)
    if dtype is None:
        return batch
    return cast.of(Order(Target(None, dtype), is_partial=True)).move(batch, {})


inline_only(__name__)
