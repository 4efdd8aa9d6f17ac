"""torch.distributions and their transforms. Their attributes are searched for tensors only."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

from torch import Size, Tensor
from torch.distributions import Distribution, Transform
from torch.distributions.utils import lazy_property

from transferable import Handler, StructureError, forms, register_collection
from transferable.forms import Attr, Form

Children = dict[Any, Any]


class _Indivisible(Handler[Any]):
    def split(self, obj: object, _: Sequence[Any], /) -> NoReturn:
        raise StructureError(
            f"a {type(obj).__qualname__} cannot be split or joined by sample. Mark its field "
            "Keep.WHOLE or Keep.LIST, or batch the tensors that it is made from."
        )

    collate = concat = split


@register_collection(Distribution)
class Distributions(_Indivisible):
    def form(self, cls: type) -> Form:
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
            # `_param` is a second name for whichever of `probs` and `logits` was given.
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
            if source is not None and (shape := _shape(state[source[0]])) is not None:
                state["_batch_shape"] = shape[: max(len(shape) - source[1], 0)]
            return attributes.close(state, None)

        return replace(attributes, open=open_, close=close)

    def batch_size(self, obj: Distribution) -> int:
        if not obj.batch_shape:
            raise StructureError("this distribution has no batch shape. Mark its field Keep.WHOLE.")
        return obj.batch_shape[0]


@register_collection(Transform)
class Transforms(_Indivisible):
    def form(self, cls: type) -> Form:
        state_only = forms.record(cls, ())
        caches: Children = {Attr("_cached_x_y"): (None, None)}
        # `_inv` is a cache that points back here, except in an inverse, where it is the content.
        if cls.__name__ != "_InverseTransform":
            caches[Attr("_inv")] = None

        def open_(obj: Transform) -> tuple[Children, Any]:
            state = state_only.open(obj)[0]
            return {key: caches.get(key, value) for key, value in state.items()}, ()

        return replace(state_only, open=open_, close=lambda state, _: state_only.close(state, ()))


def _as_state(attributes: Children) -> Children:
    return {Attr(name): value for name, value in attributes.items()}


def _by_name(children: Children) -> Children:
    return {getattr(key, "name", key): child for key, child in children.items()}


def _shape(value: object) -> Size | None:
    if isinstance(value, Distribution):
        return value.batch_shape
    return value.shape if isinstance(value, Tensor) else None


def _shape_source(state: Children) -> tuple[str, int] | None:
    """The attribute that the batch shape comes from, and how many more dimensions it has."""
    batch_shape = state.get("_batch_shape", ())
    for name, value in state.items():
        shape = _shape(value)
        if shape is not None and shape[: len(batch_shape)] == batch_shape:
            return name, len(shape) - len(batch_shape)
    return None
