"""The tables of each `on` and `exclude` in use."""

from typing import Any

from transferable._core import cache
from transferable._engine.mapping import map_table
from transferable._engine.selector import Selector
from transferable._engine.zipping import Zip, zip_table

_MAX_SELECTORS = 64


class Tables:
    __slots__ = ("map", "selector", "zip")

    def __init__(self, selector: Selector, zip_walker: type[Zip] = Zip) -> None:
        self.selector = selector
        self.map = map_table(selector)
        self.zip = zip_table(selector, zip_walker)


class TableCache:
    def __init__(self, selector: type[Selector] = Selector, zip_walker: type[Zip] = Zip) -> None:
        self._selector = selector
        self._zip_walker = zip_walker
        self._known: dict[tuple[Any, Any], Tables] = {}

    def get(self, on: Any, exclude: Any) -> Tables:
        cache.refresh()
        try:
            return self._known[on, exclude]
        except (KeyError, TypeError):
            pass
        tables = Tables(self._selector(on, exclude).check(), self._zip_walker)
        if len(self._known) >= _MAX_SELECTORS:
            self._known.clear()
        self._known[on, exclude] = tables
        return tables
