"""`children`, `rebuild` and `map`, each from the others."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

from transferable._core.anatomy import RECORD, Anatomy
from transferable._core.errors import RebuildError, RegistrationError
from transferable._core.protocols import Visitor

Children: TypeAlias = Callable[[Any], Mapping[Any, Any]]
Rebuild: TypeAlias = Callable[[Any, Mapping[Any, Any]], Any]
Map: TypeAlias = Callable[[Any, Visitor], Any]


class Shape(NamedTuple):
    """The three operations that make up a structure."""

    children: Children
    rebuild: Rebuild
    map: Map
    # Whether `children` works by running `map`.
    is_from_map: bool = False


def as_visitor(visit: Any, target: object = None) -> Visitor:
    visit.target = target
    visitor: Visitor = visit
    return visitor


class TargetSpy:
    """A visitor that changes nothing, and notes whether its `target` was read."""

    was_asked = False

    @property
    def target(self) -> None:
        self.was_asked = True

    def __call__(self, key: Hashable, child: Any, /, *others: Any) -> Any:
        return child


def check_rebuilt(old: object, new: Any) -> Any:
    """Return `new`, which user code made from `old`, unless it has lost `old`'s class."""
    name = type(old).__qualname__
    if new is None:
        raise RebuildError(f"rebuilding a {name} gave None. Return the new object.")
    if type(new) is not type(old) and type(new) in type(old).__mro__:
        raise RebuildError(
            f"a {name} came back as its parent class {type(new).__qualname__}. Build the result "
            f"with type(obj)(...), or give {name} its own __transfer__ or handler."
        )
    return new


def from_map(map_: Map) -> Shape:
    def children(obj: Any) -> Mapping[Any, Any]:
        found = {}

        def collect(key: Hashable, child: Any) -> Any:
            if key in found:
                raise RegistrationError(
                    f"{type(obj).__qualname__} visits two children under the key {key!r}. Give "
                    "each child a key of its own."
                )
            found[key] = child
            return child

        map_(obj, as_visitor(collect))
        return found

    def rebuild(obj: Any, children: Mapping[Any, Any]) -> Any:
        return map_(obj, as_visitor(lambda key, child: children.get(key, child)))

    return Shape(children, rebuild, map_, is_from_map=True)


def from_halves(children: Children, rebuild: Rebuild) -> Shape:
    def map_(obj: Any, visit: Visitor) -> Any:
        new = {}
        for key, child in children(obj).items():
            new[key] = visit(key, child)
        return rebuild(obj, new)

    return Shape(children, rebuild, map_)


def with_children(inherited: Shape, children: Children) -> Shape:
    """An inherited `rebuild` still gets the children that the new `children` leaves out."""

    def rebuild(obj: Any, new: Mapping[Any, Any]) -> Any:
        return inherited.rebuild(obj, {**inherited.children(obj), **new})

    return from_halves(children, rebuild)


def missing(cls: type, operation: str) -> Callable[..., Any]:
    def complain(*_: object) -> Any:
        raise incomplete(cls, operation)

    return complain


def incomplete(cls: type, operation: str) -> RegistrationError:
    return RegistrationError(
        f"the handler for {cls.__qualname__} is incomplete: it has no `{operation}`. Define both "
        "`children` and `rebuild`, or `map`."
    )


def from_anatomy(anatomy: Anatomy, holds_tensors: Callable[[Any], bool]) -> Shape:
    """Other instance state counts among the children only where it holds tensors."""

    def children(obj: Any) -> Mapping[Any, Any]:
        parts, _ = anatomy.parts(obj)
        is_state = anatomy.is_state
        return {
            key: part for key, part in parts.items() if not is_state(key) or holds_tensors(part)
        }

    def rebuild(obj: Any, children: Mapping[Any, Any]) -> Any:
        parts, frame = anatomy.parts(obj)
        # A record keeps the fields that are not given, but a container loses such items.
        kept = {
            key: part
            for key, part in parts.items()
            if anatomy.kind & RECORD or key in children or anatomy.is_state(key)
        }
        kept.update(children)
        return anatomy.assemble(kept, frame)

    def map_(obj: Any, visit: Visitor) -> Any:
        parts, frame = anatomy.parts(obj)
        new = {}
        for key, part in parts.items():
            is_child = not anatomy.is_state(key) or holds_tensors(part)
            new[key] = visit(key, part) if is_child else part
        if anatomy.frame_after is not None and visit.target is not None:
            frame = anatomy.frame_after(frame, visit.target)
        return anatomy.assemble(new, frame)

    return Shape(children, rebuild, map_)


LEAF = Shape(lambda obj: {}, lambda obj, children: obj, lambda obj, visit: obj)
