"""torch.distributions and their transforms."""

from collections.abc import Hashable
from typing import Any

from torch import Size, Tensor
from torch.distributions import Distribution, Transform
from torch.distributions.utils import lazy_property

from transferable._core.anatomy import Parts
from transferable._core.errors import StructureError
from transferable._core.register import register_collection
from transferable._types.attributes import Attributes
from transferable._types.indivisible import Indivisible


class _Parameters(Indivisible, Attributes):
    """Attributes are searched for tensors only: the rest are settings."""

    def is_state(self, key: Hashable) -> bool:
        return True


@register_collection(Distribution)
class Distributions(_Parameters):
    def __init__(self, cls: type) -> None:
        super().__init__(cls)
        self.lazy = frozenset(
            name
            for name, value in self.layout.class_attributes.items()
            if isinstance(value, lazy_property) and value.wrapped.__module__.startswith("torch.")
        )

    def parts(self, obj: Any) -> tuple[Parts, Any]:
        parts: Parts = {}
        for name, value in self.layout.read(obj).items():
            # Constructors set the real parameters first, even those under a lazy name such as
            # `logits`, and `_batch_shape` last. A lazy value after it is only a cache.
            if name not in self.lazy or "_batch_shape" not in parts:
                parts[name] = value
        # `_param` is a second name for whichever of `probs` and `logits` was given.
        given = next(
            (n for n in ("probs", "logits") if parts.get(n, n) is parts.get("_param")), None
        )
        if given is not None:
            del parts["_param"]
        return parts, (given, _shape_source(parts))

    def assemble(self, parts: Parts, frame: Any) -> Any:
        given, source = frame
        if given is not None:
            parts["_param"] = parts[given]
        if source is not None and (shape := _shape(parts[source[0]])) is not None:
            parts["_batch_shape"] = shape[: max(len(shape) - source[1], 0)]
        return super().assemble(parts, None)

    def batch_size(self, obj: Distribution) -> int:
        if not obj.batch_shape:
            raise StructureError("this distribution has no batch shape. Mark its field Keep.WHOLE.")
        return obj.batch_shape[0]


def _shape(value: object) -> Size | None:
    if isinstance(value, Distribution):
        return value.batch_shape
    return value.shape if isinstance(value, Tensor) else None


def _shape_source(parts: Parts) -> tuple[str, int] | None:
    """The part that the batch shape comes from, and how many more dimensions it has."""
    batch_shape = parts.get("_batch_shape", ())
    for name, part in parts.items():
        shape = _shape(part)
        if shape is not None and shape[: len(batch_shape)] == batch_shape:
            return name, len(shape) - len(batch_shape)
    return None


@register_collection(Transform)
class Transforms(_Parameters):
    def parts(self, obj: Any) -> tuple[Parts, Any]:
        parts = self.layout.read(obj)
        # `_inv` is a cache that points back here, except in an inverse, where it is the content.
        if self.cls.__name__ != "_InverseTransform":
            parts["_inv"] = None
        if "_cached_x_y" in parts:
            parts["_cached_x_y"] = (None, None)
        return parts, None
