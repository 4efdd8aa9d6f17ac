"""The walk that moves and casts a batch, and its rehearsal.

- An *order* is what one transfer was asked to do: its target and its options.
- The *memo* is the dict that holds one call's results and state. See `tensors.py`.
- An object *moves itself* if it has its own `.to` or a registered transfer, as a module has. Such
  an object may change in place.
- A *rehearsal* walks the batch, changes nothing, and raises what the move would raise. It runs
  before the first object moves itself, so that a refused transfer leaves the batch as it was. A
  batch with no such object needs no rehearsal.
- A *stray* is a tensor that has to change, but lies in an object that no walk enters.
"""

from collections.abc import Callable
from functools import cached_property, partial
from types import MethodType
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._devices.accelerator import HOST
from transferable._devices.tensors import (
    Memo,
    change_flags,
    has_arrived,
    mover_for,
    target_without,
    wait_for_host_copies,
)
from transferable._devices.training import check_optimizers, check_own_cast, is_training_state
from transferable._dispatch.cache import plan_of
from transferable._dispatch.derive import check_rebuilt
from transferable._dispatch.form import Target
from transferable._dispatch.own_to import OwnTo
from transferable._dispatch.plan import Plan
from transferable._dispatch.search import may_hide_tensors
from transferable._inspect.unreached import StrayFinder, is_unknown
from transferable._messages.errors import TransferableError, locate
from transferable._rules.arguments import keeping
from transferable._rules.keep import AS_IS, DEVICE, DTYPE, Keep, Mark
from transferable._rules.patterns import has_value, members_of
from transferable._rules.rules import Rules
from transferable._types.likeness import still_fields
from transferable._walk.depth import Depth
from transferable._walk.keys import refuse_keys_inside
from transferable._walk.map_loops import folding, rebuilding
from transferable._walk.walk import Step, Walk, leave

# A step's `run`: a mover that is bound to the transfer's memo. A loop calls it on a plain tensor,
# and any other step finds the memo in `run.__self__`.
BoundMover: TypeAlias = Any

# The memo's key for `(walk, batch)`. The rehearsal removes it, and so runs at most once.
UNREHEARSED = "unrehearsed"
# The memo's keys for the objects in which searches found no stray, and for the sign that the
# rehearsal has met an optimizer or a scheduler.
_CLEARED, _MET_OPTIMIZER = "cleared", "met optimizer"


class Order(NamedTuple):
    """What a transfer was asked to do. Calls with equal orders and rules share one walk."""

    target: Target
    # Whether the caller asked for `non_blocking`. A `Target` for the host never has it set, since
    # an object's own `.to` must not return before its copy has arrived.
    may_overlap: bool = False
    # Whether this is only part of what the user asked for, such as the cast that is left after an
    # object's own `.to`. If so, an own `.to` is not called when it would receive nothing.
    is_partial: bool = False
    # Whether a stray is an error. If not, unknown objects are passed on as they are.
    refuses_strays: bool = False
    # Whether the caller checks the result, and names every tensor that did not arrive.
    is_strict: bool = False


class RehearsalRefusal(Exception):
    """Carries a rehearsal's error, as `args[0]`, up to the top of the move.

    The error has its whole path already. Unwrapped, it would get a key from each loop again.
    """


class _TracedMover:
    """Stands in for a `BoundMover` under torch.compile, which cannot make a bound method.

    Traced loops never call `run`, so only `__self__` is needed.
    """

    def __init__(self, memo: Memo) -> None:
        self.__self__ = memo


