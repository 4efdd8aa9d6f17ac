"""The laws that a type's description and its batching operations must obey."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from transferable._devices.transfer import transfer
from transferable._dispatch.cache import holds_tensors, plan_of, refresh
from transferable._dispatch.plan import Plan
from transferable._dispatch.registry import BATCHING
from transferable._dispatch.search import search
from transferable._messages.errors import LeftBehindError, RebuildError, StructureError
from transferable._messages.formatting import instance_of
from transferable._messages.paths import name_of
from transferable._rows.collate import collate
from transferable._rows.operations import batch_size, concat, put, split, take, uncollate
from transferable._tree.apply import apply, leaves
from transferable._tree.equality import same_value
from transferable._tree.structure import Flatten, Structure, flatten, unflatten
from transferable._types.layout import Layout
from transferable._walk.selector import TENSORS


def check_collection(sample: Any) -> None:
    """Check that the description of `sample`'s type obeys the handler laws.

    Fill every field of the sample, with tensors on the CPU, and use an instance of a subclass if
    subclasses are to work.

    Raises:
        AssertionError: It names the law that is broken, and says how.
    """
    refresh()
    plan = plan_of(type(sample))
    is_batched_tensor = plan.is_tensor and not plan.operations.keys().isdisjoint(BATCHING)
    if plan.is_leaf and not is_batched_tensor:
        raise _broken(sample, "known type", "walks skip it, since it has no `form` or `map`")
    before = _Fingerprint(sample)
    for name, law in ({"batching": _batching} if is_batched_tensor else _LAWS).items():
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
    found = search(obj).tensors
    return {"".join(label for _, label in steps): tensor for steps, tensor in found}


def _attributes(obj: Any) -> dict[str, Any]:
    # A shipped, transparent form knows which attributes of its type are only bookkeeping.
    plan = plan_of(type(obj))
    is_vouched_for = plan.declared is not None and plan.declared.is_transparent
    state = {} if is_vouched_for and not plan.has_unknown_frame else Layout(type(obj)).read(obj)
    return {name: value for name, value in state.items() if not inspect.isroutine(value)}


class _Fingerprint:
    """A sample's tensors and attributes, kept to show whether an operation changes them."""

    def __init__(self, sample: Any) -> None:
        self.tensors = _tensors_inside(sample)
        self.values = {path: tensor.detach().clone() for path, tensor in self.tensors.items()}
        self.attributes = _attributes(sample)
        self.copies = {name: apply(_same, value) for name, value in self.attributes.items()}

    def change_in(self, sample: Any) -> str | None:
        tensors, attributes = _tensors_inside(sample), _attributes(sample)
        for path, tensor in self.tensors.items():
            has_its_values = same_value(tensor.detach(), self.values[path])
            if tensors.get(path) is not tensor or not has_its_values:
                return f"the tensor at {path} is not what it was"
        for name, value in attributes.items():
            if name not in self.copies or not same_value(value, self.copies[name], loosely=True):
                return f".{name} is not what it was"
        return None


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _are(found: list[Any], expected: list[Any]) -> bool:
    return len(found) == len(expected) and all(map(same_value, found, expected))


def _marked(sample: Any) -> tuple[Any, list[Tensor]]:
    """The sample with a different change to each floating tensor, so that mix-ups show."""
    made: list[Tensor] = []

    def mark(tensor: Tensor) -> Tensor:
        can_scale = tensor.is_floating_point() and tensor.itemsize > 1
        made.append(tensor * (1 - 2 ** -(len(made) % 6 + 2)) if can_scale else tensor.clone())
        return made[-1]

    return apply(mark, sample), made


def _replacement(sample: Any) -> str | None:
    result, made = _marked(sample)
    if type(result) is not type(sample):
        raise RebuildError(f"it came back as {instance_of(type(result))}")
    if not _are(leaves(result), made):
        return "the result does not hold the children that visit returned, each in its place"
    return None


def _stable_keys(sample: Any) -> str | None:
    children = plan_of(type(sample)).primitives.children
    first, second = list(children(sample)), list(children(sample))
    return None if first == second else f"its keys were {first}, and then {second}"


def _complete_form(sample: Any) -> str | None:
    plan = plan_of(type(sample))
    if plan.is_opaque or not plan.has_unknown_frame:
        return None
    children, frame = plan.form.open(sample)
    if unused := plan.form.rules.keys() - set(map(name_of, children)):
        return f"it has rules for {sorted(unused)}, which are not among its children"
    if found := _tensors_inside([frame]):
        return f"its frame holds a tensor, at frame{next(iter(found)).removeprefix('[0]')}"
    return None


def _identity(sample: Any) -> str | None:
    name = _changed_attribute(_attributes(sample), apply(_same, sample))
    return name and f".{name} is lost or changed by a map that changes nothing"


def _changed_attribute(expected: dict[str, Any], result: Any) -> str | None:
    found = _attributes(result)
    for name, value in expected.items():
        if name not in found or not same_value(value, found[name], loosely=True):
            return name
    return None


class _SelfMovers(Flatten):
    def test_for(self, plan: Plan) -> bool:
        return plan.moves_itself

    def flatten_inside(self, obj: object) -> tuple[list[Any], Structure]:
        found: list[Any] = []
        root = self.enter(plan_of(type(obj)))(obj, found, 0)
        return found, Structure(root, len(found))


