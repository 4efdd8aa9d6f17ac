"""The general way to map a batch: slower than a table, but it knows each child's key."""

from collections.abc import Hashable
from typing import Any

from transferable._core.derive import as_visitor, check_rebuilt
from transferable._core.plan import Plan
from transferable._core.protocols import Target
from transferable._core.trail import MAX_DEPTH, passed, too_deep


class Walker:
    __slots__ = ()

    def step(self, obj: Any, depth: int) -> Any:
        """What takes the place of `obj`."""
        raise NotImplementedError

    def below(self, plan: Plan, key: Hashable) -> "Walker | None":
        """The walker for a child, or None to leave the child as it is."""
        raise NotImplementedError

    def settle(self) -> None:
        """Called before a new child is handed to user code."""

    def descend(self, obj: Any, plan: Plan, depth: int, target: Target | None = None) -> Any:
        if depth >= MAX_DEPTH:
            raise too_deep()

        def visit(key: Hashable, child: Any) -> Any:
            walker = self.below(plan, key)
            if walker is None:
                return child
            try:
                new = walker.step(child, depth + 1)
            except Exception as error:
                passed(error, obj, key, plan.label(key))
                raise
            if not plan.is_native:
                self.settle()
            return new

        return check_rebuilt(obj, plan.map(obj, as_visitor(visit, target)))
