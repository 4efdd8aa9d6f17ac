"""Calling a type's own batching operation.

Such an operation may call the derived one, as in `ops.take(inner, indices)`. That call must go on
under the rules of the enclosing one, and must not come back to the operation that made it. It finds
both in `enclosing`.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._dispatch.cache import plan_of
from transferable._dispatch.registry import BATCHING
from transferable._messages.errors import StructureError
from transferable._rows.places import Top
from transferable._rules.keep import AS_IS, FIELDS, LIST, WHOLE, Mark
from transferable._rules.patterns import has_value
from transferable._rules.rules import Rules
from transferable._walk.keys import refuse_keys_inside

Operations = Mapping[str, Callable[..., Any]]


class Call(NamedTuple):
    """One call of an own operation on `obj`, which has `total` rows if that is known."""

    obj: object
    # The type's own operations, less those that are running on `obj` already.
    operations: Operations
    rules: Rules
    top: Top
    total: int | None = None

    def run(self, name: str, *arguments: object) -> Any:
        if self.rules.dim and not isinstance(self.obj, Tensor):
            raise StructureError(
                f"Axis({self.rules.dim}) covers this {type(self.obj).__qualname__}, whose own "
                "operations know where its samples lie. Give its field Axis(0), or reach its "
                "later batch dimensions with a tuple index."
            )
        if is_dynamo_compiling():
            return self.operations[name](self.obj, *arguments)
        if name != "batch_size":  # A size speaks for all that is inside, whatever the rules.
            self._refuse_lost_rules()
        token = _current.set(self._replace(operations=batching_without(name, self.operations)))
        try:
            return self.operations[name](self.obj, *arguments)
        finally:
            _current.reset(token)

    def _refuse_lost_rules(self) -> None:
        """An own operation knows nothing of a key in `keep=` or `pad=` that names its field."""
        keep, pad = self.rules.keep, self.rules.pad
        if keep and has_value(keep, _is_for_rows):
            refuse_keys_inside("keep", self.obj, keep, _is_for_rows)
        if pad and not plan_of(type(self.obj)).children_have_rows:
            refuse_keys_inside("pad", self.obj, pad)


def _is_for_rows(mark: Mark) -> bool:
    return bool(mark.axis or mark.flags & (WHOLE | LIST | FIELDS | AS_IS))


_current: ContextVar[Call | None] = ContextVar("transferable", default=None)


def is_in_own_call() -> bool:
    """Whether some type's own operation is running, which the caller's `keep=` cannot reach."""
    return _current.get() is not None


def enclosing(obj: object) -> Call | None:
    """The call of an own operation that is running on `obj`, if there is one."""
    call = None if is_dynamo_compiling() else _current.get()
    if call is None or call.obj is obj:
        return call
    # The operation of a tensor subclass goes on with the same data as a plain tensor.
    is_unwrapped = isinstance(call.obj, Tensor) and type(obj) is Tensor
    return call._replace(operations={}) if is_unwrapped else None


def batching_without(name: str, operations: Operations) -> Operations:
    """The batching operations among `operations`, less the one of that name."""
    return {each: operations[each] for each in BATCHING if each in operations and each != name}


def is_batch_of_one(operations: Mapping[str, object]) -> bool:
    """Whether a sample is a batch of one, since the type's rows need not be a dimension."""
    is_cut = "take" in operations or "split" in operations
    return is_cut and "batch_size" in operations and "uncollate" not in operations


def are_related(obj: object, other: object) -> bool:
    """Whether `other` is of `obj`'s class, or of one that shares a batching operation with it."""

    def functions(each: object) -> set[int]:
        own = plan_of(type(each)).operations
        return {id(getattr(own[name], "__func__", own[name])) for name in own.keys() & BATCHING}

    return isinstance(other, type(obj)) or bool(functions(obj) & functions(other))


def is_librarys_choice(operation: Callable[..., Any], obj: object, new: object) -> bool:
    """Whether an adapter turned `obj` into `new` of a parent class, both from one library.

    pandas makes an `Index` of a shuffled `RangeIndex`, for example. A user's subclass must stay.
    """
    cls, parent = type(obj), type(new)
    if cls is parent or not issubclass(cls, parent):
        return False
    is_adapters = str(getattr(operation, "__module__", "")).startswith("transferable.")
    return is_adapters and cls.__module__.split(".")[0] == parent.__module__.split(".")[0]
