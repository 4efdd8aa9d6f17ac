"""What a map and a zip carry with them."""

from collections.abc import Callable, Hashable
from typing import Any, Self

from transferable._core.paths import Path, extend
from transferable._core.plan import Plan
from transferable._core.table import Table
from transferable._engine.selector import Selector


class Selecting:
    """With a `path`, `fn` gets each leaf's path too. With a `table`, children take its steps."""

    __slots__ = ("fn", "path", "selector", "table")

    def __init__(
        self,
        fn: Callable[..., Any],
        selector: Selector,
        path: Path | None = None,
        table: Table | None = None,
    ) -> None:
        self.fn = fn
        self.selector = selector
        self.path = path
        self.table = table

    def below(self, plan: Plan, key: Hashable) -> Self | None:
        """The walk for a child, or None to leave the child as it is."""
        selector = self.selector.below(plan, key)
        if selector is None:
            return None
        if self.path is not None:
            return type(self)(self.fn, selector, extend(self.path, key, plan.label(key)))
        return self if selector is self.selector else type(self)(self.fn, selector)
