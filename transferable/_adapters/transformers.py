"""Hugging Face's tokenizer outputs, features and key-value caches.

`ModelOutput` needs nothing here: it is an OrderedDict whose attributes mirror its items.
"""

from typing import Any

import torch

from transferable._core.anatomy import Parts
from transferable._core.register import register_collection
from transferable._types.attributes import Attributes
from transferable._types.indivisible import Indivisible
from transferable._types.wrappers import Wrapper


# Registered although they are UserDicts, since their own `.to` works in place and goes no deeper.
@register_collection("transformers.tokenization_utils_base.BatchEncoding")
@register_collection("transformers.feature_extraction_utils.BatchFeature")
class Encoding(Wrapper):
    per_sample_state = ("_encodings",)


@register_collection("transformers.cache_utils.Cache")
@register_collection("transformers.cache_utils.CacheLayerMixin")
@register_collection("transformers.cache_utils.LinearAttentionCacheLayerMixin")
class Cache(Indivisible, Attributes):
    """A layer notes the device and dtype of its tensors, and makes new tensors from the notes."""

    is_updated_in_place = True

    def parts(self, obj: Any) -> tuple[Parts, Any]:
        parts = self.layout.read(obj)
        tensor = _first_state(parts)
        notes = [
            name
            for name in ("device", "dtype")
            if tensor is not None and parts.get(name) == getattr(tensor, name)
        ]
        return parts, {name: parts.pop(name) for name in notes}

    def assemble(self, parts: Parts, frame: Any) -> Any:
        tensor = _first_state(parts)
        notes = {name: getattr(tensor, name, old) for name, old in frame.items()}
        return super().assemble({**parts, **notes}, None)


def _first_state(parts: Parts) -> torch.Tensor | None:
    for part in parts.values():
        for value in part.values() if isinstance(part, dict) else (part,):
            if isinstance(value, torch.Tensor) and value.ndim > 0:
                return value
    return None
