"""The functions of `lightning_utilities`, as thin layers over the same engine."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence, Sized
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

from transferable._core.anatomy import MAPPING, RECORD, SEQUENCE
from transferable._core.cache import plan_of
from transferable._core.derive import check_rebuilt
from transferable._core.errors import StructureError
from transferable._core.paths import Attr
from transferable._core.plan import Plan
from transferable._core.protocols import Target
from transferable._core.trail import MAX_DEPTH, locate, passed, too_deep
from transferable._engine.mapping import Map
from transferable._engine.pairing import fields_of, opposites
from transferable._engine.selector import Selector
from transferable._engine.tables import TableCache
from transferable._engine.zipping import Zip
from transferable._ops.devices.transfer import Device, transfer

T = TypeVar("T")


def apply_to_collection(
    data: Any,
    dtype: Any,
    function: Callable[..., Any],
    *args: Any,
    wrong_dtype: Any = None,
    include_none: bool = True,
    allow_frozen: bool = False,
    **kwargs: Any,
) -> Any:
    """Call ``function(leaf, *args, **kwargs)`` on each instance of `dtype` in `data`.

    Args:
        data: Any nesting of supported types. It is not changed.
        dtype: The classes to select, as for ``isinstance``.
        function: What to call on each of them.
        args: Passed on to `function`.
        wrong_dtype: Classes not to select, even if they match `dtype`.
        include_none: If false, ``None`` results are dropped from sequences and mappings, and a
            record's field keeps its old value.
        allow_frozen: Ignored, since frozen dataclasses always work.
        kwargs: Passed on to `function`.
    """
    fn = _with_arguments(function, args, kwargs) if args or kwargs else function
    if is_dynamo_compiling():
        walker = Map if include_none else _DropNone
        return walker(fn, _Selector(dtype, wrong_dtype or ())).step(data, 0)
    tables = _tables.get(dtype, wrong_dtype or ())
    try:
        if include_none:
            table = tables.map
            return table.steps.get(type(data), table.learn)(data, fn, 0)
        return _DropNone(fn, tables.selector).step(data, 0)
    except Exception as error:
        locate(error)
        raise


def apply_to_collections(
    data1: Any,
    data2: Any,
    dtype: Any,
    function: Callable[..., Any],
    *args: Any,
    wrong_dtype: Any = None,
    **kwargs: Any,
) -> Any:
    """Zip two collections, calling ``function(leaf1, leaf2, *args, **kwargs)``.

    Where one side is ``None``, at any depth, `function` is mapped over the other side alone.
    The other arguments are as for :func:`apply_to_collection`.

    Raises:
        KeyError: A mapping lacks one of the other's keys.
        ValueError: Two sequences differ in length. It is also an ``AssertionError``.
        TypeError: A dataclass meets something else, or one with other fields.
    """
    fn = _with_arguments(function, args, kwargs) if args or kwargs else function
    if is_dynamo_compiling():
        return _LenientZip(fn, _Selector(dtype, wrong_dtype or ())).step(data1, (data2,), 0)
    table = _tables.get(dtype, wrong_dtype or ()).zip
    try:
        return table.steps.get(type(data1), table.learn)(data1, data2, fn, 0)
    except Exception as error:
        locate(error)
        raise


def move_data_to_device(batch: T, device: Device) -> T:
    """The same as ``transfer(batch, device, non_blocking=True)``."""
    return transfer(batch, device, non_blocking=True)


def _with_arguments(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return lambda *leaves: function(*leaves, *args, **kwargs)


class SizeError(StructureError, AssertionError):
    """Older releases of lightning_utilities raised AssertionError, and newer ones ValueError."""


class _Selector(Selector):
    """The original leaves `init=False` fields alone. This one still maps their tensors."""

    def narrows(self, plan: Plan, key: Hashable) -> bool:
        field = getattr(plan.cls, "__dataclass_fields__", {}).get(key)
        return super().narrows(plan, key) or (field is not None and not field.init)

    def treats_fields_alike(self, plan: Plan) -> bool:
        fields = getattr(plan.cls, "__dataclass_fields__", {}).values()
        return super().treats_fields_alike(plan) and all(field.init for field in fields)


class _DropNone(Map):
    __slots__ = ()

    def descend(self, obj: Any, plan: Plan, depth: int, target: Target | None = None) -> Any:
        if depth >= MAX_DEPTH:
            raise too_deep()
        kept = {}
        for key, child in plan.children(obj).items():
            walker = self.below(plan, key)
            try:
                new = child if walker is None else walker.step(child, depth + 1)
            except Exception as error:
                passed(error, obj, key, plan.label(key))
                raise
            if new is not None:
                kept[key] = new
            elif plan.kind & RECORD or type(key) is Attr or self.selector.tensors_only:
                kept[key] = child
        return check_rebuilt(obj, plan.rebuild(obj, kept))


def _pair(plan: Plan, children: Mapping[Any, Any], other: Any) -> Mapping[Any, Any]:
    """Pair as the original does, and fail with its errors."""
    other_plan = plan_of(type(other))
    mine = fields_of(plan, children)
    if plan.kind & SEQUENCE and len(mine) == len(children) and isinstance(other, Sized):
        items = list(other)  # type: ignore[call-overload]
        if len(items) != len(mine):
            raise SizeError("Sequence collections have different sizes.")
        if plan.is_native:
            return dict(zip(mine, items, strict=True))
    try:
        return opposites(plan, children, other)
    except StructureError:
        theirs = fields_of(other_plan, other_plan.children(other))
        if plan.kind & other_plan.kind & SEQUENCE and len(mine) != len(theirs):
            raise SizeError("Sequence collections have different sizes.") from None
        if plan.kind & other_plan.kind & MAPPING and mine.keys() != theirs.keys():
            missing = next(key for key in [*mine, *theirs] if (key in mine) != (key in theirs))
            raise KeyError(missing) from None
        if plan.kind != RECORD or not dataclasses.is_dataclass(plan.cls):
            raise
        if dataclasses.is_dataclass(other_plan.cls):
            raise TypeError("Dataclasses fields do not match.") from None
        raise TypeError(
            "Expected inputs to be dataclasses of the same type or to have identical fields, but "
            f"got a {plan.cls.__qualname__} and a {other_plan.cls.__qualname__}."
        ) from None


class _LenientZip(Zip):
    __slots__ = ()
    pair = staticmethod(_pair)

    def step(self, obj: Any, others: Sequence[Any], depth: int) -> Any:
        (other,) = others
        if obj is not None and other is not None:
            return super().step(obj, others, depth)
        alone = other if obj is None else obj
        return None if alone is None else Map(self.fn, self.selector).step(alone, depth)

    def check_unselected(self, obj: Any, others: Sequence[Any]) -> None:
        """An unselected value stays, whatever stands opposite."""


_tables = TableCache(_Selector, _LenientZip)
