"""Hugging Face's tokenizer outputs, features and key-value caches.

`ModelOutput` needs nothing here: it is an OrderedDict whose attributes mirror its items.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch

from transferable import Handler, StructureError, forms, register_collection
from transferable.forms import Form

Children = dict[Any, Any]


# Registered although they are UserDicts, since their own `.to` works in place and goes no deeper.
@register_collection("transformers.tokenization_utils_base.BatchEncoding")
@register_collection("transformers.feature_extraction_utils.BatchFeature")
class Encodings(Handler[Any]):
    def form(self, cls: type) -> Form:
        return replace(forms.mapping(cls), row_state=("_encodings",))


@register_collection("transformers.cache_utils.Cache")
@register_collection("transformers.cache_utils.CacheLayerMixin")
@register_collection("transformers.cache_utils.LinearAttentionCacheLayerMixin")
class Caches(Handler[Any]):
    """A layer notes the device and dtype of its tensors, and makes new tensors from the notes."""

    def form(self, cls: type) -> Form:
        attributes = forms.record(cls)

        def open_(obj: object) -> tuple[Children, Children]:
            children = dict(attributes.open(obj)[0])
            tensor = _first_state(children)
            notes = [
                name
                for name in ("device", "dtype")
                if tensor is not None and children.get(name) == getattr(tensor, name)
            ]
            return children, {name: children.pop(name) for name in notes}

        def close(children: Children, frame: Children) -> object:
            tensor = _first_state(children)
            notes = {name: getattr(tensor, name, old) for name, old in frame.items()}
            return attributes.close({**children, **notes}, None)

        return replace(attributes, open=open_, close=close, is_updated_in_place=True)

    def split(self, obj: object, _: Sequence[Any], /) -> NoReturn:
        raise StructureError(
            f"a {type(obj).__qualname__} cannot be split or joined by sample. Mark its field "
            "Keep.WHOLE or Keep.LIST, or batch the tensors that it is made from."
        )

    collate = concat = split


def _first_state(children: Children) -> torch.Tensor | None:
    for child in children.values():
        for value in child.values() if isinstance(child, dict) else (child,):
            if isinstance(value, torch.Tensor) and value.ndim > 0:
                return value
    return None
