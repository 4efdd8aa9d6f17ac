"""A batch as a tree of spots, for code that has to name the things in it.

A *spot* is one value at one place in a batch. A *survey* makes the spots for all that a walk would
reach. A tensor is *hidden* if no walk reaches it, as in an attribute of an unknown object; a survey
finds those on request, by a search. `describe`, `strict=True` and several refusals read spots.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from transferable._dispatch.cache import holds_tensors, plan_of
from transferable._dispatch.form import Children
from transferable._dispatch.plan import Plan
from transferable._dispatch.search import PLAIN, UNLIMITED, Steps, search
from transferable._messages.errors import passed
from transferable._messages.paths import TOP, Link, Path, is_state, join, name_of, path_at
from transferable._rules.arguments import keeping
from transferable._rules.keep import AS_IS
from transferable._rules.rules import NO_RULES, Rules, length_of
from transferable._walk.depth import SHALLOW, Depth, deeper


# Not attrs, since torch.compile traces parts of a strict transfer.
@dataclass(eq=False, slots=True)
class Spot:
    """One value, with its plan, the rules on it, the `link` to its place, and its children."""

    value: Any
    plan: Plan
    rules: Rules
    link: Link
    inside: list["Spot"]
    # Only for a hidden tensor: `link` then leads to the object that hides it, and these steps lead
    # on to the tensor.
    hidden_at: Steps = ()

    @property
    def path(self) -> Path:
        return join(path_at(self.link), path_of(self.hidden_at))

    @property
    def is_tensor(self) -> bool:
        """Whether the value is a tensor. Unlike in `Plan.is_tensor`, a declared leaf counts."""
        return self.plan.is_leaf and issubclass(self.plan.cls, Tensor)

    def with_descendants(self) -> Iterator["Spot"]:
        yield self
        for child in self.inside:
            yield from child.with_descendants()


@dataclass(eq=False, slots=True)
class Survey:
    """Makes the spots of one batch. It remembers its searches, so use it for one call only.

    Attributes:
        ignores: A test for the tensors that get no spot. If there is a test, numbers and strings
            get no spot either, nor does a container that is left empty.
        budget: How many values one search may look at.
        trusts_transfers: Whether to stay out of an object for which the user registered a transfer.
    """

    ignores: Callable[[Tensor], bool] | None = None
    budget: int = UNLIMITED
    trusts_transfers: bool = False
    # The objects in which a search has found no tensor.
    _barren: dict[Any, object] = field(default_factory=dict, init=False)

    def of(self, batch: object, rules: Rules = NO_RULES) -> Spot | None:
        """The spot of the whole batch, or None if `ignores` leaves nothing in it."""
        return self._spot(batch, rules, TOP, 0)

    def spots(self, batch: object, rules: Rules) -> list[Spot]:
        """Every spot of the batch in one list, without those under Keep.AS_IS."""
        root = self.of(batch, rules)
        return (
            [each for each in root.with_descendants() if not each.rules.flags & AS_IS]
            if root
            else []
        )

    def hidden_in(self, spot: Spot) -> list[Spot]:
        """A new spot for each hidden tensor in the value of `spot`."""
        obj, plan, declared = spot.value, spot.plan, spot.plan.declared
        # A transparent form lists all that is meant to move, so only what it lists is searched.
        listing = declared if declared and declared.is_transparent and not plan.own_to else None
        if listing is plan.form or spot.is_tensor or spot.rules.flags & AS_IS:
            return []
        reached = [id(each.value) for each in spot.with_descendants()]
        holder = obj if listing is None else listing.open(obj)[0]
        found = []
        for steps, tensor in search(holder, reached, self._barren, budget=self.budget).tensors:
            if listing is not None:
                (key, _), *rest = steps
                steps = ((key, plan.label(key)), *rest)
            rules = rules_at(steps, plan, spot.rules)
            found.append(Spot(tensor, plan_of(type(tensor)), rules, spot.link, [], steps))
        return found

    def _spot(self, obj: Any, rules: Rules, link: Link, depth: Depth) -> Spot | None:
        """The spot of `obj`, or None if `ignores` leaves nothing of interest in `obj`."""
        plan = plan_of(type(obj))
        if self._stops_at(plan, rules):
            return Spot(obj, plan, rules, link, [])
        if self.ignores and _is_list_of_plain_values(obj):
            return None
        if depth >= SHALLOW:
            depth = deeper(obj, depth)
        children = plan.form.open(obj)[0]
        rules = _rules_inside(obj, plan, children, rules)
        inside: list[Spot] = []
        for key, child in self._not_ignored(children):
            below = rules.below(plan, key) if rules.keep or plan.rules else rules
            if self._is_inert(key, child, below):
                continue
            try:
                if spot := self._spot(child, below, (link, key, plan.label), depth + 1):
                    inside.append(spot)
            except Exception as error:
                passed(error, obj, key, plan.label(key))
                raise
        is_dropped = self.ignores and not inside and _is_only_its_children(plan)
        return None if is_dropped else Spot(obj, plan, rules, link, inside)

    def _stops_at(self, plan: Plan, rules: Rules) -> bool:
        """Whether a value gets a spot but is not entered, as a tensor or a field under AS_IS."""
        if plan.is_leaf or rules.flags & AS_IS:
            return True
        return plan.is_users_choice and self.trusts_transfers

    def _not_ignored(self, children: Children) -> Iterable[tuple[Hashable, Any]]:
        """The keys and children that may get a spot: all of them, unless there is `ignores`."""
        ignores = self.ignores
        if ignores is None:
            return children.items()
        return [
            (key, child)
            for key, child in children.items()
            if not (ignores(child) if type(child) is Tensor else type(child) in PLAIN)
        ]

    def _is_inert(self, key: Hashable, child: object, rules: Rules) -> bool:
        """Whether `child` is an undeclared attribute with no tensor in it, such as a logger.

        Such state may have cycles, so the survey enters it only for the sake of a tensor.
        """
        if not is_state(key) or rules.flags & AS_IS or holds_tensors(child):
            return False
        return not search(child, (), self._barren, budget=self.budget).tensors


def _is_list_of_plain_values(obj: Any) -> bool:
    """Whether `obj` is a list or tuple of None, numbers, strings or bytes, such as token ids."""
    return type(obj) in (list, tuple) and PLAIN.issuperset(map(type, obj))


def _is_only_its_children(plan: Plan) -> bool:
    """Whether a class, like dict, neither hides tensors nor has a transfer of its own."""
    return plan.form.is_transparent and not plan.moves_itself


def _rules_inside(obj: object, plan: Plan, children: Children, rules: Rules) -> Rules:
    """`rules`, with those that `obj` brings along, and with negative positions counted out."""
    if plan.form.own_keep is not None:
        rules = keeping(rules, plan.form.own_keep(obj, {}))
    if rules.keep and plan.is_sequence:
        rules = rules.at_length(length_of(children))
    return rules


def path_of(steps: Steps) -> Path:
    """The path for the steps by which a search has found a tensor."""
    return Path(tuple([name_of(key) for key, _ in steps]), "".join([label for _, label in steps]))


def rules_at(steps: Steps, plan: Plan | None, rules: Rules) -> Rules:
    """The rules on a tensor that lies `steps` inside an object with that plan and those rules."""
    for key, _ in steps:
        rules, plan = rules.below(plan, key), None
    return rules
