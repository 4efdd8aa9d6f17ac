"""Hugging Face's tokenizer outputs, features, model outputs and key-value caches.

A cache is made of *layers*. A layer holds *states*, such as keys and values, which are tensors with
one row for each sample. It may also hold *counters* of the tokens that it has seen.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, NoReturn

import torch
from torch import Tensor

from transferable import (
    Axis,
    Handler,
    Keep,
    StructureError,
    apply,
    flatten,
    forms,
    leaves,
    ops,
    register_collection,
)
from transferable.forms import Form

from .releases import rows_since

Children = dict[Any, Any]

_COUNTERS = ("cumulative_length", "cumulative_length_linear", "seqlen_offset")
# The endings of the names of a model output's fields that have one item for each layer.
_BY_LAYER = (
    "hidden_states",
    "attentions",
    "auxiliary_outputs",
    "auxiliary_logits",
    "auxiliary_predictions",
)
# For each family of models, the fields of its outputs that have their rows in dimension 1. A name
# alone does not tell: Deformable DETR's `intermediate_hidden_states` has its rows first.
_ROWS_SECOND = {
    "detr": ["intermediate_hidden_states"],
    "table_transformer": ["intermediate_hidden_states"],
    "conditional_detr": ["intermediate_hidden_states", "reference_points"],
    "dab_detr": ["intermediate_hidden_states", "reference_points"],
    "mask2former": ["transformer_decoder_hidden_states", "transformer_decoder_intermediate_states"],
    "xlnet": ["mems"],
}
_ENCODER_DECODER_HALVES = ("self_attention_cache", "cross_attention_cache")


# Registered although they are UserDicts, since their own `.to` works in place and goes no deeper.
@register_collection("transformers.tokenization_utils_base.BatchEncoding")
@register_collection("transformers.feature_extraction_utils.BatchFeature")
class Encodings(Handler[Any]):
    def form(self, cls: type) -> Form:
        rules: dict[str, Any] = {
            "mask_labels": _one_for_each_image,
            "class_labels": _one_for_each_image,
            "labels": _targets_are_samples,
            "skip_tensor_conversion": Keep.WHOLE,
        }
        return replace(forms.mapping(cls), row_state=("_encodings",), rules=rules)


def _one_for_each_image(items: list[Any]) -> Keep:
    return Keep.LIST


def _targets_are_samples(labels: list[Any]) -> Keep | None:
    """A detector's processor gives a mapping for each image. Tensors could be one for each head."""
    return Keep.LIST if labels and isinstance(labels[0], Mapping) else None


