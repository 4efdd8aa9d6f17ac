"""`assert_close`: comparing two batches, and naming the path of each difference.

*Other instance state* is any attribute that is neither a field nor an item. A *frame* is what a
form keeps of an object besides its children.
"""

from __future__ import annotations

import reprlib
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from attrs import evolve, field, frozen
from torch import Tensor

from transferable._arrays import is_numpy
from transferable._dispatch.cache import holds_tensors, plan_of, refresh
from transferable._dispatch.form import Children
from transferable._loading.pack import Packed
from transferable._messages.errors import show
from transferable._messages.formatting import brief, plural
from transferable._messages.paths import ROOT, Path, extend, is_state, name_of
from transferable._tree.equality import defines_equality, has_meaningful_equality, same_value
from transferable._types.layout import layout_of

Differences = Iterator[tuple[Path, str]]

_MOST_SHOWN = 10
# NumPy's codes for the long doubles, which torch lacks.
_LONG_DOUBLES = "gG"
# What a type that declares its batch shape, as a TensorDict does, says about its dimensions.
_DIMENSION_ATTRIBUTES = ("batch_size", "names", "stack_dim")


def assert_close(actual: Any, expected: Any, **tolerances: Any) -> None:
    """Assert that two batches are the same, up to rounding in their tensors and arrays.

    Classes, keys and plain values must be equal. The order of a mapping's keys may differ.

    Args:
        actual: Any nesting of supported types.
        expected: What it should be.
        tolerances: Options of ``torch.testing.assert_close``, such as `rtol`, `atol`,
            `equal_nan` and `check_dtype`.

    Raises:
        AssertionError: It names the paths that differ.

    Example:
        >>> import torch, transferable as tr
        >>> expected = {"x": torch.tensor([1.0]), "name": "a"}
        >>> tr.testing.assert_close({"x": torch.tensor([1.000001]), "name": "a"}, expected)
        >>> tr.testing.assert_close({"x": torch.tensor([1.0]), "name": "b"}, expected)
        Traceback (most recent call last):
        AssertionError: the batches differ in 1 place:
          batch['name']: got 'b', expected 'a'.
    """
    torch.testing.assert_close(0, 0, **tolerances)  # Raise for a bad option before comparing.
    refresh()
    found = list(_Comparison(tolerances).between(actual, expected, ROOT))
    if found:
        lines = [f"  {show(path)}: {text}" for path, text in found[:_MOST_SHOWN]]
        if len(found) > _MOST_SHOWN:
            lines.append(f"  and {len(found) - _MOST_SHOWN} more")
        heading = f"the batches differ in {plural(len(found), 'place')}:"
        raise AssertionError("\n".join([heading, *lines]))


@frozen
class _Comparison:
    """One call of `assert_close`. Each method yields the differences between two values."""

    options: dict[str, Any]
    # Whether the values lie in other instance state, where an unknown object without `__eq__` is
    # compared by its attributes.
    in_state: bool = False
    # The pairs of containers met so far, by their ids. They are held, so that the ids stay theirs.
    seen: dict[tuple[int, int], object] = field(factory=dict)

    def between(self, actual: Any, expected: Any, path: Path) -> Differences:
        cls, ids = type(actual), (id(actual), id(expected))
        if ids in self.seen or (self.in_state and actual is expected):
            return
        if _are_related_tensors(actual, expected, self.options):
            yield from self._between_tensors(actual, expected, path)
        elif cls is not type(expected):
            other = type(expected).__qualname__
            yield path, f"got the class {cls.__qualname__}, expected {other}."
        elif cls is Packed:
            yield from self.between(actual.unpack(), expected.unpack(), path)
        elif is_numpy(cls, "ndarray", "number"):
            yield from self._between_arrays(actual, expected, path)
        elif not plan_of(cls).is_leaf or (self.in_state and _compares_by_attributes(actual)):
            self.seen[ids] = (actual, expected)
            yield from self._between_containers(actual, expected, path)
        else:
            yield from self._by_equality(actual, expected, path)

    def _between_containers(self, actual: object, expected: object, path: Path) -> Differences:
        plan, in_state = plan_of(type(actual)), evolve(self, in_state=True)
        mine, theirs = _children(actual), _children(expected)
        found = list(_different_keys(mine, theirs, path))
        for key in filter(theirs.__contains__, mine):
            below = in_state if is_state(key) else self
            found += below.between(mine[key], theirs[key], extend(path, key, plan.label(key)))
        for name, value in _dimensions(actual).items():
            other = getattr(expected, name, None)
            found += self._by_equality(value, other, extend(path, name, f".{name}"))
        yield from found
        if found:
            return
        if any(in_state.between(_besides_children(actual), _besides_children(expected), path)):
            yield path, f"what the {plan.cls.__qualname__} holds besides its children differs."

    def _between_tensors(self, actual: Tensor, expected: Tensor, path: Path) -> Differences:
        if actual.is_nested != expected.is_nested:
            yield path, f"got {brief(actual)}, expected {brief(expected)}."
            return
        yield from self._by_torch(actual, expected, path)
        if type(actual) is type(expected):
            yield from self.between(_tensor_attributes(actual), _tensor_attributes(expected), path)

    def _between_arrays(self, actual: Any, expected: Any, path: Path) -> Differences:
        if "numpy.ma" in sys.modules and sys.modules["numpy.ma"].isMaskedArray(actual):
            yield from self.between(_unmasked(actual), _unmasked(expected), path)
        elif _fits_a_tensor(actual) and _fits_a_tensor(expected):
            yield from self._by_torch(actual, expected, path)
        elif _fits_a_tensor(actual) != _fits_a_tensor(expected) and _checks_dtype(self.options):
            yield path, f"got the dtype {actual.dtype}, expected {expected.dtype}."
        elif actual.dtype.kind == "O" and actual.shape == expected.shape:
            yield from self.between(actual.tolist(), expected.tolist(), path)
        else:
            yield from self._by_equality(actual, expected, path)

    def _by_torch(self, actual: Any, expected: Any, path: Path) -> Differences:
        try:
            torch.testing.assert_close(*_comparable(actual, expected, self.options), **self.options)
        except AssertionError as difference:
            yield path, " ".join(str(difference).split())

    def _by_equality(self, actual: object, expected: object, path: Path) -> Differences:
        if not same_value(actual, expected, loosely=self.in_state):
            hint = _hint(type(actual))
            yield path, f"got {reprlib.repr(actual)}, expected {reprlib.repr(expected)}.{hint}"


