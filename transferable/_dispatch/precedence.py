"""Which description of a class wins. `sources_for` orders them, and `Resolution` combines them.

A *source* is one description: a registration, a `__transfer__`, an own method such as `.to`,
or a node of torch's pytree. A *family* is a registration for all classes that pass a test, and
*shipped* means registered by this library. "Precedence" in `docs/extending.md` states the order.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from attrs import evolve

from transferable._dispatch import derive, registry
from transferable._dispatch.form import LEAF, Form, Kind, Visitor
from transferable._dispatch.registry import Source
from transferable._messages.errors import RegistrationError
from transferable._private_torch import PYTREE_NODES

F = TypeVar("F", bound=Callable[..., Any])

# The methods by which an object moves or pins itself, with no registration.
OWN_METHODS = ("to", "pin_memory", "record_stream")
# Together, these two operations do the work of a `map`.
_HALVES = ("children", "rebuild")
_DELEGATES = "_transferable_delegates"


def delegates(function: F) -> F:
    """Mark a function that only calls back into this library, and so describes nothing."""
    setattr(function, _DELEGATES, True)
    return function


def _sources_in_mro(cls: type) -> Iterator[Source]:
    """For each base, nearest first: its registrations, its `__transfer__`, its own methods."""
    for base in cls.__mro__:
        yield from [evolve(source, base=base) for source in registry.registered_for(base)]
        if callable(vars(base).get("__transfer__")):
            yield Source({"map": vars(base)["__transfer__"]}, base)
        # An attribute that is no method still hides an inherited one, as it does in Python.
        if own := {name: _as_method(base, name) for name in OWN_METHODS if name in vars(base)}:
            yield Source(own, base)


def _as_method(base: type, name: str) -> object:
    """The method `name` of `base`, or None for a field or a method that only calls us."""
    method = getattr(base, name, None)
    is_field = name in getattr(base, "__dataclass_fields__", ())
    is_own = callable(method) and not (is_field or hasattr(method, _DELEGATES))
    return method if is_own else None


def _sources_in_pytree(cls: type) -> Iterator[Source]:
    if cls in PYTREE_NODES and not hasattr(PYTREE_NODES[cls].flatten_fn, _DELEGATES):
        yield Source({"map": _map_pytree_node})


def _map_pytree_node(obj: Any, visit: Visitor) -> Any:
    node = PYTREE_NODES[type(obj)]
    if node.flatten_with_keys_fn is None:
        children, context = node.flatten_fn(obj)
        keyed = list(enumerate(children))
    else:
        entries, context = node.flatten_with_keys_fn(obj)
        keyed = [
            (getattr(entry, "name", getattr(entry, "key", position)), child)
            for position, (entry, child) in enumerate(entries)
        ]
    return node.unflatten_fn([visit(key, child) for key, child in keyed], context)


def sources_for(cls: type) -> list[Source]:
    """Everything that describes `cls`, strongest first. A class with no source is a leaf."""
    return [*_sources_in_mro(cls), *registry.families_of(cls), *_sources_in_pytree(cls)]


def sources_before_override(subclass: type, cls: type, serial: int) -> list[Source]:
    """The sources of `subclass` for an implementation that was taken from its base `cls`.

    That implementation must not call the override that wraps it. So users' registrations are left
    out if they came after `serial`, or are for a class that `cls` does not inherit from.
    """
    return [
        source
        for source in sources_for(subclass)
        if source.shipped or (source.serial < serial and source.base in (None, *cls.__mro__))
    ]


class Resolution:
    """The sources of one class, applied from the weakest to the strongest."""

    def __init__(
        self, cls: type, sources: Sequence[Source], holds_tensors: Callable[[Any], bool]
    ) -> None:
        self.cls = cls
        self.form = LEAF
        # The nearest form that a handler returned, even if a nearer `map` or half overrides it.
        self.declared_form: Form | None = None
        self.primitives = derive.NO_PRIMITIVES
        # By name: all registered operations but `form` and the halves, and the own methods.
        self.operations: dict[str, Any] = {}
        # Whether the class is a leaf by registration, rather than for being unknown.
        self.is_registered_leaf = False
        # Whether a user's `register_leaf` or `transfer` decides which of the class's tensors move.
        self.user_decides_moves = False

        self._holds_tensors = holds_tensors
        # By base and name. Halves that were registered one at a time for one base form a pair.
        self._halves: dict[tuple[type | None, str], Any] = {}
        # The base for which a user registered `transfer`. That base's own form does not drop it.
        self._transfer_base: type | None = None
        # Whether a family moves the class, so that the class's own methods are ignored.
        self._family_outranks_methods = False
        for source in reversed(sources):
            self._apply(source)

    def _apply(self, source: Source) -> None:
        """Lay `source` over the weaker sources that have been applied so far."""
        given = source.operations
        # A tweak overrides one operation of a class that already has a structure. Unlike a whole
        # new description, a tweak leaves the inherited `.to` or `transfer` in force.
        is_tweak = source.single is not None and self.form is not LEAF
        if given.keys() & {"form", "map", *_HALVES}:
            self._drop("map", "zip", *(() if is_tweak else OWN_METHODS))
        if "form" in given:
            self._use_form(given["form"](self.cls), source)
        if given.keys() & {"map", *_HALVES}:
            self._use_primitives(self._primitives_from(source))
        if given.keys() & registry.BEHIND_SAMPLE:
            self._drop("sample")
        self._choose_mover(source, is_tweak)
        ignored = {"form", *_HALVES, *(OWN_METHODS if self._family_outranks_methods else ())}
        self.operations.update({name: given[name] for name in given.keys() - ignored})

    def _use_form(self, form: Form, source: Source) -> None:
        if not isinstance(form, Form):
            raise RegistrationError(
                f"the `form` of the handler for {self.cls.__qualname__} must return a "
                f"transferable.forms.Form, not {form!r}."
            )
        form = form if source.shipped else derive.with_checks(form, self.cls)
        self.form, self.is_registered_leaf = form, form is LEAF
        if form is LEAF:
            self.primitives = derive.NO_PRIMITIVES
            self._drop(*registry.BATCHING)
        else:
            self.declared_form, self.primitives = form, derive.from_form(form, self._holds_tensors)

    def _use_primitives(self, primitives: derive.Primitives) -> None:
        """Replace how the class opens and closes, and keep all else that its form says."""
        kinds = {Kind.MAPPING: Mapping, Kind.SEQUENCE: Sequence, Kind.RECORD: object}
        kind = next(kind for kind, base in kinds.items() if issubclass(self.cls, base))
        like = self.declared_form or Form(kind, LEAF.open, LEAF.close)
        self.form = derive.to_form(primitives, like)
        self.primitives, self.is_registered_leaf = primitives, False

    def _primitives_from(self, source: Source) -> derive.Primitives:
        """`children`, `rebuild` and `map`: those that `source` gives, and the rest derived."""
        given, base = source.operations, source.base
        halves = {name: given.get(name, self._halves.get((base, name))) for name in _HALVES}
        if base is not None:
            self._halves.update({(base, name): half for name, half in halves.items()})
        children, rebuild = halves.values()
        if "map" in given:
            is_collection = self.form.kind and not self.form.kind & Kind.RECORD
            primitives = derive.from_map(given["map"], self.primitives if is_collection else None)
            return derive.Primitives(
                children or primitives.children, rebuild or primitives.rebuild, primitives.map
            )
        if children is not None and rebuild is not None:
            return derive.from_halves(children, rebuild)
        return derive.replace_half(self.cls, self.primitives, children, rebuild)

    def _choose_mover(self, source: Source, is_tweak: bool) -> None:
        """Decide whether a transfer uses the structure, a registered `transfer` or the own `.to`.

        A whole new description drops an inherited `transfer`, which cannot know the new children.
        A `transfer` drops an inherited `.to`.
        """
        given, is_family = source.operations.keys(), source.base is None
        is_described_anew = bool(given & {"form", "map"}) or given >= set(_HALVES)
        if (
            is_described_anew
            and not is_tweak
            and (is_family or source.base is not self._transfer_base)
        ):
            self._drop("transfer")
            self.user_decides_moves = self.is_registered_leaf and not source.shipped
            self._family_outranks_methods = (
                is_family and "form" in given and self.form.outranks_methods
            )
        if "transfer" in given:
            self._drop("to")
            self.user_decides_moves = not source.shipped
            self._transfer_base = None if source.shipped else source.base
            self._family_outranks_methods = is_family

    def _drop(self, *names: str) -> None:
        for name in names:
            self.operations.pop(name, None)
