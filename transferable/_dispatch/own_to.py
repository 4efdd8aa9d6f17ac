"""How to call an object's own `.to`, worked out from its signature."""

import inspect
from inspect import Parameter
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from transferable._dispatch.protocols import Target
from transferable._dispatch.reentry import Bodies
from transferable._rules.keep import DEVICE, DTYPE

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD, Parameter.VAR_POSITIONAL)
# Traced code has no stack to look at, so it keeps count of the calls that it makes.
_TRACED_CALLS: list[object] = []


class OwnTo:
    def __init__(self, cls: type) -> None:
        parameters = _parameters(cls)
        by_role = {p.name: p for p in parameters if p.name in Target._fields}
        others = [p for p in parameters if p.name not in by_role]
        first = parameters[0] if parameters else None
        if first in others and first is not None and first.kind in _POSITIONAL:
            by_role.setdefault("device", first)
        if any(p.kind is Parameter.VAR_KEYWORD for p in others):
            # Modules follow torch's convention, in which `**kwargs` takes a dtype too.
            implied = Target._fields if issubclass(cls, nn.Module) else ("device", "non_blocking")
            for role in implied:
                by_role.setdefault(role, Parameter(role, Parameter.KEYWORD_ONLY, default=None))

        # The parts of a target that the method can be given, as Keep flags.
        self.takes = (DEVICE if "device" in by_role else 0) | (DTYPE if "dtype" in by_role else 0)
        self.is_inherited = "to" not in vars(cls)
        # (index in a Target, keyword or None if positional, whether it must be passed)
        self._arguments = tuple(
            (
                Target._fields.index(role),
                None if _is_positional(p, role, first) else p.name,
                p.kind is Parameter.POSITIONAL_ONLY
                or (p.default is p.empty and p.kind is not Parameter.VAR_POSITIONAL),
            )
            for role, p in by_role.items()
        )
        self._bodies = Bodies(cls, "to")

    def call(self, obj: Any, target: Target) -> Any:
        positional, keywords = [], {}
        for index, keyword, required in self._arguments:
            if required or target[index] is not None:
                if keyword is None:
                    positional.append(target[index])
                else:
                    keywords[keyword] = target[index]
        if is_dynamo_compiling():
            _TRACED_CALLS.append(obj)
        moved = obj.to(*positional, **keywords)
        if is_dynamo_compiling():
            _TRACED_CALLS.pop()
        return obj if moved is None else moved

    def is_running_on(self, obj: object) -> bool:
        if is_dynamo_compiling():
            return any(running is obj for running in _TRACED_CALLS)
        return self._bodies.is_running_on(obj)


def _is_positional(parameter: Parameter, role: str, first: Parameter | None) -> bool:
    leads = role == "device" and parameter is first and parameter.kind in _POSITIONAL
    return leads or parameter.kind is Parameter.POSITIONAL_ONLY


def _parameters(cls: Any) -> list[Parameter]:
    try:
        parameters = list(inspect.signature(cls.to).parameters.values())
    except (TypeError, ValueError):  # An extension method can have no signature.
        return [Parameter("device", Parameter.POSITIONAL_ONLY)]
    is_bound = isinstance(inspect.getattr_static(cls, "to"), staticmethod | classmethod)
    if is_bound or not parameters or parameters[0].kind is Parameter.VAR_POSITIONAL:
        return parameters
    return parameters[1:]
