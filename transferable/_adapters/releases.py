"""The oldest release of a library whose rows an adapter gets right."""

import re
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from transferable import StructureError

T = TypeVar("T")


def is_older(library: str, release: str) -> bool:
    found = getattr(sys.modules.get(library), "__version__", None) or release
    mine, theirs = ([*map(int, re.findall(r"\d+", each)[:2])] for each in (found, release))
    return mine < theirs


def rows_since(library: str, oldest: str) -> Callable[[T], T]:
    """Decorate a handler. With an older release, the row functions refuse its types."""

    def refuse(self: object, obj: object, others: object = None) -> NoReturn:
        raise StructureError(
            f"the rows of a {type(obj).__qualname__} need {library} {oldest} or later. Upgrade it, "
            "or mark the field Keep.WHOLE or Keep.LIST."
        )

    def decorate(handler: Any) -> Any:
        if is_older(library, oldest):
            handler.batch_size = refuse  # Every row function but `collate` asks for it first.
            if hasattr(handler, "collate"):
                handler.collate = refuse
        return handler

    return decorate
