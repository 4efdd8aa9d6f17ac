"""`assert_close`."""

import reprlib
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from transferable._arrays import is_numpy
from transferable._dispatch.cache import plan_of
from transferable._dispatch.plan import Plan
from transferable._loading.pack import Packed
from transferable._messages.errors import show
from transferable._messages.formatting import plural
from transferable._messages.paths import ROOT, Attr, Path, extend, name_of
from transferable._tree.equality import defines_equality, same_value
from transferable._tree.nodes import CUSTOM, PARTS, STATE, VALUE, Node, declared_form, same_head
from transferable._tree.structure import Flatten, class_in
from transferable._types.layout import Layout
from transferable._walk.depth import Depth
from transferable._walk.walk import Step, entry_point

Options = dict[str, Any]
Differences = Iterator[tuple[Path, str]]

_MOST_SHOWN = 10
# NumPy's codes for the long doubles, which torch lacks.
_TOO_WIDE = "gG"
# What a type that declares its batch shape, as a TensorDict does, says about its dimensions.
_DIMENSIONS = ("batch_size", "names", "stack_dim")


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
    """
    torch.testing.assert_close(0, 0, **tolerances)  # A bad option is no difference in a batch.
    found = list(_differences(_tree(actual), _tree(expected), ROOT, tolerances))
    if found:
        lines = [f"  {show(path)}: {text}" for path, text in found[:_MOST_SHOWN]]
        lines += [f"  and {len(found) - _MOST_SHOWN} more"] * (len(found) > _MOST_SHOWN)
        heading = f"the batches differ in {plural(len(found), 'place')}:"
        raise AssertionError("\n".join([heading, *lines]))


class _WithLeaves(Flatten):
    """Its nodes hold the leaves too, so that they can be paired by key."""

    def at_leaf(self) -> Step:
        def step(obj: object, leaves: list[Any], depth: Depth) -> Node:
            leaves.append(obj)
            return VALUE, obj

        return step

    def enter(self, plan: Plan) -> Step:
        flatten = super().enter(plan)

        def with_dimensions(obj: object, leaves: list[Any], depth: Depth) -> Node:
            node: Node = flatten(obj, leaves, depth)
            if isinstance(getattr(obj, "batch_size", None), torch.Size):
                node[-1].update({Attr(x): (VALUE, getattr(obj, x, None)) for x in _DIMENSIONS})
            return node

        return with_dimensions if "batch_size" in plan.operations else flatten


@entry_point
def _tree(batch: object) -> Node:
    tree: Node = _WithLeaves.of(((Tensor, Packed), ())).walk(batch, [])
    return tree


def _differences(actual: Node, expected: Node, path: Path, options: Options) -> Differences:
    cls, other = class_in(actual), class_in(expected)
    are_containers = [node[0] in (PARTS, CUSTOM) for node in (actual, expected)]
    if cls is other is Packed:
        trees = [_tree(node[1].unpack()) for node in (actual, expected)]
        yield from _differences(trees[0], trees[1], path, options)
    elif actual[0] == STATE and not are_containers[1]:
        yield from _in_state(actual[1], expected[1], path, options, {})
    elif not any(are_containers):
        yield from _between_leaves(actual[1], expected[1], False, path, options)
    elif cls is not other or not all(are_containers):
        yield path, _other_class(cls, other)
    else:
        found = list(_among_children(actual, expected, path, options))
        yield from found
        if not found and not _same_besides_children(actual, expected, options):
            yield path, f"what the {cls.__qualname__} holds besides its children differs."


def _same_besides_children(actual: Node, expected: Node, options: Options) -> bool:
    if not same_head(actual, expected):
        return False
    if actual[0] == PARTS and declared_form(class_in(actual)).is_transparent:
        return True
    # `same_head` takes any two unknown objects of one class to be alike.
    return not any(_in_state(actual[1:-1], expected[1:-1], ROOT, options, {}))


def _in_state(
    actual: object, expected: object, path: Path, options: Options, seen: dict[object, object]
) -> Differences:
    """Other instance state. An unknown object there that has no `==` is what its attributes are."""
    if actual is expected or (id(actual), id(expected)) in seen:
        return
    seen[id(actual), id(expected)] = (actual, expected)  # Held, so that the ids stay theirs.
    plan = plan_of(type(actual))
    mine, theirs = _parts(actual), _parts(expected)
    if plan.cls is not type(expected) or not mine or mine.keys() != theirs.keys():
        is_loose = mine.keys() == theirs.keys()
        yield from _between_leaves(actual, expected, is_loose, path, options)
        return
    for key, part in mine.items():
        yield from _in_state(part, theirs[key], extend(path, key, plan.label(key)), options, seen)


def _parts(value: object) -> dict[Any, Any]:
    plan = plan_of(type(value))
    if plan.declared is not None and not plan.is_leaf:
        return plan.declared.open(value)[0]
    is_whole = plan.is_sealed or defines_equality(plan.cls) or callable(value)
    return {} if is_whole else Layout(plan.cls).read(value)


def _among_children(actual: Node, expected: Node, path: Path, options: Options) -> Differences:
    label, mine, theirs = plan_of(class_in(actual)).label, actual[-1], expected[-1]
    for verb, has, lacks in (("has the surplus", mine, theirs), ("lacks the", theirs, mine)):
        if keys := [name_of(key) for key in has if key not in lacks and not _is_note(key, has)]:
            yield path, f"it {verb} keys {reprlib.repr(keys)}."
    for key in filter(theirs.__contains__, mine):
        yield from _differences(mine[key], theirs[key], extend(path, key, label(key)), options)


def _is_note(key: object, nodes: dict[Any, Node]) -> bool:
    """Private state without tensors, which a library may set on only some of its objects."""
    return nodes[key][0] == STATE and str(name_of(key)).startswith("_")


def _between_leaves(
    actual: Any, expected: Any, is_state: bool, path: Path, options: Options
) -> Differences:
    cls, are_tensors = type(actual), isinstance(actual, Tensor) and isinstance(expected, Tensor)
    kind = actual.dtype.kind if is_numpy(cls, "ndarray", "number") else None
    if not are_tensors and cls is not type(expected):
        yield path, _other_class(cls, type(expected))
    elif kind and _is_masked(actual):
        yield from _differences(_unmasked(actual), _unmasked(expected), path, options)
    elif kind == "O":
        yield from _differences(_tree(actual.tolist()), _tree(expected.tolist()), path, options)
    elif are_tensors or (kind in tuple("biufc") and actual.dtype.char not in _TOO_WIDE):
        try:
            torch.testing.assert_close(*_comparable(actual, expected, options), **options)
        except AssertionError as difference:
            yield path, " ".join(str(difference).split())
        if are_tensors and cls is type(expected):
            yield from _differences(_notes(actual), _notes(expected), path, options)
    elif not same_value(actual, expected, loosely=is_state):
        yield path, f"got {reprlib.repr(actual)}, expected {reprlib.repr(expected)}.{_hint(cls)}"


def _notes(tensor: Tensor) -> Node:
    """A subclass with batching of its own has metadata, whereas another's may be a cache."""
    has_metadata = "concat" in plan_of(type(tensor)).operations
    notes = {name: x for name, x in vars(tensor).items() if has_metadata or name[:1] != "_"}
    return _tree(SimpleNamespace(**notes))


