"""dict, OrderedDict, defaultdict, their subclasses, and mapping proxies."""

from collections import ChainMap, OrderedDict, defaultdict
from collections.abc import Sequence
from operator import countOf, itemgetter
from types import MappingProxyType
from typing import Any

from transferable._core.anatomy import MAPPING, Parts
from transferable._core.cache import holds_tensors
from transferable._core.paths import Attr
from transferable._core.register import register_collection
from transferable._core.table import Step, Table
from transferable._types import map_loops, zip_loops
from transferable._types.container import Container, separate


@register_collection(when=lambda cls: issubclass(cls, dict))
class Dict(Container):
    kind = MAPPING

    def __init__(self, cls: type, *, attributes_are_fields: bool = False) -> None:
        super().__init__(cls, attributes_are_fields=attributes_are_fields)
        # Items go through the base class, since a subclass may wrap, check or refuse them.
        self.builtin: Any = OrderedDict if issubclass(cls, OrderedDict) else dict
        self.has_factory = issubclass(cls, defaultdict)
        if cls is dict:
            vars(self)["contents"] = dict.values
        elif cls is OrderedDict:
            vars(self)["contents"] = lambda obj: [*dict.values(obj), *obj.__dict__.values()]

    def items(self, obj: Any) -> Parts:
        is_builtin = self.cls is self.builtin or self.cls is defaultdict
        return dict(obj.items() if is_builtin else self.builtin.items(obj))

    def setting(self, obj: Any) -> Any:
        return obj.default_factory if self.has_factory else None

    def build(self, items: Parts, setting: Any) -> Any:
        if self.cls is dict:
            return items
        if self.cls is OrderedDict:
            return OrderedDict(items)
        if self.cls is defaultdict:
            return defaultdict(setting, items)
        new = self.layout.allocate()
        for key, item in items.items():
            self.builtin.__setitem__(new, key, item)
        if self.has_factory:
            object.__setattr__(new, "default_factory", setting)
        return new

    def columns(self, objs: Sequence[Any]) -> Parts | None:
        first, count = objs[0], len(objs)
        # With no key missing, equal totals mean that none has a key too many.
        if countOf(map(type, objs), dict) != count or sum(map(len, objs)) != len(first) * count:
            return None
        try:
            if len(first) < 2:  # itemgetter returns a tuple only for two keys or more.
                return {key: [obj[key] for obj in objs] for key in first}
            rows = map(itemgetter(*first), objs)
            return dict(zip(first, zip(*rows, strict=True), strict=True))
        except KeyError:
            return None

    def map_loop(self, table: Table) -> Step | None:
        if self.cls is OrderedDict and not self.attributes_are_fields:
            return map_loops.over_ordered_dict(table, _has_inert_attributes)
        return map_loops.over_dict(table) if self.cls is dict else None

    def zip_loop(self, table: Table) -> Step | None:
        if self.cls is self.builtin and not self.attributes_are_fields:
            return zip_loops.over_dict(table, self.cls, _has_inert_attributes)
        return None


def _has_inert_attributes(obj: OrderedDict[Any, Any]) -> bool:
    attributes = obj.__dict__
    return not any(name in obj or holds_tensors(value) for name, value in attributes.items())


@register_collection(when=lambda cls: issubclass(cls, ChainMap))
class Chain(Container):
    """The items are what lookups find. An entry that an earlier map hides is other state."""

    kind = MAPPING

    def parts(self, obj: Any) -> tuple[Parts, Any]:
        attributes = self.layout.read(obj)
        parts: Parts = dict.fromkeys(obj)
        layers, found = [], set()
        for index, layer in enumerate(attributes.pop("maps")):
            places = {k: Attr(f"maps[{index}][{k!r}]", True) if k in found else k for k in layer}
            parts.update({place: layer[key] for key, place in places.items()})
            layers.append(places)
            found.update(layer)
        return parts, (layers, self.add_attributes(parts, attributes))

    def assemble(self, parts: Parts, frame: Any) -> Any:
        layers, mirrors = frame
        mirrored = {name: parts[name] for name in mirrors if name in parts}
        maps = [{k: parts.pop(at) for k, at in layer.items() if at in parts} for layer in layers]
        attributes = {**separate(parts, ())[1], **mirrored, "maps": maps}
        return self.layout.write(self.layout.allocate(), attributes)


@register_collection(MappingProxyType)
class MappingProxy(Container):
    kind = MAPPING

    def __init__(self, cls: type) -> None:
        super().__init__(cls)
        self.token = (mapping_proxy_type,)

    def items(self, obj: Any) -> Parts:
        return dict(obj.items())

    def build(self, items: Parts, setting: None) -> Any:
        return MappingProxyType(items)


def mapping_proxy_type() -> type:
    """Stored pickles name this function, since the class itself cannot be pickled."""
    return MappingProxyType