def _are_related_tensors(actual: object, expected: object, options: dict[str, Any]) -> bool:
    """Whether both are tensors whose classes torch pairs, as a `Parameter` and a `Tensor` are."""
    if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)):
        return False
    if not options.get("allow_subclasses", True):
        return type(actual) is type(expected)
    return isinstance(actual, type(expected)) or isinstance(expected, type(actual))


def _fits_a_tensor(array: Any) -> bool:
    return array.dtype.kind in "biufc" and array.dtype.char not in _LONG_DOUBLES


def _checks_dtype(options: dict[str, Any]) -> bool:
    return bool(options.get("check_dtype", True))


def _compares_by_attributes(obj: object) -> bool:
    """Whether `obj` is an unknown object that has attributes and no `__eq__`."""
    cls: type = type(obj)
    return not has_meaningful_equality(obj) and not layout_of(cls).has_no_attributes


def _children(obj: object) -> Children:
    plan = plan_of(type(obj))
    return layout_of(plan.cls).read(obj) if plan.is_leaf else plan.form.open(obj)[0]


def _dimensions(obj: object) -> dict[str, object]:
    """The `_DIMENSION_ATTRIBUTES` of an object that declares its batch shape, and else nothing."""
    has_batching = "batch_size" in plan_of(type(obj)).operations
    has_shape = has_batching and isinstance(getattr(obj, "batch_size", None), torch.Size)
    return {name: getattr(obj, name, None) for name in _DIMENSION_ATTRIBUTES if has_shape}


def _besides_children(obj: object) -> object:
    """What must be equal in a container besides its children: its frame, its raw state, or None.

    A transparent form's frame is left out, since it only says how to put the children back.
    """
    plan = plan_of(type(obj))
    if plan.declared_form is None or plan.is_leaf:
        return layout_of(plan.cls).read(obj) if plan.is_its_own_frame else None
    parts, frame = plan.declared_form.open(obj)
    if not plan.is_its_own_frame:
        return None if plan.declared_form.is_transparent else frame
    return parts if plan.declared_form.is_transparent else (parts, frame)


def _different_keys(mine: Children, theirs: Children, path: Path) -> Differences:
    for verb, has, lacks in (("has the surplus", mine, theirs), ("lacks the", theirs, mine)):
        keys = [name_of(key) for key in has if key not in lacks and not _is_private_note(key, has)]
        if keys:
            yield path, f"it {verb} keys {reprlib.repr(keys)}."


def _is_private_note(key: Any, children: Children) -> bool:
    """Whether the child at `key` is other instance state with a private name and no tensors.

    A library may set such a note on only some of its objects, so its absence is no difference.
    """
    return is_state(key) and str(name_of(key)).startswith("_") and not holds_tensors(children[key])


def _tensor_attributes(tensor: Tensor) -> SimpleNamespace:
    """The attributes to compare. Private ones may be caches, unless the class joins them itself."""
    has_batching = "concat" in plan_of(type(tensor)).operations
    return SimpleNamespace(**{k: v for k, v in vars(tensor).items() if has_batching or k[0] != "_"})


def _unmasked(array: Any) -> SimpleNamespace:
    """A masked array as its mask and its data, with zeros for the values that the mask hides."""
    import numpy as np

    data = array.filled(np.zeros((), array.dtype))
    return SimpleNamespace(data=data, mask=np.ma.getmaskarray(array))


def _hint(cls: type) -> str:
    """A sentence on why two values of `cls` that look alike may be unequal, or an empty string."""
    if cls is float:
        return " Tolerances apply only to tensors and arrays."
    if plan_of(cls).is_registered_leaf or defines_equality(cls):
        return ""
    return f" Each {cls.__qualname__} equals only itself: compare its state, or register its class."


def _comparable(actual: Any, expected: Any, options: dict[str, Any]) -> list[Any]:
    """Two tensors or arrays as torch can compare them: float8 widened, nested tensors unbound."""
    if not isinstance(actual, Tensor):
        # torch takes no negative strides or foreign byte order, and only one of NumPy's two uint64.
        return [each.astype(each.dtype.newbyteorder("=").str) for each in (actual, expected)]
    pair = [actual, expected]
    if actual.dtype == expected.dtype or not _checks_dtype(options):
        pair = [x.float() if x.is_floating_point() and x.itemsize == 1 else x for x in pair]
    return [each.unbind() if each.is_nested else each for each in pair]