class Move(Walk[Order]):
    """The walk that carries out an order, under one set of Keep rules."""

    # Whether even a parameter that needs no change becomes a new tensor, as with `copy=True`.
    copies = False

    def __init__(self, order: Order, rules: Rules) -> None:
        super().__init__(order, rules)
        self.obeys = AS_IS | change_flags(order.target.device, order.target.dtype)
        self.target = target_without(order.target, rules.flags)
        # Whether no Keep rule has taken the device or the dtype out of the order's target.
        self.has_full_target = not rules.flags & (DEVICE | DTYPE)
        self.mover = mover_for(self.target, may_overlap=order.may_overlap)
        # A strict transfer waits until its end, and then names all the strays together.
        self.refuses_at_once = order.refuses_strays and not order.is_strict
        self._stray_finder = StrayFinder(
            lambda tensor, flags: has_arrived(order.target, tensor, flags),
            "it would stay as it is",
            rules,
        )

    def move(self, batch: object, memo: Memo) -> Any:
        """Move a whole batch. When this returns, the result can be read."""
        return self.run(self.step(type(batch)), batch, memo)

    def run(self, step: Step, batch: object, memo: Memo) -> Any:
        """Like `move`, but with `step` as the step for the outermost object."""
        memo[UNREHEARSED] = (self, batch)
        try:
            result = step(batch, self.bound(memo), 0)
        except RehearsalRefusal as refusal:
            raise refusal.args[0] from None
        wait_for_host_copies(memo)
        return result

    def rehearse(self, batch: object, memo: Memo, *, bypasses_own_to: bool = False) -> None:
        """Raise what a move would, but change nothing.

        With `bypasses_own_to`, the outermost object is entered even if it has its own `.to`.
        """
        walk = self._rehearsal
        step = walk.derived_step(type(batch)) if bypasses_own_to else walk.step(type(batch))
        step(batch, MethodType(walk.mover, memo), 0)
        if _MET_OPTIMIZER in memo:
            check_optimizers(batch, self.setting.target, self.rules, copies=self.copies)

    def bound(self, memo: Memo) -> BoundMover:
        """The `run` argument for the steps of a call with this memo."""
        return _TracedMover(memo) if is_dynamo_compiling() else MethodType(self.mover, memo)

    def usual(self) -> type | None:
        return Tensor if self.has_full_target and plan_of(Tensor).is_tensor else None

    def choose(self, plan: Plan) -> Step:
        is_own = plan.moves_itself and not self.rules.flags & AS_IS
        return self.by_own_transfer(plan) if is_own else super().choose(plan)

    def derive(self, plan: Plan) -> Step:
        """The step for a class, without regard to the class's own `.to`."""
        target, mover, transfer = self.target, self.mover, plan.operations.get("transfer")
        if transfer is not None:
            return lambda obj, run, depth: check_rebuilt(obj, transfer(obj, target))
        if plan.is_tensor and (self.has_full_target or change_flags(target.device, target.dtype)):
            return lambda obj, run, depth: mover(run.__self__, obj)
        if plan.is_leaf:
            return self._at_other_leaf(plan)
        own_keep = plan.form.own_keep
        return self.enter(plan) if own_keep is None else self._under_own_keep(plan, own_keep)

    def enter(self, plan: Plan) -> Step:
        """The step that moves a container's children and builds a new container around them."""
        lanes = self.lanes(plan)
        may_be_in_flight = self.setting.may_overlap and self.target.device is HOST
        if may_be_in_flight and not (plan.form.is_transparent or is_dynamo_compiling()):
            lanes = lanes.wrapped(_then_waiting)
        step = rebuilding(plan, lanes, self.target)
        if plan.cls is not list or self.target.dtype is None:
            return step
        # A cast can make unlike items alike, and then they would no longer be read as fields.
        return lambda items, run, depth: still_fields(items, step(items, run, depth))

    def passing_on(self, cls: type) -> Step:
        """The step for a value with nothing in it to move."""
        return leave

    def inert(self) -> Step:
        return self._at_instance_state

    def by_own_transfer(self, plan: Plan) -> Step:
        """The step for an object that has its own `.to`, or a registered transfer."""
        own_to, derived = plan.own_to, self.derive(plan)
        move = derived if own_to is None else self._by_own_to(own_to)
        rehearses = self.setting.refuses_strays and not is_dynamo_compiling()
        has_checks = rehearses and self._rehearsal.step(plan.cls) is not leave

        def step(obj: object, run: BoundMover, depth: Depth) -> object:
            # The object's own `.to` has called `transfer(self)`, and must not be called again.
            if depth == 0 and own_to is not None and own_to.is_running_on(obj):
                return derived(obj, run, depth)
            # `obj` may move in place, so the whole batch is rehearsed first. If `obj` is the whole
            # batch, a rehearsal is of use only if its class has checks.
            if (rehearses if depth else has_checks) and UNREHEARSED in run.__self__:
                _rehearse_batch(run.__self__, depth)
            return move(obj, run, depth)

        return self.only_once(step)

    def only_once(self, step: Step) -> Step:
        """`step`, but an object that occurs again in the batch gets its first result."""
        change = change_flags(self.target.device, self.target.dtype)

        def once(obj: object, run: BoundMover, depth: Depth) -> object:
            memo, key = run.__self__, id(obj) + change  # An id's low bits are free for the flags.
            if key not in memo:
                memo[key] = (obj, step(obj, run, depth))
            return memo[key][1]

        return step if is_dynamo_compiling() else once

    @cached_property
    def _rehearsal(self) -> "_Rehearsal":
        return _Rehearsal.of(self.setting, self.rules)

    def _at_other_leaf(self, plan: Plan) -> Step:
        """The step for a leaf that is not moved, such as a string or an unknown object."""
        step = leave if plan.moves_itself or plan.user_decides_moves else self.passing_on(plan.cls)
        is_array = plan.is_array and not is_dynamo_compiling()

        def checked(obj: Any, run: BoundMover, depth: Depth) -> object:
            if not (is_array and plan.is_plain_array(obj)):
                self._stray_finder.check(obj, plan, run.__self__.setdefault(_CLEARED, {}), depth)
            return step(obj, run, depth)

        return checked if self.refuses_at_once and is_unknown(plan) else step

    def _at_instance_state(self, obj: object, run: BoundMover, depth: Depth) -> object:
        """The step for an undeclared attribute in which a walk would find no tensor.

        Such state may have cycles, so it is entered only if a search finds a stray in it.
        """
        is_searched = self.refuses_at_once and may_hide_tensors(type(obj))
        # A list of values that every walk passes over, such as ids, needs no search.
        if is_searched and type(obj) is list and not is_dynamo_compiling():
            is_searched = any(self.step(cls) is not leave for cls in set(map(type, obj)))
        if is_searched and self._stray_finder.stray_in(
            obj, None, run.__self__.setdefault(_CLEARED, {})
        ):
            return self.step(type(obj))(obj, run, depth)
        return self.passing_on(type(obj))(obj, run, depth)

    def _under_own_keep(self, plan: Plan, own_keep: Callable[..., Any]) -> Step:
        """The step for a class whose instances bring Keep rules along, as a `Packed` does."""
        given = {entry.key: Keep(entry.value.flags) for entry in members_of(self.rules.keep)}

        def step(obj: object, run: BoundMover, depth: Depth) -> object:
            walk = self.under(keeping(self.rules, own_keep(obj, given)))
            return walk.cached(type(walk).enter, plan.cls)(obj, run, depth)

        return step

    def _by_own_to(self, own_to: OwnTo) -> Step:
        """The step that calls an object's own `.to`.

        A part of the target that the method does not take is applied to the result's children. So
        after `to(self, device)`, the walk still does the cast.
        """
        target, rest = self.target, target_without(self.target, own_to.takes)
        takes_a_part = rest != target
        is_called = (self.has_full_target and not self.setting.is_partial) or takes_a_part

        def step(obj: object, run: BoundMover, depth: Depth) -> object:
            moved = own_to.call(obj, target) if is_called else obj
            if own_to.is_inherited:
                check_rebuilt(obj, moved)
            if rest.device is None and rest.dtype is None:
                return moved
            order = self.setting._replace(target=rest, is_partial=True)
            walk = self.of(order, self.rules._replace(flags=0))
            return walk.derived_step(type(moved))(moved, walk.bound(run.__self__), depth)

        return step


