"""Finding what a transfer would get wrong, before it changes anything in place."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._devices.tensors import arrival_test, changes, masked
from transferable._devices.training import check_optimizers, check_own_cast, is_training_state
from transferable._dispatch.form import Target
from transferable._dispatch.plan import Plan
from transferable._dispatch.search import QUICK, UNLIMITED
from transferable._inspect.unreached import Notes, Unreached
from transferable._rules.keep import AS_IS, DEVICE, DTYPE
from transferable._walk.depth import Depth
from transferable._walk.keys import refuse_keys_inside
from transferable._walk.walk import Step, leave

# The notes' key for whether the batch has an optimizer.
_TRAINS = "trains"


class Goal(NamedTuple):
    target: Target
    is_strict: bool = False


class Foresight(Unreached[Goal]):
    obeys = AS_IS | DEVICE | DTYPE

    def check(self, batch: object, notes: Notes, *, copies: bool = False) -> None:
        """Check all that is in a container."""
        self.derived_step(type(batch))(batch, notes, 0)
        if _TRAINS in notes:
            check_optimizers(batch, self.setting.target, self.rules, copies=copies)

    def fate(self) -> str:
        return "it would stay as it is"

    def budget(self) -> int:
        return UNLIMITED if self.setting.is_strict else QUICK

    def may_stay(self, flags: int) -> Callable[[Tensor], bool]:
        return arrival_test(Target() if flags & AS_IS else masked(self.setting.target, flags))

    def remedy(self, plan: Plan) -> str:
        if plan.own_to is None or plan.own_to.takes == DEVICE | DTYPE:
            return super().remedy(plan)
        missing = "dtype" if plan.own_to.takes & DEVICE else "device"
        return f"Its .to has no argument {missing}, so add one. Or: {super().remedy(plan)}"

    def derive(self, plan: Plan) -> Step:
        return leave if "transfer" in plan.operations else super().derive(plan)

    def choose(self, plan: Plan) -> Step:
        if self.rules.flags & AS_IS or not plan.moves_itself:
            return super().choose(plan)
        target, own_to = masked(self.setting.target, self.rules.flags), plan.own_to
        asked = changes(target.device, target.dtype)
        # What the object does itself, where no rule reaches. The rest goes through its structure.
        taken = asked if own_to is None or "transfer" in plan.operations else asked & own_to.takes
        rest = self.under(self.rules._replace(flags=self.rules.flags | taken))
        steps = [] if taken == asked else [rest.derived_step(plan.cls)]
        if not is_dynamo_compiling():
            steps += self._checks_of_mover(plan, taken)

        def step(obj: object, notes: Notes, depth: Depth) -> None:
            for each in steps:
                each(obj, notes, depth)

        return step if steps else leave

    def _checks_of_mover(self, plan: Plan, taken: int) -> list[Step]:
        steps: list[Step] = []
        if lost := tuple(entry for entry in self.rules.keep if entry.value.flags & (taken | AS_IS)):
            steps.append(lambda obj, *_: refuse_keys_inside("keep", obj, lost))
        if is_training_state(plan.cls):
            steps.append(lambda obj, notes, depth: notes.setdefault(_TRAINS))
        if plan.own_to is not None and plan.own_to.takes & taken & DTYPE:
            steps.append(lambda obj, *_: check_own_cast(obj, self.setting.target.dtype))
        return steps
