"""Showing a batch class to torch's pytree."""

import base64
import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from transferable._dispatch.cache import plan_of
from transferable._dispatch.precedence import delegates
from transferable._errors import RegistrationError
from transferable._private_torch import PYTREE_NODES, AttributeKey, register_pytree_node
from transferable._walk.leaves import leaves, tensors_with_paths
from transferable._walk.structure import Structure, flatten, unflatten

Class = TypeVar("Class", bound=type)


def register_pytree(cls: Class) -> Class:
    """Register a walkable class with torch's pytree: tensors are leaves, and the rest is static.

    ``torch.func``, ``torch.export`` and DDP then see inside it. A class that torch knows already
    is left as it is. Returns `cls`, so it also decorates.
    """
    if not isinstance(cls, type):
        raise RegistrationError(f"register_pytree takes a class, not {cls!r}.")
    if cls not in PYTREE_NODES:
        register_pytree_node(
            cls,
            _flatten,
            _unflatten,
            flatten_with_keys_fn=_flatten_with_keys,
            serialized_type_name=f"{cls.__module__}.{cls.__qualname__}",
            to_dumpable_context=lambda context: base64.b64encode(pickle.dumps(context)).decode(),
            from_dumpable_context=lambda text: pickle.loads(base64.b64decode(text)),
        )
    return cls


def require_structure(obj: object) -> None:
    if plan_of(type(obj)).is_leaf:
        raise RegistrationError(
            f"{type(obj).__qualname__} has no known structure. Make it a dataclass or an attrs "
            "class, give it __transfer__, or decorate it with register_attributes."
        )


@dataclass(frozen=True)
class _LeafKey(AttributeKey):
    """The whole way to a leaf, since torch sees the batch as one flat node."""

    index: int

    def __str__(self) -> str:
        return self.name if self.name.startswith("[") else f".{self.name}"

    def get(self, obj: Any) -> Any:
        return leaves(obj)[self.index]


@delegates
def _flatten(batch: Any) -> tuple[list[Any], Structure]:
    require_structure(batch)
    return flatten(batch)


def _flatten_with_keys(batch: Any) -> tuple[list[tuple[Any, Any]], Structure]:
    tensors, structure = _flatten(batch)
    names = [str(path).removeprefix(".") for path, _ in tensors_with_paths(batch)]
    return [(_LeafKey(names[index], index), leaf) for index, leaf in enumerate(tensors)], structure


def _unflatten(tensors: Iterable[Any], structure: Structure) -> Any:
    return unflatten(structure, tensors)
