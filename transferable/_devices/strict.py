"""Checking that every tensor arrived."""

from collections.abc import Iterator
from functools import partial

from transferable._devices.tensors import has_arrived
from transferable._dispatch.form import Target
from transferable._dispatch.plan import Plan
from transferable._inspect.survey import Spot, Survey
from transferable._inspect.unreached import STREAMS, remedy_for
from transferable._messages.errors import LeftBehindError, at, show
from transferable._messages.formatting import brief, instance_of, plural
from transferable._rules.keep import AS_IS
from transferable._rules.rules import Rules


def check_arrival(result: object, target: Target, rules: Rules) -> None:
    survey = Survey(ignores=partial(has_arrived, target), trusts_transfers=True)
    root = survey.of(result, rules)
    if root is None:
        return
    strays = [
        (spot, owner)
        for spot, owner in _meant_to_move(survey, root, root.plan, is_handlers_choice=False)
        if not has_arrived(target, spot.value, spot.rules.flags)
    ]
    if strays:
        lines = [f"  {show(p.path)}: {brief(p.value)} on {p.value.device}" for p, _ in strays]
        remedies = dict.fromkeys(_remedy(owner) for _, owner in strays)
        goal = " as ".join(str(part) for part in (target.device, target.dtype) if part is not None)
        heading = f"{plural(len(strays), 'tensor')} did not arrive at {goal}:"
        raise LeftBehindError("\n".join([heading, *lines, *remedies]))


def _meant_to_move(
    survey: Survey, spot: Spot, owner: Plan, *, is_handlers_choice: bool
) -> Iterator[tuple[Spot, Plan]]:
    """Each tensor that nobody chose to leave, with the class that should have moved it."""
    plan = spot.plan
    # A declared leaf, or one with a registered transfer such as an optimizer, knows what must stay.
    is_exempt = plan.is_users_choice or (plan.is_sealed and plan.moves_itself)
    if spot.rules.flags & AS_IS or (is_exempt and plan.own_to is None):
        return
    if plan.is_tensor:
        if spot.hidden_at or not is_handlers_choice:
            yield spot, owner
        return
    if plan.is_leaf and not plan.moves_itself and issubclass(plan.cls, STREAMS):
        problem = (
            f"strict=True cannot see what {instance_of(plan.cls)} would yield. Pass a list of its "
            "items, or mark its field Keep.AS_IS. To move a stream of batches, use prefetch."
        )
        raise at(spot.path, LeftBehindError(problem))
    if not (children := spot.inside + survey.hidden_in(spot)):
        return
    if plan.own_to is not None:
        is_handlers_choice = False
    elif plan.may_follow_target and not is_handlers_choice:
        is_handlers_choice = plan.follows_target(spot.value)
    for child in children:
        is_responsible = child.hidden_at or plan.moves_itself or not plan.form.is_transparent
        responsible = plan if is_responsible and owner.own_to is None else owner
        yield from _meant_to_move(survey, child, responsible, is_handlers_choice=is_handlers_choice)


def _remedy(owner: Plan) -> str:
    name = owner.cls.__qualname__
    register = f"register_attributes({name}), or describe it with register_collection"
    if owner.moves_itself:
        return f"{name} moves itself and left tensors behind. Fix its .to, or call {register}."
    if owner.is_leaf:
        return f"No walk enters {instance_of(owner.cls)}. {remedy_for(owner)}"
    return (
        f"{name} holds tensors that its description does not move. Hand them to visit(), describe "
        "the objects that hold them with register_attributes or register_collection, or mark "
        "them with a Keep rule."
    )
