"""Generating one Python function, line by line."""

from collections.abc import Callable, Iterable
from typing import Any

from transferable._dispatch.inlining import inline_only_function


class Source:
    """The body of a function. A value, such as a user's key, gets into it only through `name`."""

    def __init__(self, parameters: Iterable[str]) -> None:
        self._lines = [f"def unrolled({', '.join(parameters)}):"]
        self._globals: dict[str, Any] = {}

    def name(self, value: object) -> str:
        """A global variable that holds `value`, which thus never becomes text."""
        name = f"given{len(self._globals)}"
        self._globals[name] = value
        return name

    def add(self, *lines: str) -> None:
        self._lines += [f"    {line}" for line in lines]

    def add_with_path(self, line: str, on_error: Iterable[str]) -> None:
        """Add a line that may raise. The lines `on_error` give `error` its path."""
        self.add("try:", f"    {line}", "except Exception as error:")
        self.add(*[f"    {each}" for each in (*on_error, "raise")])

    def function(self) -> Callable[..., Any]:
        exec(compile("\n".join(self._lines), "<transferable unrolled>", "exec"), self._globals)
        # Left among its own globals, the function would be a reference cycle.
        function: Callable[..., Any] = self._globals.pop("unrolled")
        inline_only_function(function)
        return function


def as_tuple(names: Iterable[str]) -> str:
    """The text of a tuple of any length, which can also be assigned to."""
    return f"({''.join(f'{name}, ' for name in names)})"
