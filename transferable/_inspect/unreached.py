"""Refusing tensors that an operation would pass over, because they are inside unknown objects."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.data import DataLoader

from transferable._arrays import is_numpy
from transferable._dispatch.cache import plan_of
from transferable._dispatch.plan import Plan
from transferable._dispatch.search import QUICK, Steps, is_searchable, may_hide_tensors, search
from transferable._messages.errors import LeftBehindError
from transferable._messages.formatting import brief, instance_of
from transferable._messages.paths import extend, field_label
from transferable._rules.arguments import keeping
from transferable._rules.keep import AS_IS
from transferable._rules.rules import NO_RULES, Rules
from transferable._walk.depth import Depth
from transferable._walk.map_loops import folding
from transferable._walk.walk import Setting, Step, Walk, leave

# What the searches of one call have seen already.
Notes: TypeAlias = dict[Any, Any]

# A search cannot see what these would yield.
STREAMS = (Iterator, DataLoader)


def refuse_unreached(batch: object, fate: str, rules: Rules = NO_RULES) -> None:
    """Refuse any tensor that no walk reaches. `fate` says what would become of it."""
    Unreached.of(fate).under(rules).walk(batch, {})


class Unreached(Walk[Setting]):
    """Its steps change nothing, so another walk can borrow those for leaves. `run` is `Notes`."""

    def fate(self) -> str:
        return str(self.setting)

    def budget(self) -> int:
        return QUICK

    def may_stay(self, flags: int) -> Callable[[Tensor], bool]:
        """A test for the tensors that need no change under these rules."""
        return lambda tensor: bool(flags & AS_IS)

    def derive(self, plan: Plan) -> Step:
        if not plan.is_leaf:
            return self._enter(plan) if plan.form.own_keep is None else self._under_own_keep(plan)
        if issubclass(plan.cls, Tensor) or (plan.is_users_choice and not plan.moves_itself):
            return leave
        if is_dynamo_compiling():
            return self._unknown(plan) if may_hide_tensors(plan.cls) else leave
        if is_numpy(plan.cls, "ndarray"):
            step = self._unknown(plan)
            return lambda obj, notes, depth: obj.dtype.hasobject and step(obj, notes, depth)
        is_unknown = is_searchable(plan.cls) or issubclass(plan.cls, STREAMS)
        return self._unknown(plan) if is_unknown else leave

    def inert(self) -> Step:
        return leave if self.rules.flags & AS_IS else self._in_state

    def _in_state(self, obj: object, notes: Notes, depth: Depth) -> None:
        """State that has no tensor for a walk may have cycles, so a search goes first."""
        if may_hide_tensors(type(obj)) and self.stray_in(obj, None, notes):
            self.step(type(obj))(obj, notes, depth)

    def _enter(self, plan: Plan) -> Step:
        return folding(plan, self.lanes(plan))

    def _under_own_keep(self, plan: Plan) -> Step:
        own_keep: Any = plan.form.own_keep

        def step(obj: object, notes: Notes, depth: Depth) -> None:
            walk = self.under(keeping(self.rules, own_keep(obj, {})))
            walk.cached(Unreached._enter, plan.cls)(obj, notes, depth)

        return step

    def _unknown(self, plan: Plan) -> Step:
        is_stream = not is_dynamo_compiling() and issubclass(plan.cls, STREAMS)

        def step(obj: object, notes: Notes, depth: Depth) -> None:
            if is_stream and depth == 0:
                raise LeftBehindError(
                    f"no walk enters {instance_of(plan.cls)}. Pass a list of its items, or one "
                    "batch at a time. To move a stream of batches, use prefetch."
                )
            if stray := self.stray_in(obj, plan, notes):
                raise self._refusal(plan, *stray)

        return step

    def stray_in(self, obj: object, plan: Plan | None, notes: Notes) -> tuple[Steps, Tensor] | None:
        """The first tensor inside `obj` that would have to change."""
        if is_dynamo_compiling():
            found = _tensor_attributes(obj)
        elif (id(obj), self) in notes:
            return None
        else:
            found = search(obj, (), notes, budget=self.budget()).tensors
        for steps, tensor in found:
            if not self.may_stay(flags_at(steps, plan, self.rules))(tensor):
                return steps, tensor
        if not is_dynamo_compiling():
            notes[id(obj), self] = obj
        return None

    def _refusal(self, plan: Plan, steps: Steps, tensor: Tensor) -> LeftBehindError:
        error = LeftBehindError(
            f"this tensor, {brief(tensor)} on {tensor.device}, is inside {instance_of(plan.cls)}, "
            f"which no walk enters, so {self.fate()}. {self.remedy(plan)}"
        )
        for key, label in steps:
            error.path = extend(error.path, key, label)
        return error

    def remedy(self, plan: Plan) -> str:
        return remedy_for(plan.cls)


def _tensor_attributes(obj: object) -> list[tuple[Steps, Tensor]]:
    """As much of a search as torch.compile can trace."""
    plan = plan_of(type(obj))
    is_plain = plan.is_leaf and not plan.is_sealed and plan.cls.__dictoffset__ != 0
    attributes = obj.__dict__.items() if is_plain else ()
    return [(((key, field_label(key)),), x) for key, x in attributes if isinstance(x, Tensor)]


def remedy_for(cls: type) -> str:
    """What to do about the tensors inside an unknown class."""
    if cls.__module__ in ("builtins", "numpy") or plan_of(cls).is_sealed:
        return "Hold the tensors in a list or a dict, or mark the field Keep.AS_IS."
    name = cls.__qualname__
    return (
        f"Call register_attributes({name}), or describe it with register_collection. If its "
        f"tensors are meant to stay, call register_leaf({name}) or mark its field Keep.AS_IS."
    )


def flags_at(steps: Steps, plan: Plan | None, rules: Rules) -> int:
    """The rules on a tensor that a search has found."""
    for key, _ in steps:
        rules, plan = rules.below(plan, key), None
    return rules.flags
