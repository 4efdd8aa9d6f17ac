"""`check_collection`, and the laws that a type's description of its structure must obey.

A law is a function of a sample that returns a complaint, or None if it holds. `_LAWS` names them,
and `row_laws.py` has those of the row operations.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from transferable._devices.transfer import transfer
from transferable._dispatch.cache import plan_of, refresh
from transferable._dispatch.plan import Plan
from transferable._dispatch.search import search
from transferable._messages.errors import LeftBehindError, RebuildError
from transferable._messages.formatting import instance_of
from transferable._messages.paths import name_of
from transferable._testing.probes import attributes_to_compare, changed_attribute, marked_copy
from transferable._testing.row_laws import broken_row_law
from transferable._tree.apply import apply, leaves
from transferable._tree.equality import same_value
from transferable._tree.structure import Flatten, Structure, flatten, unflatten
from transferable._walk.selector import TENSORS


def check_collection(sample: Any) -> None:
    """Check, in a test, that a class's ``__transfer__`` method or its handler is correct.

    `sample` is an instance of the class. Fill all its fields, with tensors on the CPU, and use an
    instance of a subclass if subclasses are to work.

    Raises:
        AssertionError: It names the law that is broken, and says how.

    Example:
        >>> import torch, transferable as tr
        >>> class Boxes:
        ...     def __init__(self, corners):
        ...         self.corners = corners
        ...     def __transfer__(self, visit):
        ...         return type(self)(visit("corners", self.corners))
        >>> tr.testing.check_collection(Boxes(torch.rand(2, 4)))
    """
    refresh()
    plan = plan_of(type(sample))
    is_batched_tensor = plan.is_tensor and plan.batches_itself
    if plan.is_leaf and not is_batched_tensor:
        raise _broken(sample, "known type", "walks skip it, since it has no `form` or `map`")
    before = _Fingerprint(sample)
    for name, law in ({"batching": broken_row_law} if is_batched_tensor else _LAWS).items():
        try:
            complaint = law(sample)
        except RebuildError as error:
            raise _broken(sample, "same class", error) from error
        except Exception as error:
            raise _broken(sample, name, f"it raised {error!r}") from error
        if (change := before.change_in(sample)) is not None:
            raise _broken(sample, "input unchanged", f"the input was mutated: {change}")
        if complaint is not None:
            raise _broken(sample, name, complaint)


def _broken(sample: Any, law: str, how: object) -> AssertionError:
    return AssertionError(f"{type(sample).__qualname__} breaks the law '{law}': {how}")


def _tensors_inside(obj: Any) -> dict[str, Tensor]:
    """Every tensor in `obj` by its path, including those that no walk reaches."""
    found = search(obj).tensors
    return {"".join(label for _, label in steps): tensor for steps, tensor in found}


class _Fingerprint:
    """A sample's tensors and attributes, kept to show whether an operation changes them."""

    def __init__(self, sample: Any) -> None:
        self.tensors = _tensors_inside(sample)
        self.values = {path: tensor.detach().clone() for path, tensor in self.tensors.items()}
        self.attributes = attributes_to_compare(sample)
        self.copies = {name: apply(_unchanged, value) for name, value in self.attributes.items()}

    def change_in(self, sample: Any) -> str | None:
        """What has changed in `sample` since the fingerprint was taken, or None."""
        tensors, attributes = _tensors_inside(sample), attributes_to_compare(sample)
        for path, tensor in self.tensors.items():
            has_its_values = same_value(tensor.detach(), self.values[path])
            if tensors.get(path) is not tensor or not has_its_values:
                return f"the tensor at {path} is not what it was"
        for name, value in attributes.items():
            if name not in self.copies or not same_value(value, self.copies[name], loosely=True):
                return f".{name} is not what it was"
        return None


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def _same_leaves(found: list[Any], expected: list[Any]) -> bool:
    return len(found) == len(expected) and all(map(same_value, found, expected))


def _replacement(sample: Any) -> str | None:
    """A map must return the same class, with each new child in the place of the old one."""
    result, made = marked_copy(sample)
    if type(result) is not type(sample):
        raise RebuildError(f"it came back as {instance_of(type(result))}")
    if not _same_leaves(leaves(result), made):
        return "the result does not hold the children that visit returned, each in its place"
    return None


def _stable_keys(sample: Any) -> str | None:
    """Opening the sample twice must give the same keys, in the same order."""
    children = plan_of(type(sample)).primitives.children
    first, second = list(children(sample)), list(children(sample))
    return None if first == second else f"its keys were {first}, and then {second}"


def _complete_form(sample: Any) -> str | None:
    """A user's form must have a child for each of its rules, and no tensor in its frame."""
    plan = plan_of(type(sample))
    if plan.is_its_own_frame or not plan.has_unknown_frame:
        return None
    children, frame = plan.form.open(sample)
    if unused := plan.form.rules.keys() - set(map(name_of, children)):
        return f"it has rules for {sorted(unused)}, which are not among its children"
    if found := _tensors_inside([frame]):
        return f"its frame holds a tensor, at frame{next(iter(found)).removeprefix('[0]')}"
    return None


def _identity(sample: Any) -> str | None:
    """A map that changes no leaf must keep every attribute."""
    name = changed_attribute(attributes_to_compare(sample), apply(_unchanged, sample))
    return name and f".{name} is lost or changed by a map that changes nothing"


class _SelfMovers(Flatten):
    """A flatten whose leaves are the objects with a `.to` or a `transfer` of their own."""

    def test_for(self, plan: Plan) -> bool:
        return plan.moves_itself

    def flatten_inside(self, obj: object) -> tuple[list[Any], Structure]:
        """Flatten the children of `obj`, even if `obj` itself would be selected."""
        found: list[Any] = []
        root = self.enter(plan_of(type(obj)))(obj, found, 0)
        return found, Structure(root, len(found))


def _nothing_left_behind(sample: Any) -> str | None:
    """A strict cast and a strict move must reach every tensor."""
    # Children that move themselves, such as modules, may do so in place, so copies stand in.
    found, structure = _SelfMovers.of(TENSORS).flatten_inside(sample)
    if found:
        sample = unflatten(structure, copy.deepcopy(found))
    try:
        transfer(sample, torch.float64, strict=True)
        transfer(sample, "meta", strict=True)
    except LeftBehindError as error:
        return str(error)
    except RuntimeError as error:
        # A constructor may check values, and the meta device has none.
        if "meta" not in str(error).lower():
            raise
    return None


def _round_trip(sample: Any) -> str | None:
    """`flatten` and `unflatten` must find and replace the same leaves as a map."""
    expected, made = marked_copy(sample)
    found, structure = flatten(sample)
    opens_alike = _same_leaves(found, leaves(sample))
    if not opens_alike or not _same_leaves(leaves(unflatten(structure, made)), leaves(expected)):
        return "`children` and `rebuild` disagree with `map`"
    return None


def _zip(sample: Any) -> str | None:
    """A zip must pair each child with the child at the same place in the other batch."""
    other, made = marked_copy(sample)
    if not _same_leaves(leaves(apply(lambda _, second: second, sample, other)), made):
        return "a zip does not pair each child with its own counterpart"
    return None


_LAWS: dict[str, Callable[[Any], str | None]] = {
    "stable keys": _stable_keys,
    "replacement": _replacement,
    "complete form": _complete_form,
    "nothing left behind": _nothing_left_behind,
    "identity": _identity,
    "round trip": _round_trip,
    "zip": _zip,
    "batching": broken_row_law,
}
