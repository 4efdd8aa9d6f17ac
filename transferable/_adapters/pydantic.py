"""pydantic models, rebuilt without running a validator."""

from dataclasses import replace
from typing import Any

from transferable import Handler, forms, register_collection
from transferable.forms import Attr, Form

Children = dict[Any, Any]


def _is_model(cls: type) -> bool:
    return hasattr(cls, "__pydantic_fields_set__") and hasattr(cls, "__pydantic_validator__")


# A family, like the other records, so that a mixin's own `.to` counts in any base order.
@register_collection(when=_is_model)
class Models(Handler[Any]):
    def form(self, cls: Any) -> Form:
        """The children are the fields, the extra fields, and other attributes under `Attr`.

        The frame names the fields that were set, the extra fields and the private attributes.
        Either of the last two is None if the model has no dict for them.
        """
        attributes, fields = forms.record(cls), tuple(cls.model_fields)

        def open_(obj: object) -> tuple[Children, Any]:
            state = dict(attributes.open(obj)[0])
            fields_set = state.pop("__pydantic_fields_set__", ())
            extra = state.pop("__pydantic_extra__", None)
            private = state.pop("__pydantic_private__", None)
            children: Children = {name: state.pop(name) for name in fields if name in state}
            children.update(extra or {})
            children.update({Attr(k): value for k, value in {**state, **(private or {})}.items()})
            names = [None if group is None else tuple(group) for group in (extra, private)]
            return children, (frozenset(fields_set), *names)

        def close(children: Children, frame: Any) -> object:
            fields_set, extra, private = frame
            special = {
                "__pydantic_fields_set__": set(fields_set),
                "__pydantic_extra__": None
                if extra is None
                else {k: children.pop(k) for k in extra},
                "__pydantic_private__": (
                    None if private is None else {k: children.pop(Attr(k)) for k in private}
                ),
            }
            state = {getattr(key, "name", key): child for key, child in children.items()}
            # A RootModel has no slots for extra and private values: its class holds None for both.
            state.update({name: each for name, each in special.items() if getattr(cls, name)})
            return attributes.close(state, None)

        return replace(attributes, open=open_, close=close)


def _is_first_version_model(cls: type) -> bool:
    # A model of pydantic 2 is ruled out first, since it warns when it is asked for `__fields__`.
    return not _is_model(cls) and hasattr(cls, "__config__") and hasattr(cls, "__fields__")


@register_collection(when=_is_first_version_model)
class FirstVersionModels(Handler[Any]):
    """Models of `pydantic.v1`."""

    def form(self, cls: Any) -> Form:
        record = forms.record(cls, cls.__fields__)

        def close(children: Children, frame: object) -> object:
            new = record.close(children, frame)
            # Assigning to a field adds to this set, so the new model needs its own.
            object.__setattr__(new, "__fields_set__", set(new.__fields_set__))
            return new

        return replace(record, close=close)
