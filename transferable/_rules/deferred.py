"""Evaluating annotations that Python has put off: strings, forward references and `type` aliases.

A name in such an annotation may have been imported only under `TYPE_CHECKING`, and so be missing at
run time. Each missing name gets a *stand-in*, a dummy class, so that
`Sequence[Annotated[Tensor, Keep.DTYPE]]` shows its rule without `Sequence` or `Tensor`.
"""

import gc
import re
import sys
from collections.abc import Callable
from types import FunctionType, GenericAlias
from typing import Any, ForwardRef, get_args

_NAMES_A_RULE = re.compile(r"\b(Keep|Axis|Pad)\b")
_CURE = "Define or import its names at the top level of its module, outside `if TYPE_CHECKING`."

# Evaluates an annotation, given some names to use besides those of its module.
_Evaluator = Callable[[dict[str, Any]], object]


def is_alias(annotation: object) -> bool:
    """Whether `annotation` comes from a `type` statement, or from typing_extensions' backport."""
    return type(annotation).__name__ == "TypeAliasType"


def evaluate(annotation: Any, owner: type) -> object:
    """The value of an annotation of the class `owner`.

    An annotation that cannot be evaluated gives `Any`, unless it mentions a rule.

    Raises:
        ValueError: The annotation mentions a rule, and cannot be evaluated.
    """
    if is_alias(annotation):
        evaluator = _alias_evaluator(annotation)
    else:
        evaluator = _text_evaluator(annotation, owner)
    try:
        return _with_stand_ins(evaluator)
    except Exception as problem:
        if not _NAMES_A_RULE.search(f"{annotation} {problem}"):
            return Any
        spelling = getattr(annotation, "__forward_arg__", annotation)
        raise ValueError(f"{spelling!r} does not resolve ({problem}). {_CURE}") from problem


def refuse_stand_in(metadata: object) -> None:
    """Raise if an item of an `Annotated`'s metadata has a missing name, and so could be a rule."""
    for part in (metadata, *get_args(metadata)):  # `|` makes a union of stand-ins.
        if isinstance(part, _StandIn):
            raise ValueError(f"{part!r} is not defined, and could be a rule. {_CURE}")


def _text_evaluator(annotation: str | ForwardRef, owner: type) -> _Evaluator:
    text = annotation if isinstance(annotation, str) else annotation.__forward_arg__
    module = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    # Python 3.14 puts names of its own in the text, for the parts that it could evaluate.
    evaluated_parts = getattr(annotation, "__extra_names__", None) or {}
    in_class = {owner.__name__: owner, **vars(owner), **evaluated_parts}
    # The module's names come first, so that a field's default cannot hide a type.
    return lambda stand_ins: eval(text, {**in_class, **stand_ins}, module)


def _alias_evaluator(alias: Any) -> _Evaluator:
    def evaluator(stand_ins: dict[str, Any]) -> object:
        if not stand_ins:
            return alias.__value__
        # Before Python 3.14, only the garbage collector shows the function that gives the value.
        (lazy,) = [each for each in gc.get_referents(alias) if isinstance(each, FunctionType)]
        names = {**lazy.__globals__, **stand_ins}
        return FunctionType(lazy.__code__, names, None, lazy.__defaults__, lazy.__closure__)()

    return evaluator


def _with_stand_ins(evaluator: _Evaluator) -> object:
    """Evaluate again and again, with a stand-in for one more missing name each time."""
    stand_ins: dict[str, Any] = {}
    while True:
        try:
            return evaluator(stand_ins)
        except NameError as missing:
            if missing.name is None or missing.name in stand_ins:
                raise
            stand_ins[missing.name] = _StandIn(missing.name, (), {})


class _StandIn(type):
    """A class in place of a missing name. It allows `Name[...]`, `Name.other` and `Name(...)`."""

    def __getitem__(cls, arguments: Any) -> GenericAlias:
        return GenericAlias(cls, arguments)

    def __getattr__(cls, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        cls._refuse_rule()
        return _StandIn(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *arguments: object, **options: object) -> type:
        cls._refuse_rule()
        return cls

    def __repr__(cls) -> str:
        return f"the name {cls.__name__.partition('.')[0]!r}"

    def _refuse_rule(cls) -> None:
        """Raise if this stands in for a rule's class: `Keep.DTYPE` or `Axis(1)` would be lost."""
        if _NAMES_A_RULE.search(cls.__name__):
            raise NameError(f"for {cls.__name__}, {cls!r} is not defined")
