"""What sequences and mappings share: items, and beside them the attributes of a subclass."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from transferable._core.anatomy import RECORD, Anatomy, Parts
from transferable._core.paths import Attr, item_label
from transferable._types.layout import Layout, declared_fields


class Container(Anatomy):
    def __init__(self, cls: type, *, attributes_are_fields: bool = False) -> None:
        super().__init__(cls)
        self.layout = Layout(cls)
        self.declared = declared_fields(cls)
        self.attributes_are_fields = attributes_are_fields
        self.may_be_own_dict = (
            self.layout.has_dict and issubclass(cls, dict) and cls is not OrderedDict
        )
        if self.declared:
            self.kind |= RECORD

    def items(self, obj: Any) -> Parts:
        raise NotImplementedError

    def setting(self, obj: Any) -> Any:
        """What `build` needs besides the items."""
        return None

    def build(self, items: Parts, setting: Any) -> Any:
        raise NotImplementedError

    def from_columns(self, parts: Parts) -> Any:
        return self.build(parts, None)

    def label(self, key: Hashable) -> str:
        return f".{key}" if key in self.declared else item_label(key)

    def parts(self, obj: Any) -> tuple[Parts, Any]:
        parts = self.items(obj)
        if self.layout.is_bare:
            return parts, (self.setting(obj), ())
        if self.may_be_own_dict and obj.__dict__ is obj:
            return parts, (self.setting(obj), None)
        return parts, (self.setting(obj), self.add_attributes(parts, self.layout.read(obj)))

    def add_attributes(self, parts: Parts, attributes: dict[str, Any]) -> tuple[str, ...]:
        """Add `attributes` to `parts`, and return the names of those that only mirror an item."""
        mirrors = []
        for name, value in attributes.items():
            if name in parts and parts[name] is value:
                mirrors.append(name)
            else:
                # A declared field that is None counts as absent, as it does among the items.
                is_field = self.attributes_are_fields or (
                    name in self.declared and value is not None
                )
                parts[Attr(name, not is_field)] = value
        return tuple(mirrors)

    def assemble(self, parts: Parts, frame: Any) -> Any:
        setting, mirrors = frame
        if self.layout.is_bare:
            return self.build(parts, setting)
        items, attributes = separate(parts, mirrors or ())
        new = self.layout.write(self.build(items, setting), attributes)
        if mirrors is None:
            object.__setattr__(new, "__dict__", new)
        return new


def separate(parts: Parts, mirrors: tuple[str, ...]) -> tuple[Parts, dict[str, Any]]:
    """The items and the attributes."""
    items = {key: part for key, part in parts.items() if type(key) is not Attr}
    attributes = {name: items[name] for name in mirrors if name in items}
    if len(items) < len(parts):
        attributes.update({key.name: part for key, part in parts.items() if type(key) is Attr})
    return items, attributes
