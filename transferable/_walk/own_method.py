"""The base of walks that leave an object to its own method, such as its `.pin_memory()`."""

from transferable._dispatch.own_to import Bodies
from transferable._dispatch.plan import Plan
from transferable._walk.depth import Depth
from transferable._walk.walk import Step, Walk


class ByOwnMethod(Walk[str]):
    """A walk whose setting is the name of a method. It does not enter an object that has it."""

    def by_method(self, plan: Plan) -> Step:
        """The step for an object that has the method."""
        raise NotImplementedError

    def choose(self, plan: Plan) -> Step:
        derived = super().choose(plan)
        if self.rules.flags or self.setting not in plan.operations:
            return derived
        bodies, own = Bodies(plan.cls, self.setting), self.by_method(plan)

        def step(obj: object, run: object, depth: Depth) -> object:
            # If the object's own method has called us, it wants the children walked.
            return (derived if depth == 0 and bodies.is_running_on(obj) else own)(obj, run, depth)

        return step
