"""The operations that a type can override, and what each does when it is not overridden.

Each is an `Operation`, which is like a `functools.singledispatch` function, but takes its
implementation from the *plan* of the class: all that is registered for the class, combined. An
implementation is *derived* if the library makes it from the class's structure.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from transferable._devices.accelerator import target_for
from transferable._devices.move import Move, Order
from transferable._dispatch.cache import holds_tensors, plan_of
from transferable._dispatch.derive import as_visitor, check_rebuilt
from transferable._dispatch.form import Target, Visitor
from transferable._dispatch.plan import Plan
from transferable._dispatch.precedence import sources_before_override
from transferable._dispatch.register import check_class, register_operation
from transferable._dispatch.registry import BATCHING, serials
from transferable._rows.collate import derived_collate
from transferable._rows.derived import (
    derived_batch_size,
    derived_concat,
    derived_put,
    derived_sample,
    derived_split,
    derived_take,
    derived_uncollate,
)
from transferable._rows.indexing.index import Index, picks_for
from transferable._walk.pairing import columns
from transferable._walk.walk import entry_point

T = TypeVar("T")
P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


class Operation(Generic[P, R]):
    """A generic function that dispatches on the class of its first argument.

    `function` gives the name, the signature and the checks around a call. `pick` gives the
    implementation for a plan.
    """

    def __init__(
        self, function: Callable[P, R], pick: Callable[[Plan], Callable[..., Any]]
    ) -> None:
        self._function = entry_point(function)
        self._pick = pick
        self.__name__ = function.__name__
        self.__doc__ = function.__doc__
        self.__annotations__ = function.__annotations__
        self.__wrapped__ = function

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        """With this method an operation counts as a routine, so `help` shows its signature."""
        return self

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<operation transferable.ops.{self.__name__}>"

    @entry_point
    def dispatch(self, cls: type) -> Callable[..., R]:
        """The implementation for `cls`, as it is now.

        An override that is registered later can call the result, without calling itself.
        """
        serial, current = next(serials), self._pick(plan_of(cls))
        is_registered = any(
            each.operations.get(self.__name__) is current for each in plan_of(cls).sources
        )
        if is_registered or self.__name__ in BATCHING:
            return current

        # An override for `cls` also receives instances of subclasses, and passes them on to us. A
        # derived implementation fits one class only, so each subclass needs its own.
        @lru_cache(maxsize=64)
        def for_subclass(subclass: type) -> Callable[..., R]:
            return self._pick(
                Plan(subclass, sources_before_override(subclass, cls, serial), holds_tensors)
            )

        def implementation(obj: object, *arguments: object) -> R:
            found: Any = type(obj)
            is_subclass = found is not cls and issubclass(found, cls)
            return (for_subclass(found) if is_subclass else current)(obj, *arguments)

        return implementation

    def _call(self, obj: object, *arguments: object) -> R:
        result: R = self._pick(plan_of(type(obj)))(obj, *arguments)
        return result

    @overload
    def register(self, cls: type | str, *, replace: bool = False) -> Callable[[F], F]: ...
    @overload
    def register(self, cls: type | str, function: F, *, replace: bool = False) -> F: ...
    def register(self, cls: type | str, function: Any = None, *, replace: bool = False) -> Any:
        """Override this operation for a class or a dotted name, and keep the others."""
        subject = check_class(cls)

        def decorate(function: F) -> F:
            register_operation(self.__name__, subject, function, replace=replace)
            return function

        return decorate if function is None else decorate(function)


def operation(pick: Callable[[Plan], Any]) -> Callable[[Callable[P, R]], Operation[P, R]]:
    """Decorate a function to make it an `Operation`."""
    return lambda function: Operation(function, pick)


class ClassKeepingOperation(Operation[Concatenate[Any, P], Any]):
    """An operation whose result has the class of its first argument, for type checkers."""

    if TYPE_CHECKING:

        def __call__(self, obj: T, /, *args: P.args, **kwargs: P.kwargs) -> T: ...


def class_keeping_operation(
    pick: Callable[[Plan], Any],
) -> Callable[[Callable[Concatenate[Any, P], Any]], ClassKeepingOperation[P]]:
    """Decorate a function to make it a `ClassKeepingOperation`."""
    return lambda function: ClassKeepingOperation(function, pick)


def _visitor(visit: Callable[..., Any]) -> Visitor:
    """A visitor that calls `visit`, which may be any callable."""
    return as_visitor(lambda *arguments: visit(*arguments), getattr(visit, "target", None))


def _checked(obj: T, new: Any) -> T:
    """Return `new`, which an operation made from `obj`, unless it has lost the class of `obj`."""
    checked: T = new if new is obj else check_rebuilt(obj, new)
    return checked


def _registered_or(name: str, derived: Callable[..., Any]) -> Callable[[Plan], Any]:
    return lambda plan: plan.operations.get(name, derived)


def _derived_zip(obj: object, others: Sequence[Any], visit: Visitor) -> object:
    plan = plan_of(type(obj))
    children = dict(plan.primitives.children(obj))
    twins = columns(plan, children, others)
    new = {key: visit(key, child, *twins.get(key, ())) for key, child in children.items()}
    return plan.primitives.rebuild(obj, new)


def _transfer_of(plan: Plan) -> Callable[[Any, Target], Any]:
    """The `transfer` of `plan`. It keeps to that plan, whatever is registered later."""

    def transfer(obj: object, target: Target) -> object:
        walk = Move.of(Order(target_for(*target), refuses_strays=True))
        return walk.run(walk.choose(plan), obj, {})

    return transfer if plan.own_to else plan.operations.get("transfer", transfer)


@operation(lambda plan: plan.primitives.children)
def children(obj: Any) -> Mapping[Any, Any]:
    """Return the values directly inside `obj`, by key. A leaf, such as a tensor, has none.

    Example:
        >>> import torch, transferable as tr
        >>> tr.ops.children((torch.tensor(1), ["a", "b"]))
        {0: tensor(1), 1: ['a', 'b']}
    """
    return children._call(obj)


@class_keeping_operation(lambda plan: plan.primitives.rebuild)
def rebuild(obj: Any, children: Mapping[Any, Any]) -> Any:
    """Return a new object like `obj`, with these children in place of its own.

    Example:
        >>> import torch, transferable as tr
        >>> tr.ops.rebuild((torch.tensor(1), "a"), {0: torch.tensor(2), 1: "b"})
        (tensor(2), 'b')
    """
    return _checked(obj, rebuild._call(obj, children))


@class_keeping_operation(lambda plan: plan.primitives.map)
def map(obj: Any, visit: Callable[..., Any]) -> Any:
    """Return a new object like `obj`, with ``visit(key, child)`` in place of each child.

    Example:
        >>> import torch, transferable as tr
        >>> tr.ops.map({"x": torch.rand(2), "names": ["a", "b", "c"]}, lambda key, x: len(x))
        {'x': 2, 'names': 3}
    """
    return _checked(obj, map._call(obj, _visitor(visit)))


@class_keeping_operation(_registered_or("zip", _derived_zip))
def zip(obj: Any, others: Sequence[Any], visit: Callable[..., Any]) -> Any:
    """Return a new object like `obj`, with ``visit(key, child, *other_children)`` for each child.

    Example:
        >>> import torch, transferable as tr
        >>> tr.ops.zip({"x": torch.tensor(1)}, [{"x": torch.tensor(2)}], lambda key, a, b: a + b)
        {'x': tensor(3)}
    """
    return _checked(obj, zip._call(obj, others, _visitor(visit)))


@class_keeping_operation(_transfer_of)
def transfer(obj: Any, target: Target) -> Any:
    """Return `obj` on the device and in the dtype of a :class:`~transferable.Target`.

    Example:
        >>> import torch, transferable as tr
        >>> tr.ops.transfer({"x": torch.ones(1)}, tr.Target(dtype=torch.half))
        {'x': tensor([1.], dtype=torch.float16)}
    """
    return _checked(obj, transfer._call(obj, target))


@operation(_registered_or("batch_size", derived_batch_size))
def batch_size(obj: Any) -> int:
    """Return the number of samples in `obj`.

    Example:
        >>> import torch, transferable as tr
        >>> tr.ops.batch_size({"x": torch.rand(3, 8)})
        3
    """
    return batch_size._call(obj)


@operation(_registered_or("collate", derived_collate))
def collate(obj: Any, others: Sequence[Any]) -> Any:
    """Return a batch of the samples ``[obj, *others]``.

    Example:
        >>> import torch, transferable as tr
        >>> tr.ops.collate({"x": 5}, [{"x": 6}, {"x": 7}])
        {'x': tensor([5, 6, 7])}
    """
    return collate._call(obj, others)


@operation(_registered_or("split", derived_split))
def split(obj: Any, sizes: Sequence[int]) -> Sequence[Any]:
    """Cut `obj` into one smaller batch for each size. The sizes add up to the batch size.

    Example:
        >>> import torch, transferable as tr
        >>> tr.ops.split({"x": torch.tensor([5, 6, 7])}, [2, 1])
        [{'x': tensor([5, 6])}, {'x': tensor([7])}]
    """
    return split._call(obj, sizes)


@class_keeping_operation(_registered_or("concat", derived_concat))
def concat(obj: Any, others: Sequence[Any]) -> Any:
    """Join the batches ``[obj, *others]`` into one.

    Example:
        >>> import torch, transferable as tr
        >>> tr.ops.concat({"x": torch.tensor([5, 6])}, [{"x": torch.tensor([7])}])
        {'x': tensor([5, 6, 7])}
    """
    return concat._call(obj, others)


@operation(_registered_or("uncollate", derived_uncollate))
def uncollate(obj: Any) -> Sequence[Any]:
    """Return the samples of the batch `obj`.

    Example:
        >>> import torch, transferable as tr
        >>> tr.ops.uncollate({"x": torch.tensor([5, 6])})
        [{'x': tensor(5)}, {'x': tensor(6)}]
    """
    return uncollate._call(obj)


@operation(_registered_or("sample", derived_sample))
def sample(obj: Any, index: int) -> Any:
    """Return one sample of `obj`, as `uncollate` would give it.

    A registered `sample` gets an index that is in range and not negative.

    Example:
        >>> import torch, transferable as tr
        >>> tr.ops.sample({"x": torch.tensor([5, 6, 7])}, -1)
        {'x': tensor(7)}
    """
    row = operator.index(index)
    if "sample" in plan_of(type(obj)).operations:
        row = picks_for(row, batch_size(obj)).positions()[0]
    return sample._call(obj, row)


@class_keeping_operation(_registered_or("take", derived_take))
def take(obj: Any, indices: Index) -> Any:
    """Return a batch of the samples of `obj` that `indices` picks.

    A registered `take` gets a 1-D tensor of non-negative int64.

    Example:
        >>> import torch, transferable as tr
        >>> tr.ops.take({"x": torch.tensor([5, 6, 7])}, [2, 0])
        {'x': tensor([7, 5])}
    """
    return take._call(obj, _indices_for(obj, indices, "take"))


@operation(_registered_or("put", derived_put))
def put(obj: Any, indices: Index, other: Any) -> None:
    """Write the samples of `other` into the rows of `obj` that `indices` picks, in place.

    A registered `put` gets a 1-D tensor of non-negative int64.

    Example:
        >>> import torch, transferable as tr
        >>> buffer = {"x": torch.tensor([0, 0, 0])}
        >>> tr.ops.put(buffer, [2, 0], {"x": torch.tensor([5, 6])})
        >>> buffer
        {'x': tensor([6, 0, 5])}
    """
    put._call(obj, _indices_for(obj, indices, "put"), other)


def _indices_for(obj: object, indices: Index, name: str) -> Index:
    """`indices` as the operation `name` of `obj` takes them: a 1-D tensor if it is registered."""
    is_own = name in plan_of(type(obj)).operations
    return picks_for(indices, batch_size(obj)).indices() if is_own else indices
