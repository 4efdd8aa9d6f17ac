"""Taking a record, a mapping or a sequence apart into values alone, and making it again.

A form closes an object from its children and a frame, but a frame may hold any Python object. So a
file holds an object's items, which are all that a reader without the class needs, and its
attributes, from which the object is made again as it was.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from transferable._dispatch.form import Children, Form, Kind
from transferable._dispatch.plan import Plan
from transferable._messages.errors import RebuildError, StructureError
from transferable._messages.formatting import instance_of
from transferable._messages.paths import Attr, is_state, name_of
from transferable._storage.files.classes import BUILT_IN_BASES, LOAD_WITHOUT, StoredClass
from transferable._types import builders
from transferable._types.layout import layout_of

# The factories of a defaultdict that a file can name.
FACTORIES = {cls.__name__: cls for cls in (list, dict, set, tuple, int, float, bool, str)}
# The attribute in which `Batch[int](...)` notes its type arguments. It is no part of the value.
_TYPING_NOTE = "__orig_class__"


class Parts(NamedTuple):
    """All that a file holds of one object.

    Attributes:
        items: The items or fields by key, or a list of them if the object is a plain sequence.
        attributes: The instance's attributes by name. Many of them are items too.
        is_own_dict: Whether the object is a dict that serves as its own `__dict__`.
        setting: A deque's `maxlen`, or the name of a defaultdict's factory.
    """

    items: Children | list[Any]
    attributes: dict[str, Any]
    is_own_dict: bool = False
    setting: int | str | None = None


def opener_for(plan: Plan, stored: StoredClass) -> Callable[[Any], Parts]:
    """The function that takes an instance of `plan.cls` apart, if a file can hold one whole."""
    cls: Any = plan.cls
    if plan.is_leaf:
        raise _cannot_hold_leaf(cls)
    layout = layout_of(cls)
    if stored.base in BUILT_IN_BASES:
        form = _built_in_form(cls, stored)
    elif _has_private_layout(plan) or layout.base not in (object, SimpleNamespace):
        raise _cannot_hold_whole(cls)
    else:
        form = plan.declared_form or builders.record(cls)
    # Row state, such as a tokenizer's offsets, is stored as None: its objects are no plain values.
    dropped = () if plan.has_unknown_frame else plan.form.row_state

    def open_(obj: Any) -> Parts:
        items = _items_among(form.open(obj)[0], form, stored)
        is_own_dict = layout.has_dict and obj.__dict__ is obj
        attributes = {} if is_own_dict else layout.read(obj)
        attributes.update(dict.fromkeys(attributes.keys() & dropped))
        attributes.pop(_TYPING_NOTE, None)
        return Parts(items, attributes, is_own_dict, _setting_of(obj))

    return open_


def _has_private_layout(plan: Plan) -> bool:
    """Whether the class is another library's that batches itself, as TensorDict and graphs do.

    The attributes of such a class change from release to release, so a file could not rely on them.
    """
    return any(source.shipped and "batch_size" in source.operations for source in plan.sources)


def _cannot_hold_leaf(cls: type) -> StructureError:
    stand_in = _conversion_of(cls) or "a tensor, a string or another plain value"
    return StructureError(
        f"a file cannot hold {instance_of(cls)}. Save {stand_in} in its place, or call "
        "register_attributes if the class is yours."
    )


def _cannot_hold_whole(cls: type) -> StructureError:
    stand_in = _conversion_of(cls) or "its tensors, as transferable.leaves gives them"
    return StructureError(
        f"a file cannot hold {instance_of(cls)} whole. Leave it out, or save {stand_in}."
    )


def _conversion_of(cls: type) -> str | None:
    """For a message: the method by which an instance gives its contents, if it has a usual one."""
    names = [name for name in ("to_dict", "state_dict", "unpack") if hasattr(cls, name)]
    return f"its .{names[0]}()" if names else None


def _built_in_form(cls: type, stored: StoredClass) -> Form:
    """The form that reaches the built-in container itself, however else `cls` is described."""
    is_mapping = stored.base in ("dict", "mappingproxy")
    return builders.mapping(cls) if is_mapping else builders.sequence(cls)


def _items_among(children: Children, form: Form, stored: StoredClass) -> Children | list[Any]:
    """The children that a reader without the class gets."""
    if stored.base in BUILT_IN_BASES:
        items = {key: child for key, child in children.items() if type(key) is not Attr}
    else:
        # A record's public attribute counts as a field, even if the class does not declare it.
        items = {
            name_of(key): child
            for key, child in children.items()
            if not is_state(key) or (form.kind is Kind.RECORD and not _is_private(key))
        }
        items.pop(_TYPING_NOTE, None)
    is_by_position = form.kind & Kind.SEQUENCE and list(items) == list(range(len(items)))
    return list(items.values()) if is_by_position else items


def _is_private(key: Any) -> bool:
    return str(name_of(key)).startswith("_")


def _setting_of(obj: object) -> int | str | None:
    if isinstance(obj, deque):
        return obj.maxlen
    if not isinstance(obj, defaultdict) or obj.default_factory is None:
        return None
    for name, factory in FACTORIES.items():
        if obj.default_factory is factory:
            return name
    raise StructureError("a file cannot hold this defaultdict's factory. Save a dict of it.")


def closer_for(cls: Any, stored: StoredClass) -> Callable[[Parts], object]:
    """The function that makes an instance of `cls` from its parts, without its constructor."""
    layout = layout_of(cls)
    if hasattr(cls, "__struct_fields__"):
        return _struct_closer(cls)
    if stored.base not in BUILT_IN_BASES:
        return lambda parts: layout.write(layout.allocate(), parts.attributes)
    form = _built_in_form(cls, stored)

    def close(parts: Parts) -> object:
        items = dict(enumerate(parts.items)) if isinstance(parts.items, list) else parts.items
        is_factory = isinstance(parts.setting, str)
        extra = FACTORIES[str(parts.setting)] if is_factory else parts.setting
        # The frame of `Container`, which stored pickles hold too, and which never changes.
        frame = (extra, None if parts.is_own_dict else ())
        return layout.write(form.close(items, frame), parts.attributes)

    return close


def _struct_closer(cls: type) -> Callable[[Parts], object]:
    """Only its constructor makes a msgspec struct, which is harmless unless it runs user code."""
    if hasattr(cls, "__post_init__"):
        raise RebuildError(
            f"{cls.__qualname__} cannot be made without running its __post_init__. {LOAD_WITHOUT}"
        )
    return lambda parts: cls(**parts.attributes)


def without_class(parts: Parts, stored: StoredClass) -> object:
    """What stands for an object whose class was not given: a dict, a list or a tuple."""
    if isinstance(parts.items, list):
        return tuple(parts.items) if stored.base == "tuple" else parts.items
    # A class that is both a dict and a dataclass may keep a field outside its items.
    beside = {
        name: value
        for name, value in parts.attributes.items()
        if name in stored.fields and name not in parts.items and value is not None
    }
    return {**parts.items, **beside}
