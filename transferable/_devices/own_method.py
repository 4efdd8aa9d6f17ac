"""What `pin_memory` and `record_stream` share."""

from transferable._dispatch.plan import Plan
from transferable._dispatch.reentry import Bodies
from transferable._walk.depth import Depth
from transferable._walk.walk import Step, Walk


class ByOwnMethod(Walk[str]):
    """A walk that stops at tensors, and at objects that have the method that it is set to."""

    def at_end(self, plan: Plan) -> Step:
        raise NotImplementedError

    def choose(self, plan: Plan) -> Step:
        derived = super().choose(plan)
        if self.rules.flags or self.setting not in plan.operations:
            return derived
        bodies, own = Bodies(plan.cls, self.setting), self.at_end(plan)

        def step(obj: object, run: object, depth: Depth) -> object:
            # The method may be the one that called us, to have its object's structure walked.
            return (derived if depth == 0 and bodies.is_running_on(obj) else own)(obj, run, depth)

        return step
