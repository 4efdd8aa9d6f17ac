"""The operations that a type can override, and what each does when it is not overridden."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from transferable._devices.accelerator import target_for
from transferable._devices.move import Move, Order
from transferable._dispatch.cache import plan_of
from transferable._dispatch.derive import as_visitor, check_rebuilt
from transferable._dispatch.plan import Plan
from transferable._dispatch.protocols import Target, Visitor
from transferable._rows.collate import derived_collate
from transferable._rows.derived import (
    derived_batch_size,
    derived_concat,
    derived_put,
    derived_split,
    derived_take,
    derived_uncollate,
)
from transferable._rows.index import Index, picks_for
from transferable._walk.operation import operation
from transferable._walk.pairing import columns

T = TypeVar("T")


def _visitor(visit: Callable[..., Any]) -> Visitor:
    """Any callable will do for a visitor."""
    return as_visitor(lambda *arguments: visit(*arguments), getattr(visit, "target", None))


def _checked(obj: T, new: Any) -> T:
    checked: T = new if new is obj else check_rebuilt(obj, new)
    return checked


def _registered_or(name: str, derived: Callable[..., Any]) -> Callable[[Plan], Any]:
    return lambda plan: plan.operations.get(name, derived)


def _derived_zip(obj: object, others: Sequence[Any], visit: Visitor) -> object:
    plan = plan_of(type(obj))
    children = dict(plan.shape.children(obj))
    twins = columns(plan, children, others)
    new = {key: visit(key, child, *twins.get(key, ())) for key, child in children.items()}
    return plan.shape.rebuild(obj, new)


def _transfer_of(plan: Plan) -> Callable[[Any, Target], Any]:
    """It holds on to `plan`, since by the time it is called an override may have replaced it."""

    def transfer(obj: object, target: Target) -> object:
        walk = Move.of(Order(target_for(*target), refuses=True))
        return walk.run(walk.choose(plan), obj, {})

    return transfer if plan.own_to else plan.operations.get("transfer", transfer)


@operation(lambda plan: plan.shape.children)
def children(obj: Any) -> Mapping[Any, Any]:
    """The children of `obj`, by key. A leaf has none."""
    return children._call(obj)


@operation(lambda plan: plan.shape.rebuild)
def rebuild(obj: Any, children: Mapping[Any, Any]) -> Any:
    """A new object like `obj`, with these children."""
    return _checked(obj, rebuild._call(obj, children))


@operation(lambda plan: plan.shape.map)
def map(obj: Any, visit: Callable[..., Any]) -> Any:
    """A new object like `obj`, with ``visit(key, child)`` for each child."""
    return _checked(obj, map._call(obj, _visitor(visit)))


@operation(_registered_or("zip", _derived_zip))
def zip(obj: Any, others: Sequence[Any], visit: Callable[..., Any]) -> Any:
    """Like `map`, with ``visit(key, child, *other_children)``."""
    return _checked(obj, zip._call(obj, others, _visitor(visit)))


@operation(_transfer_of)
def transfer(obj: Any, target: Target) -> Any:
    """`obj` moved to a :class:`~transferable.Target`."""
    return _checked(obj, transfer._call(obj, target))


@operation(_registered_or("batch_size", derived_batch_size))
def batch_size(obj: Any) -> int:
    """The number of samples in `obj`."""
    return batch_size._call(obj)


@operation(_registered_or("collate", derived_collate))
def collate(obj: Any, others: Sequence[Any]) -> Any:
    """A batch of the samples ``[obj, *others]``."""
    return collate._call(obj, others)


@operation(_registered_or("split", derived_split))
def split(obj: Any, sizes: Sequence[int]) -> Sequence[Any]:
    """One smaller batch for each size. The sizes add up to the batch size."""
    return split._call(obj, sizes)


@operation(_registered_or("concat", derived_concat))
def concat(obj: Any, others: Sequence[Any]) -> Any:
    """The batches ``[obj, *others]`` as one."""
    return concat._call(obj, others)


@operation(_registered_or("uncollate", derived_uncollate))
def uncollate(obj: Any) -> Sequence[Any]:
    """The samples of `obj`."""
    return uncollate._call(obj)


@operation(_registered_or("take", derived_take))
def take(obj: Any, indices: Index) -> Any:
    """A batch of those samples. A registered one gets a 1-D tensor of non-negative int64."""
    return take._call(obj, _as_given_to_own(obj, indices, "take"))


@operation(_registered_or("put", derived_put))
def put(obj: Any, indices: Index, other: Any) -> None:
    """Write the samples of `other` into those rows of `obj`. `indices` are as for `take`."""
    put._call(obj, _as_given_to_own(obj, indices, "put"), other)


def _as_given_to_own(obj: object, indices: Index, name: str) -> Index:
    is_own = name in plan_of(type(obj)).operations
    return picks_for(indices, batch_size(obj)).indices() if is_own else indices
