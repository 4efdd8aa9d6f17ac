"""Taking over the casts of a Lightning or Fabric precision plugin."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from transferable._core.plan import Plan
from transferable._core.protocols import Target
from transferable._engine.entry import entry_point
from transferable._ops.devices.module_move import dtype_of
from transferable._ops.devices.move import Move

PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")


def is_lightnings(function: object) -> bool:
    """Whether a hook is still the stock one. A user's override of it has the last word."""
    return str(getattr(function, "__module__", "")).partition(".")[0] in PACKAGES


@entry_point
def cast_like(convert: Callable[[Any], Any], batch: Any) -> Any:
    """Cast `batch` as `convert`, a plugin's method, casts a tensor."""
    if not is_lightnings(convert):
        return convert(batch)
    dtype = dtype_of(convert)
    if dtype is None:
        return batch
    move = _Cast(Target(None, dtype))
    move.is_partial, move.is_traced = True, torch.compiler.is_dynamo_compiling()
    return move.step(batch, 0)


class _Cast(Move):
    def delegate(self, obj: Any, plan: Plan, depth: int) -> Any:
        # A module would be cast in place, and under mixed precision its weights must not be.
        return obj if isinstance(obj, nn.Module) else super().delegate(obj, plan, depth)

    def descend(self, obj: Any, plan: Plan, depth: int, target: Target | None = None) -> Any:
        if plan.anatomy is not None and plan.anatomy.is_updated_in_place:
            return obj
        return super().descend(obj, plan, depth, target)
