"""Showing a batch class to torch's pytree, which `torch.func`, `torch.export` and DDP use.

torch sees a whole batch as one flat node, whose children are all of its tensors. The node's
*context*, torch's word for the rest of it, is the batch's `Structure`.
"""

from __future__ import annotations

import base64
import pickle
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._devices.unpickling import restricted_loads
from transferable._dispatch.cache import plan_of
from transferable._dispatch.precedence import delegates
from transferable._messages.errors import RegistrationError
from transferable._private_torch import (
    PYTREE_NODES,
    AttributeKey,
    register_flatten_spec,
    register_pytree_node,
)
from transferable._tree.apply import leaves
from transferable._tree.structure import (
    Structure,
    flatten,
    paths_of_leaves,
    runs_user_code,
    unflatten,
)

Class = TypeVar("Class", bound=type)


def register_pytree(cls: Class) -> Class:
    """Register a class with torch's pytree, so that its tensors are leaves and the rest is static.

    ``torch.func``, ``torch.export`` and DDP then see inside it. The class may be any that this
    library opens, such as a dataclass. One that torch knows already is left as it is. Returns
    `cls`, so it also decorates.

    Example:
        >>> import torch, transferable as tr
        >>> from dataclasses import dataclass
        >>> @tr.register_pytree
        ... @dataclass
        ... class Pair:
        ...     x: torch.Tensor
        ...     y: torch.Tensor
        >>> torch.vmap(lambda pair: pair.x @ pair.y)(Pair(torch.ones(2, 3), torch.ones(2, 3)))
        tensor([3., 3.])
    """
    if not isinstance(cls, type):
        raise RegistrationError(f"register_pytree takes a class, not {cls!r}.")
    if cls not in PYTREE_NODES:
        # torch's pytree keeps the class for good, so a subclass of BatchMixin is never freed.
        register_pytree_node(
            cls,
            _flatten,
            _unflatten,
            flatten_with_keys_fn=_flatten_with_keys,
            serialized_type_name=f"{cls.__module__}.{cls.__qualname__}",
            to_dumpable_context=lambda context: base64.b64encode(pickle.dumps(context, 4)).decode(),
            from_dumpable_context=lambda text: restricted_loads(base64.b64decode(text)),
        )
        if torch.__version__ < "2.8":
            register_flatten_spec(cls, lambda batch: _flatten(batch)[0])
    return cls


def require_structure(obj: object) -> None:
    """Refuse an object that no walk enters, on which a method would do nothing in silence."""
    if plan_of(type(obj)).is_leaf:
        raise RegistrationError(
            f"{type(obj).__qualname__} has no known structure. Make it a dataclass or an attrs "
            "class, give it __transfer__, or decorate it with register_attributes."
        )


class _IntLeaf(int):
    """An int that torch has put in a tensor's place, as `vmap` does with its `in_dims`.

    torch flattens such a batch again and expects as many leaves, but a plain int is no leaf.
    """

    __slots__ = ()

    def __reduce__(self) -> tuple[object, ...]:
        return int, (int(self),)


_LEAVES = (Tensor, _IntLeaf)


@dataclass(frozen=True)
class _LeafKey(AttributeKey):
    """The key of one leaf: a `name` for the argument in an export, and its `index` in the batch."""

    index: int

    def get(self, obj: Any) -> Any:
        return leaves(obj, on=_LEAVES)[self.index]


@delegates
def _flatten(batch: Any) -> tuple[list[Any], Any]:
    require_structure(batch)
    found, structure = flatten(batch, on=_LEAVES)
    # Traced code can hand back a context only if it is made of built-in values.
    return found, structure.__getstate__() if is_dynamo_compiling() else structure


def _flatten_with_keys(batch: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """Like `_flatten`, with a unique identifier for each leaf: `a_0` for `.a[0]`."""
    found, context = _flatten(batch)
    keys: dict[str, _LeafKey] = {}
    for index, path in enumerate(paths_of_leaves(_structure_in(context))):
        name = "_".join(re.findall(r"\w+", str(path)))
        while name in keys or not name.isidentifier():
            name = f"_{name}"
        keys[name] = _LeafKey(name, index)
    return list(zip(keys.values(), found, strict=True)), context


def _structure_in(context: Any) -> Structure:
    """The `Structure` in a context, which under torch.compile is only its pickled state."""
    return context if isinstance(context, Structure) else Structure(*context[1:])


def _unflatten(values: Iterable[Any], context: Any) -> Any:
    structure = _structure_in(context)
    found = [_IntLeaf(value) if type(value) is int else value for value in values]
    is_placeholder = [isinstance(value, _IntLeaf) and value == 0 for value in found]
    if found and all(is_placeholder) and runs_user_code(structure):
        # torch passes zeros only to count the leaves. A user's constructor must not see them.
        return found
    return unflatten(structure, found)
