"""torchvision's `tv_tensors` and `ImageList`. torch's own functions would drop their class."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from transferable import (
    Handler,
    Keep,
    StructureError,
    Target,
    forms,
    ops,
    register_collection,
    transfer,
)


@register_collection("torchvision.tv_tensors.TVTensor")
class TVTensors(Handler[Any]):
    """Each operation works on the plain tensor, and gives the result its class and attributes."""

    def split(self, obj: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        return [_like(obj, part) for part in ops.split(_plain(obj), sizes)]

    def uncollate(self, obj: Tensor) -> list[Tensor]:
        return [_like(obj, sample) for sample in ops.uncollate(_plain(obj))]

    def take(self, obj: Tensor, indices: Tensor) -> Tensor:
        return _like(obj, ops.take(_plain(obj), indices))

    def put(self, obj: Tensor, indices: Tensor, other: Tensor) -> None:
        if type(other) is not Tensor:
            _check_alike(obj, [other])
        ops.put(_plain(obj), indices, _plain(other))

    def collate(self, obj: Tensor, others: Sequence[Tensor]) -> Tensor:
        _check_alike(obj, others)
        return _like(obj, ops.collate(_plain(obj), list(map(_plain, others))))

    def concat(self, obj: Tensor, others: Sequence[Tensor]) -> Tensor:
        _check_alike(obj, others)
        return _like(obj, ops.concat(_plain(obj), list(map(_plain, others))))


@register_collection("torchvision.tv_tensors.BoundingBoxes")
@register_collection("torchvision.tv_tensors.KeyPoints")
class Coordinates(TVTensors):
    def form(self, cls: type) -> forms.Form:
        return forms.LEAF  # So a strict transfer leaves their dtype to this handler.

    def transfer(self, obj: Tensor, target: Target) -> Tensor:
        """Cast to float32 at the narrowest: bfloat16 rounds a coordinate of 1001 to 1000."""
        device, dtype, non_blocking = target
        if dtype is not None and dtype.is_floating_point and dtype.itemsize < 4:
            dtype = torch.float32
        moved = transfer(plain := _plain(obj), device, dtype, non_blocking=non_blocking)
        return obj if moved is plain else _like(obj, moved)


def _plain(obj: Any) -> Any:
    return obj.as_subclass(Tensor) if isinstance(obj, Tensor) else obj


def _like(model: Tensor, tensor: Tensor) -> Tensor:
    """`tensor` with the class and the attributes of `model`."""
    new = tensor.as_subclass(type(model))
    vars(new).update(vars(model))
    return new


def _check_alike(first: Tensor, others: Sequence[Any]) -> None:
    """Raise unless `others` have the class and attributes of `first`, or are plain and empty.

    A plain tensor could hold the values of a mixed join, but torchvision's transforms would skip
    it.
    """
    expected = _class_and_attributes(first)
    for each in others:
        is_blank = type(each) is Tensor and not each.numel()
        if not is_blank and (found := _class_and_attributes(each)) != expected:
            raise StructureError(
                f"these differ: {expected} against {found}. Give them one class, format and "
                "canvas, or hold one for each sample in a Keep.LIST field."
            )


def _class_and_attributes(value: object) -> dict[str, Any]:
    described = {"class": type(value).__name__, **getattr(value, "__dict__", {})}
    return {name: tuple(x) if isinstance(x, list) else x for name, x in described.items()}


@register_collection("torchvision.models.detection.image_list.ImageList")
class ImageLists(Handler[Any]):
    def form(self, cls: type) -> forms.Form:
        record = forms.record(cls, ("tensors", "image_sizes"))
        return replace(record, rules={"image_sizes": Keep.LIST})
