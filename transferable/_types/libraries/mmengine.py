"""mmengine's data elements. Their data are fields, and their metainfo stays as it is."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

from torch import Tensor

from transferable import (
    Handler,
    Keep,
    Rows,
    StructureError,
    concat,
    forms,
    ops,
    put,
    register_collection,
    split,
    take,
)
from transferable.forms import Attr, Form

Children = dict[Any, Any]

_METAINFO = Attr("metainfo")


@register_collection("mmengine.structures.base_data_element.BaseDataElement")
class Elements(Handler[Any]):
    """An element is one sample's annotations, and a batch of them is a list, as in mmengine."""

    def form(self, cls: type) -> Form:
        attributes = forms.record(cls)

        def open_(obj: object) -> tuple[Children, Any]:
            state = dict(attributes.open(obj)[0])
            data, names = state.pop("_data_fields"), state.pop("_metainfo_fields")
            metainfo = {name: state.pop(name) for name in list(state) if name in names}
            children = {_key(cls, name, data): value for name, value in state.items()}
            return {**children, _METAINFO: metainfo}, (tuple(state), frozenset(data))

        def close(children: Children, frame: Any) -> object:
            (names, data), metainfo = frame, children[_METAINFO]
            state = {name: children[_key(cls, name, data)] for name in names}
            state.update(metainfo, _data_fields=set(data), _metainfo_fields=set(metainfo))
            return attributes.close(state, None)

        return replace(attributes, open=open_, close=close, rules={_METAINFO.name: Keep.AS_IS})

    def collate(self, obj: object, others: Sequence[Any]) -> Rows[Any]:
        return Rows([obj, *others])

    def batch_size(self, obj: object) -> Any:
        return NotImplemented

    def split(self, obj: object, _: Sequence[Any], /) -> NoReturn:
        raise StructureError(
            f"each {type(obj).__qualname__} is one sample, and has no rows. Hold the samples in "
            "Rows, as collate does, or mark their field Keep.LIST."
        )

    concat = split


@register_collection("mmengine.structures.instance_data.InstanceData")
class Instances(Handler[Any]):
    """Its rows are its instances."""

    def batch_size(self, obj: Any) -> int:
        return len(obj)

    def split(self, obj: object, sizes: Sequence[int]) -> Sequence[Any]:
        fields, keep = _fields(obj)
        return [ops.rebuild(obj, part) for part in split(fields, sizes, keep=keep)]

    def concat(self, obj: object, others: Sequence[Any]) -> Any:
        fields, keep = _fields(obj)
        return ops.rebuild(obj, concat([fields, *(_fields(x)[0] for x in others)], keep=keep))

    def take(self, obj: object, indices: Tensor) -> Any:
        fields, keep = _fields(obj)
        return ops.rebuild(obj, take(fields, indices, keep=keep))

    def put(self, obj: object, indices: Tensor, other: object) -> None:
        fields, keep = _fields(obj)
        put(fields, indices, _fields(other)[0], keep=keep)


def _fields(instances: object) -> tuple[Children, dict[str, Keep]]:
    """Its fields, and their rules: every list has one item for each instance."""
    fields = {name: x for name, x in ops.children(instances).items() if name != _METAINFO.name}
    return fields, {name: Keep.LIST for name, x in fields.items() if isinstance(x, list | tuple)}


def _key(cls: type, name: str, data: frozenset[str]) -> object:
    """A field behind a property is stored as `_name`."""
    if name not in data:
        return Attr(name)
    return name[1:] if name[0] == "_" and isinstance(getattr(cls, name[1:], 0), property) else name
