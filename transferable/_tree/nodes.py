"""The tree inside a `Structure`. Stored pickles hold it, so this format cannot change.

A node is a plain tuple that starts with its tag:

- `(NEXT_LEAF,)`: the place of the next leaf.
- `(VALUE, value)`: an unselected leaf.
- `(STATE, value)`: other instance state, which is an attribute that is no field. It is kept as is.
- `(PARTS, class token, frame, {key: node})`: an object that its form closes. The token is the class
  or a recipe for it, and the frame is what the form needs besides the children.
- `(CUSTOM, snapshot, {key: node})`: an object that user code rebuilds. The snapshot is a node
  for its instance state, in which `(CHILD, key)` stands for one of its children and
  `(NTH_LEAF, n)` for a leaf beneath it.

No node holds a half-built instance of a user's class, so neither pickle nor `unflatten` can
hand a placeholder to a constructor.
"""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, TypeAlias

from transferable._dispatch.cache import plan_of
from transferable._dispatch.form import Children, Form, class_of
from transferable._messages.paths import name_of
from transferable._tree.equality import same_value
from transferable._types.builders import record
from transferable._types.layout import Layout

Node: TypeAlias = tuple[Any, ...]

NEXT_LEAF, VALUE, STATE, PARTS, CUSTOM, CHILD, NTH_LEAF = range(7)


def declared_form(cls: type) -> Form:
    """A way to take `cls` apart that calls none of its operations."""
    return plan_of(cls).declared_form or record(cls)


def children_in(node: Node) -> dict[Any, Node]:
    return node[-1] if node[0] in (PARTS, CUSTOM) else {}


def same_node(first: Node, second: Node) -> bool:
    """Whether two nodes, and all the nodes beneath them, describe the same structure."""
    tag, *mine = first
    other_tag, *theirs = second
    if tag != other_tag:
        return False
    if tag in (VALUE, STATE):
        return same_value(*mine, *theirs, loosely=tag == STATE)
    if tag not in (PARTS, CUSTOM):
        return mine == theirs
    children, others = mine.pop(), theirs.pop()
    return (
        (same_node if tag == CUSTOM else _same_frame)(*mine, *theirs)
        # Format 1 may have a record's other state under its bare name.
        and list(map(name_of, children)) == list(map(name_of, others))
        and all(map(same_node, children.values(), others.values()))
    )


def _same_frame(token: Any, frame: object, other_token: Any, other_frame: object) -> bool:
    # A transparent form's frame is not compared: it may hold a size, which changes with the leaves.
    return token == other_token and (
        declared_form(class_of(token)).is_transparent
        or same_value(frame, other_frame, loosely=True)
    )


# Python may use one such object in unrelated places. An attribute that is the same `3` as a child
# need not be that child.
_INTERNED = (type(None), int, float, complex, str, bytes, Enum, type)
# How far into an object's state its leaves are looked for.
_MAX_DEPTH = 8


def snapshot(obj: Any, children: Mapping[Any, Any], leaves: Sequence[Any]) -> Node:
    """A node for the instance state of `obj`, with placeholders for its children and leaves.

    A user's `rebuild` takes the old object, but a structure must not keep the old leaves alive. So
    `restore` makes a stand-in for the old object, from this node and the new leaves. An object is
    kept as it is, and so stays alive, if it is an extension type, lies over eight levels deep, or
    links back to its owner.
    """
    # None is for an object that is kept as it is, or that is still being opened.
    node_by_id: dict[int, Node | None] = {id(obj): None}
    for index, leaf in enumerate(leaves):
        if not isinstance(leaf, _INTERNED):
            node_by_id[id(leaf)] = (NTH_LEAF, index)
    for key, child in children.items():
        if not isinstance(child, _INTERNED):
            node_by_id[id(child)] = (CHILD, key)

    alive: list[Children] = []  # The parts of each object that is opened, those of `obj` first.
    opened = _node_of_state(obj, node_by_id, alive, 0)
    if opened is None:
        return (STATE, obj)
    # An attribute with a child's name and value is that child, even if two children are one object.
    for key, part in alive[0].items():
        name = name_of(key)
        if name in children and children[name] is part:
            children_in(opened)[key] = (CHILD, name)
    return opened


def restore(node: Node, children: Mapping[Any, Any], leaves: Sequence[Any]) -> Any:
    """The object of a snapshot, with `children` and `leaves` in the placeholders."""
    if node[0] == PARTS:
        _, token, frame, nodes = node
        parts = {key: restore(part, children, leaves) for key, part in nodes.items()}
        return declared_form(class_of(token)).close(parts, frame)
    tag, content = node
    return children[content] if tag == CHILD else leaves[content] if tag == NTH_LEAF else content


def _node_of_state(
    obj: Any, node_by_id: dict[int, Node | None], alive: list[Any], depth: int
) -> Node | None:
    """A `PARTS` node for `obj`, or None if `obj` cannot be opened.

    An object inside `obj` gets a node of its own only if a placeholder lies beneath it.
    """
    plan = plan_of(type(obj))
    if plan.is_registered_leaf or depth >= _MAX_DEPTH:
        return None
    if plan.declared_form is None and Layout(plan.cls).base is not object:
        return None
    parts, frame = declared_form(plan.cls).open(obj)
    alive.append(parts)  # Ids in `node_by_id` stay unique only while their objects live.
    nodes = {}
    for key, part in parts.items():
        if id(part) not in node_by_id and not isinstance(part, _INTERNED):
            node_by_id[id(part)] = None
            inner = _node_of_state(part, node_by_id, alive, depth + 1)
            if inner is not None and any(tag != STATE for tag, *_ in children_in(inner).values()):
                node_by_id[id(part)] = inner
        nodes[key] = node_by_id.get(id(part)) or (STATE, part)
    return (PARTS, plan.token, frame, nodes)
