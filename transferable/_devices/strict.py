"""The check of `strict=True`: that every tensor in the result of a transfer has arrived.

A *spot* is one value in the result, with its path and rules. A *stray* is a tensor that should have
changed and did not. Its *owner* is the class that should have moved it, and decides which remedy
the error offers.
"""

from collections.abc import Iterator
from functools import partial

from transferable._devices.tensors import has_arrived
from transferable._dispatch.form import Target
from transferable._dispatch.plan import Plan
from transferable._inspect.survey import Spot, Survey
from transferable._inspect.unreached import LAZY_SOURCES, remedy_for
from transferable._messages.errors import LeftBehindError, at, show
from transferable._messages.formatting import brief, instance_of, plural
from transferable._rules.keep import AS_IS
from transferable._rules.rules import Rules


def check_arrival(result: object, target: Target, rules: Rules) -> None:
    """Raise one error that lists every stray in `result`."""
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
    """Each tensor at or beneath `spot` that nobody chose to leave, with its owner.

    `is_handlers_choice` says that a handler above `spot` reads the target. Such a handler may
    leave a child behind on purpose, so only the tensors that it hides are held against it.
    """
    plan = spot.plan
    if _is_exempt(spot):
        return
    if plan.is_tensor:
        if spot.hidden_at or not is_handlers_choice:
            yield spot, owner
        return
    _refuse_lazy_source(spot)
    if not (children := spot.inside + survey.hidden_in(spot)):
        return
    if plan.own_to is not None:
        is_handlers_choice = False
    elif plan.may_follow_target and not is_handlers_choice:
        is_handlers_choice = plan.follows_target(spot.value)
    for child in children:
        childs_owner = _owner_of(child, plan, owner)
        yield from _meant_to_move(
            survey, child, childs_owner, is_handlers_choice=is_handlers_choice
        )


def _is_exempt(spot: Spot) -> bool:
    """Whether the tensors in a value may stay where they are.

    They may under Keep.AS_IS, in a class that the user declared a leaf, and in one with a
    registered transfer: an optimizer, for one, knows that its step counts stay on the host.
    """
    plan = spot.plan
    if spot.rules.flags & AS_IS:
        return True
    decides_for_itself = plan.user_decides_moves or (plan.is_registered_leaf and plan.moves_itself)
    return decides_for_itself and plan.own_to is None


def _refuse_lazy_source(spot: Spot) -> None:
    """Refuse an iterator or a DataLoader, whose items cannot be checked without using them up."""
    plan = spot.plan
    if plan.is_leaf and not plan.moves_itself and issubclass(plan.cls, LAZY_SOURCES):
        problem = (
            f"strict=True cannot see what {instance_of(plan.cls)} would yield. Pass a list of its "
            "items, or mark its field Keep.AS_IS. To move a stream of batches, use prefetch."
        )
        raise at(spot.path, LeftBehindError(problem))


def _owner_of(child: Spot, parent: Plan, parents_owner: Plan) -> Plan:
    """The class to blame if `child` stays behind.

    The outermost class with its own `.to` answers for all beneath it. Otherwise the parent does,
    unless it is a plain container, such as a dict, that shows `child` to the walk.
    """
    if parents_owner.own_to is not None:
        return parents_owner
    is_parents_work = child.hidden_at or parent.moves_itself or not parent.form.is_transparent
    return parent if is_parents_work else parents_owner


def _remedy(owner: Plan) -> str:
    """The advice for the strays of one owner."""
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