def _has_flags(flags: int, mark: Mark) -> bool:
    return bool(mark.flags & flags)


class _Rehearsal(Move):
    """A move that touches no tensor, builds no container and calls no object's own transfer."""

    def __init__(self, order: Order, rules: Rules) -> None:
        super().__init__(order, rules)
        self.refuses_at_once = True

    def usual(self) -> None:
        return None

    def derive(self, plan: Plan) -> Step:
        return leave if plan.is_tensor or "transfer" in plan.operations else super().derive(plan)

    def enter(self, plan: Plan) -> Step:
        lanes, contents = self.lanes(plan), plan.contents()
        loop, are_all_skipped = folding(plan, lanes), lanes.skipped.issuperset
        return lambda obj, run, depth: (
            are_all_skipped(map(type, contents(obj))) or loop(obj, run, depth)
        )

    def by_own_transfer(self, plan: Plan) -> Step:
        """The checks for an object that moves itself, or `leave` if there are none."""
        own_to, asked = plan.own_to, change_flags(self.target.device, self.target.dtype)
        # The parts of the target that the object applies itself. No `keep=` key can reach its
        # fields for those parts. The other parts are applied to its children by a walk.
        done_by_object = (
            asked if own_to is None or "transfer" in plan.operations else asked & own_to.takes
        )
        checks: list[Step] = []
        if done_by_object != asked:
            rest = self.under(self.rules._replace(flags=self.rules.flags | done_by_object))
            checks.append(rest.derived_step(plan.cls))
        keep, is_ignored = self.rules.keep, partial(_has_flags, done_by_object | AS_IS)
        if has_value(keep, is_ignored):
            checks.append(lambda obj, *_: refuse_keys_inside("keep", obj, keep, is_ignored))
        if is_training_state(plan.cls):
            checks.append(lambda obj, run, depth: run.__self__.setdefault(_MET_OPTIMIZER))
        if own_to is not None and own_to.takes & done_by_object & DTYPE:
            checks.append(lambda obj, *_: check_own_cast(obj, self.target.dtype))

        def step(obj: object, run: BoundMover, depth: Depth) -> None:
            for check in checks:
                check(obj, run, depth)

        return step if checks else leave


def _rehearse_batch(memo: Memo, depth: Depth) -> None:
    """Rehearse the whole batch, from a step at `depth` inside its move.

    If that step is below the top, then the move has entered the outermost object, and so must the
    rehearsal.
    """
    walk, batch = memo.pop(UNREHEARSED)
    try:
        walk.rehearse(batch, memo, bypasses_own_to=depth != 0)
    except TransferableError as error:
        locate(error)
        raise RehearsalRefusal(error) from None


def _then_waiting(step: Step) -> Step:
    """`step`, and then a wait for the copies to the host.

    The user's code that rebuilds a container may read its children, so they must be complete.
    """

    def waiting(obj: object, run: BoundMover, depth: Depth) -> object:
        new = step(obj, run, depth)
        wait_for_host_copies(run.__self__)
        return new

    return waiting
