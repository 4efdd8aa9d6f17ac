"""A copy of a custom object's state with its leaves blanked out, and the way back."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

from transferable._dispatch.cache import plan_of
from transferable._dispatch.form import Children, class_of
from transferable._messages.paths import name_of
from transferable._tree.nodes import CHILD, NTH_LEAF, PARTS, STATE, Node, declared_form
from transferable._types.layout import Layout

# Python shares these between unrelated places, so their identity does not tell which is a child.
_SHARED = (type(None), int, float, complex, str, bytes, Enum, type)
# How far into an object's state its leaves are looked for.
_DEEPEST = 8


def snapshot(obj: Any, children: Mapping[Any, Any], leaves: Sequence[Any]) -> Node:
    blanks: dict[int, Node | None] = {id(obj): None}
    for index, leaf in enumerate(leaves):
        if not isinstance(leaf, _SHARED):
            blanks[id(leaf)] = (NTH_LEAF, index)
    for key, child in children.items():
        if not isinstance(child, _SHARED):
            blanks[id(child)] = (CHILD, key)

    alive: list[Children] = []  # The parts of each object that is opened, those of `obj` first.
    opened = _open(obj, blanks, alive, 0)
    if opened is None:
        return (STATE, obj)
    # Where an attribute has a child's name, that settles it, even if the value occurs twice.
    for key, part in alive[0].items():
        name = name_of(key)
        if name in children and children[name] is part:
            opened[-1][key] = (CHILD, name)
    return opened


def restore(node: Node, children: Mapping[Any, Any], leaves: Sequence[Any]) -> Any:
    """The object again, with real values in the blanks."""
    tag, content = node[:2]
    if tag == PARTS:
        parts = {key: restore(part, children, leaves) for key, part in node[3].items()}
        return declared_form(class_of(content)).close(parts, node[2])
    return children[content] if tag == CHILD else leaves[content] if tag == NTH_LEAF else content


def _open(obj: Any, blanks: dict[int, Node | None], alive: list[Any], depth: int) -> Node | None:
    plan = plan_of(type(obj))
    if plan.is_sealed or depth >= _DEEPEST:
        return None
    if plan.declared is None and Layout(plan.cls).base is not object:
        return None
    parts, frame = declared_form(plan.cls).open(obj)
    alive.append(parts)  # Ids in `blanks` stay unique only while their objects live.
    nodes = {}
    for key, part in parts.items():
        if id(part) not in blanks and not isinstance(part, _SHARED):
            blanks[id(part)] = None
            inner = _open(part, blanks, alive, depth + 1)
            if inner is not None and any(node[0] != STATE for node in inner[-1].values()):
                blanks[id(part)] = inner
        nodes[key] = blanks.get(id(part)) or (STATE, part)
    return (PARTS, plan.token, frame, nodes)
