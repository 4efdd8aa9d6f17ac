"""All that the library needs to know about one class, worked out once.

A class's *form* takes an instance apart into children and a *frame*, which is all the rest. A
*leaf* does not come apart. The *sources* are the registrations and methods that describe the class.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from torch import Tensor

from transferable._dispatch.form import LEAF, MAPPING, SEQUENCE, ClassToken, ListRule
from transferable._dispatch.leaf_kind import LeafKind
from transferable._dispatch.own_to import OwnTo
from transferable._dispatch.precedence import OWN_METHODS, Resolution
from transferable._dispatch.registry import BATCHING, LEAF_KIND, Source
from transferable._dispatch.storage import storage_of
from transferable._messages.paths import field_label, item_label
from transferable._rules.annotations import annotated_rules
from transferable._rules.keep import Mark, mark_of


class Plan(Resolution):
    """A class's combined sources (see `Resolution`), and the facts that follow from them."""

    def __init__(
        self, cls: type, sources: list[Source], holds_tensors: Callable[[Any], bool]
    ) -> None:
        super().__init__(cls, sources, holds_tensors)
        self.sources = sources
        self.kind = int(self.form.kind)
        self.is_sequence = bool(self.kind & SEQUENCE)
        # The names of a sequence's items, as in a namedtuple.
        self.item_names = self.form.fields
        # How a child's key reads in a path, such as `['x']` or `.x`.
        self.label = self.form.label or (item_label if self.kind == MAPPING else field_label)
        self.storage = storage_of(self.form)
        self.is_leaf = self.form is LEAF
        # False for a subclass of Tensor that has a form, or that a user has taken charge of.
        self.is_tensor = issubclass(cls, Tensor) and self.is_leaf and not self.user_decides_moves
        self.leaf_kind = self._pop_leaf_kind()
        # Data is a tensor or an array. An array is NumPy's, or another library's that has a kind.
        self.is_data = self.leaf_kind is not None and self.leaf_kind.has_shape
        self.is_array = self.is_data and not self.is_tensor
        self.operations = self._operations_in_force()
        self.own_to = OwnTo(cls) if "to" in self.operations else None
        # Whether a transfer calls the class's own `.to`, or a `transfer` registered for it.
        self.moves_itself = self.own_to is not None or "transfer" in self.operations
        # Whether a transfer has work to do on every instance, whatever its children are.
        self.is_always_moved = (
            self.is_tensor or self.own_to is not None or (self.moves_itself and self.is_leaf)
        )
        # Whether the frame may hold anything, since its layout is not that of a shipped form.
        self.has_unknown_frame = self.is_its_own_frame or any(
            "form" in source.operations and not source.shipped for source in sources
        )
        self.rules = self._field_rules()
        self.list_rules = self._list_rules()

    def _pop_leaf_kind(self) -> LeafKind | None:
        """The registered kind, unless the class is a container or a Tensor without `is_tensor`."""
        leaf_kind: LeafKind | None = self.operations.pop(LEAF_KIND, None)
        applies = self.is_tensor if issubclass(self.cls, Tensor) else self.is_leaf
        return leaf_kind if applies else None

    def _operations_in_force(self) -> dict[str, Any]:
        """`operations`, less those that a subclass hides with None, and a tensor's own methods."""
        return {
            name: operation
            for name, operation in self.operations.items()
            if operation is not None and not (self.is_tensor and name in OWN_METHODS)
        }

    def _field_rules(self) -> dict[str, Mark]:
        """The rules by field name: those of the form, over those of the annotations."""
        rules = annotated_rules(self.cls) if not self.is_leaf or self.moves_itself else {}
        for name, rule in self.form.rules.items():
            if (mark := mark_of(rule)) is not None:
                rules[name] = mark.over(rules.get(name, Mark()))
        return rules

    def _list_rules(self) -> dict[str, ListRule]:
        """By field name, the functions that say what a plain list in that field holds."""
        return {name: rule for name, rule in self.form.rules.items() if callable(rule)}

    @property
    def is_its_own_frame(self) -> bool:
        """Whether `map`, `children` or `rebuild` describes the class, rather than a form.

        The frame of an instance is then the instance itself.
        """
        return not self.is_leaf and self.form is not self.declared_form

    @property
    def token(self) -> ClassToken:
        """What stands for the class in a pickle."""
        return (self.declared_form and self.declared_form.stored_as) or self.cls

    @property
    def has_shipped_transfer(self) -> bool:
        """Whether this library registered the class's `transfer`, as for modules and optimizers."""
        return "transfer" in self.operations and not self.user_decides_moves

    @property
    def batches_itself(self) -> bool:
        """Whether the class has a batching operation of its own, such as `take` or `collate`."""
        return not self.operations.keys().isdisjoint(BATCHING)

    @property
    def children_have_rows(self) -> bool:
        """Whether a type that batches itself keeps its rows in its children, as TensorDict does."""
        return self.form.pads_children

    def is_plain_array(self, obj: object) -> bool:
        """Whether `obj` is an array that cannot hide a tensor, unlike an array of objects."""
        return (
            self.is_array and self.leaf_kind is not None and not self.leaf_kind.holds_objects(obj)
        )

    def contents(self) -> Callable[[Any], Iterable[Any]]:
        """A function that gives an instance's children, without their keys."""
        return self.storage.contents() if self.storage else lambda o: self.form.open(o)[0].values()

    @property
    def may_follow_target(self) -> bool:
        """Whether `follows_target` can be true of any instance."""
        return bool(self.form.on_transfer or self.form.own_keep or self.is_its_own_frame)

    def follows_target(self, obj: object) -> bool:
        """Whether rebuilding `obj` depends on a transfer's target or rules, beyond its children.

        For example, a `__transfer__` may read `visit.target` to update a `device` attribute.
        """
        if self.form.on_transfer is not None or self.form.own_keep is not None:
            return True
        spy = _TargetSpy()
        if self.is_its_own_frame:
            self.primitives.map(obj, spy)
        return spy.was_asked


class _TargetSpy:
    """A visitor that changes nothing, and notes whether its `target` was read."""

    was_asked = False

    @property
    def target(self) -> None:
        self.was_asked = True

    def __call__(self, key: Hashable, child: Any, /, *others: object) -> Any:
        return child
