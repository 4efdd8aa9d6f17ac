"""The operations that a type can override, and what each does when it is not overridden."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from transferable._core.derive import as_visitor, check_rebuilt
from transferable._core.plan import Plan
from transferable._core.protocols import Target, Visitor
from transferable._engine.scope import EVERYTHING
from transferable._engine.zipping import derived_zip
from transferable._ops.devices.accelerator import target_for
from transferable._ops.devices.move import Move
from transferable._ops.operation import operation
from transferable._ops.rows.collate import Collate
from transferable._ops.rows.concat import Concat
from transferable._ops.rows.size import size_of
from transferable._ops.rows.split import Split

T = TypeVar("T")


def _visitor(visit: Callable[..., Any]) -> Visitor:
    """Any callable will do for a visitor."""
    return as_visitor(lambda *arguments: visit(*arguments), getattr(visit, "target", None))


def _checked(obj: T, new: Any) -> T:
    checked: T = new if new is obj else check_rebuilt(obj, new)
    return checked


def _default_transfer(plan: Plan) -> Callable[[Any, Target], Any]:
    def transfer(obj: Any, target: Target) -> Any:
        move = Move(target_for(*target))
        return move.tensor(obj) if plan.is_tensor else move.delegate(obj, plan, 0)

    return transfer if plan.own_to is not None or plan.transfer is None else plan.transfer


def _default_batch_size(obj: Any) -> int:
    return size_of(obj, EVERYTHING, by_own=False)


def _default_collate(obj: Any, others: Sequence[Any]) -> Any:
    return Collate().join([obj, *others], EVERYTHING, 0, by_own=False)


def _default_split(obj: Any, sizes: Sequence[int]) -> Any:
    return Split(sizes).parts(obj, EVERYTHING, by_own=False)


def _default_concat(obj: Any, others: Sequence[Any]) -> Any:
    batches = [obj, *others]
    return Concat(batches, EVERYTHING).join(batches, EVERYTHING, 0, by_own=False)


@operation(lambda plan: plan.children)
def children(obj: Any) -> Mapping[Any, Any]:
    """The children of `obj`, by key. A leaf has none."""
    return children.dispatch(type(obj))(obj)


@operation(lambda plan: plan.rebuild)
def rebuild(obj: Any, children: Mapping[Any, Any]) -> Any:
    """A new object like `obj`, with these children."""
    return _checked(obj, rebuild.dispatch(type(obj))(obj, children))


@operation(lambda plan: plan.map)
def map(obj: Any, visit: Callable[..., Any]) -> Any:
    """A new object like `obj`, with ``visit(key, child)`` for each child."""
    return _checked(obj, map.dispatch(type(obj))(obj, _visitor(visit)))


@operation(lambda plan: plan.zip or derived_zip)
def zip(obj: Any, others: Sequence[Any], visit: Callable[..., Any]) -> Any:
    """Like `map`, with ``visit(key, child, *other_children)``."""
    return _checked(obj, zip.dispatch(type(obj))(obj, others, _visitor(visit)))


@operation(_default_transfer)
def transfer(obj: Any, target: Target) -> Any:
    """`obj` moved to a :class:`~transferable.Target`."""
    return _checked(obj, transfer.dispatch(type(obj))(obj, target))


@operation(lambda plan: plan.batching.get("batch_size", _default_batch_size))
def batch_size(obj: Any) -> int:
    """The number of samples in `obj`."""
    return batch_size.dispatch(type(obj))(obj)


@operation(lambda plan: plan.batching.get("collate", _default_collate))
def collate(obj: Any, others: Sequence[Any]) -> Any:
    """A batch of the samples ``[obj, *others]``."""
    return collate.dispatch(type(obj))(obj, others)


@operation(lambda plan: plan.batching.get("split", _default_split))
def split(obj: Any, sizes: Sequence[int]) -> Sequence[Any]:
    """One smaller batch for each size. The sizes add up to the batch size."""
    return split.dispatch(type(obj))(obj, sizes)


@operation(lambda plan: plan.batching.get("concat", _default_concat))
def concat(obj: Any, others: Sequence[Any]) -> Any:
    """The batches ``[obj, *others]`` as one."""
    return concat.dispatch(type(obj))(obj, others)
