"""`batch_size`."""

from collections.abc import Iterator
from typing import Any

from transferable._core.cache import plan_of
from transferable._core.errors import StructureError, show
from transferable._core.keep import AS_IS, LIST, WHOLE, KeepRules
from transferable._core.paths import ROOT, Path, extend
from transferable._core.trail import MAX_DEPTH, passed, too_deep
from transferable._engine.entry import entry_point
from transferable._engine.scope import Scope, scope_for
from transferable._ops.rows.rows import is_listed, looks_collated, may_have_rows


@entry_point
def batch_size(batch: Any, *, keep: KeepRules | None = None) -> int:
    """The number of samples in a batch.

    A type's own ``batch_size`` operation speaks for it, as for a batch of graphs. Otherwise it
    is the leading dimension of the tensors, which must agree.

    Raises:
        StructureError: Two parts disagree, or nothing has a leading dimension.
    """
    return size_of(batch, scope_for(keep))


def size_of(batch: Any, scope: Scope, *, by_own: bool = True, by_lists: bool = False) -> int:
    """`by_lists` lets plain lists decide where there is no tensor to ask."""
    size = _agreed(_Counter(lists=False).sizes(batch, scope, ROOT, by_own=by_own))
    if size is None and by_lists:
        size = _agreed(_Counter(lists=True).sizes(batch, scope, ROOT, by_own=by_own))
    if size is None:
        raise StructureError(
            "the batch size is unknown, since no tensor has a leading dimension. Mark a list that "
            "has one item per sample Keep.LIST."
        )
    return size


def _agreed(sizes: Iterator[tuple[Path, int]]) -> int | None:
    first_path, first = next(sizes, (ROOT, None))
    for path, size in sizes:
        if size != first:
            raise StructureError(
                f"the batch size is unclear: {show(first_path)} has {first} rows and {show(path)} "
                f"has {size}. Mark a field Keep.WHOLE if it belongs to the whole batch, or "
                "Keep.LIST if it is a list with one item per sample."
            )
    return first


class _Counter:
    def __init__(self, *, lists: bool) -> None:
        self.lists = lists

    def sizes(
        self, obj: Any, scope: Scope, path: Path, *, by_own: bool = True
    ) -> Iterator[tuple[Path, int]]:
        if scope.flags & (WHOLE | AS_IS):
            return
        plan = plan_of(type(obj))
        if scope.flags & LIST and is_listed(obj, plan):
            yield path, len(obj)
        elif by_own and "batch_size" in plan.batching:
            yield path, plan.batching["batch_size"](obj)
        elif plan.is_tensor:
            if obj.ndim:
                yield path, obj.size(0)
        elif self.lists and may_have_rows(obj, plan) and not looks_collated(obj):
            yield path, len(obj)
        elif not plan.is_leaf:
            if len(path) >= MAX_DEPTH:
                raise too_deep()
            for key, child in plan.children(obj).items():
                label = plan.label(key)
                try:
                    yield from self.sizes(child, scope.below(plan, key), extend(path, key, label))
                except Exception as error:
                    passed(error, obj, key, label)
                    raise
