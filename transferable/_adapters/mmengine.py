"""mmengine's data elements. Their data are fields, and their metainfo is other instance state."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

from transferable import Handler, Rows, StructureError, forms, ops, register_collection
from transferable.forms import Attr, Form

Children = dict[Any, Any]


@register_collection("mmengine.structures.base_data_element.BaseDataElement")
class Elements(Handler[Any]):
    """An element is one sample's annotations, and a batch of them is a list, as in mmengine."""

    def form(self, cls: type) -> Form:
        attributes = forms.record(cls)

        def open_(obj: object) -> tuple[Children, Any]:
            state = dict(attributes.open(obj)[0])
            data, metainfo = state.pop("_data_fields"), state.pop("_metainfo_fields")
            children = {_key(cls, name, data): value for name, value in state.items()}
            return children, (tuple(state), frozenset(data), frozenset(metainfo))

        def close(children: Children, frame: Any) -> object:
            names, data, metainfo = frame
            state = {name: children[_key(cls, name, data)] for name in names}
            state.update(_data_fields=set(data), _metainfo_fields=set(metainfo))
            return attributes.close(state, None)

        return replace(attributes, open=open_, close=close)

    def collate(self, obj: object, others: Sequence[Any]) -> Rows[Any]:
        return Rows([obj, *others])

    def batch_size(self, obj: object) -> Any:
        return NotImplemented

    def split(self, obj: object, _: Sequence[Any], /) -> NoReturn:
        raise StructureError(
            f"a {type(obj).__qualname__} is one sample, and has no rows. Hold the samples in Rows, "
            "as collate does, or mark their field Keep.LIST."
        )

    concat = split


@register_collection("mmengine.structures.instance_data.InstanceData")
class Instances(Handler[Any]):
    """Its rows are its instances."""

    def batch_size(self, obj: Any) -> int:
        return len(obj)

    def split(self, obj: object, sizes: Sequence[int]) -> Sequence[Any]:
        return ops.split.dispatch(object)(obj, sizes)

    def concat(self, obj: object, others: Sequence[Any]) -> Any:
        return ops.concat.dispatch(object)(obj, others)


def _key(cls: type, name: str, data: frozenset[str]) -> object:
    """A field behind a property is stored as `_name`."""
    if name not in data:
        return Attr(name)
    return name[1:] if name[0] == "_" and isinstance(getattr(cls, name[1:], 0), property) else name
