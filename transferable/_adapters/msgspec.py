"""msgspec structs."""

import copy
from typing import Any

from transferable._core.anatomy import Parts
from transferable._core.register import register_collection
from transferable._types.records import Record


class Blank:
    """A struct with its fields emptied. Copying one is the only way around `__post_init__`."""

    def __init__(self, struct: Any) -> None:
        self.struct = struct

    def __reduce__(self) -> tuple[object, ...]:
        # Unpickling a struct would hand the empty fields to its constructor.
        return type(None), ()


@register_collection(when=lambda cls: hasattr(cls, "__struct_fields__"))
class Struct(Record):
    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        self.fields = cls.__struct_fields__
        self.defaults = {}

    def parts(self, obj: Any) -> tuple[Parts, Any]:
        from msgspec.structs import force_setattr

        blank = copy.copy(obj)
        for name in self.fields:
            force_setattr(blank, name, None)
        parts, _ = super().parts(obj)
        parts.pop("__msgspec_cached_hash__", None)
        return parts, Blank(blank)

    def assemble(self, parts: Parts, frame: Blank | None) -> Any:
        from msgspec.structs import force_setattr

        fields = {name: parts.pop(name) for name in self.fields if name in parts}
        new = self.cls(**fields) if frame is None else copy.copy(frame.struct)
        for name in self.fields:
            if name in fields:
                force_setattr(new, name, fields[name])
            else:
                delattr(new, name)
        if parts:
            vars(new).update(parts)
        return new
