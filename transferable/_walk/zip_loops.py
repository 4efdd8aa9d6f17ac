"""The loops in which each child has a companion. They mirror the loops in `map_loops.py`.

A *companion* travels down beside a value, and reaches `run` with the leaf. It is the value at the
same place in another batch, a tuple of such values, or a path. In a loop, `other` is the companion
of the container, and `twins` are the companions of its children.

In a *two-way* zip the companion is one other batch. Where that batch has a container of the same
class and size, a loop reads the twins directly. Otherwise the loop asks `pair`, which is slower.
A twin that is None never goes straight to `run`, since the leaf's step may have to refuse it.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import attrgetter
from typing import Any, TypeAlias

from transferable._dispatch.derive import as_visitor, check_rebuilt, repeated_key_error
from transferable._dispatch.form import Children, Close, Open
from transferable._dispatch.plan import Plan
from transferable._dispatch.storage import Keys, Positions, Slots
from transferable._messages.errors import passed
from transferable._messages.paths import is_state
from transferable._walk.depth import SHALLOW, Depth, deeper
from transferable._walk.map_loops import LONG_SEQUENCE, direct_storage, visitor_factory
from transferable._walk.walk import Lanes, Step

OnTwins = Callable[[Any, Any], Any]
# What one call of a type's `map` needs: the object, `other`, the unused twins, `run`, the depth.
_Context = tuple[object, object, Children, OnTwins, Depth]
# `(plan, children, companion)` -> the twin of each child, by key. It raises at a mismatch.
Pair: TypeAlias = Callable[[Plan, Children, Any], Mapping[Any, Any]]

_MISSING = object()


def zipping(plan: Plan, lanes: Lanes, pair: Pair, *, is_two_way: bool = False) -> Step:
    """The step that makes a new object from the results of its children and their twins."""
    storage, twin_class = direct_storage(plan), plan.cls if is_two_way else None
    if "map" in plan.operations:
        return _through_map(plan, lanes, pair, twin_class)
    if is_two_way and isinstance(storage, Positions):
        return _by_position(plan, lanes, pair, storage)
    open_, close = storage.for_rebuilding() if storage else (plan.form.open, plan.form.close)
    by_key = _by_key(plan, lanes, pair, twin_class, open_, close)
    if is_two_way and isinstance(storage, Slots):
        return _by_slot(plan, lanes, storage, by_key)
    return by_key


def zip_folding(plan: Plan, lanes: Lanes, pair: Pair) -> Step:
    """The step that returns the results of the children, by key."""
    open_ = None if isinstance(direct_storage(plan), Keys) else plan.form.open
    return _by_key(plan, lanes, pair, None, open_, None)


def through_zip(plan: Plan, lanes: Lanes, others_in: Step, companion_for: Step) -> Step:
    """The step for a type with its own `zip`, which hands each child over with its twins.

    `others_in(companion, plan)` gives the objects for that `zip`, and
    `companion_for(companion, plan, key, twins)` gives the companion of a child.
    """

    def step(obj: object, companion: object, run: OnTwins, depth: Depth) -> object:
        below = (deeper(obj, depth) if depth >= SHALLOW else depth) + 1

        def visit(key: Hashable, child: object, *twins: object) -> object:
            try:
                twin = companion_for(companion, plan, key, twins)
                return lanes.find_step(key, child)(child, twin, run, below)
            except Exception as error:
                passed(error, obj, key, plan.label(key))
                raise

        others = others_in(companion, plan)
        return check_rebuilt(obj, plan.operations["zip"](obj, others, as_visitor(visit)))

    return step


def _by_key(
    plan: Plan,
    lanes: Lanes,
    pair: Pair,
    twin_class: type | None,
    open_: Open | None,
    close: Close | None,
) -> Step:
    """The loop for any form. An `open_` or a `close` of None leaves its input as it is.

    `twin_class` is the class of companions that can be read directly, or None if there is none.
    """
    find_step, routes, usual, known_step, _ = lanes
    storage = direct_storage(plan)
    peek = storage.peek() if storage else lambda obj: plan.form.open(obj)[0]

    # One long function on purpose: a helper would cost a call for each container or child.
    def by_key(obj: Any, other: Any, run: OnTwins, depth: Depth) -> object:
        if depth >= SHALLOW:
            depth = deeper(obj, depth)
        twins: Any
        if open_ is None:
            children, frame, twins = obj, None, other
            new = {}
        else:
            children, frame = open_(obj)
            new = type(obj)() if children is obj else children.copy()
            twins = peek(other) if type(other) is twin_class else other
        if type(other) is not twin_class or len(twins) != len(children):
            twins = pair(plan, children, other)
        for key, child in children.items():
            try:
                twin = twins[key]
            except KeyError:  # The sizes agree and the keys do not. `pair` mends that, or raises.
                twins = pair(plan, children, other)
                twin = twins[key]
            try:
                if type(child) is usual and twin is not None:
                    new[key] = run(child, twin)
                else:
                    step = type(key) is str and key not in routes and known_step(type(child))
                    new[key] = (step or find_step(key, child))(child, twin, run, depth + 1)
            except Exception as error:
                passed(error, obj, key, plan.label(key))
                raise
        return new if close is None else close(new, frame)

    return by_key


def _by_position(plan: Plan, lanes: Lanes, pair: Pair, storage: Positions) -> Step:
    """The loop for a sequence in a two-way zip."""
    find_step, routes, usual, known_step, skipped = lanes
    cls, make, all_skipped = plan.cls, storage.make, skipped.issuperset

    def by_position(obj: Sequence[Any], other: Any, run: OnTwins, depth: Depth) -> object:
        if depth >= SHALLOW:
            depth = deeper(obj, depth)
        length, twins = len(obj), other
        if type(other) is not cls or len(other) != length:  # type: ignore[arg-type]
            children = storage.open(obj)[0]
            twins = list(map(pair(plan, children, other).__getitem__, children))
        if (
            length >= LONG_SEQUENCE
            and all_skipped(map(type, obj))
            and all_skipped(map(type, twins))
        ):
            new = [*obj]
        else:
            new, index = [], 0
            try:
                for child in obj:
                    twin = twins[index]
                    if type(child) is usual and twin is not None:
                        new.append(run(child, twin))
                    else:
                        step = (not routes and known_step(type(child))) or find_step(index, child)
                        new.append(step(child, twin, run, depth + 1))
                    index += 1
            except Exception as error:
                passed(error, obj, key := storage.key(index), plan.label(key))
                raise
        return new if make is None else make(new)

    return by_position


def _by_slot(plan: Plan, lanes: Lanes, storage: Slots, by_key: Step) -> Step:
    """The loop for two records of one class with all slots set. `by_key` serves any other case."""
    find_step, routes, usual, known_step, _ = lanes
    allocate, cls = object.__new__, storage.cls
    slots = tuple((index, *slot) for index, slot in enumerate(storage.setters.items()))
    # One name more, since attrgetter returns a tuple only for two or more.
    read = attrgetter(*storage.setters, "__class__")

    def by_slot(obj: object, other: object, run: OnTwins, depth: Depth) -> object:
        try:
            children, twins = read(obj), read(other) if type(other) is cls else None
        except AttributeError:
            twins = None
        if twins is None or routes or depth >= SHALLOW:
            return by_key(obj, other, run, depth)
        new: object = allocate(cls)
        for index, name, put in slots:
            child, twin = children[index], twins[index]
            try:
                if type(child) is usual and twin is not None:
                    put(new, run(child, twin))
                else:
                    step = known_step(type(child)) or find_step(name, child)
                    put(new, step(child, twin, run, depth + 1))
            except Exception as error:
                passed(error, obj, name, plan.label(name))
                raise
        return new

    return by_slot


def _through_map(plan: Plan, lanes: Lanes, pair: Pair, twin_class: type | None) -> Step:
    """The loop for a type with its own `map`, which calls our visitor for each child.

    Each visit takes its twin out of `twins`, so a missing or leftover twin shows a mismatch.
    """
    find_step, routes, usual, known_step, _ = lanes
    map_ = plan.operations["map"]

    def visit(context: _Context, key: Hashable, child: Any) -> object:
        obj, other, twins, run, depth = context
        twin = twins.pop(key, _MISSING)
        if twin is _MISSING:
            # If the objects pair all the same, the key has been visited twice, or it is an
            # attribute that the `map` of `other` passed over for holding no tensors.
            twin = _paired(plan, pair, obj, other).get(key, _MISSING)
            if twin is _MISSING or not is_state(key):
                raise repeated_key_error(obj, key)
        try:
            if type(child) is usual and twin is not None:
                return run(child, twin)
            step = type(key) is str and key not in routes and known_step(type(child))
            return (step or find_step(key, child))(child, twin, run, depth + 1)
        except Exception as error:
            passed(error, obj, key, plan.label(key))
            raise

    bind, bind_collect = visitor_factory(visit), visitor_factory(_collect)

    def through_map(obj: object, other: object, run: OnTwins, depth: Depth) -> object:
        if depth >= SHALLOW:
            depth = deeper(obj, depth)
        if type(other) is twin_class:
            twins: Children = {}
            map_(other, bind_collect(_collect, twins))
        else:
            twins = _paired(plan, pair, obj, other)
        new = map_(obj, bind(visit, (obj, other, twins, run, depth)))
        if twins:  # Pairing raises, unless all that is left is attributes that are no fields.
            _paired(plan, pair, obj, other)
        return new if type(new) is type(obj) else check_rebuilt(obj, new)

    return through_map


def _paired(plan: Plan, pair: Pair, obj: object, other: object) -> Children:
    """A new dict with the companion of each child of `obj`. It raises if the two do not pair."""
    children = plan.form.open(obj)[0]
    twins = pair(plan, children, other)
    return {key: twins[key] for key in children}


def _collect(twins: Children, key: Hashable, child: object) -> object:
    """The visitor that gathers an object's children in `twins`."""
    twins[key] = child
    return child
