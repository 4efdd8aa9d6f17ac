"""The loops over one object's children. Each loop is the step for a class of containers.

`walk.py` defines steps, `run` and `Lanes`. For each child, every loop takes the first that applies:

1. A child of the `usual` class goes straight to `run`.
2. A child whose key has no rules of its own takes the step that is already known for its class.
3. Any other child takes the step that `find_step` gives.

The loops differ only in how they read and write children. They repeat that choice on purpose, since
a shared helper would cost a call for every child.
"""

from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any

from torch.compiler import is_dynamo_compiling

from transferable._dispatch.derive import as_visitor, check_rebuilt, repeated_key_error
from transferable._dispatch.form import Close, Open, Target
from transferable._dispatch.plan import Plan
from transferable._dispatch.storage import Keys, Positions, Slots, Storage
from transferable._messages.errors import passed
from transferable._walk.depth import SHALLOW, Depth, deeper
from transferable._walk.walk import Lanes, Step

# From this length on, it pays to test first whether all the items are of classes that are skipped.
LONG_SEQUENCE = 4

OnLeaf = Callable[[Any], Any]
# What one call of a type's `map` needs: the object, `run`, the depth, and the keys visited so far.
_Context = tuple[object, OnLeaf, Depth, list[Hashable]]


def rebuilding(plan: Plan, lanes: Lanes, target: Target | None = None) -> Step:
    """The step that makes a new object from the results of its children."""
    form, storage = plan.form, direct_storage(plan)
    # `map` gets a visitor, which is the only way to tell user code of a transfer's target.
    if "map" in plan.operations or (plan.is_its_own_frame and target is not None):
        return _through_map(plan, lanes, target)
    if target is not None and (on_transfer := form.on_transfer):
        return _by_key(
            plan, lanes, form.open, lambda new, old: form.close(new, on_transfer(old, target))
        )
    if isinstance(storage, Positions):
        return _by_position(plan, lanes, storage, storage.make)
    if isinstance(storage, Slots):
        return _by_slot(plan, lanes, storage)
    return _by_key(plan, lanes, *(storage.for_rebuilding() if storage else (form.open, form.close)))


def folding(plan: Plan, lanes: Lanes, finish: Close | None = None) -> Step:
    """The step that visits the children and builds no object of their class.

    It returns `finish(results by key, frame)`. With no `finish`, its result means nothing.
    """
    storage = direct_storage(plan)
    if isinstance(storage, Positions):
        make = None if finish is None else lambda results: finish(*storage.open(results))
        return _by_position(plan, lanes, storage, make)
    return _by_key(plan, lanes, None if isinstance(storage, Keys) else plan.form.open, finish)


def direct_storage(plan: Plan) -> Storage | None:
    """The storage that a loop may use directly. None under torch.compile, which cannot trace it."""
    return None if is_dynamo_compiling() else plan.storage


def _by_key(plan: Plan, lanes: Lanes, open_: Open | None, close: Close | None) -> Step:
    """The loop for any form. An `open_` or a `close` of None leaves its input as it is."""
    find_step, routes, usual, known_step, _ = lanes

    def by_key(obj: Any, run: OnLeaf, depth: Depth) -> object:
        if depth >= SHALLOW:
            depth = deeper(obj, depth)
        if open_ is None:
            children, frame, new = obj, None, obj.copy()
        else:
            children, frame = open_(obj)
            # A subclass of dict may be its own children. Filling a new one halves the time.
            new = type(obj)() if children is obj else children.copy()
        for key, child in children.items():
            try:
                if type(child) is usual:
                    new[key] = run(child)
                else:
                    step = type(key) is str and key not in routes and known_step(type(child))
                    new[key] = (step or find_step(key, child))(child, run, depth + 1)
            except Exception as error:
                passed(error, obj, key, plan.label(key))
                raise
        return new if close is None else close(new, frame)

    return by_key


