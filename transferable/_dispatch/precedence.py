"""Which description of a class wins. `sources_for` orders them, and `Resolution` combines them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from attrs import evolve

from transferable._dispatch import derive, registry
from transferable._dispatch.form import LEAF, Form, Kind, Visitor
from transferable._dispatch.registry import Source
from transferable._messages.errors import RegistrationError
from transferable._private_torch import PYTREE_NODES

F = TypeVar("F", bound=Callable[..., Any])

OWN_METHODS = ("to", "pin_memory", "record_stream")
_HALVES = ("children", "rebuild")
_DELEGATES = "_transferable_delegates"


def delegates(function: F) -> F:
    """Mark a function that only calls back into this library, and so describes nothing."""
    setattr(function, _DELEGATES, True)
    return function


def _real_bases(cls: type) -> Iterator[Source]:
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


def _torch_pytree(cls: type) -> Iterator[Source]:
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
    """Everything that describes `cls`, strongest first. With nothing, it is a leaf."""
    return [*_real_bases(cls), *registry.families_of(cls), *_torch_pytree(cls)]


def sources_as_for(subclass: type, cls: type, serial: int) -> list[Source]:
    """What described `subclass` before `serial`, less what users said of it alone."""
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
        # The nearest form that a handler returned, even where operations have taken over from it.
        self.declared: Form | None = None
        self.primitives = derive.NO_PRIMITIVES
        # What was registered besides the structure, a `map` that is not derived, and own methods.
        self.operations: dict[str, Any] = {}
        # Whether the class is a leaf by registration, rather than for being unknown.
        self.is_sealed = False
        # Whether a user's registration decides which of its tensors move.
        self.is_users_choice = False

        self._holds_tensors = holds_tensors
        # Operations that were registered for one class, one at a time, belong together.
        self._halves: dict[tuple[type | None, str], Any] = {}
        self._transfer_base: type | None = None
        self._family_transfers = False
        for source in reversed(sources):
            self._apply(source)

    def _apply(self, source: Source) -> None:
        given = source.operations
        # One operation for a class that has a structure already leaves the way it moves alone.
        extends = source.single is not None and self.form is not LEAF
        if given.keys() & {"form", "map", *_HALVES}:
            self._drop("map", "zip", *(() if extends else OWN_METHODS))
        if "form" in given:
            self._use_form(given["form"](self.cls), source)
        if given.keys() & {"map", *_HALVES}:
            self._use_primitives(self._primitives_from(source))
        self._choose_mover(source, extends)
        ignored = {"form", *_HALVES, *(OWN_METHODS if self._family_transfers else ())}
        self.operations.update({name: given[name] for name in given.keys() - ignored})

    def _use_form(self, form: Form, source: Source) -> None:
        if not isinstance(form, Form):
            raise RegistrationError(
                f"the `form` of the handler for {self.cls.__qualname__} must return a "
                f"transferable.forms.Form, not {form!r}."
            )
        form = form if source.shipped else derive.guarded(form, self.cls)
        self.form, self.is_sealed = form, form is LEAF
        if form is LEAF:
            self.primitives = derive.NO_PRIMITIVES
            self._drop(*registry.BATCHING)
        else:
            self.declared, self.primitives = form, derive.from_form(form, self._holds_tensors)

    def _use_primitives(self, primitives: derive.Primitives) -> None:
        """Replace how the class opens and closes, and keep all else that its form says."""
        kinds = {Kind.MAPPING: Mapping, Kind.SEQUENCE: Sequence, Kind.RECORD: object}
        kind = next(kind for kind, base in kinds.items() if issubclass(self.cls, base))
        like = self.declared or Form(kind, LEAF.open, LEAF.close)
        self.form, self.primitives, self.is_sealed = (
            derive.to_form(primitives, like),
            primitives,
            False,
        )

    def _primitives_from(self, source: Source) -> derive.Primitives:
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
        return derive.with_half(self.cls, self.primitives, children, rebuild)

    def _choose_mover(self, source: Source, extends: bool) -> None:
        """A transfer goes through the structure, a registered `transfer` or the own `.to`."""
        given, is_family = source.operations.keys(), source.base is None
        is_described_anew = bool(given & {"form", "map"}) or given >= set(_HALVES)
        if (
            is_described_anew
            and not extends
            and (is_family or source.base is not self._transfer_base)
        ):
            self._drop("transfer")
            self.is_users_choice = self.is_sealed and not source.shipped
            self._family_transfers = is_family and "form" in given and self.form.outranks_methods
        if "transfer" in given:
            self._drop("to")
            self.is_users_choice = not source.shipped
            self._transfer_base = None if source.shipped else source.base
            self._family_transfers = is_family

    def _drop(self, *names: str) -> None:
        for name in names:
            self.operations.pop(name, None)
