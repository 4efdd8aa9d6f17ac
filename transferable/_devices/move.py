"""The walk that moves and casts.

Its `run` is a mover that is bound to the transfer's memo: a loop calls it on a plain tensor, and
any other step finds the memo in `run.__self__`.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._devices.accelerator import HOST
from transferable._devices.foresight import Foresight, Goal
from transferable._devices.tensors import Memo, changes, masked, mover_for, settle
from transferable._dispatch.cache import plan_of
from transferable._dispatch.derive import check_rebuilt
from transferable._dispatch.form import Target
from transferable._dispatch.own_to import OwnTo
from transferable._dispatch.plan import Plan
from transferable._messages.errors import TransferableError, locate
from transferable._rules.arguments import keeping
from transferable._rules.keep import AS_IS, DEVICE, DTYPE, Keep
from transferable._rules.rules import Rules
from transferable._walk.depth import Depth
from transferable._walk.map_loops import rebuilding
from transferable._walk.walk import Step, Walk, leave

Run = Any

# The memo's keys for the batch and its walk, until it has been checked, and for the check's notes.
UNCHECKED, _NOTES = "unchecked", "notes"


class Order(NamedTuple):
    target: Target
    # Whether the user asked for overlap.
    may_overlap: bool = False
    # Whether this is only part of what the user asked for. If so, an object's own `.to` is not
    # called when it would receive nothing.
    is_partial: bool = False
    # Whether what cannot be done is an error. If not, unknown objects are passed on as they are.
    refuses: bool = False
    is_strict: bool = False


class Foreseen(Exception):
    """Carries an error that has its whole path already past the loops, which would add to it."""


class _Traced:
    """torch.compile cannot make a bound method. Its loops never call `run`, so this will do."""

    def __init__(self, memo: Memo) -> None:
        self.__self__ = memo


class Move(Walk[Order]):
    copies = False

    def __init__(self, setting: Order, rules: Rules) -> None:
        super().__init__(setting, rules)
        self.obeys = AS_IS | changes(setting.target.device, setting.target.dtype)
        self.target = masked(setting.target, rules.flags)
        self.is_whole = not rules.flags & (DEVICE | DTYPE)
        self.mover = mover_for(self.target, may_overlap=setting.may_overlap)
        self._foresight: Foresight | None = None

    def move(self, batch: object, memo: Memo, *, derived: bool = False) -> Any:
        """With `derived`, the batch's own `.to` is not called."""
        step = self.derived_step(type(batch)) if derived else self.step(type(batch))
        return self.run(step, batch, memo)

    def run(self, step: Step, batch: object, memo: Memo) -> Any:
        memo[UNCHECKED] = (self, batch)
        try:
            result = step(batch, self.bound(memo), 0)
        except Foreseen as foreseen:
            raise foreseen.args[0] from None
        settle(memo)
        return result

    def bound(self, memo: Memo) -> Run:
        return _Traced(memo) if is_dynamo_compiling() else MethodType(self.mover, memo)

    def usual(self) -> type | None:
        return Tensor if self.is_whole and plan_of(Tensor).is_tensor else None

    def choose(self, plan: Plan) -> Step:
        step = super().choose(plan)
        if self.rules.flags & AS_IS or not plan.moves_itself:
            return step
        if plan.own_to is not None:
            step = self._by_own_to(plan, plan.own_to, step)
        else:
            step = self._once_it_is_safe(plan, step)
        return step if is_dynamo_compiling() else self.only_once(step)

    def derive(self, plan: Plan) -> Step:
        target, mover, transfer = self.target, self.mover, plan.operations.get("transfer")
        if transfer is not None:
            return lambda obj, run, depth: check_rebuilt(obj, transfer(obj, target))
        if plan.is_tensor and (self.is_whole or changes(target.device, target.dtype)):
            return lambda obj, run, depth: mover(run.__self__, obj)
        if plan.is_leaf:
            return self.unless_left_behind(plan, leave)
        own_keep = plan.form.own_keep
        return self.enter(plan) if own_keep is None else self._under_own_keep(plan, own_keep)

    def inert(self) -> Step:
        return self.unless_left_behind(None, leave)

    def foresight(self) -> Foresight:
        if self._foresight is None:
            goal = Goal(self.setting.target, self.setting.is_strict)
            self._foresight = Foresight.of(goal, self.rules)
        return self._foresight

    def unless_left_behind(self, plan: Plan | None, step: Step) -> Step:
        """Refuse a leaf, or with no plan inert state, that hides a tensor which has to move."""
        # A strict transfer names all such tensors at its end.
        if not self.setting.refuses or self.setting.is_strict:
            return step
        check = self.foresight().inert() if plan is None else self.foresight().derive(plan)

        def checked(obj: object, run: Run, depth: Depth) -> object:
            check(obj, run.__self__.setdefault(_NOTES, {}), depth)
            return obj if step is leave else step(obj, run, depth)

        return step if check is leave else checked

    def _once_it_is_safe(self, plan: Plan, step: Step) -> Step:
        """An object may move itself in place, so the whole batch is checked before the first."""
        if not self.setting.refuses:
            return step
        check = self.foresight().choose(plan)

        def checked(obj: object, run: Run, depth: Depth) -> object:
            if depth == 0 or is_dynamo_compiling():
                check(obj, {}, depth)
            elif UNCHECKED in run.__self__:
                _foresee(run.__self__)
            return step(obj, run, depth)

        return checked

    def enter(self, plan: Plan) -> Step:
        lanes = self.lanes(plan)
        may_be_in_flight = self.setting.may_overlap and self.target.device is HOST
        if may_be_in_flight and not (plan.form.is_transparent or is_dynamo_compiling()):
            lanes = lanes.wrapped(_settling)
        return rebuilding(plan, lanes, self.target)

    def _under_own_keep(self, plan: Plan, own_keep: Callable[..., Any]) -> Step:
        given = {entry.key: Keep(entry.value.flags) for entry in self.rules.keep}

        def step(obj: object, run: Run, depth: Depth) -> object:
            walk = self.under(keeping(self.rules, own_keep(obj, given)))
            return walk.cached(type(walk).enter, plan.cls)(obj, run, depth)

        return step

    def only_once(self, step: Step) -> Step:
        change = changes(self.target.device, self.target.dtype)

        def once(obj: object, run: Run, depth: Depth) -> object:
            memo, key = run.__self__, id(obj) + change
            if key not in memo:
                memo[key] = (obj, step(obj, run, depth))
            return memo[key][1]

        return once

    def _by_own_to(self, plan: Plan, own_to: OwnTo, without_it: Step) -> Step:
        """What the method does not take, such as a dtype, is done to its result."""
        target, rest = self.target, masked(self.target, own_to.takes)
        is_called = (self.is_whole and not self.setting.is_partial) or rest != target

        def with_it(obj: object, run: Run, depth: Depth) -> object:
            moved = own_to.call(obj, target) if is_called else obj
            if own_to.is_inherited:
                check_rebuilt(obj, moved)
            if rest.device is None and rest.dtype is None:
                return moved
            order = Order(rest, self.setting.may_overlap, is_partial=True)
            walk = self.of(order, self.rules._replace(flags=0))
            return walk.derived_step(type(moved))(moved, walk.bound(run.__self__), depth)

        safely = self._once_it_is_safe(plan, with_it)

        def step(obj: object, run: Run, depth: Depth) -> object:
            is_running = depth == 0 and own_to.is_running_on(obj)
            return (without_it if is_running else safely)(obj, run, depth)

        return step


def _foresee(memo: Memo) -> None:
    walk, batch = memo.pop(UNCHECKED)
    try:
        walk.foresight().check(batch, memo.setdefault(_NOTES, {}), copies=walk.copies)
    except TransferableError as error:
        locate(error)
        raise Foreseen(error) from None


def _settling(step: Step) -> Step:
    """User code must not see a child before its copies are complete."""

    def settled(obj: object, run: Run, depth: Depth) -> object:
        new = step(obj, run, depth)
        settle(run.__self__)
        return new

    return settled
