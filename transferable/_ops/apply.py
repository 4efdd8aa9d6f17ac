"""`apply` and `apply_with_path`."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._core.cache import refresh
from transferable._core.paths import Path
from transferable._core.trail import locate
from transferable._engine.entry import entry_point
from transferable._engine.mapping import Map
from transferable._engine.selector import Selector, selector_for
from transferable._engine.tables import TableCache
from transferable._engine.zipping import Zip

T = TypeVar("T")

_NOTHING = ()
_tables = TableCache()
_tensor_tables = _tables.get(Tensor, _NOTHING)


def apply(
    fn: Callable[..., Any], batch: T, /, *others: Any, on: Any = Tensor, exclude: Any = ()
) -> T:
    """Return a new batch with ``fn(leaf)`` in place of each selected leaf.

    With `others`, the batches are zipped: ``fn(leaf, *other_leaves)``. Mappings pair by key,
    records by field and sequences by position. The result has the first batch's classes, order
    and unselected values.

    Args:
        fn: The function to call on each leaf.
        batch: Any nesting of supported types. It is not changed.
        others: Batches of the same structure.
        on: What counts as a leaf, as for ``isinstance``. A match wins over entering a container.
        exclude: What does not, even if it matches `on`. An excluded container is still entered.

    Raises:
        StructureError: The batches differ in keys, lengths or kinds, or a leaf meets ``None``.
    """
    result: T
    if not callable(fn):
        raise _not_a_function(fn)
    if is_dynamo_compiling():
        return _walk(fn, batch, others, Selector(on, exclude), None)
    if on is Tensor and exclude is _NOTHING:
        refresh()
        tables = _tensor_tables
    else:
        tables = _tables.get(on, exclude)
    try:
        if not others:
            table = tables.map
            result = table.steps.get(type(batch), table.learn)(batch, fn, 0)
        elif len(others) == 1:
            table = tables.zip
            result = table.steps.get(type(batch), table.learn)(batch, others[0], fn, 0)
        else:
            result = Zip(fn, tables.selector).step(batch, others, 0)
    except Exception as error:
        locate(error)
        raise
    return result


@entry_point
def apply_with_path(
    fn: Callable[..., Any], batch: T, /, *others: Any, on: Any = Tensor, exclude: Any = ()
) -> T:
    """Like :func:`apply`, but call ``fn(path, leaf, *other_leaves)``. See :class:`Path`."""
    if not callable(fn):
        raise _not_a_function(fn)
    return _walk(fn, batch, others, selector_for(on, exclude), Path())


def _not_a_function(fn: object) -> TypeError:
    """Swapped arguments would pass in silence, since a function is a batch with no tensors."""
    return TypeError(
        f"the function comes first and then the batch, but got a {type(fn).__qualname__} first."
    )


def _walk(
    fn: Callable[..., Any], batch: T, others: tuple[Any, ...], selector: Selector, path: Path | None
) -> T:
    result: T = (
        Zip(fn, selector, path).step(batch, others, 0)
        if others
        else Map(fn, selector, path).step(batch, 0)
    )
    return result
