"""Checking that every tensor arrived."""

from collections.abc import Callable, Iterator

from torch import Tensor

from transferable._devices.tensors import arrival_test, masked
from transferable._dispatch.form import Target
from transferable._dispatch.plan import Plan
from transferable._inspect.survey import Place, Survey
from transferable._inspect.unreached import STREAMS, remedy_for
from transferable._messages.errors import LeftBehindError, show
from transferable._messages.formatting import brief, instance_of, plural
from transferable._rules.keep import AS_IS
from transferable._rules.rules import Rules
from transferable._walk.walk import Step


class _Absentees(Survey[Target]):
    """A survey of the tensors that are not at the target."""

    def choose(self, plan: Plan) -> Step:
        # A declared leaf with a registered transfer, such as an optimizer, knows what must stay.
        is_choice = plan.is_users_choice or (plan.is_sealed and plan.moves_itself)
        is_exempt = is_choice and plan.own_to is None
        if is_exempt:
            return self.untouched()
        is_stream = plan.is_leaf and not plan.moves_itself and issubclass(plan.cls, STREAMS)
        return _cannot_tell if is_stream and not self.rules.flags & AS_IS else super().choose(plan)

    def filter_for(self, flags: int) -> Callable[[Tensor], bool]:
        return arrival_test(Target() if flags & AS_IS else masked(self.setting, flags))


def _cannot_tell(stream: object, *_: object) -> None:
    raise LeftBehindError(
        f"strict=True cannot see what {instance_of(type(stream))} would yield. Pass a list of its "
        "items, or mark its field Keep.AS_IS. To move a stream of batches, use prefetch."
    )


def check_arrival(result: object, target: Target, rules: Rules) -> None:
    root = _Absentees.of(target, rules).survey(result)
    if root is None:
        return
    strays = list(_strays(root, root, is_handlers_choice=False))
    if strays:
        lines = [f"  {show(p.path)}: {brief(p.value)} on {p.value.device}" for p, _ in strays]
        remedies = dict.fromkeys(_remedy(owner) for _, owner in strays)
        goal = " as ".join(str(part) for part in target[:2] if part is not None)
        heading = f"{plural(len(strays), 'tensor')} did not arrive at {goal}:"
        raise LeftBehindError("\n".join([heading, *lines, *remedies]))


def _strays(
    place: Place, owner: Place, *, is_handlers_choice: bool
) -> Iterator[tuple[Place, Place]]:
    """Each stray tensor, with the object that should have moved it."""
    plan = place.plan
    if place.is_tensor:
        if place.is_hidden or not is_handlers_choice:
            yield place, owner
        return
    if plan.own_to is not None:
        is_handlers_choice = False
    elif not plan.is_leaf and not is_handlers_choice:
        is_handlers_choice = plan.follows_target(place.value)
    for child in place.inside:
        is_responsible = child.is_hidden or plan.moves_itself or not plan.form.is_transparent
        responsible = place if is_responsible and owner.plan.own_to is None else owner
        yield from _strays(child, responsible, is_handlers_choice=is_handlers_choice)


def _remedy(owner: Place) -> str:
    name = owner.plan.cls.__qualname__
    register = f"register_attributes({name}), or describe it with register_collection"
    if owner.plan.moves_itself:
        return f"{name} moves itself and left tensors behind. Fix its .to, or call {register}."
    if owner.plan.is_leaf:
        return f"No walk enters {instance_of(owner.plan.cls)}. {remedy_for(owner.plan.cls)}"
    return (
        f"{name} holds tensors that its description does not move. Hand them to visit(), describe "
        "the objects that hold them with register_attributes or register_collection, or mark "
        "them with a Keep rule."
    )