def _by_position(
    plan: Plan, lanes: Lanes, storage: Positions, make: Callable[[list[Any]], Any] | None
) -> Step:
    """The loop for a sequence. `make` turns the list of results into the step's result."""
    find_step, routes, usual, known_step, skipped = lanes

    def by_position(obj: Sequence[Any], run: OnLeaf, depth: Depth) -> object:
        if depth >= SHALLOW:
            depth = deeper(obj, depth)
        if len(obj) >= LONG_SEQUENCE and skipped.issuperset(map(type, obj)):
            new = [*obj]
        else:
            new = []
            try:
                for child in obj:
                    if type(child) is usual:
                        new.append(run(child))
                    else:
                        step = (not routes and known_step(type(child))) or find_step(
                            len(new), child
                        )
                        new.append(step(child, run, depth + 1))
            except Exception as error:
                passed(error, obj, key := storage.key(len(new)), plan.label(key))
                raise
        return new if make is None else make(new)

    return by_position


def _by_slot(plan: Plan, lanes: Lanes, storage: Slots) -> Step:
    """The loop for a record with slots. A slot that is unset stays unset."""
    find_step, routes, usual, known_step, _ = lanes
    allocate, cls, setters = object.__new__, storage.cls, tuple(storage.setters.items())

    def by_slot(obj: object, run: OnLeaf, depth: Depth) -> object:
        if depth >= SHALLOW:
            depth = deeper(obj, depth)
        new: object = allocate(cls)
        for name, put in setters:
            try:
                child = getattr(obj, name)
            except AttributeError:
                continue
            try:
                if type(child) is usual:
                    put(new, run(child))
                else:
                    step = (not routes and known_step(type(child))) or find_step(name, child)
                    put(new, step(child, run, depth + 1))
            except Exception as error:
                passed(error, obj, name, plan.label(name))
                raise
        return new

    return by_slot


def _through_map(plan: Plan, lanes: Lanes, target: Target | None) -> Step:
    """The loop for a type with its own `map`, which calls our visitor for each child."""
    find_step, routes, usual, known_step, _ = lanes
    cls, map_ = plan.cls, plan.primitives.map
    # The last keys that had no repeat. Most instances visit the same keys, and need no new check.
    checked_keys: list[Any] = []

    def visit(context: _Context, key: Hashable, child: object) -> object:
        obj, run, depth, keys = context
        keys.append(key)
        try:
            if type(child) is usual:
                return run(child)
            step = type(key) is str and key not in routes and known_step(type(child))
            return (step or find_step(key, child))(child, run, depth + 1)
        except Exception as error:
            passed(error, obj, key, plan.label(key))
            raise

    bind = visitor_factory(visit, target)

    def through_map(obj: object, run: OnLeaf, depth: Depth) -> object:
        nonlocal checked_keys
        if depth >= SHALLOW:
            depth = deeper(obj, depth)
        keys: list[Hashable] = []
        new = map_(obj, bind(visit, (obj, run, depth, keys)))
        if keys != checked_keys:
            checked_keys = _check_distinct(obj, keys)
        return new if type(new) is cls else check_rebuilt(obj, new)

    return through_map


def _check_distinct(obj: object, keys: list[Any]) -> list[Any]:
    """Refuse a repeated key. Return `keys` if `==` can safely compare them next time, else `[]`."""
    if len(set(keys)) < len(keys):
        raise repeated_key_error(obj, next(key for key in keys if keys.count(key) > 1))
    return keys if all(type(key) in (str, int) for key in keys) else []


def visitor_factory(visit: Step, target: Target | None = None) -> Callable[[Step, Any], Any]:
    """A function `(visit, context)` that returns `visit` as a visitor, bound to `context`."""
    if is_dynamo_compiling():
        return lambda visit, context: as_visitor(lambda *rest: visit(context, *rest), target)
    # A bound method is the cheapest callable that carries a context, and it shows its function's
    # attributes as its own.
    as_visitor(visit, target)
    return MethodType
