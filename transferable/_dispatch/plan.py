"""All that walks need to know about one class, folded from its sources."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from transferable._dispatch import derive
from transferable._dispatch.anatomy import MAPPING, RECORD, SEQUENCE, Anatomy
from transferable._dispatch.own_to import OwnTo
from transferable._dispatch.precedence import OWN_METHODS, Source
from transferable._dispatch.registry import BATCHING
from transferable._keep import annotated_rules
from transferable._paths import field_label, item_label
from transferable._protocols import Target


class Plan:
    """The operations of one class.

    Sources are applied from the weakest to the strongest, each over what came before.
    """

    def __init__(
        self, cls: type, sources: list[Source], holds_tensors: Callable[[Any], bool]
    ) -> None:
        self.cls = cls
        self.sources = sources
        self.zip: Callable[..., Any] | None = None
        self.transfer: Callable[[Any, Target], Any] | None = None
        self.batching: dict[str, Callable[..., Any]] = {}
        self.own_methods: dict[str, object] = {}
        # The nearest shipped handler, even where a user's has taken over from it.
        self.anatomy: Anatomy | None = None
        # Whether the structure is that handler's alone, so that no user code runs.
        self.is_native = False
        # Whether it is a leaf by registration, rather than for being unknown.
        self.is_sealed = False
        # Whether a user's registration decides which of its tensors move.
        self.is_users_choice = False

        self._shape = derive.LEAF
        self._keys_from: Anatomy | None = None
        self._explicit: dict[tuple[type | None, str], Any] = {}
        self._family_transfers = False
        self._transfer_base: type | None = None
        for source in reversed(sources):
            self._apply_structure(source, holds_tensors)
            self._apply_movers(source)
            self.batching.update({k: v for k, v in source.operations.items() if k in BATCHING})

        self.children, self.rebuild, self.map, self.is_from_map = self._shape
        self.is_leaf = self._shape is derive.LEAF
        # A user's `children` or `rebuild` over a shipped handler, whose other state still counts.
        self.is_partly_native = self._keys_from is not None and not self.is_native
        self.is_tensor = issubclass(cls, Tensor) and self.is_leaf and not self.is_users_choice
        if self.is_tensor:
            self.own_methods = {}
        self.own_to = OwnTo(cls) if self.own_methods.get("to") else None
        self.moves_itself = self.own_to is not None or self.transfer is not None
        self.kind = self._kind()
        self.rules: dict[Any, int] = {}
        if not self.is_leaf or self.moves_itself:
            self.rules = {**annotated_rules(cls), **(self.anatomy.rules if self.anatomy else {})}

    def is_state(self, key: Hashable) -> bool:
        return self._keys_from is not None and self._keys_from.is_state(key)

    def label(self, key: Hashable) -> str:
        if self._keys_from is not None:
            return self._keys_from.label(key)
        return item_label(key) if self.kind & MAPPING else field_label(key)

    def position(self, key: Hashable) -> int | None:
        """Where a child stands in a sequence."""
        if self.anatomy is not None:
            return self.anatomy.position(key)
        return key if type(key) is int else None

    def contents_getter(self) -> Callable[[Any], Iterable[Any]]:
        """A way to get the children and all other state, without searching that state."""
        if self.is_native and self.anatomy is not None:
            return self.anatomy.contents
        return lambda obj: self.children(obj).values()

    def follows_target(self, obj: Any) -> bool:
        """Whether `obj` asks where a transfer is going, and so may do more than move children."""
        if self.is_native and self.anatomy is not None:
            return self.anatomy.frame_after is not None or self.anatomy.rules_within is not None
        spy = derive.TargetSpy()
        self.map(obj, spy)
        return spy.was_asked

    def _apply_structure(self, source: Source, holds_tensors: Callable[[Any], bool]) -> None:
        operations = source.operations
        if "leaf" in operations:
            self._start_over(derive.LEAF, None)
            self.is_sealed, self.batching = True, {}
        elif "anatomy" in operations:
            self.anatomy = operations["anatomy"](self.cls)
            assert self.anatomy is not None
            self._start_over(derive.from_anatomy(self.anatomy, holds_tensors), self.anatomy)
            self.batching.update(
                {
                    name: getattr(self.anatomy, name)
                    for name in BATCHING
                    if hasattr(self.anatomy, name)
                }
            )
        elif _gives_structure(source):
            self._apply_user_structure(source)
        self.zip = operations.get("zip", self.zip)

    def _apply_user_structure(self, source: Source) -> None:
        given = {k: v for k, v in source.operations.items() if k in ("children", "rebuild", "map")}
        if source.base is not None:
            # Operations that were registered for one class, one at a time, belong together.
            self._explicit.update({(source.base, name): fn for name, fn in given.items()})
        halves = {
            name: given.get(name, self._explicit.get((source.base, name)))
            for name in ("children", "rebuild")
        }
        children, rebuild = halves.values()
        if "map" in given:
            explicit = {name: fn for name, fn in halves.items() if fn is not None}
            self._start_over(derive.from_map(given["map"])._replace(**explicit), None)
        elif children is not None and rebuild is not None:
            self._start_over(derive.from_halves(children, rebuild), None)
        else:
            self._shape = self._with_half(children, rebuild)
            self.zip, self.is_native, self.is_sealed = None, False, False

    def _with_half(self, children: Any, rebuild: Any) -> derive.Shape:
        if self._shape is derive.LEAF:
            return derive.from_halves(
                children or derive.missing(self.cls, "children"),
                rebuild or derive.missing(self.cls, "rebuild"),
            )
        if children is not None:
            return derive.with_children(self._shape, children)
        return derive.from_halves(self._shape.children, rebuild)

    def _start_over(self, shape: derive.Shape, anatomy: Anatomy | None) -> None:
        self._shape, self._keys_from, self.is_native = shape, anatomy, anatomy is not None
        self.zip, self.is_sealed = None, False

    def _apply_movers(self, source: Source) -> None:
        operations = source.operations
        if _gives_structure(source):
            self.own_methods = {}
        belongs_with_transfer = source.base is not None and source.base is self._transfer_base
        if _replaces_structure(source) and not belongs_with_transfer:
            self.transfer = None
            self.is_users_choice = "leaf" in operations and not source.shipped
            self._family_transfers = (
                source.base is None
                and "anatomy" in operations
                and self.anatomy is not None
                and self.anatomy.outranks_own_methods
            )
        if "transfer" in operations:
            self.transfer = operations["transfer"]
            self.is_users_choice = not source.shipped
            self._transfer_base = None if source.shipped else source.base
            self._family_transfers = source.base is None
            self.own_methods.pop("to", None)
        if not self._family_transfers:
            self.own_methods.update({k: v for k, v in operations.items() if k in OWN_METHODS})

    def _kind(self) -> int:
        if self.is_leaf:
            return 0
        if self._keys_from is not None:
            return self._keys_from.kind
        is_mapping, is_sequence = issubclass(self.cls, Mapping), issubclass(self.cls, Sequence)
        return RECORD | (MAPPING if is_mapping else 0) | (SEQUENCE if is_sequence else 0)


def _replaces_structure(source: Source) -> bool:
    names = source.operations.keys()
    return bool(names & {"leaf", "anatomy", "map"}) or names >= {"children", "rebuild"}


def _gives_structure(source: Source) -> bool:
    return _replaces_structure(source) or bool(source.operations.keys() & {"children", "rebuild"})
