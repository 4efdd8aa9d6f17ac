"""A batch as a tree of spots, for code that has to name the things in it.

A *spot* is one value at one place in a batch. A *survey* makes the spots for all that a walk would
reach. A tensor is *hidden* if no walk reaches it, as in an attribute of an unknown object; a survey
finds those on request, by a search. `describe`, `strict=True` and several refusals read spots.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from transferable._dispatch.cache import holds_tensors, plan_of
from transferable._dispatch.form import Children
from transferable._dispatch.plan import Plan
from transferable._dispatch.search import PLAIN, Steps, search
from transferable._messages.errors import passed
from transferable._messages.paths import TOP, Link, Path, is_state, join, name_of, path_at
from transferable._rules.arguments import keeping
from transferable._rules.keep import AS_IS
from transferable._rules.patterns import length_of
from transferable._rules.rules import NO_RULES, Rules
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
        searches_state: Whether to enter an undeclared attribute whose only tensors are hidden.
        trusts_transfers: Whether to stay out of an object for which the user registered a transfer.
    """

    ignores: Callable[[Tensor], bool] | None = None
    searches_state: bool = True
    trusts_transfers: bool = False
    # The objects in which a search has found no tensor.
    _barren: dict[Any, object] = field(default_factory=dict, init=False)

    def of(self, batch: object, rules: Rules = NO_RULES) -> Spot | None:
        """The spot of the whole batch, or None if `ignores` leaves nothing in it."""
        return self._spot(batch, rules, TOP, 0)

    def spots(self, batch: object, rules: Rules) -> list[Spot]:
        """Every spot of the batch in one list, without those under Keep.AS_IS."""
        root = self.of(batch, rules)
        if root is None:
            return []
        return [each for each in root.with_descendants() if not each.rules.flags & AS_IS]

    def hidden_in(self, spot: Spot) -> list[Spot]:
        """A new spot for each hidden tensor in the value of `spot`."""
        obj, plan, declared = spot.value, spot.plan, spot.plan.declared_form
        # A transparent form lists all that is meant to move, so only what it lists is searched.
        listing = declared if declared and declared.is_transparent and not plan.own_to else None
        if listing is plan.form or spot.is_tensor or spot.rules.flags & AS_IS:
            return []
        reached = [id(each.value) for each in spot.with_descendants()]
        holder = obj if listing is None else listing.open(obj)[0]
        found = []
        for steps, tensor in search(holder, reached, self._barren).tensors:
            if listing is not None:
                (key, _), *rest = steps
                steps = ((key, plan.label(key)), *rest)
            rules = rules_at(steps, plan, spot.rules)
            found.append(Spot(tensor, plan_of(type(tensor)), rules, spot.link, [], steps))
        return found

    def _spot(self, obj: Any, rules: Rules, link: Link, depth: Depth) -> Spot | None:
        """The spot of `obj`, or None if `ignores` leaves nothing of interest in `obj`."""
        plan, ignores = plan_of(type(obj)), self.ignores
        is_trusted = self.trusts_transfers and plan.user_decides_moves
        if plan.is_leaf or rules.flags & AS_IS or is_trusted:
            return Spot(obj, plan, rules, link, [])
        # A list of numbers or strings, such as token ids, is passed over without a loop.
        if ignores and type(obj) in (list, tuple) and PLAIN.issuperset(map(type, obj)):
            return None
        rules, inside = self._enter(obj, plan, rules, link, depth)
        # Such a class, like dict, neither hides tensors nor has a transfer of its own.
        is_only_its_children = plan.form.is_transparent and not plan.moves_itself
        if ignores and is_only_its_children and not inside:
            return None
        return Spot(obj, plan, rules, link, inside)

    def _enter(
        self, obj: Any, plan: Plan, rules: Rules, link: Link, depth: Depth
    ) -> tuple[Rules, list[Spot]]:
        """The rules that hold inside the container `obj`, and the spots of its children."""
        if depth >= SHALLOW:
            depth = deeper(obj, depth)
        children, ignores = plan.form.open(obj)[0], self.ignores
        if rules.keep or plan.form.own_keep is not None:
            rules = _rules_inside(obj, plan, children, rules)
        inside: list[Spot] = []
        for key, child in children.items():
            cls = type(child)
            if ignores and (ignores(child) if cls is Tensor else cls in PLAIN):
                continue
            below = rules.below(plan, key) if rules.keep or plan.rules else rules
            # The key of an undeclared attribute is never a plain str.
            if type(key) is not str and self._is_inert(key, child, below):
                continue
            try:
                if spot := self._spot(child, below, (link, key, plan.label), depth + 1):
                    inside.append(spot)
            except Exception as error:
                passed(error, obj, key, plan.label(key))
                raise
        return rules, inside

    def _is_inert(self, key: Hashable, child: object, rules: Rules) -> bool:
        """Whether `child` is an undeclared attribute with no tensor in it, such as a logger.

        Such state may have cycles, so the survey enters it only for the sake of a tensor.
        """
        if not is_state(key) or rules.flags & AS_IS or holds_tensors(child):
            return False
        return not (self.searches_state and search(child, (), self._barren).tensors)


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
