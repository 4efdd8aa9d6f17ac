"""Refusing row operations on a library's types if the library is too old to get them right."""

import re
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from transferable import StructureError

T = TypeVar("T")


def is_older(library: str, release: str) -> bool:
    """Whether the imported `library` is older than `release`, by major and minor version."""
    found = getattr(sys.modules.get(library), "__version__", None) or release
    mine, theirs = ([*map(int, re.findall(r"\d+", each)[:2])] for each in (found, release))
    return mine < theirs


def rows_since(library: str, oldest: str) -> Callable[[T], T]:
    """A decorator for a handler, whose row operations then refuse a `library` before `oldest`."""

    def refuse(self: object, obj: object, others: object = None) -> NoReturn:
        raise StructureError(
            f"the rows of a {type(obj).__qualname__} need {library} {oldest} or later. Upgrade it, "
            "or hold one for each sample in a Keep.LIST field."
        )

    def decorate(handler: Any) -> Any:
        if is_older(library, oldest):
            handler.batch_size = refuse  # Every row function but `collate` starts with the size.
            if hasattr(handler, "collate"):
                handler.collate = refuse
        return handler

    return decorate
