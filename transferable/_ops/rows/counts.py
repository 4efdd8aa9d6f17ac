"""Reading the sibling that `Axis(counts=...)` names."""

from typing import Any

from transferable._core.cache import plan_of
from transferable._core.errors import StructureError
from transferable._core.paths import name_of
from transferable._ops.rows.items import items_of


def counts_in(parents: tuple[Any, ...], name: str, which: int = 0) -> list[int]:
    """`parents` is a run's `parent`, and `which` picks the argument that is the container."""
    return read_counts(parents[which] if parents else None, name)


def read_counts(parent: object, name: str) -> list[int]:
    children = plan_of(type(parent)).form.open(parent)[0]
    value = children.get(name)
    if value is None:
        value = next((child for key, child in children.items() if name_of(key) == name), None)
    if value is None:
        raise StructureError(f"Axis(counts={name!r}) needs a field {name!r} beside this one.")
    found = value.tolist() if hasattr(value, "tolist") else items_of(value)
    # A sample has one count, and a batch a row of them.
    counts: list[Any] = (
        list(found) if isinstance(found, list | tuple) else [value if found is None else found]
    )
    if not all(type(count) is int and count >= 0 for count in counts):
        raise StructureError(
            f"the field {name!r} must hold one count of rows for each sample, but holds {value!r}."
        )
    return counts
