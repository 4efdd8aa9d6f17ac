"""msgspec structs, rebuilt without running `__post_init__`.

A struct's *frame*, what it takes to rebuild it besides its children, is a `_Blank`. In a
`Structure` or a `Packed` that was pickled the frame is None, so the constructor has to run, and
with it `__post_init__`.
"""

import copy
from dataclasses import replace
from typing import Any

from msgspec.structs import force_setattr

from transferable import Handler, forms, register_collection
from transferable.forms import Attr, Form


class _Blank:
    """A struct with None in its fields. Copying a struct is the only way around `__post_init__`."""

    def __init__(self, struct: Any) -> None:
        self.struct = struct

    def __reduce__(self) -> tuple[object, ...]:
        # Unpickling a struct would hand the empty fields to its constructor.
        return type(None), ()


@register_collection(when=lambda cls: hasattr(cls, "__struct_fields__"))
class Structs(Handler[Any]):
    def form(self, cls: Any) -> Form:
        fields = cls.__struct_fields__
        record = forms.record(cls, fields)

        def open_(obj: Any) -> tuple[dict[Any, Any], _Blank]:
            blank = copy.copy(obj)
            for name in fields:
                force_setattr(blank, name, None)
            children = dict(record.open(obj)[0])
            children.pop(Attr("__msgspec_cached_hash__"), None)
            return children, _Blank(blank)

        def close(children: dict[Any, Any], frame: _Blank | None) -> object:
            given = {name: children.pop(name) for name in fields if name in children}
            new = cls(**given) if frame is None else copy.copy(frame.struct)
            for name in fields:
                if name in given:
                    force_setattr(new, name, given[name])
                else:
                    delattr(new, name)
            for key, value in children.items():
                vars(new)[getattr(key, "name", key)] = value
            return new

        return replace(record, open=open_, close=close)
