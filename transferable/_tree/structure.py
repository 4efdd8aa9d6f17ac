"""`flatten`, `unflatten` and the `Structure` between them.

A structure is a tree of *nodes*, plain tuples whose layout `nodes.py` gives.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Generic

from torch import Tensor
from typing_extensions import TypeVar

from transferable._dispatch.cache import plan_of
from transferable._dispatch.derive import check_rebuilt
from transferable._dispatch.form import Form, class_of
from transferable._dispatch.plan import Plan
from transferable._messages.errors import StructureError, passed
from transferable._messages.formatting import instance_of
from transferable._messages.paths import TOP, Link, Path, path_at
from transferable._tree.nodes import (
    CUSTOM,
    NEXT_LEAF,
    PARTS,
    STATE,
    VALUE,
    Node,
    children_in,
    declared_form,
    restore,
    same_node,
    snapshot,
)
from transferable._walk.depth import Depth
from transferable._walk.map_loops import folding
from transferable._walk.selector import Selecting
from transferable._walk.walk import Step, entry_point

# The class of a batch. The default lets an annotation say just `Structure`.
T = TypeVar("T", default=Any)

_FORMAT = 1
_NEXT_LEAF = (NEXT_LEAF,)


class Structure(Generic[T]):
    """A batch without its leaves, from :func:`flatten`.

    It pickles, and compares by classes, keys and unselected values.

    Example:
        >>> import torch, transferable as tr
        >>> _, first = tr.flatten({"x": torch.zeros(2), "name": "a"})
        >>> _, second = tr.flatten({"x": torch.ones(5), "name": "a"})
        >>> first == second
        True
    """

    __slots__ = ("_count", "_root")

    def __init__(self, _root: Node, _count: int) -> None:
        self._root = _root
        self._count = _count

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and same_node(self._root, other._root)

    def __hash__(self) -> int:
        return hash((self._root[0], self._count))

    def __repr__(self) -> str:
        return f"Structure({_render(self._root)})"

    def __getstate__(self) -> tuple[int, Node, int]:
        return _FORMAT, self._root, self._count

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        version, *contents = state
        check_format("Structure", version, _FORMAT)
        self._root, self._count = contents


def check_format(what: str, stored: object, supported: int) -> None:
    """Raise if a pickle of `what` has a format that this release cannot read."""
    if stored != supported:
        raise StructureError(
            f"this {what} was stored in format {stored}, and this release reads format "
            f"{supported}. Upgrade transferable."
        )


@entry_point
def flatten(batch: T, *, on: Any = Tensor, exclude: Any = ()) -> tuple[list[Any], Structure[T]]:
    """Split a batch into a list of its tensors, and a :class:`Structure` that holds the rest.

    :func:`unflatten` undoes this. `on` and `exclude` select other values than tensors, as for
    :func:`apply`.

    Example:
        >>> import torch, transferable as tr
        >>> tensors, structure = tr.flatten({"x": torch.tensor([1, 2]), "name": "a"})
        >>> tensors
        [tensor([1, 2])]
        >>> tr.unflatten(structure, tensors)
        {'x': tensor([1, 2]), 'name': 'a'}
    """
    return Flatten.selecting(on, exclude).flatten(batch, [])


@entry_point
def unflatten(structure: Structure[T], leaves: Iterable[Any]) -> T:
    """Build a batch from the :class:`Structure` that :func:`flatten` gave, and new leaves.

    There must be as many leaves as `flatten` gave, in the same order.

    Example:
        >>> import torch, transferable as tr
        >>> tensors, structure = tr.flatten({"x": torch.tensor([1, 2]), "name": "a"})
        >>> tr.unflatten(structure, [x * 10 for x in tensors])
        {'x': tensor([10, 20]), 'name': 'a'}
    """
    if not isinstance(structure, Structure):
        raise TypeError(
            f"unflatten takes a Structure and then the leaves, but got "
            f"{instance_of(type(structure))} first."
        )
    leaves = list(leaves)
    if len(leaves) != structure._count:
        raise StructureError(
            f"the structure has {structure._count} leaves, but {len(leaves)} were given."
        )
    built: T = _Builder(leaves).build(structure._root)
    return built


def runs_user_code(structure: Structure) -> bool:
    """Whether `unflatten` would call a handler or a `__transfer__`."""
    return any(
        node[0] == CUSTOM or (node[0] == PARTS and not _form_in(node).is_transparent)
        for node, _ in _nodes_from(structure._root, TOP)
    )


def paths_of_leaves(structure: Structure) -> list[Path]:
    nodes = _nodes_from(structure._root, TOP)
    return [path_at(link) for node, link in nodes if node[0] == NEXT_LEAF]


def _nodes_from(node: Node, link: Link) -> Iterator[tuple[Node, Link]]:
    """`node` and every node beneath it, in the order of the leaves, each with its path's link."""
    yield node, link
    if children := children_in(node):
        label = plan_of(_class_in(node)).label
        for key, child in children.items():
            yield from _nodes_from(child, (link, key, label))


