"""All that walks need to know about one class."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from transferable._core import derive
from transferable._core.anatomy import MAPPING, RECORD, SEQUENCE
from transferable._core.fold import Fold
from transferable._core.keep import annotated_rules
from transferable._core.own_to import OwnTo
from transferable._core.paths import field_label, item_label
from transferable._core.precedence import Source


class Plan:
    def __init__(
        self, cls: type, sources: list[Source], holds_tensors: Callable[[Any], bool]
    ) -> None:
        fold = Fold(cls, holds_tensors)
        for source in reversed(sources):
            fold.apply(source)
        self.cls = cls
        self.sources = sources

        self.children, self.rebuild, self.map, self.is_from_map = fold.shape
        # These exist only where they were registered.
        self.zip, self.transfer, self.batching = fold.zip, fold.transfer, fold.batching

        # The nearest shipped handler, even where a user's has taken over from it.
        self.anatomy = fold.anatomy
        # The same handler if the structure is its alone, so that no user code runs.
        self.native = fold.native
        self.is_native = fold.native is not None
        # Whether a user replaced only `children` or `rebuild`, so that its keys still apply.
        self.is_partly_native = fold.keys_from is not None and not self.is_native
        self._keys_from = fold.keys_from

        self.is_leaf = fold.shape is derive.LEAF
        # Whether it is a leaf by registration, rather than for being unknown.
        self.is_sealed = fold.is_sealed
        # Whether a user's registration decides which of its tensors move.
        self.is_users_choice = fold.is_users_choice
        self.is_tensor = issubclass(cls, Tensor) and self.is_leaf and not self.is_users_choice
        self.kind = self._kind()

        self.own_methods = {} if self.is_tensor else fold.own_methods
        self.own_to = OwnTo(cls) if self.own_methods.get("to") else None
        self.moves_itself = self.own_to is not None or self.transfer is not None

        # Keep flags, by field name.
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
        if self.native is not None:
            return self.native.contents
        return lambda obj: self.children(obj).values()

    def follows_target(self, obj: Any) -> bool:
        """Whether `obj` asks where a transfer is going, and so may do more than move children."""
        if self.native is not None:
            return self.native.frame_after is not None or self.native.rules_within is not None
        spy = derive.TargetSpy()
        self.map(obj, spy)
        return spy.was_asked

    def _kind(self) -> int:
        if self.is_leaf:
            return 0
        if self._keys_from is not None:
            return self._keys_from.kind
        is_mapping, is_sequence = issubclass(self.cls, Mapping), issubclass(self.cls, Sequence)
        return RECORD | (MAPPING if is_mapping else 0) | (SEQUENCE if is_sequence else 0)
