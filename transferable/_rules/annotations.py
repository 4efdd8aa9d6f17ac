"""Reading per-field rules from a class's annotations."""

import re
import sys
import typing
from collections.abc import Iterator
from functools import reduce
from typing import Annotated, Any, ForwardRef, Literal, get_args, get_origin

from typing_extensions import Format, get_annotations, is_typeddict

from transferable._messages.errors import RegistrationError
from transferable._rules.keep import PADDED, Axis, Keep, Mark, Pad, mark_of


def annotated_rules(cls: type) -> dict[str, Mark]:
    """The rules that `cls` and its bases declare, by field name."""
    rules: dict[str, Mark] = {}
    for owner in reversed(cls.__mro__):
        for name, annotation in _annotations(owner):
            try:
                rules[name] = _rules_in(annotation, owner, frozenset())
            except ValueError as problem:
                raise RegistrationError(
                    f"the rule on {owner.__qualname__}.{name} cannot be read: {problem}"
                ) from problem
    return {name: mark for name, mark in rules.items() if mark != Mark()}


def _annotations(owner: type) -> Iterator[tuple[str, object]]:
    for field in vars(owner).get("__attrs_attrs__", ()):
        if field.type is not None and not field.inherited:
            yield field.name, field.type
    if isinstance(vars(owner).get("__annotations__", {}), dict):
        yield from get_annotations(owner, format=Format.FORWARDREF).items()


def _rules_in(annotation: Any, owner: type, open_aliases: frozenset[object]) -> Mark:
    while isinstance(annotation, typing.NewType):
        annotation = annotation.__supertype__
    if isinstance(annotation, ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str) or type(annotation).__name__ == "TypeAliasType":
        if annotation in open_aliases:
            return Mark()
        return _rules_in(_resolve(annotation, owner), owner, open_aliases | {annotation})

    if is_typeddict(annotation) and annotation not in open_aliases:
        _refuse_lost_rules(annotation, open_aliases | {annotation})
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return Mark()
    if origin is Annotated:
        found = [_rules_in(arguments[0], owner, open_aliases)]
        found += map(_mark_in, arguments[1:])
    else:
        found = [_rules_in(item, owner, open_aliases) for item in arguments if item is not ...]
        if origin is tuple and len(set(found)) > 1:
            raise ValueError("a rule covers a whole field, so annotate the tuple, not one item.")
        if type(origin).__name__ == "TypeAliasType":
            found.append(_rules_in(origin, owner, open_aliases))
    return reduce(lambda inner, outer: outer.over(inner), found, Mark())


def _refuse_lost_rules(cls: type, open_aliases: frozenset[object]) -> None:
    for name, annotation in _annotations(cls):
        if _rules_in(annotation, cls, open_aliases) != Mark():
            raise ValueError(
                f"it is on {cls.__qualname__}.{name}, and a TypedDict's instances are plain dicts. "
                "Use a dataclass, or give the rule in keep= or pad=."
            )


def _mark_in(metadata: object) -> Mark:
    if metadata is Keep or metadata is Axis or metadata is Pad:
        raise ValueError("that is the class. Write a rule, such as Keep.DEVICE, Axis(1) or Pad(0).")
    return Mark(PADDED, pad=metadata) if isinstance(metadata, Pad) else mark_of(metadata) or Mark()


def _resolve(annotation: Any, owner: type) -> object:
    module = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    try:
        if not isinstance(annotation, str):
            return annotation.__value__
        # The module's names come first, so that a field's default cannot hide a type.
        return eval(annotation, {owner.__name__: owner, **vars(owner)}, module)
    except Exception as problem:
        if not re.search(r"\b(Keep|Axis|Pad)\b", str(annotation)):
            return typing.Any
        raise ValueError(
            f"{annotation!r} does not resolve ({problem}). Import its names at the top level of "
            f"{owner.__module__}, outside `if TYPE_CHECKING`."
        ) from problem
