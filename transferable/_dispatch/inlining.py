"""Keeping torch.compile from compiling the library one function at a time.

After a graph break, torch.compile treats each function that is called as a new program. For a walk
that is slow, and mixes traced steps with eager ones, which the compiler gets wrong. A function that
is marked here is still inlined into its caller's graph, and otherwise runs as plain Python.
"""

import sys
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from types import CodeType, FunctionType, ModuleType

from transferable._private_torch import skip_frames_of

# The kinds of decorated function that keep the original in `__wrapped__`.
_WRAPPERS = (FunctionType, staticmethod, classmethod, type(lru_cache(print)))


def inline_only(*packages: str, but: Iterable[object] = ()) -> None:
    """Mark the functions of the loaded modules in `packages`, except the functions in `but`."""
    compilable = {each.__code__ for each in but if isinstance(each, FunctionType)}
    prefixes = tuple(f"{package}." for package in packages)
    for name, module in list(sys.modules.items()):
        if name in packages or name.startswith(prefixes):
            for code in _codes_in(vars(module).values(), module):
                if code not in compilable:
                    skip_frames_of(code)


def inline_only_function(function: object) -> None:
    """Mark a function that `inline_only` cannot find by name, such as a lambda in a decorator."""
    if isinstance(function, FunctionType):
        for code in _with_nested(function.__code__):
            skip_frames_of(code)


def _codes_in(values: Iterable[object], module: ModuleType) -> Iterator[CodeType]:
    """The code of those functions, methods and properties among `values` that `module` defines."""
    for value in list(values):
        if isinstance(value, type):
            if value.__module__ == module.__name__:
                yield from _codes_in(vars(value).values(), module)
        elif isinstance(value, FunctionType) and _is_defined_in(module, value):
            yield from _with_nested(value.__code__)
        elif decorated := _decorated_functions(value):
            yield from _codes_in(decorated, module)


def _decorated_functions(value: object) -> list[object]:
    """The functions inside a decorator's result, such as a property's getter and setter."""
    if isinstance(value, property):
        return [value.fget, value.fset, value.fdel]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, _WRAPPERS) and hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    return []


def _is_defined_in(module: ModuleType, function: FunctionType) -> bool:
    # The methods that attrs writes for a class have globals of their own.
    is_generated = function.__code__.co_filename.startswith("<attrs generated")
    return is_generated or function.__globals__ is vars(module)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    """`code`, and the code of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
