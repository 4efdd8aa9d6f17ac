"""Which of Python's own types get which form, and `register_attributes`.

A *family* is a handler for every class that passes a test, `when=`. If a class is in several, the
family that was registered last wins. So they stand here from the most general to the most specific.
"""

from __future__ import annotations

from collections import UserString
from collections.abc import Mapping, Sequence
from enum import Enum
from types import MappingProxyType, SimpleNamespace
from typing import Any, TypeVar

from torch import Size, Tensor

from transferable._dispatch import registry
from transferable._dispatch.cache import holds_tensors
from transferable._dispatch.form import LEAF, Form, Handler, Kind
from transferable._dispatch.register import check_class, register_collection
from transferable._messages.errors import RebuildError
from transferable._types import builders
from transferable._types.layout import declared_fields, is_record


@register_collection(when=lambda cls: issubclass(cls, Mapping | Sequence))
class Extension(Handler[Any]):
    """A collection that is written in C, which only its constructor can make."""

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


Named = TypeVar("Named", bound=type | str)

_COLLECTIONS = (Mapping, Sequence, set, frozenset)


def _is_openable_sequence(cls: type) -> bool:
    is_sequence = issubclass(cls, Sequence) and not issubclass(cls, dict)
    return is_sequence and not builders.why_items_are_out_of_reach(cls, Kind.SEQUENCE)


def _is_openable_mapping(cls: type) -> bool:
    is_mapping = issubclass(cls, Mapping) and not issubclass(cls, list | tuple)
    return is_mapping and not builders.why_items_are_out_of_reach(cls, Kind.MAPPING)


# A dataclass that is also a collection is left to the families below, which keep its fields and its
# items in step.
@register_collection(when=lambda cls: is_record(cls) and not issubclass(cls, _COLLECTIONS))
class Records(Handler[Any]):
    def form(self, cls: type) -> Form:
        return builders.record(cls, declared_fields(cls))


@register_collection(when=_is_openable_sequence)
class OpenableSequences(Handler[Any]):
    def form(self, cls: type) -> Form:
        return builders.collection(cls, Kind.SEQUENCE)


@register_collection(MappingProxyType)
@register_collection(when=_is_openable_mapping)
class OpenableMappings(Handler[Any]):
    def form(self, cls: type) -> Form:
        return builders.collection(cls, Kind.MAPPING)


@register_collection(SimpleNamespace)
@register_collection("argparse.Namespace")
class Namespaces(Handler[Any]):
    def form(self, cls: type) -> Form:
        return builders.by_attributes(cls)


def register_attributes(cls: Named, *, replace: bool = False) -> Named:
    """Let every function reach the attributes of `cls`. Returns `cls`, so it also decorates.

    Instances are rebuilt without running ``__init__``, and cached properties are dropped.

    Example:
        >>> import torch, transferable as tr
        >>> @tr.register_attributes
        ... class Boxes:
        ...     def __init__(self, corners):
        ...         self.corners = corners
        >>> tr.transfer(Boxes(torch.rand(2, 4)), torch.half).corners.dtype
        torch.float16
    """
    if isinstance(cls, type):
        builders.by_attributes(cls)  # Refuse an unsuitable class now, and not at its first walk.
    operations = {"form": builders.by_attributes}
    registry.add(check_class(cls), operations, owner="register_attributes", replace=replace)
    return cls


# The named tuples of Python's C modules, such as `time.struct_time`, have fields that are no items,
# which a rebuild would lose.
@register_collection(when=lambda cls: issubclass(cls, tuple) and hasattr(cls, "n_sequence_fields"))
class Leaves(Handler[Any]):
    """Types that walks never enter."""

    def form(self, cls: type) -> Form:
        return LEAF


for _cls in (
    *(Tensor, Size, type(None), int, float, complex, type, Enum),
    *(str, bytes, bytearray, memoryview, UserString, range, set, frozenset),
):
    register_collection(_cls)(Leaves)
for _name in ("array.array", "numpy.ndarray", "numpy.generic"):
    register_collection(_name)(Leaves)
