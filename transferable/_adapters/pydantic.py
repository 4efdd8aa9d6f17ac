"""pydantic models. No validator runs."""

from typing import Any

from transferable._core.anatomy import Anatomy, Parts
from transferable._core.paths import Attr
from transferable._core.register import register_collection
from transferable._types.layout import Layout
from transferable._types.records import Record


def _is_model(cls: type) -> bool:
    return hasattr(cls, "__pydantic_fields_set__") and hasattr(cls, "__pydantic_validator__")


# A family, like the other records, so that a mixin's own `.to` counts in any base order.
@register_collection(when=_is_model)
class Model(Anatomy):
    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        self.layout = Layout(cls)
        self.fields = tuple(cls.model_fields)

    def parts(self, obj: Any) -> tuple[Parts, Any]:
        state = self.layout.read(obj)
        fields_set = state.pop("__pydantic_fields_set__", ())
        # A RootModel keeps these two as None on its class.
        extra = state.pop("__pydantic_extra__", None)
        private = state.pop("__pydantic_private__", None)
        parts: Parts = {name: state.pop(name) for name in self.fields if name in state}
        parts.update(extra or {})
        parts.update(
            {Attr(name, True): part for name, part in {**state, **(private or {})}.items()}
        )
        names = [None if group is None else tuple(group) for group in (extra, private)]
        return parts, (frozenset(fields_set), *names)

    def assemble(self, parts: Parts, frame: Any) -> Any:
        fields_set, extra, private = frame
        special = {
            "__pydantic_fields_set__": set(fields_set),
            "__pydantic_extra__": None if extra is None else {k: parts.pop(k) for k in extra},
            "__pydantic_private__": (
                None if private is None else {k: parts.pop(Attr(k, True)) for k in private}
            ),
        }
        state = {key.name if type(key) is Attr else key: part for key, part in parts.items()}
        state.update({name: value for name, value in special.items() if name in self.layout.slots})
        return self.layout.write(self.layout.allocate(), state)


def _is_first_version_model(cls: type) -> bool:
    # A later model warns when it is asked for `__fields__`.
    return not _is_model(cls) and hasattr(cls, "__config__") and hasattr(cls, "__fields__")


@register_collection(when=_is_first_version_model)
class FirstVersionModel(Record):
    """Models of `pydantic.v1`."""

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        self.fields = tuple(cls.__fields__)

    def assemble(self, parts: Parts, frame: Any) -> Any:
        return super().assemble({**parts, "__fields_set__": set(parts["__fields_set__"])}, frame)
