"""Refusing tensors that an operation would pass over, because they are inside unknown objects.

An object is *unknown* if nothing describes its structure, so that no walk enters it. A *stray* is a
tensor inside such an object that the operation would have to change: for a move to a GPU, one on
the host. Its *fate* is the clause of the error that says what would go wrong, such as "it would
stay a tensor".
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.data import DataLoader

from transferable._dispatch.plan import Plan
from transferable._dispatch.search import Steps, is_searchable, may_hide_tensors, search
from transferable._inspect.survey import Survey, path_of, rules_at
from transferable._messages.errors import LeftBehindError, at
from transferable._messages.formatting import brief, instance_of
from transferable._messages.paths import TOP, field_label, item_label, join
from transferable._rules.keep import AS_IS, DEVICE, DTYPE
from transferable._rules.rules import NO_RULES, Rules
from transferable._walk.depth import Depth

# The objects that one call need not search again. `search` notes those with no tensor by id, and a
# `StrayFinder` those with no stray by `(id, finder)`. Each call starts with an empty dict.
Cleared: TypeAlias = dict[Any, Any]

# The classes that make their items on demand, so that a search cannot see the items.
LAZY_SOURCES = (Iterator, DataLoader)


def is_unknown(plan: Plan) -> bool:
    """Whether a class is a leaf that could hide tensors, and the user did not declare it one."""
    is_declared = plan.user_decides_moves and not plan.moves_itself
    if not plan.is_leaf or is_declared or issubclass(plan.cls, Tensor):
        return False
    if is_dynamo_compiling():
        return may_hide_tensors(plan.cls)
    return is_searchable(plan.cls) or issubclass(plan.cls, LAZY_SOURCES)


class StrayFinder:
    """Searches unknown objects for the strays of one operation.

    `may_stay(tensor, keep_flags)` says whether the operation can leave a tensor as it is.
    """

    def __init__(self, may_stay: Callable[[Tensor, int], bool], fate: str, rules: Rules) -> None:
        self._may_stay, self._fate, self._rules = may_stay, fate, rules

    def stray_in(
        self, obj: Any, plan: Plan | None, cleared: Cleared
    ) -> tuple[Steps, Tensor] | None:
        """The steps to the first stray in `obj`, and that stray. None if there is no stray."""
        if is_dynamo_compiling():
            return self._first_stray(_traced_search(obj), plan)
        if (id(obj), self) in cleared:
            return None
        stray = self._first_stray(search(obj, (), cleared).tensors, plan)
        if stray is None:
            cleared[id(obj), self] = obj
        return stray

    def check(self, obj: object, plan: Plan, cleared: Cleared, depth: Depth) -> None:
        """Refuse an unknown object that holds a stray, or a lazy source as the whole batch."""
        if depth == 0 and not is_dynamo_compiling() and issubclass(plan.cls, LAZY_SOURCES):
            raise LeftBehindError(
                f"no walk enters {instance_of(plan.cls)}. Pass a list of its items, or one "
                "batch at a time. To move a stream of batches, use prefetch."
            )
        if stray := self.stray_in(obj, plan, cleared):
            steps, tensor = stray
            problem = (
                f"this tensor, {brief(tensor)} on {tensor.device}, is inside "
                f"{instance_of(plan.cls)}, which no walk enters, so {self._fate}. "
                f"{remedy_for(plan)}"
            )
            raise at(path_of(steps), LeftBehindError(problem))

    def _first_stray(
        self, found: list[tuple[Steps, Tensor]], plan: Plan | None
    ) -> tuple[Steps, Tensor] | None:
        for steps, tensor in found:
            flags = rules_at(steps, plan, self._rules).flags
            if not (flags & AS_IS or self._may_stay(tensor, flags)):
                return steps, tensor
        return None


def refuse_unreached(
    batch: object,
    fate: str,
    rules: Rules = NO_RULES,
    may_stay: Callable[[Tensor, int], bool] = lambda tensor, flags: False,
) -> None:
    """Refuse any stray in `batch`, for an operation whose own walk has no `StrayFinder`.

    By default, every tensor in an unknown object is a stray.
    """
    cleared: Cleared = {}
    spots = Survey(ignores=lambda tensor: True).spots(batch, rules)
    for spot in {(id(each.value), each.rules): each for each in spots}.values():
        if is_unknown(spot.plan):
            stray_finder, is_inside = StrayFinder(may_stay, fate, spot.rules), spot.link is not TOP
            try:
                stray_finder.check(spot.value, spot.plan, cleared, int(is_inside))
            except LeftBehindError as error:
                error.path = join(spot.path, error.path)
                raise


def remedy_for(plan: Plan) -> str:
    """What to do about the tensors inside an unknown class."""
    if plan.cls.__module__ in ("builtins", "numpy") or plan.is_registered_leaf:
        return "Hold the tensors in a list or a dict, or mark the field Keep.AS_IS."
    name = plan.cls.__qualname__
    remedy = (
        f"Call register_attributes({name}), or describe it with register_collection. If its "
        f"tensors are meant to stay, call register_leaf({name}) or mark its field Keep.AS_IS."
    )
    if plan.own_to is None or plan.own_to.takes == DEVICE | DTYPE:
        return remedy
    missing = "dtype" if plan.own_to.takes & DEVICE else "device"
    return f"{remedy} For a transfer, its .to has no argument {missing}, which you could add."


def _traced_search(obj: Any, owners: tuple[object, ...] = ()) -> list[tuple[Steps, Tensor]]:
    """As much of a search as torch.compile can trace: lists, tuples, dicts and each `__dict__`.

    `owners` are the objects on the way to `obj`, to which an attribute may link back.
    """
    if isinstance(obj, Tensor):
        return [((), obj)]
    cls, items, label = type(obj), obj, item_label
    if cls not in (list, tuple, dict):
        has_attributes = may_hide_tensors(cls) and cls.__dictoffset__ != 0
        if not has_attributes or any([obj is owner for owner in owners]):  # noqa: C419
            return []
        items, label, owners = obj.__dict__, field_label, (*owners, obj)
    items = items if type(items) is dict else dict(enumerate(items))
    return [
        (((key, label(key)), *steps), tensor)
        for key, item in items.items()
        if not isinstance(item, (str, int, float))  # Tracing a call for each would take long.
        for steps, tensor in _traced_search(item, owners)
    ]
