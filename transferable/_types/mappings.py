"""dict, OrderedDict, defaultdict, their subclasses, chain maps and mapping proxies.

`container.py` defines the frame that they share, with its setting and its mirrors.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from transferable._dispatch.cache import holds_tensors
from transferable._dispatch.form import Children, Close, Form, Kind, Open
from transferable._dispatch.storage import Keys
from transferable._messages.paths import Attr
from transferable._types.container import Container


class Dict(Container):
    """A dict or any subclass. The setting is a defaultdict's factory."""

    kind = Kind.MAPPING

    def __init__(self, cls: type, *, attributes_are_fields: bool = False) -> None:
        super().__init__(cls, attributes_are_fields=attributes_are_fields)
        # Items go through the base class, since a subclass may wrap, check or refuse them.
        self.builtin: Any = OrderedDict if issubclass(cls, OrderedDict) else dict
        self.has_factory = issubclass(cls, defaultdict)

    def form(self) -> Form:
        if self.cls is not dict:
            return super().form()
        keys = Keys()
        return Form(self.kind, keys.open, keys.close, is_transparent=True)

    def items(self, obj: Any) -> Children:
        is_builtin = self.cls is self.builtin or self.cls is defaultdict
        return dict(obj.items() if is_builtin else self.builtin.items(obj))

    def setting(self, obj: Any) -> object:
        return obj.default_factory if self.has_factory else None

    def build(self, items: Children, setting: Any) -> object:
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


class Ordered(Dict):
    """`OrderedDict` itself. A state dict is long, and too slow to copy into a dict and out."""

    def contents(self) -> Callable[[Any], Iterable[Any]]:
        return lambda obj: [*dict.values(obj), *obj.__dict__.values()]

    def peek(self) -> Callable[[Any], Children]:
        return super().peek() if self.attributes_are_fields else lambda obj: obj

    def for_rebuilding(self) -> tuple[Open, Close]:
        """Hand the loop the OrderedDict itself as its children, unless an attribute needs a walk.

        The frame is then the plain `__dict__`, such as a state dict's `_metadata`. The loop returns
        the class of mapping that it was given, which tells `close` which way `open_` went.
        """

        def open_(obj: Children) -> tuple[Children, Any]:
            state = obj.__dict__
            if state and any(name in obj or holds_tensors(each) for name, each in state.items()):
                return self.open(obj)
            return obj, state

        def close(new: Children, frame: Any) -> object:
            if type(new) is dict:
                return self.close(new, frame)
            if frame:
                new.__dict__.update(frame)
            return new

        return (self.open, self.close) if self.attributes_are_fields else (open_, close)


class Chain(Container):
    """A ChainMap. Its items are what lookups find, and a hidden entry is other instance state.

    In `ChainMap({"a": x}, {"a": y})`, the key of `x` is `"a"`, and that of `y` is
    `Attr("maps[1]['a']")`. The frame is `(layers, mirrors)`, where each layer maps the keys of one
    of the `maps` to the keys of their children.
    """

    kind = Kind.MAPPING

    def open(self, obj: Any) -> tuple[Children, Any]:
        attributes = self.layout.read(obj)
        children: Children = dict.fromkeys(obj)
        layers, found = [], set()
        for index, layer in enumerate(attributes.pop("maps")):
            places = {k: Attr(f"maps[{index}][{k!r}]") if k in found else k for k in layer}
            children.update({place: layer[key] for key, place in places.items()})
            layers.append(places)
            found.update(layer)
        return children, (layers, self.add_attributes(children, attributes))

    def close(self, children: Children, frame: Any) -> Any:
        layers, mirrors = frame
        mirrored = {name: children[name] for name in mirrors if name in children}
        maps = [
            {key: children.pop(place) for key, place in layer.items() if place in children}
            for layer in layers
        ]
        attributes = {**self.separate(children, ())[1], **mirrored, "maps": maps}
        return self.layout.write(self.layout.allocate(), attributes)


class MappingProxy(Container):
    kind = Kind.MAPPING

    def form(self) -> Form:
        return replace(super().form(), stored_as=(mapping_proxy_type,))

    def items(self, obj: Any) -> Children:
        return dict(obj.items())

    def build(self, items: Children, setting: None) -> object:
        return MappingProxyType(items)


def mapping_proxy_type() -> type:
    """Stored pickles name this function, since the class itself cannot be pickled."""
    return MappingProxyType