def _nothing_left_behind(sample: Any) -> str | None:
    # Children that move themselves, such as modules, may do so in place.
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
    expected, made = _marked(sample)
    found, structure = flatten(sample)
    opens_alike = _are(found, leaves(sample))
    if not opens_alike or not _are(leaves(unflatten(structure, made)), leaves(expected)):
        return "`children` and `rebuild` disagree with `map`"
    return None


def _zip(sample: Any) -> str | None:
    other, made = _marked(sample)
    if not _are(leaves(apply(lambda _, second: second, sample, other)), made):
        return "a zip does not pair each child with its own counterpart"
    return None


def _batching(sample: Any) -> str | None:
    """How the batching operations are wrong, if they are."""
    other = sample.clone() if isinstance(sample, Tensor) else _marked(sample)[0]
    own = plan_of(type(sample)).operations

    def works(name: str, *arguments: object) -> bool:
        """A type may refuse an operation of its own. A derived one must fit with the rest."""
        return name not in own or _unless_refused(own[name], sample, *arguments) is not _REFUSED

    size = None
    has_size = "batch_size" not in own or _unless_refused(own["batch_size"], sample) not in _NO_SIZE
    if own.keys() & set(BATCHING) - {"collate"} and has_size:
        size = batch_size(sample)
    if "collate" in own and works("collate", [other, other]):
        found = _unless_refused(batch_size, collate([sample, other, other]))
        if found not in (_REFUSED, 3, 3 * (size or 1)):
            return f"three samples were collated into a batch of {found}"
    if not size:
        return None

    can_join = works("concat", [other])
    can_take = "take" in own and works("take", torch.tensor([0]))
    if can_take and (complaint := _broken_take(sample, other, can_join)):
        return complaint
    if "put" in own and isinstance(found := _unless_refused(_broken_put, sample, other), str):
        return found

    sizes = [size - size // 2, size // 2] if size > 1 else [1]
    # A `split` that comes from the type's `take` has been checked with it.
    can_split = works("split", sizes) if "split" in own else "take" not in own
    if can_split and (found := list(map(batch_size, split(sample, sizes)))) != sizes:
        return f"a split into {sizes} gave batches of {found}"
    if "uncollate" in own and works("uncollate"):
        uncollate(sample)  # It checks their number.
    if not can_join or type(joined := concat([sample, other])) is not type(sample):
        return None
    concat([sample, other, other])  # It checks the number of rows.
    # Each goes through `split`, which may spell out what was only broadcast.
    halves = [split(each, size)[0] for each in (sample, other)] if can_split else None
    if halves and not same_value(_values(split(joined, size)), _values(halves)):
        return "`split` does not undo `concat`"
    return None


def _broken_take(sample: Any, other: Any, can_join: bool) -> str | None:
    rows = _rows(sample)
    order = [len(rows) - 1, 0, len(rows) - 1]
    if not same_value(_rows(take(sample, order)), [rows[index] for index in order]):
        return f"`take` with the indices {order} does not give those rows, in that order"
    whole = take(sample, list(range(len(rows))))
    if {each.dtype for each in _values(whole)} - {each.dtype for each in leaves(sample)}:
        return "`take` changes a dtype"
    plain = {name: x for name, x in _attributes(sample).items() if not holds_tensors(x)}
    if plan_of(type(sample)).has_unknown_frame and (name := _changed_attribute(plain, whole)):
        return f".{name} is lost or changed by a `take` of all the rows"
    _unless_refused(take, sample, [])
    _unless_refused(uncollate, sample)
    if not can_join or type(joined := concat([sample, other])) is not type(sample):
        return None
    if not same_value(_rows(joined), rows + _rows(other)):
        return "`take` does not find the rows of two batches where `concat` put them"
    # If every row reads as the first, so must the whole.
    if all(same_value(row, rows[0]) for row in rows):
        repeated = concat([take(sample, [0])] * len(rows))
        if not same_value(_values(whole), _values(repeated)):
            return "`take` gives the same row for every index"
    return None


def _broken_put(sample: Any, other: Any) -> str | None:
    rows, new = _rows(sample), _rows(other)
    last = len(rows) - 1
    # The row's own twin comes first, since a type may refuse a row of another shape.
    for targets, sources in [([last], [last]), ([last, 0], [0, last])][: len(rows)]:
        buffer, expected = apply(Tensor.clone, take(sample, list(range(len(rows))))), list(rows)
        put(buffer, targets, take(other, sources))
        for target, source in zip(targets, sources, strict=True):
            expected[target] = new[source]
        if not same_value(_rows(buffer), expected):
            return f"`put` with the indices {targets} does not write those rows and no others"
    return None


def _rows(batch: object) -> list[list[Any]]:
    return [_values(take(batch, [index])) for index in range(batch_size(batch))]


_REFUSED = object()
_NO_SIZE = (_REFUSED, NotImplemented)


def _unless_refused(function: Callable[..., object], *arguments: object) -> object:
    try:
        return function(*arguments)
    except StructureError:
        return _REFUSED


def _values(batch: object) -> list[Any]:
    """Beside floats, integer tensors can be bookkeeping, which need not come back as it was."""
    tensors = leaves(batch)
    return [each for each in tensors if each.is_floating_point()] or tensors


_LAWS: dict[str, Callable[[Any], str | None]] = {
    "stable keys": _stable_keys,
    "replacement": _replacement,
    "complete form": _complete_form,
    "nothing left behind": _nothing_left_behind,
    "identity": _identity,
    "round trip": _round_trip,
    "zip": _zip,
    "batching": _batching,
}
