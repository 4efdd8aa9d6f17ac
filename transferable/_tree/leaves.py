"""Listing the leaves of a batch."""

from typing import Any

from torch import Tensor

from transferable._dispatch.plan import Plan
from transferable._messages.paths import TOP, Path, path_at
from transferable._tree.zips import MapWithPath, links
from transferable._walk.entry import entry_point
from transferable._walk.map_loops import folding
from transferable._walk.selector import Selecting
from transferable._walk.walk import Step
from transferable._walk.zip_loops import zip_folding


@entry_point
def leaves(batch: Any, *, on: Any = Tensor, exclude: Any = ()) -> list[Any]:
    """The selected leaves, in the order that :func:`apply` visits them."""
    found: list[Any] = []
    Leaves.selecting(on, exclude).walk(batch, found.append)
    return found


def leaves_with_paths(batch: object, *, on: Any = Tensor) -> list[tuple[Path, Any]]:
    found: list[tuple[Path, Any]] = []
    _WithPaths.of((on, ())).walk(batch, TOP, lambda x, link: found.append((path_at(link), x)))
    return found


class Leaves(Selecting):
    def enter(self, plan: Plan) -> Step:
        return folding(plan, self.lanes(plan))


class _WithPaths(MapWithPath):
    def enter(self, plan: Plan) -> Step:
        return zip_folding(plan, self.lanes(plan), links)
