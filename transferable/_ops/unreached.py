"""Warning of tensors that an operation passes over, because no walk reaches them."""

from collections.abc import Callable

from torch import Tensor

from transferable._core.errors import show, warn
from transferable._core.keep import AS_IS
from transferable._core.plan import Plan
from transferable._engine.walk import Step
from transferable._ops.survey import Survey


class _Unreached(Survey[None]):
    def filter_for(self, flags: int) -> Callable[[Tensor], bool]:
        return lambda tensor: bool(flags & AS_IS)

    def choose(self, plan: Plan) -> Step:
        is_settled = plan.is_tensor or (plan.is_users_choice and not plan.moves_itself)
        return self.untouched() if is_settled else super().choose(plan)


def warn_of_unreached(batch: object, fate: str) -> None:
    root = _Unreached.of(None).survey(batch)
    found = [(p, x) for p in root.everything() for x in p.inside if x.is_hidden] if root else []
    if found:
        owner, first = found[0]
        others = f" and {len(found) - 1} more" if len(found) > 1 else ""
        warn(
            UserWarning(
                f"no walk reaches the tensor at {show(first.path)}{others}, so {fate}. Describe "
                f"{owner.plan.cls.__qualname__} with register_attributes or register_collection, "
                "or mark its field Keep.AS_IS."
            )
        )
