"""`apply`, `apply_with_path` and `leaves`: calling a function on the selected leaves of a batch.

A *walk* is one such operation, and holds a *step* for each class: the function that handles an
instance. `_walk/walk.py` defines both.
"""

from __future__ import annotations

from abc import get_cache_token
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._dispatch import cache
from transferable._dispatch.plan import Plan
from transferable._messages.errors import locate
from transferable._messages.formatting import instance_of
from transferable._messages.paths import TOP, Link, Path, path_at
from transferable._private_torch import PYTREE_NODES
from transferable._tree.zips import Fn, MapWithPath, Zip, ZipMany, ZipWithPath
from transferable._walk.map_loops import folding, rebuilding
from transferable._walk.selector import TENSORS, Selecting
from transferable._walk.walk import Step, entry_point

T = TypeVar("T")


class Map(Selecting):
    """The walk that rebuilds a batch with `fn(leaf)` in place of each selected leaf."""

    def enter(self, plan: Plan) -> Step:
        return rebuilding(plan, self.lanes(plan))


# Python has one empty tuple, so `is` recognises the default of `exclude`.
_NO_EXCLUSION = ()
_allocate = object.__new__
_MAP, _ZIP, _ZIP_MANY = Map.of(TENSORS), Zip.of(TENSORS), ZipMany.of(TENSORS)
_WITH_PATH = MapWithPath.of(TENSORS)


def apply(
    fn: Callable[..., Any], batch: T, /, *others: Any, on: Any = Tensor, exclude: Any = ()
) -> T:
    """Call `fn` on each tensor of a batch, and return a new batch of the results.

    The values that `fn` gets are the *leaves*. They are tensors, unless `on` selects others.

    With `others`, the batches are zipped: ``fn(leaf, *other_leaves)``. Mappings pair by key,
    records by field and sequences by position. The result has the first batch's classes, order
    and unselected values. To index a batch, use :func:`take`, which reorders its lists too.

    Args:
        fn: The function to call on each leaf.
        batch: Any nesting of supported types. It is not changed.
        others: Batches of the same structure.
        on: What counts as a leaf, as for ``isinstance``. A match wins over entering a container.
        exclude: What does not, even if it matches `on`. An excluded container is still entered.

    Raises:
        StructureError: The batches differ in keys, lengths or kinds, or a leaf meets ``None``.

    Example:
        >>> import torch, transferable as tr
        >>> batch = {"x": torch.tensor([1, 2]), "meta": {"y": torch.tensor(3), "name": "a"}}
        >>> tr.apply(lambda x: x * 10, batch)
        {'x': tensor([10, 20]), 'meta': {'y': tensor(30), 'name': 'a'}}
        >>> tr.apply(torch.add, batch, batch)
        {'x': tensor([2, 4]), 'meta': {'y': tensor(6), 'name': 'a'}}
        >>> tr.apply(str.upper, batch, on=str)["meta"]["name"]
        'A'
    """
    result: T
    if not callable(fn):
        raise _not_a_function(fn)
    if on is not Tensor or exclude is not _NO_EXCLUSION or is_dynamo_compiling():
        result = _apply_with_selection(fn, batch, others, on, exclude)
        return result
    # For the default selection, the rest inlines `entry_point` and `Walk.walk`, to save the calls.
    if get_cache_token() + len(PYTREE_NODES) != cache.outside_state:  # type: ignore[operator]
        cache.refresh()
    try:
        if not others:
            result = (_MAP.steps.get(type(batch)) or _MAP.step(type(batch)))(batch, fn, 0)
        elif len(others) == 1:
            step = _ZIP.steps.get(type(batch)) or _ZIP.step(type(batch))
            result = step(batch, others[0], fn, 0)
        else:
            step = _ZIP_MANY.steps.get(type(batch)) or _ZIP_MANY.step(type(batch))
            result = step(batch, others, _ZIP_MANY.spreading(fn, len(others)), 0)
    except Exception as error:
        locate(error)
        raise
    return result


@entry_point
def _apply_with_selection(fn: Fn, batch: object, others: tuple[Any, ...], *selection: Any) -> Any:
    if len(others) > 1:
        walk = ZipMany.selecting(*selection)
        return walk.walk(batch, others, walk.spreading(fn, len(others)))
    return (Zip if others else Map).selecting(*selection).walk(batch, *others, fn)


def apply_with_path(
    fn: Callable[..., Any], batch: T, /, *others: Any, on: Any = Tensor, exclude: Any = ()
) -> T:
    """Call ``fn(path, leaf)`` on each tensor of a batch, and return a new batch of the results.

    The :class:`Path` says where the leaf lies. All else is as for :func:`apply`, and with `others`
    the call is ``fn(path, leaf, *other_leaves)``.

    Example:
        >>> import torch, transferable as tr
        >>> batch = {"x": torch.rand(2, 3), "meta": {"ids": torch.arange(2)}}
        >>> tr.apply_with_path(lambda path, x: f"{path} is {x.ndim}-D", batch)
        {'x': "['x'] is 2-D", 'meta': {'ids': "['meta']['ids'] is 1-D"}}
    """
    if not callable(fn):
        raise _not_a_function(fn)
    result: T
    if others:
        result = _zip_with_path(fn, batch, others, on, exclude)
        return result

    def run(leaf: object, link: Link) -> object:
        path = _allocate(Path)  # This inlines `path_at`, to save a call for each leaf.
        path._link = link
        return fn(path, leaf)

    if on is Tensor and exclude is _NO_EXCLUSION and not is_dynamo_compiling():
        cache.refresh()
        walk = _WITH_PATH
    else:
        walk = MapWithPath.selecting(on, exclude)
    try:
        result = (walk.steps.get(type(batch)) or walk.step(type(batch)))(batch, TOP, run, 0)
    except Exception as error:
        locate(error)
        raise
    return result


@entry_point
def _zip_with_path(fn: Fn, batch: object, others: tuple[Any, ...], *selection: Any) -> Any:
    walk = ZipWithPath.selecting(*selection)

    def run(leaf: object, companion: tuple[Link, tuple[Any, ...]]) -> object:
        link, twins = companion
        return walk.spreading(partial(fn, path_at(link)), len(twins))(leaf, twins)

    return walk.walk(batch, (TOP, others), run)


def _not_a_function(fn: object) -> TypeError:
    """Swapped arguments would pass in silence, since a function is a batch with no tensors."""
    return TypeError(
        f"the function comes first and then the batch, but got {instance_of(type(fn))} first."
    )


@entry_point
def leaves(batch: Any, *, on: Any = Tensor, exclude: Any = ()) -> list[Any]:
    """Return a list of all the tensors in a batch, in the order that :func:`apply` visits them.

    `on` and `exclude` select other values than tensors, as for :func:`apply`.

    Example:
        >>> import torch, transferable as tr
        >>> batch = {"x": torch.tensor([1, 2]), "meta": {"y": torch.tensor(3), "name": "a"}}
        >>> tr.leaves(batch)
        [tensor([1, 2]), tensor(3)]
        >>> tr.leaves(batch, on=str)
        ['a']
    """
    found: list[Any] = []
    Leaves.selecting(on, exclude).walk(batch, found.append)
    return found


class Leaves(Selecting):
    """The walk that calls a function on each selected leaf, and rebuilds nothing."""

    def enter(self, plan: Plan) -> Step:
        return folding(plan, self.lanes(plan))
