"""Reading per-field rules from a class's annotations, as in `x: Annotated[Tensor, Keep.DTYPE]`.

A rule anywhere in an annotation covers the whole field. All the rules of one field make a `Mark`.
"""

import typing
from collections.abc import Iterator
from functools import reduce
from operator import or_
from typing import Annotated, Any, ForwardRef, Literal, get_args, get_origin

from typing_extensions import Format, get_annotations, is_typeddict

from transferable._messages.errors import RegistrationError
from transferable._rules.deferred import evaluate, is_alias, refuse_stand_in
from transferable._rules.keep import PADDED, Axis, Keep, Mark, Pad, check_one_reading, mark_of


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
    """The name and annotation of each field that `owner` itself declares, by attrs' `type=` too."""
    for field in vars(owner).get("__attrs_attrs__", ()):
        if field.type is not None and not field.inherited:
            yield field.name, field.type
    if isinstance(vars(owner).get("__annotations__", {}), dict):
        yield from get_annotations(owner, format=Format.FORWARDREF).items()


def _rules_in(annotation: Any, owner: type, expanding: frozenset[object]) -> Mark:
    """The rules in one annotation of the class `owner`.

    `expanding` has the strings, aliases and TypedDicts that this annotation lies within, so that a
    recursive type is read only once.
    """
    while isinstance(annotation, typing.NewType):
        annotation = annotation.__supertype__
    if isinstance(annotation, str | ForwardRef) or is_alias(annotation):
        # On Python 3.14, a ForwardRef may hold values that cannot be hashed.
        spelling = annotation.__forward_arg__ if isinstance(annotation, ForwardRef) else annotation
        if spelling in expanding:
            return Mark()
        return _rules_in(evaluate(annotation, owner), owner, expanding | {spelling})
    # A rule comes bare if `Annotated` was imported only for type checkers, and so got a stand-in.
    if isinstance(annotation, Keep | Axis | Pad):
        return _mark_in(annotation, owner)

    if is_typeddict(annotation) and annotation not in expanding:
        _refuse_rules_in_typeddict(annotation, expanding | {annotation})
    return _rules_in_generic(annotation, owner, expanding)


def _rules_in_generic(annotation: Any, owner: type, expanding: frozenset[object]) -> Mark:
    """The rules between the brackets, as in `list[Annotated[Tensor, rule]]`. Outer rules win."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return Mark()
    if origin is Annotated:
        found = [_rules_in(arguments[0], owner, expanding)]
        found += [_mark_in(metadata, owner) for metadata in arguments[1:]]
    else:
        found = [_rules_in(item, owner, expanding) for item in arguments if item is not ...]
        if origin is tuple and len(set(found)) > 1:
            raise ValueError("a rule covers a whole field, so annotate the tuple, not one item.")
        if is_alias(origin):
            found.append(_rules_in(origin, owner, expanding))
    check_one_reading(reduce(or_, [mark.flags for mark in found], 0))
    return reduce(lambda inner, outer: outer.over(inner), found, Mark())


def _refuse_rules_in_typeddict(cls: type, expanding: frozenset[object]) -> None:
    for name, annotation in _annotations(cls):
        if _rules_in(annotation, cls, expanding) != Mark():
            raise ValueError(
                f"it is on {cls.__qualname__}.{name}, and a TypedDict's instances are plain dicts. "
                "Use a dataclass, or give the rule in keep= or pad=."
            )


def _mark_in(metadata: object, owner: type) -> Mark:
    """The rule in one item of an `Annotated`'s metadata. Other metadata gives an empty mark."""
    if isinstance(metadata, ForwardRef):  # Python 3.14 makes one of what it could not evaluate.
        metadata = evaluate(metadata, owner)
    refuse_stand_in(metadata)
    if metadata is Keep or metadata is Axis or metadata is Pad:
        raise ValueError("that is the class. Write a rule, such as Keep.DEVICE, Axis(1) or Pad(0).")
    return Mark(PADDED, pad=metadata) if isinstance(metadata, Pad) else mark_of(metadata) or Mark()