def _is_masked(array: object) -> bool:
    return "numpy.ma" in sys.modules and sys.modules["numpy.ma"].isMaskedArray(array)


def _unmasked(array: Any) -> Node:
    """The mask counts, and what lies under it does not."""
    import numpy as np

    data = array.filled(np.zeros((), array.dtype))
    return _tree(SimpleNamespace(data=data, mask=np.ma.getmaskarray(array)))


def _hint(cls: type) -> str:
    if cls is float:
        return " Tolerances apply only to tensors and arrays."
    if plan_of(cls).is_sealed or defines_equality(cls):
        return ""
    return f" Each {cls.__qualname__} equals only itself: compare its state, or register its class."


def _comparable(actual: Any, expected: Any, options: Options) -> list[Any]:
    """The two as torch can compare them."""
    if not isinstance(actual, Tensor):  # It takes neither negative strides nor foreign byte order.
        return [each.astype(each.dtype.newbyteorder("=")) for each in (actual, expected)]
    pair = [actual, expected]
    if actual.dtype == expected.dtype or not options.get("check_dtype", True):
        pair = [x.float() if x.is_floating_point() and x.itemsize == 1 else x for x in pair]
    return [each.unbind() if each.is_nested else each for each in pair]


def _other_class(actual: type, expected: type) -> str:
    return f"got the class {actual.__qualname__}, expected {expected.__qualname__}."
