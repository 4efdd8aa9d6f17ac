"""mmengine's data elements.

An element has *data*, such as boxes and labels, which are its fields. It also has *metainfo*, such
as an image's path, which is one child that walks leave as it is.
"""

from collections.abc import Sequence
from dataclasses import replace
from inspect import isroutine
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
    take,
)
from transferable.forms import Attr, Form

from .releases import rows_since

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
            children = {_child_key(cls, name, data): value for name, value in state.items()}
            return {**children, _METAINFO: metainfo}, (tuple(state), frozenset(data))

        def close(children: Children, frame: Any) -> object:
            (names, data), metainfo = frame, children[_METAINFO]
            state = {name: children[_child_key(cls, name, data)] for name in names}
            state.update(metainfo, _data_fields=set(data), _metainfo_fields=set(metainfo))
            return attributes.close(state, None)

        return replace(attributes, open=open_, close=close, rules={_METAINFO.name: Keep.AS_IS})

    def collate(self, obj: object, others: Sequence[Any]) -> Rows[Any]:
        return Rows([obj, *others])

    def batch_size(self, obj: object) -> Any:
        return NotImplemented

    def take(self, obj: object, _: object, /) -> NoReturn:
        raise StructureError(
            f"each {type(obj).__qualname__} is one sample, and has no rows. Hold the samples in "
            "Rows, as collate does, or in a list whose field is Keep.LIST."
        )

    concat = take


@register_collection("mmengine.structures.instance_data.InstanceData")
@rows_since("mmengine", "0.10")
class Instances(Handler[Any]):
    """Row operations for `InstanceData`, whose fields have one row for each detected instance."""

    def batch_size(self, obj: Any) -> int:
        return len(obj)

    def take(self, obj: object, indices: Tensor) -> Any:
        fields, keep, self_cutting = _fields_by_handling(obj)
        new = take(fields, indices, keep=keep) if fields else {}
        for name, field in self_cutting.items():
            new[name] = field.cat([field[at : at + 1] for at in indices.tolist()] or [field[:0]])
        return ops.rebuild(obj, new)

    def concat(self, obj: Any, others: Sequence[Any]) -> Any:
        if any(set(each.keys()) != set(obj.keys()) for each in others):
            raise StructureError("the instances differ in their fields. Give all the same ones.")
        _check_metainfo([obj, *others])
        fields, keep, self_cutting = _fields_by_handling(obj)
        new = concat([fields, *(_fields_by_handling(each)[0] for each in others)], keep=keep)
        for name, field in self_cutting.items():
            new[name] = field.cat([field, *(each[name] for each in others)])
        return ops.rebuild(obj, new)

    def put(self, obj: object, indices: Tensor, other: object) -> None:
        fields, keep, self_cutting = _fields_by_handling(obj)
        if self_cutting:
            raise StructureError(
                f"a put cannot write into {sorted(self_cutting)}. Use take and concat."
            )
        _check_metainfo([obj, other])
        put(fields, indices, _fields_by_handling(other)[0], keep=keep)


def _check_metainfo(joined: Sequence[Any]) -> None:
    """Raise if the metainfo differs, where mmengine's own `cat` would keep the first element's."""
    try:
        concat([each.metainfo for each in joined], keep=Keep.WHOLE)
    except StructureError:
        raise StructureError(
            "the instances differ in their metainfo, and the result could keep only one. Hold them "
            "in Rows, or make what differs a field."
        ) from None


def _fields_by_handling(instances: object) -> tuple[Children, dict[str, Keep], Children]:
    """The ordinary fields, the `keep=` rules for those, and the fields that cut themselves."""
    fields = {name: x for name, x in ops.children(instances).items() if name != _METAINFO.name}
    self_cutting = {name: fields.pop(name) for name in list(fields) if _cuts_itself(fields[name])}
    if texts := [name for name, field in fields.items() if isinstance(field, str)]:
        raise StructureError(f"{texts} have one letter for each instance. Make them lists.")
    return (
        fields,
        {k: Keep.LIST for k, x in fields.items() if isinstance(x, list | tuple)},
        self_cutting,
    )


def _cuts_itself(field: object) -> bool:
    """Whether a field is cut by its own slices and `cat`, as mmdetection's masks are.

    Nested instances have a `cat` too, and a pandas series has an accessor of that name. Neither
    counts.
    """
    return isroutine(getattr(type(field), "cat", None)) and not hasattr(field, "metainfo")


def _child_key(cls: type, name: str, data: frozenset[str]) -> object:
    """An attribute's key: an `Attr` unless it is data, and `x` for a property's `_x`."""
    if name not in data:
        return Attr(name)
    return name[1:] if name[0] == "_" and isinstance(getattr(cls, name[1:], 0), property) else name
