"""torchvision's `tv_tensors` and `ImageList`. torch's own functions would drop their class."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from transferable import Handler, Keep, StructureError, forms, ops, register_collection


@register_collection("torchvision.tv_tensors.TVTensor")
class TVTensors(Handler[Any]):
    def split(self, obj: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        return [_like(obj, part) for part in ops.split(_plain(obj), sizes)]

    def uncollate(self, obj: Tensor) -> list[Tensor]:
        return [_like(obj, sample) for sample in ops.uncollate(_plain(obj))]

    def take(self, obj: Tensor, indices: Tensor) -> Tensor:
        return _like(obj, ops.take(_plain(obj), indices))

    def put(self, obj: Tensor, indices: Tensor, other: Tensor) -> None:
        if type(other) is type(obj) and _notes(other) != _notes(obj):
            raise StructureError(
                f"the rows differ from the buffer: {_notes(other)} against {_notes(obj)}."
            )
        ops.put(_plain(obj), indices, _plain(other))

    def collate(self, obj: Tensor, others: Sequence[Tensor]) -> Tensor:
        return _like_all(obj, others, ops.collate(_plain(obj), list(map(_plain, others))))

    def concat(self, obj: Tensor, others: Sequence[Tensor]) -> Tensor:
        return _like_all(obj, others, ops.concat(_plain(obj), list(map(_plain, others))))


def _plain(obj: Any) -> Any:
    return obj.as_subclass(Tensor) if isinstance(obj, Tensor) else obj


def _like(model: Tensor, tensor: Tensor) -> Tensor:
    new = tensor.as_subclass(type(model))
    vars(new).update(vars(model))
    return new


def _like_all(first: Tensor, others: Sequence[Tensor], joined: Tensor) -> Tensor:
    """Where one class or one canvas cannot describe them all, the result is a plain tensor."""
    formats = {vars(each)["format"] for each in (first, *others) if "format" in vars(each)}
    if len(formats) > 1:
        raise StructureError(
            f"the boxes differ in format: {sorted(each.name for each in formats)}. Convert them "
            "with ConvertBoundingBoxFormat."
        )
    is_uniform = all(type(each) is type(first) and _notes(each) == _notes(first) for each in others)
    return _like(first, joined) if is_uniform else joined


def _notes(tensor: Tensor) -> dict[str, Any]:
    return {name: tuple(x) if isinstance(x, list) else x for name, x in vars(tensor).items()}


@register_collection("torchvision.models.detection.image_list.ImageList")
class ImageLists(Handler[Any]):
    def form(self, cls: type) -> forms.Form:
        record = forms.record(cls, ("tensors", "image_sizes"))
        return replace(record, rules={"image_sizes": Keep.LIST})
