"""Combining the sources that describe one class."""

from collections.abc import Callable
from typing import Any

from transferable._core import derive
from transferable._core.anatomy import Anatomy
from transferable._core.precedence import OWN_METHODS, Source
from transferable._core.protocols import Target
from transferable._core.registry import BATCHING

_HALVES = ("children", "rebuild")


class Fold:
    """Applies sources from the weakest to the strongest, each over what came before."""

    def __init__(self, cls: type, holds_tensors: Callable[[Any], bool]) -> None:
        self.cls = cls
        self.shape = derive.LEAF
        self.zip: Callable[..., Any] | None = None
        self.transfer: Callable[[Any, Target], Any] | None = None
        self.batching: dict[str, Callable[..., Any]] = {}
        self.own_methods: dict[str, object] = {}
        # See `Plan` for these.
        self.anatomy: Anatomy | None = None
        self.native: Anatomy | None = None
        self.keys_from: Anatomy | None = None
        self.is_sealed = self.is_users_choice = False

        self._holds_tensors = holds_tensors
        # Operations that were registered for one class, one at a time, belong together.
        self._halves: dict[tuple[type | None, str], Any] = {}
        self._transfer_base: type | None = None
        self._family_transfers = False

    def apply(self, source: Source) -> None:
        operations = source.operations
        if "leaf" in operations:
            self._start_over(derive.LEAF, None)
            self.is_sealed, self.batching = True, {}
        elif "anatomy" in operations:
            self._use_anatomy(operations["anatomy"](self.cls))
        elif _gives_structure(source):
            self._use_users_structure(source)
        self.zip = operations.get("zip", self.zip)
        self.batching.update({name: operations[name] for name in BATCHING if name in operations})
        self._choose_mover(source)

    def _use_anatomy(self, anatomy: Anatomy) -> None:
        self.anatomy = anatomy
        self._start_over(derive.from_anatomy(anatomy, self._holds_tensors), anatomy)
        self.batching.update({n: getattr(anatomy, n) for n in BATCHING if hasattr(anatomy, n)})

    def _use_users_structure(self, source: Source) -> None:
        given, base = source.operations, source.base
        halves = {name: given.get(name, self._halves.get((base, name))) for name in _HALVES}
        if base is not None:
            self._halves.update({(base, name): half for name, half in halves.items()})
        children, rebuild = halves.values()
        if "map" in given:
            explicit = {name: half for name, half in halves.items() if half is not None}
            self._start_over(derive.from_map(given["map"])._replace(**explicit), None)
        elif children is not None and rebuild is not None:
            self._start_over(derive.from_halves(children, rebuild), None)
        else:
            self.shape = self._with_half(children, rebuild)
            self.zip, self.native, self.is_sealed = None, None, False

    def _with_half(self, children: Any, rebuild: Any) -> derive.Shape:
        if self.shape is derive.LEAF:
            return derive.from_halves(
                children or derive.missing(self.cls, "children"),
                rebuild or derive.missing(self.cls, "rebuild"),
            )
        if children is not None:
            return derive.with_children(self.shape, children)
        return derive.from_halves(self.shape.children, rebuild)

    def _start_over(self, shape: derive.Shape, anatomy: Anatomy | None) -> None:
        self.shape, self.keys_from, self.native = shape, anatomy, anatomy
        self.zip, self.is_sealed = None, False

    def _choose_mover(self, source: Source) -> None:
        """A transfer goes through the structure, a registered `transfer` or the own `.to`."""
        operations, is_family = source.operations, source.base is None
        if _gives_structure(source):
            self.own_methods = {}
        if _replaces_structure(source) and (is_family or source.base is not self._transfer_base):
            self.transfer = None
            self.is_users_choice = "leaf" in operations and not source.shipped
            outranks = self.keys_from is not None and self.keys_from.outranks_own_methods
            self._family_transfers = is_family and outranks
        if "transfer" in operations:
            self.transfer = operations["transfer"]
            self.is_users_choice = not source.shipped
            self._transfer_base = None if source.shipped else source.base
            self._family_transfers = is_family
            self.own_methods.pop("to", None)
        if not self._family_transfers:
            self.own_methods.update({n: operations[n] for n in OWN_METHODS if n in operations})


def _replaces_structure(source: Source) -> bool:
    names = source.operations.keys()
    return bool(names & {"leaf", "anatomy", "map"}) or names >= set(_HALVES)


def _gives_structure(source: Source) -> bool:
    return _replaces_structure(source) or bool(source.operations.keys() & _HALVES)
