"""Per-field rules, and how they are read from annotations."""

import enum
import re
import sys
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ForwardRef, Literal, TypeAlias, get_args, get_origin

from typing_extensions import Format, get_annotations

from transferable._core.errors import RegistrationError


class Keep(enum.Flag):
    """A rule for one field and everything beneath it. Combine rules with ``|``.

    Write ``Annotated[Tensor, Keep.DEVICE]`` on a field, or pass ``keep={"name": Keep.DEVICE}``.

    Attributes:
        DEVICE: Stays on its device.
        DTYPE: Is not cast.
        AS_IS: Is never entered or copied, by any function.
        WHOLE: Belongs to the whole batch: not counted, stacked or sliced.
        LIST: Has one item per sample, held as a list and never stacked.
    """

    DEVICE = 1
    DTYPE = 2
    AS_IS = 4
    WHOLE = 8
    LIST = 16


KeepRules: TypeAlias = Mapping[Any, Keep]

# Walks carry rules as plain ints, which are faster than enum flags and which compile.
DEVICE, DTYPE, AS_IS, WHOLE, LIST = (rule.value for rule in Keep)


def annotated_rules(cls: type) -> dict[str, int]:
    """The rules that `cls` and its bases declare, by field name."""
    rules: dict[str, int] = {}
    for owner in reversed(cls.__mro__):
        for name, annotation in _annotations(owner):
            try:
                rules[name] = _rules_in(annotation, owner, frozenset())
            except ValueError as problem:
                raise RegistrationError(
                    f"the Keep rule on {owner.__qualname__}.{name} cannot be read: {problem}"
                ) from problem
    return {name: flags for name, flags in rules.items() if flags}


def _annotations(owner: type) -> Iterator[tuple[str, object]]:
    for field in vars(owner).get("__attrs_attrs__", ()):
        if field.type is not None and not field.inherited:
            yield field.name, field.type
    if isinstance(vars(owner).get("__annotations__", {}), dict):
        yield from get_annotations(owner, format=Format.FORWARDREF).items()


def _rules_in(annotation: Any, owner: type, open_aliases: frozenset[object]) -> int:
    while isinstance(annotation, typing.NewType):
        annotation = annotation.__supertype__
    if isinstance(annotation, ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str) or type(annotation).__name__ == "TypeAliasType":
        if annotation in open_aliases:
            return 0
        return _rules_in(_resolve(annotation, owner), owner, open_aliases | {annotation})

    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return 0
    if origin is Annotated:
        found = [_rules_in(arguments[0], owner, open_aliases)]
        found += [mark.value for mark in arguments[1:] if isinstance(mark, Keep)]
    else:
        found = [_rules_in(item, owner, open_aliases) for item in arguments if item is not ...]
        if origin is tuple and len(set(found)) > 1:
            raise ValueError("a rule covers a whole field, so annotate the tuple, not one item.")
        if type(origin).__name__ == "TypeAliasType":
            found.append(_rules_in(origin, owner, open_aliases))
    flags = 0
    for rule in found:
        flags |= rule
    return flags


def _resolve(annotation: Any, owner: type) -> object:
    module = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    try:
        if not isinstance(annotation, str):
            return annotation.__value__
        # The module's names come first, so that a field's default cannot hide a type.
        return eval(annotation, {owner.__name__: owner, **vars(owner)}, module)
    except Exception as problem:
        if not re.search(r"\bKeep\b", str(annotation)):
            return typing.Any
        raise ValueError(
            f"{annotation!r} does not resolve ({problem}). Import its names at the top level of "
            f"{owner.__module__}, outside `if TYPE_CHECKING`."
        ) from problem
