"""The walk that detaches. Its `run` detaches one tensor, and carries the call's `notes`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from transferable._dispatch.own_to import Bodies
from transferable._dispatch.plan import Plan
from transferable._inspect.unreached import Unreached
from transferable._rules.keep import AS_IS
from transferable._tree.apply import Map
from transferable._walk.depth import Depth
from transferable._walk.walk import Step, leave


class _Attached(Unreached[str]):
    def may_stay(self, flags: int) -> Callable[[Tensor], bool]:
        return lambda tensor: bool(flags & AS_IS) or not tensor.requires_grad

    def derive(self, plan: Plan) -> Step:
        # A module or an optimizer is no result of a computation, and must go on training.
        is_trained = plan.is_leaf and "transfer" in plan.operations and not plan.is_users_choice
        return leave if is_trained else super().derive(plan)


class Detach(Map):
    def derive(self, plan: Plan) -> Step:
        step = super().derive(plan)
        if not plan.is_leaf or issubclass(plan.cls, Tensor):
            return step
        if callable(getattr(plan.cls, "detach", None)) and not plan.is_users_choice:
            return self._by_own_method(plan)
        return _after(self._attached().derive(plan), step)

    def inert(self) -> Step:
        def step(obj: object, run: Any, depth: Depth) -> object:
            is_attached = self._attached().stray_in(obj, None, run.notes)
            return self.step(type(obj))(obj, run, depth) if is_attached else obj

        return step

    def _attached(self) -> _Attached:
        return _Attached.of("it would stay in the autograd graph", self.rules)

    def _by_own_method(self, plan: Plan) -> Step:
        attached = self._attached()

        def step(obj: Any, run: Any, depth: Depth) -> object:
            # A file has a `detach` too, so the method is called only where there is a need.
            if not attached.stray_in(obj, plan, run.notes):
                return obj
            if depth == 0 and Bodies(plan.cls, "detach").is_running_on(obj):
                attached.walk(obj, run.notes)
            detached = obj.detach()
            return obj if detached is None else detached

        return step


def _after(check: Step, step: Step) -> Step:
    def checked(obj: object, run: Any, depth: Depth) -> object:
        check(obj, run.notes, depth)
        return step(obj, run, depth)

    return step if check is leave else checked
