"""Listing the leaves of a batch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from transferable._core.cache import plan_of
from transferable._core.paths import Path, extend
from transferable._core.trail import MAX_DEPTH, passed, too_deep
from transferable._engine.entry import entry_point
from transferable._engine.selector import Selector, selector_for


@entry_point
def leaves(batch: Any, *, on: Any = Tensor, exclude: Any = ()) -> list[Any]:
    """The selected leaves, in the order that :func:`apply` visits them."""
    found: list[Any] = []
    _gather(batch, selector_for(on, exclude), None, found.append, 0)
    return found


def leaves_with_paths(batch: Any, *, on: Any = Tensor) -> list[tuple[Path, Any]]:
    found: list[tuple[Path, Any]] = []
    _gather(batch, selector_for(on, ()), Path(), found.append, 0)
    return found


def _gather(
    obj: Any, selector: Selector, path: Path | None, add: Callable[[Any], None], depth: int
) -> None:
    if selector.takes(obj):
        add(obj if path is None else (path, obj))
        return
    plan = plan_of(type(obj))
    if plan.is_leaf:
        return
    if depth >= MAX_DEPTH:
        raise too_deep()
    for key, child in plan.children(obj).items():
        below = selector.below(plan, key)
        if below is not None:
            child_path = None if path is None else extend(path, key, plan.label(key))
            try:
                _gather(child, below, child_path, add, depth + 1)
            except Exception as error:
                passed(error, obj, key, plan.label(key))
                raise
