"""`apply_to_collection` and `apply_to_collections`, as replacements for `lightning_utilities`' own.

*The original* is that library's function of the same name, whose results and errors these match.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sized
from typing import Any

from transferable._dispatch.cache import plan_of
from transferable._dispatch.form import MAPPING, RECORD, SEQUENCE, Children
from transferable._dispatch.plan import Plan
from transferable._messages.errors import StructureError, locate
from transferable._messages.formatting import instance_of
from transferable._messages.paths import Attr, is_state
from transferable._rules.rules import Rules
from transferable._tree.apply import Map
from transferable._tree.zips import Zip
from transferable._walk.depth import Depth
from transferable._walk.map_loops import folding
from transferable._walk.pairing import fields_of, opposites
from transferable._walk.selector import Selecting
from transferable._walk.walk import Step, leave
from transferable._walk.zip_loops import Pair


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

    This stands in for the function of ``lightning_utilities``, and returns a new collection.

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

    Example:
        >>> import torch, transferable as tr
        >>> metrics = {"loss": torch.tensor(0.5), "scores": [torch.tensor(1), torch.tensor(2)]}
        >>> tr.apply_to_collection(metrics, torch.Tensor, lambda x: x.item())
        {'loss': 0.5, 'scores': [1, 2]}
    """
    fn = _with_arguments(function, args, kwargs) if args or kwargs else function
    walk = (_Map if include_none else _DropNone).selecting(dtype, wrong_dtype or ())
    try:
        return (walk.steps.get(type(data)) or walk.step(type(data)))(data, fn, 0)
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

    Example:
        >>> import torch, transferable as tr
        >>> total, step = {"loss": torch.tensor(2.0)}, {"loss": torch.tensor(0.5)}
        >>> tr.apply_to_collections(total, step, torch.Tensor, torch.add)
        {'loss': tensor(2.5000)}
    """
    fn = _with_arguments(function, args, kwargs) if args or kwargs else function
    walk = _LenientZip.selecting(dtype, wrong_dtype or ())
    try:
        return (walk.steps.get(type(data1)) or walk.step(type(data1)))(data1, data2, fn, 0)
    except Exception as error:
        locate(error)
        raise


def _with_arguments(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return lambda *leaves: function(*leaves, *args, **kwargs)


class SizeError(StructureError, AssertionError):
    """Older releases of lightning_utilities raised AssertionError, and newer ones ValueError."""


class _InitFalseAsState(Selecting):
    """A walk that treats a dataclass's `init=False` fields as other instance state.

    The original leaves such fields alone. These walks map the tensors in them, and nothing else.
    """

    def special_keys(self, plan: Plan) -> list[str | int]:
        return [*super().special_keys(plan), *_init_false_fields(plan)]

    def rules_below(self, plan: Plan, key: Hashable) -> Rules:
        rules = super().rules_below(plan, key)
        return rules._replace(in_state=True) if key in _init_false_fields(plan) else rules


def _init_false_fields(plan: Plan) -> list[str]:
    fields = getattr(plan.cls, "__dataclass_fields__", {})
    return [name for name, field in fields.items() if not field.init]


class _Map(_InitFalseAsState, Map):
    pass


class _DropNone(_InitFalseAsState):
    """The walk for `include_none=False`.

    An item that maps to None is dropped, and a field that does so keeps its old value.
    """

    def enter(self, plan: Plan) -> Step:
        loop = folding(plan, self.lanes(plan), lambda results, frame: (results, frame))
        keeps_all = plan.kind & RECORD or self.rules.in_state

        def step(obj: object, fn: object, depth: Depth) -> object:
            results, frame = loop(obj, fn, depth)
            emptied = [key for key, new in results.items() if new is None]
            if emptied:
                children = plan.form.open(obj)[0]
                results.update({key: children[key] for key in emptied})
            dropped = set() if keeps_all else {key for key in emptied if _is_item(plan, obj, key)}
            try:
                return plan.form.close(
                    {k: v for k, v in results.items() if k not in dropped}, frame
                )
            except LookupError:
                if not (dropped and plan.is_its_own_frame):
                    raise
            # The type's `rebuild` needs every child, as a record's does.
            return plan.form.close(results, frame)

        return step


def _is_item(plan: Plan, obj: Any, key: Hashable) -> bool:
    """Whether the child at `key` is an item, which can be dropped, and not an attribute."""
    if type(key) is Attr or is_state(key):
        return False
    return not plan.is_its_own_frame or (key in obj if plan.kind & MAPPING else type(key) is int)


class _LenientZip(_InitFalseAsState, Zip):
    """The walk of `apply_to_collections`: opposite a None, it maps the other side alone."""

    def derive(self, plan: Plan) -> Step:
        both = super().derive(plan)
        if both is leave:
            return self._unselected

        def step(obj: object, other: object, fn: object, depth: Depth) -> object:
            if obj is None or other is None:
                return self._map_alone(other if obj is None else obj, fn, depth)
            return both(obj, other, fn, depth)

        return step

    def at_other_leaf(self) -> Step:
        return leave

    def _unselected(self, obj: object, other: object, fn: object, depth: Depth) -> object:
        """An unselected value stays, whatever stands opposite."""
        return self._map_alone(other, fn, depth) if obj is None else obj

    def _map_alone(self, obj: object, fn: object, depth: Depth) -> object:
        step = _Map.of(self.setting, self.rules).step(type(obj))
        return None if obj is None else step(obj, fn, depth)

    def pairing(self) -> Pair:
        return _pair


def _pair(plan: Plan, children: Children, other: Any) -> Mapping[Any, Any]:
    """The counterpart in `other` of each child. As in the original, a list pairs with a `range`."""
    mine = fields_of(children)
    if plan.kind & SEQUENCE and len(mine) == len(children) and isinstance(other, Sized):
        items = list(other)  # type: ignore[call-overload]
        if len(items) == len(mine) and not plan.is_its_own_frame:
            return dict(zip(mine, items, strict=True))
    try:
        return opposites(plan, children, other)
    except StructureError as error:
        raise _as_in_the_original(error, plan, mine, other) from None


def _as_in_the_original(error: Exception, plan: Plan, mine: Children, other: Any) -> Exception:
    """The error that the original raises for this mismatch, or `error` if it has none."""
    other_plan = plan_of(type(other))
    theirs = fields_of(other_plan.form.open(other)[0])
    if plan.kind & SEQUENCE and isinstance(other, Sized) and len(mine) != len(other):
        return SizeError("Sequence collections have different sizes.")
    if plan.kind & other_plan.kind & MAPPING and mine.keys() != theirs.keys():
        return KeyError(next(key for key in [*mine, *theirs] if (key in mine) != (key in theirs)))
    if plan.kind != RECORD or not dataclasses.is_dataclass(plan.cls):
        return error
    if dataclasses.is_dataclass(other_plan.cls):
        return TypeError("Dataclasses fields do not match.")
    return TypeError(
        "Expected inputs to be dataclasses of the same type or to have identical fields, but "
        f"got {instance_of(plan.cls)} and {instance_of(other_plan.cls)}."
    )