class Flatten(Selecting):
    """The walk of `flatten`. Each step appends its leaves to a list, and returns a node."""

    def flatten(self, batch: object, leaves: list[Any]) -> tuple[list[Any], Structure]:
        return leaves, Structure(self.walk(batch, leaves), len(leaves))

    def at_leaf(self) -> Step:
        return _take_leaf

    def untouched(self) -> Step:
        return lambda obj, leaves, depth: (VALUE, obj)

    at_other_leaf = untouched

    def inert(self) -> Step:
        return lambda obj, leaves, depth: (STATE, obj)

    def usual(self) -> None:
        return None

    def enter(self, plan: Plan) -> Step:
        token = plan.token
        loop = folding(plan, self.lanes(plan), lambda nodes, frame: (PARTS, token, frame, nodes))

        def by_snapshot(obj: object, leaves: list[Any], depth: Depth) -> Node:
            first_leaf = len(leaves)
            nodes = children_in(loop(obj, leaves, depth))
            return (CUSTOM, snapshot(obj, plan.form.open(obj)[0], leaves[first_leaf:]), nodes)

        return by_snapshot if plan.is_its_own_frame else loop


def _take_leaf(obj: object, leaves: list[Any], depth: Depth) -> Node:
    leaves.append(obj)
    return _NEXT_LEAF


class _Builder:
    """Builds the objects of a tree of nodes, and uses up `leaves` from first to last."""

    __slots__ = ("leaves", "used")

    def __init__(self, leaves: list[Any]) -> None:
        self.leaves = leaves
        self.used = 0

    def build(self, node: Node) -> Any:
        tag = node[0]
        if tag == NEXT_LEAF:
            self.used += 1
            return self.leaves[self.used - 1]
        if tag in (VALUE, STATE):
            return node[1]
        first_leaf, children = self.used, {}
        for key, child in node[-1].items():
            if child[0] == NEXT_LEAF:  # Inlined, since a call for each leaf doubles the time.
                children[key] = self.leaves[self.used]
                self.used += 1
                continue
            try:
                children[key] = self.build(child)
            except Exception as error:
                passed(error, node, key, plan_of(_class_in(node)).label(key))
                raise
        if tag == PARTS:
            return _form_in(node).close(children, node[2])
        obj = restore(node[1], children, self.leaves[first_leaf : self.used])
        return check_rebuilt(obj, plan_of(type(obj)).primitives.rebuild(obj, children))


def _class_in(node: Node) -> type:
    if node[0] == CUSTOM:
        return _class_in(node[1])
    return class_of(node[1]) if node[0] == PARTS else type(node[1])


def _form_in(node: Node) -> Form:
    return declared_form(class_of(node[1]))


def _render(node: Node) -> str:
    if node[0] not in (PARTS, CUSTOM):
        return "*" if node[0] == NEXT_LEAF else repr(node[1])
    cls = _class_in(node)
    shown = {key: child for key, child in children_in(node).items() if child[0] != STATE}
    inside = ", ".join([f"{plan_of(cls).label(k)}={_render(child)}" for k, child in shown.items()])
    return f"{cls.__name__}({inside})"
