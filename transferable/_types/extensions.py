"""Mappings and sequences that are written in C."""

from collections.abc import Mapping, Sequence
from typing import Any

from transferable._dispatch.cache import holds_tensors
from transferable._dispatch.handler import Handler
from transferable._dispatch.register import register_collection
from transferable._messages.errors import RebuildError


@register_collection(when=lambda cls: issubclass(cls, Mapping | Sequence))
class Extension(Handler[Any]):
    """Only its constructor can make one, and some have none that takes their items."""

    def children(self, obj: Any) -> Mapping[Any, Any]:
        return dict(obj.items() if isinstance(obj, Mapping) else enumerate(obj))

    def rebuild(self, obj: Any, children: Mapping[Any, Any]) -> Any:
        try:
            return type(obj)(dict(children) if isinstance(obj, Mapping) else [*children.values()])
        except TypeError as refusal:
            if not holds_tensors(dict(children)) and children == self.children(obj):
                return obj
            raise RebuildError(
                f"{type(obj).__qualname__} cannot be made from its items ({refusal}). Describe "
                "it with register_collection, or skip it with register_leaf."
            ) from refusal
