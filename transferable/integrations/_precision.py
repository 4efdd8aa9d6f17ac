"""Taking over the casts of a Lightning or Fabric precision plugin.

The plugin still decides the dtype. One of the walks here then casts the batch, with its Keep rules
obeyed: `Cast` for a Trainer's batch or a module's output, and the others for a module's arguments.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from transferable._devices.module_move import cast_dtype_of
from transferable._devices.move import BoundMover, Move, Order
from transferable._devices.tensors import has_arrived
from transferable._dispatch.form import Target
from transferable._dispatch.inlining import inline_only
from transferable._dispatch.plan import Plan
from transferable._dispatch.search import search
from transferable._types.layout import is_record
from transferable._walk.depth import Depth
from transferable._walk.walk import Step, entry_point, leave

LIGHTNING_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")


def is_stock(function: object) -> bool:
    """Whether a hook is still Lightning's own. A user's override of it has the last word."""
    return str(getattr(function, "__module__", "")).partition(".")[0] in LIGHTNING_PACKAGES


class Cast(Move):
    """A cast that passes over modules, and over what a model updates in place, such as a cache."""

    def choose(self, plan: Plan) -> Step:
        # A module would be cast in place, and under mixed precision its weights must not be.
        is_module = plan.moves_itself and issubclass(plan.cls, nn.Module)
        return leave if is_module else super().choose(plan)

    def enter(self, plan: Plan) -> Step:
        return leave if plan.form.is_updated_in_place else super().enter(plan)


@entry_point
def cast_like(convert: Callable[[Any], Any], batch: Any, cast: type[Cast] = Cast) -> Any:
    """Cast `batch` as `convert`, a plugin's method, casts a tensor."""
    dtype = cast_dtype_of(convert)
    if dtype is None:
        return batch
    return cast.of(Order(Target(None, dtype), is_partial=True)).move(batch, {})


# The key, in the memo of one cast, of the number of values that have changed so far. A container
# is unchanged if the number is the same after its children as before them.
_CHANGE_COUNT = "changes"


class ArgumentCast(Cast):
    """A `Cast` that copies a container only if something in it changes.

    `forward` may change an argument in place, and the caller must see that.
    """

    def choose(self, plan: Plan) -> Step:
        step = super().choose(plan)
        if step is leave:
            return leave
        # A container that the walk enters is always rebuilt, so only the count shows a change.
        is_new_only_if_changed = plan.is_leaf or plan.moves_itself
        may_be_spared = plan.own_to is not None and not (plan.is_leaf or is_dynamo_compiling())

        def sparing(obj: object, run: BoundMover, depth: Depth) -> object:
            if may_be_spared and self._is_at_target(obj):
                return obj
            memo = run.__self__
            before = memo.setdefault(_CHANGE_COUNT, 0)
            new = step(obj, run, depth)
            is_unchanged = new is obj if is_new_only_if_changed else memo[_CHANGE_COUNT] == before
            if is_unchanged:
                return obj
            memo[_CHANGE_COUNT] += 1
            return new

        return sparing

    def usual(self) -> None:
        """No class has a shortcut: tensors take a step too, so that their changes are counted."""

    def _is_at_target(self, obj: object) -> bool:
        """Whether no tensor in `obj` needs a change, so that its own `.to` need not be called.

        That method may copy regardless, and can reach tensors that no walk does, so `obj` is
        searched.
        """
        return all(has_arrived(self.target, x) for _, x in search(obj).tensors)


class AutocastArgumentCast(ArgumentCast):
    """An `ArgumentCast` for mixed precision, of tensors, records, mappings and sequences only.

    Autocast works without the cast, so the cast is not worth a copy of any other object.
    """

    def choose(self, plan: Plan) -> Step:
        cls = plan.cls
        is_plain = plan.is_tensor or is_record(cls) or issubclass(cls, (Mapping, Sequence))
        return super().choose(plan) if is_plain else leave


inline_only(__name__)
