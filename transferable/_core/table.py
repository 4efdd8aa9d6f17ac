"""The fast path: for one kind of walk, what to do with each class.

A table maps a class to a step, a function `(obj, fn, depth)`, or `(obj, other, fn, depth)` in a
zip. A container's step looks up its children inside its own loop. The two commonest cases cost
it no call: a child of the table's `usual` leaf class, and one whose step is `table.skip`.
"""

from collections.abc import Callable
from typing import Any, TypeAlias
from weakref import WeakSet

from transferable._core import cache, registry

Step: TypeAlias = Callable[..., Any]

_tables: WeakSet["Table"] = WeakSet()


def call(obj: Any, fn: Callable[[Any], Any], depth: int) -> Any:
    return fn(obj)


def _leave(obj: Any, fn: Callable[[Any], Any], depth: int) -> Any:
    return obj


class Table:
    def __init__(
        self,
        choose: Callable[["Table", type], Step],
        general: Step,
        usual: Callable[[], type | None],
        skip: Step = _leave,
    ) -> None:
        self._choose = choose
        # Right for any object. A loop falls back on it when an object is out of the ordinary.
        self.general = general
        self.usual = usual
        self.skip = skip
        self.steps: dict[type, Step] = {}
        # The classes that map to `skip`, for checking a long list in one call.
        self.skipped: set[type] = set()
        # The step for a class that is not in the table yet.
        self.learn: Step = self._learn
        with registry.lock:
            _tables.add(self)

    def clear(self) -> None:
        self.steps.clear()
        self.skipped.clear()

    def _learn(self, obj: Any, *arguments: Any) -> Any:
        cls = type(obj)
        step = cache.remember(self.steps, cls, lambda cls: self._choose(self, cls))
        with registry.lock:
            # A zip must look at what stands opposite a None.
            if self.steps.get(cls) is self.skip and cls is not type(None):
                self.skipped.add(cls)
        return step(obj, *arguments)


def _clear_tables() -> None:
    for table in _tables:
        table.clear()


cache.dependents.append(_clear_tables)