def _is_model_output(cls: type) -> bool:
    names = {(base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__}
    return ("transformers", "ModelOutput") in names


# A family, like other mappings, so that a mixin's own `.to` counts in any order of bases.
@register_collection(when=_is_model_output)
class ModelOutputs(Handler[Any]):
    def form(self, cls: type) -> Form:
        """A field with one item for each layer of the model has all the rows in each item."""
        names = getattr(cls, "__dataclass_fields__", ())
        rules: dict[str, Any] = {name: Keep.FIELDS for name in names if name.endswith(_BY_LAYER)}
        for base in cls.__mro__:
            family = base.__module__.partition("transformers.models.")[2].partition(".")[0]
            second = _ROWS_SECOND.get(family, ())
            rules |= {name: (Keep.FIELDS, Axis(1)) for name in second if name in names}
        return replace(forms.mapping(cls), rules=rules)


class _Caches(Handler[Any]):
    """The form of a cache or a layer.

    A layer records the `device` and `dtype` of its states, and makes new tensors by them. So those
    two attributes are no children: `close` reads them off the new states.
    """

    def form(self, cls: type) -> Form:
        attributes = forms.record(cls)

        def open_(obj: object) -> tuple[Children, Children]:
            children = dict(attributes.open(obj)[0])
            tensor = _first_state(children)
            recorded = [
                name
                for name in ("device", "dtype")
                if tensor is not None and children.get(name) == getattr(tensor, name)
            ]
            # A static layer counts in place, so a copy of the layer needs a counter of its own.
            for name in filter(children.__contains__, _COUNTERS):
                if isinstance(children[name], Tensor):
                    children[name] = children[name].clone()
            return children, {name: children.pop(name) for name in recorded}

        def close(children: Children, frame: Children) -> object:
            tensor = _first_state(children)
            recorded = {name: getattr(tensor, name, old) for name, old in frame.items()}
            return attributes.close({**children, **recorded}, None)

        rules = dict.fromkeys(("_quantized_keys", "_quantized_values"), Keep.DTYPE)
        return replace(
            attributes,
            open=open_,
            close=close,
            rules=rules,
            is_updated_in_place=True,
            needs_tensors=True,
        )


def _is_a_models_own_cache(cls: type) -> bool:
    """Whether `cls` is a cache that one model's module defines, with no `.to` of its own."""
    is_named = cls.__name__.endswith(("Cache", "CacheLayer"))
    return is_named and cls.__module__.startswith("transformers.models.") and not hasattr(cls, "to")


@register_collection(when=_is_a_models_own_cache)
class OtherCaches(_Caches):
    """A model's own cache, which does not subclass `Cache`, and whose rows may lie anywhere."""

    def batch_size(self, obj: object, _: object = None, /) -> NoReturn:
        raise StructureError(
            f"the rows of a {type(obj).__qualname__} are unknown. Register its batching "
            "operations, or hold one for each sample in a Keep.LIST field."
        )

    concat = take = batch_size


@register_collection("transformers.cache_utils.Cache")
@register_collection("transformers.cache_utils.CacheLayerMixin")
@register_collection("transformers.cache_utils.LinearAttentionCacheLayerMixin")
@register_collection("transformers.models.xlstm.modeling_xlstm.xLSTMCache")
@rows_since("transformers", "4.57")
class Caches(_Caches):
    def batch_size(self, obj: object) -> Any:
        """The rows of the first state. An empty cache has no size, and fits any batch."""
        return next((len(state) for state in leaves(obj) if state.ndim > 1), NotImplemented)

    def take(self, obj: object, indices: Tensor) -> object:
        return _map_rows(lambda state: ops.take(state, indices), obj)

    def concat(self, obj: object, others: Sequence[Any]) -> object:
        for state in map(vars, _layers_of(obj)):
            if "max_cache_len" in state and "cumulative_length" not in state:
                raise StructureError("this cache hides its length. To join, upgrade transformers.")
        # Cut to no rows, caches that can be joined are equal: in layers, lengths and counters.
        first, *rest = (_map_rows(itemgetter(slice(0)), each) for each in (obj, *others))
        if any(_shapes_and_counts(each) != _shapes_and_counts(first) for each in rest):
            raise StructureError(
                "the caches differ in their length or their layers. Join those of equal length, or "
                "hold one for each sample in a Keep.LIST field."
            )
        return _map_rows(lambda *states: torch.cat(states), obj, *others)

    collate = concat  # A sample is a cache of one row.


def _map_rows(fn: Callable[..., Tensor], cache: object, *others: object) -> object:
    """Rebuild `cache` with `fn(state, *counterparts)`, and leave tensors without rows alone."""
    from transformers.cache_utils import QuantizedLayer

    if leaves(cache, on=QuantizedLayer):
        raise StructureError(
            "a cache that is quantized in groups cannot be cut or joined. Use one that is not "
            "quantized, or hold one for each sample in a Keep.LIST field."
        )
    new = apply(lambda *each: fn(*each) if each[0].ndim > 1 else each[0], cache, *others)
    for layer in _layers_of(new):
        if "batch_size" in vars(layer) and (state := _first_state(vars(layer))) is not None:
            layer.batch_size = len(state)
    return new


def _layers_of(cache: Any) -> list[Any]:
    """The layers of a cache, or of both halves of an encoder-decoder's. A layer gives itself."""
    parts = [vars(cache)[name] for name in _ENCODER_DECODER_HALVES if name in vars(cache)]
    return [layer for part in parts for layer in part.layers] or vars(cache).get("layers", [cache])


def _shapes_and_counts(cache: object) -> object:
    """The shape of each state, the value of each counter, and the structure around them."""
    found, structure = flatten(cache)
    return [x.shape if x.ndim > 1 or x.is_meta else x.tolist() for x in found], structure


def _first_state(children: Children) -> Tensor | None:
    """The first state among a layer's attributes, where it may lie in a dict, a list or a tuple."""
    for child in (child for name, child in children.items() if name not in _COUNTERS):
        for value in child.values() if isinstance(child, dict) else (child,):
            state = value[0] if isinstance(value, tuple | list) and value else value
            if isinstance(state, Tensor) and state.ndim > 0:
                return state
    return None
