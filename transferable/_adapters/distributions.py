"""torch.distributions and their transforms.

Every attribute is *other instance state*: walks search it for tensors, and select nothing else in
it. The *rows* of a distribution lie along the first dimension of its `batch_shape`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, NoReturn

import torch
from torch import Size, Tensor
from torch.distributions import CatTransform, Distribution, StackTransform, Transform
from torch.distributions.relaxed_bernoulli import LogitRelaxedBernoulli
from torch.distributions.utils import lazy_property

from transferable import (
    Handler,
    Path,
    StructureError,
    apply,
    apply_with_path,
    flatten,
    forms,
    leaves,
    ops,
    register_collection,
)
from transferable.forms import Attr, Form

Children = dict[Any, Any]

# The parameters of transforms that broadcast against a sample.
_BROADCAST_PARAMETERS = ("loc", "scale", "exponent")


@register_collection(Distribution)
class Distributions(Handler[Any]):
    def form(self, cls: type) -> Form:
        """The frame is `(given, source)`, from which `close` sets what follows from the parameters.

        `given` is "probs", "logits" or None: the parameter that `_param` is a second name for.
        `source` is the result of `_shape_source`, by which the batch shape follows a map that
        reshapes the parameters.
        """
        attributes = forms.record(cls)
        lazy = frozenset(
            name
            for base in cls.__mro__
            for name, value in vars(base).items()
            if isinstance(value, lazy_property) and value.wrapped.__module__.startswith("torch.")
        )

        def open_(obj: Distribution) -> tuple[Children, Any]:
            state: Children = {}
            for name, value in attributes.open(obj)[0].items():
                # Constructors set the real parameters first, even those under a lazy name such as
                # `logits`, and `_batch_shape` last. A lazy value after it is only a cache.
                if name not in lazy or "_batch_shape" not in state:
                    state[name] = value
            names = ("probs", "logits")
            given = next((n for n in names if state.get(n, n) is state.get("_param")), None)
            if given is not None:
                del state["_param"]
            return _as_state(state), (given, _shape_source(state))

        def close(children: Children, frame: Any) -> object:
            given, source = frame
            state = _by_name(children)
            if given is not None:
                state["_param"] = state[given]
            if source is not None and (shape := _shape_of(state[source[0]])) is not None:
                event_dims = source[1]
                state["_batch_shape"] = shape[: max(len(shape) - event_dims, 0)]
            if "_batch_dims" in state:  # A Wishart lists its batch dimensions.
                state["_batch_dims"] = [-1 - dim for dim in range(len(state["_batch_shape"]))]
            return attributes.close(state, None)

        return replace(attributes, open=open_, close=close, needs_tensors=True)

    def batch_size(self, obj: Distribution) -> int:
        if not obj.batch_shape:
            raise StructureError(
                "this distribution has no batch shape. Expand it to the rows or, if it is the same "
                "for all batches, mark its field Keep.WHOLE."
            )
        return obj.batch_shape[0]

    def take(self, obj: Distribution, indices: Tensor) -> Distribution:
        return _map_rows(lambda rows: ops.take(rows, indices), [obj], (len(indices),))

    def put(self, obj: Distribution, indices: Tensor, other: Distribution) -> None:
        """Give `obj` new parameters, since the old ones may be broadcast, or have cached values."""

        def written(old: Tensor, rows: Tensor) -> Tensor:
            ops.put(new := old.clone(), indices, rows)
            return new

        state = vars(_map_rows(written, _of_one_class([obj, other]), obj.batch_shape[:1]))
        vars(obj).clear()
        vars(obj).update(state)

    def uncollate(self, obj: Distribution) -> list[Distribution]:
        return [_map_rows(itemgetter(row), [obj], ()) for row in range(self.batch_size(obj))]

    def concat(self, obj: Distribution, others: Sequence[Distribution]) -> Distribution:
        total = sum(map(self.batch_size, _of_one_class([obj, *others])))
        return _map_rows(lambda *each: torch.cat(each), [obj, *others], (total,))

    def collate(self, obj: Distribution, others: Sequence[Distribution]) -> Distribution:
        leading = (1 + len(others), *obj.batch_shape[:1])
        return _map_rows(lambda *each: torch.stack(each), _of_one_class([obj, *others]), leading)


@register_collection(Transform)
class Transforms(Handler[Any]):
    def form(self, cls: type) -> Form:
        state_only = forms.record(cls, ())
        caches: Children = {Attr("_cached_x_y"): (None, None)}
        # `_inv` caches a transform's inverse. In an inverse, it is the transform that is inverted.
        if cls.__name__ != "_InverseTransform":
            caches[Attr("_inv")] = None

        def open_(obj: Transform) -> tuple[Children, Any]:
            state = state_only.open(obj)[0]
            return {key: caches.get(key, value) for key, value in state.items()}, ()

        def close(state: Children, _: object) -> object:
            return state_only.close(state, ())

        return replace(state_only, open=open_, close=close, needs_tensors=True)

    def split(self, obj: object, _: Sequence[Any], /) -> NoReturn:
        raise StructureError(
            f"a {type(obj).__qualname__} alone cannot tell which of its dimensions are samples. "
            "Batch the tensors that it is made from, or hold one for each sample in a "
            "Keep.LIST field. If it is the same for all samples, mark its field Keep.WHOLE."
        )

    collate = concat = split


def _map_rows(fn: Callable[..., Tensor], objs: list[Any], leading: tuple[int, ...]) -> Distribution:
    """Rebuild `objs[0]` with `fn(parameter, *counterparts)` for each parameter that has rows.

    `fn` must turn the first batch dimension into the dimensions `leading`: `(3,)` to take three
    rows, or `()` to pick one. A parameter without rows must be equal in all of `objs`.
    """
    first, *others = map(_expanded, objs)
    rows, is_elementwise = first.batch_shape[:1], _is_relaxed_bernoulli(first)
    if any(other.batch_shape[1:] != first.batch_shape[1:] for other in others):
        raise StructureError(
            "the distributions differ in their batch shape. Call .expand on each of them."
        )
    if any(_structure_of_one_row(other) != _structure_of_one_row(first) for other in others):
        raise StructureError(
            "the distributions differ in more than their tensors. Give them the same parameters, "
            "as tensors, or hold one for each sample in a Keep.LIST field."
        )

    def at_parameter(path: Path, parameter: Tensor, *twins: Tensor) -> Tensor:
        is_shared = path[-1] == "temperature" and parameter.numel() == 1 and not is_elementwise
        if not is_shared and parameter.shape[: len(rows)] == rows:
            return fn(parameter, *twins)
        if not all(parameter.equal(twin.to(parameter)) for twin in twins):
            raise StructureError(
                "this parameter has no rows, and differs. Hold one distribution for each sample in "
                "a Keep.LIST field."
            )
        return parameter

    new: Distribution = apply_with_path(at_parameter, first, *others)
    if new.batch_shape != (*leading, *first.batch_shape[1:]):
        raise StructureError(
            f"the parameters of this {type(first).__qualname__} do not show its batch shape. "
            "Register its batching operations, or hold one for each sample in a Keep.LIST field."
        )
    return new


def _is_relaxed_bernoulli(obj: Any) -> bool:
    """Whether `obj` is a relaxed Bernoulli, or is built on one.

    Each element of such a distribution may have its own temperature, so the temperature has rows. A
    relaxed categorical's `log_prob` needs a single temperature.
    """
    inner = vars(obj).get("base_dist")
    return isinstance(obj, LogitRelaxedBernoulli) if inner is None else _is_relaxed_bernoulli(inner)


def _of_one_class(objs: list[Any]) -> list[Any]:
    """Return `objs`, or raise if their classes differ."""
    if len(classes := {type(each).__qualname__ for each in objs}) > 1:
        raise StructureError(
            f"{sorted(classes)} cannot be joined. Hold one for each sample in a Keep.LIST field."
        )
    return objs


def _structure_of_one_row(obj: Distribution) -> object:
    """All of `obj` but its tensors and its number of rows, for comparing the parts of a join."""
    rows = obj.batch_shape[:1]
    one = apply(lambda x: x.new_empty(1, *x.shape[1:]) if rows and x.shape[:1] == rows else x, obj)
    return flatten(one)[1]


def _expanded(obj: Distribution) -> Any:
    """An equal distribution, with rows in each parameter that only broadcasts to them."""
    if _has_slicing_transform(vars(obj).get("transforms", ())):
        raise _unclear_transform()
    batch, rank = obj.batch_shape, len(obj.batch_shape) + len(obj.event_shape)

    def in_transform(path: Path, parameter: Tensor) -> Tensor:
        base = getattr(obj, "base_dist", obj)
        if (
            path[-1] not in _BROADCAST_PARAMETERS
            or len(base.batch_shape + base.event_shape) != rank
        ):
            raise _unclear_transform()
        shape = (1,) * (rank - parameter.ndim) + parameter.shape
        return parameter.expand((*batch[:1], *shape[len(batch[:1]) :]))

    def at_attribute(name: str, value: Any) -> object:
        if isinstance(value, Distribution):
            return _expanded(value.expand(batch) if len(value.batch_shape) < len(batch) else value)
        if name == "temperature" and _is_relaxed_bernoulli(obj) and isinstance(value, Tensor):
            return (value.reshape(()) if value.numel() == 1 else value).expand(batch)
        if name.startswith(("_unbroadcasted", "_capacitance")):
            return value.expand(*batch, *value.shape[-1 if name.endswith("diag") else -2 :])
        return apply_with_path(in_transform, value) if leaves(value, on=Transform) else value

    return ops.map(obj, at_attribute)


def _has_slicing_transform(transforms: Sequence[Any]) -> bool:
    """Whether a `CatTransform` or a `StackTransform` is among `transforms`, at any depth.

    Those treat each slice of a sample in its own way, and no tensor shows whether the slices are
    rows.
    """
    inner = [part for each in transforms for part in vars(each).get("parts", ())]
    inner += [vars(each)["base_transform"] for each in transforms if "base_transform" in vars(each)]
    inner += [each.inv for each in transforms if type(each).__name__ == "_InverseTransform"]
    is_slicing = any(isinstance(each, CatTransform | StackTransform) for each in transforms)
    return is_slicing or (bool(inner) and _has_slicing_transform(inner))


def _unclear_transform() -> StructureError:
    return StructureError(
        "which dimensions of its transform are samples is unknown. Batch the tensors that the "
        "distribution is made from, or hold one for each sample in a Keep.LIST field."
    )


def _as_state(attributes: Children) -> Children:
    return {Attr(name): value for name, value in attributes.items()}


def _by_name(children: Children) -> Children:
    return {getattr(key, "name", key): child for key, child in children.items()}


def _shape_of(value: object) -> Size | None:
    """A tensor's shape, an inner distribution's batch shape, or None for any other value."""
    if isinstance(value, Distribution):
        return value.batch_shape
    return value.shape if isinstance(value, Tensor) else None


def _shape_source(state: Children) -> tuple[str, int] | None:
    """The attribute that the batch shape comes from, and how many more dimensions it has."""
    batch_shape = state.get("_batch_shape", ())
    for name, value in state.items():
        shape = _shape_of(value)
        if name != "temperature" and shape is not None and shape[: len(batch_shape)] == batch_shape:
            return name, len(shape) - len(batch_shape)
    return None
