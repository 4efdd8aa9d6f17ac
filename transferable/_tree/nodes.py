"""The tree inside a `Structure`. Stored pickles hold it, so this format cannot change.

A node is a plain tuple that starts with its tag:

- `(NEXT_LEAF,)`: the place of the next leaf.
- `(VALUE, value)`: an unselected leaf.
- `(STATE, value)`: other instance state, carried as it is.
- `(PARTS, class token, frame, {key: node})`: an object that its form closes.
- `(CUSTOM, snapshot, {key: node})`: an object that user code rebuilds. The snapshot is a node
  for its instance state, in which `(CHILD, key)` stands for one of its children and
  `(NTH_LEAF, n)` for a leaf beneath it.

No node holds a half-built instance of a user's class, so neither pickle nor `unflatten` can
hand a placeholder to a constructor.
"""

from typing import Any, TypeAlias

from transferable._dispatch.cache import plan_of
from transferable._dispatch.form import Form, class_of
from transferable._messages.paths import name_of
from transferable._tree.equality import same_value
from transferable._types.builders import record

Node: TypeAlias = tuple[Any, ...]

NEXT_LEAF, VALUE, STATE, PARTS, CUSTOM, CHILD, NTH_LEAF = range(7)


def declared_form(cls: type) -> Form:
    """A way to take `cls` apart that calls none of its operations."""
    return plan_of(cls).declared or record(cls)


def same_node(first: Node, second: Node) -> bool:
    tag = first[0]
    if tag != second[0]:
        return False
    if tag in (VALUE, STATE):
        return same_value(first[1], second[1], loosely=tag == STATE)
    if tag not in (PARTS, CUSTOM):
        return first == second
    if not same_head(first, second) or _names(first) != _names(second):
        return False
    return all(map(same_node, first[-1].values(), second[-1].values()))


def same_head(first: Node, second: Node) -> bool:
    """Whether two containers agree in all but their children."""
    if first[0] == CUSTOM:
        return same_node(first[1], second[1])
    # The frame of a transparent form is bookkeeping, such as a size, which may follow the leaves.
    return first[1] == second[1] and (
        declared_form(class_of(first[1])).is_transparent
        or same_value(first[2], second[2], loosely=True)
    )


def _names(node: Node) -> list[object]:
    """Format 1 may have a record's other state under its bare name."""
    return list(map(name_of, node[-1]))
