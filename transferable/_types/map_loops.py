"""The hot loops of a map. Each function returns a step for `table`; see `_dispatch/table.py`.

The loops differ only in how they read and write, and repeat the choice of a step on purpose:
a shared helper would cost a call for every child.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from transferable._core.paths import item_label
from transferable._core.table import Step, Table
from transferable._core.trail import MAX_DEPTH, passed, too_deep

# From this length on, it pays to ask in one call whether there is anything to do.
LONG = 4

Label = Callable[[Hashable], str]
Fn = Callable[[Any], Any]


def over_dict(table: Table, label: Label = item_label) -> Step:
    step_for, learn, usual, skip = table.steps.get, table.learn, table.usual(), table.skip

    def map_dict(obj: dict[Any, Any], fn: Fn, depth: int) -> Any:
        if depth >= MAX_DEPTH:
            raise too_deep()
        new = obj.copy()
        for key, child in obj.items():
            try:
                if type(child) is usual:
                    new[key] = fn(child)
                elif (step := step_for(type(child), learn)) is not skip:
                    new[key] = step(child, fn, depth + 1)
            except Exception as error:
                passed(error, obj, key, label(key))
                raise
        return new

    return map_dict


def over_ordered_dict(table: Table, is_inert: Callable[[Any], bool]) -> Step:
    """`is_inert` tells whether attributes, such as a state dict's `_metadata`, can be shared."""
    step_for, learn, usual = table.steps.get, table.learn, table.usual()

    def map_ordered_dict(obj: OrderedDict[Any, Any], fn: Fn, depth: int) -> Any:
        state = obj.__dict__
        if depth >= MAX_DEPTH or (state and not is_inert(obj)):
            return table.general(obj, fn, depth)
        new: OrderedDict[Any, Any] = OrderedDict()
        for key, child in obj.items():
            try:
                if type(child) is usual:
                    new[key] = fn(child)
                else:
                    new[key] = step_for(type(child), learn)(child, fn, depth + 1)
            except Exception as error:
                passed(error, obj, key, item_label(key))
                raise
        if state:
            new.__dict__.update(state)
        return new

    return map_ordered_dict


def over_sequence(table: Table, cls: type, keys: Sequence[str] | None = None) -> Step:
    """For `list`, `tuple`, and namedtuples, whose `keys` are their field names."""
    step_for, learn, usual, skip = table.steps.get, table.learn, table.usual(), table.skip
    all_skipped, new_tuple = table.skipped.issuperset, tuple.__new__

    def map_sequence(obj: Sequence[Any], fn: Fn, depth: int) -> Any:
        if depth >= MAX_DEPTH:
            raise too_deep()
        if len(obj) >= LONG and all_skipped(map(type, obj)):
            new = [*obj]
        else:
            new = []
            try:
                for child in obj:
                    if type(child) is usual:
                        new.append(fn(child))
                    else:
                        step = step_for(type(child), learn)
                        new.append(child if step is skip else step(child, fn, depth + 1))
            except Exception as error:
                passed_position(error, obj, len(new), keys)
                raise
        return new if cls is list else tuple(new) if cls is tuple else new_tuple(cls, new)

    return map_sequence


def passed_position(error: Exception, obj: object, index: int, keys: Sequence[str] | None) -> None:
    if keys is None:
        passed(error, obj, index, f"[{index}]")
    else:
        passed(error, obj, keys[index], f".{keys[index]}")


def over_dict_record(table: Table, cls: type, fields: tuple[str, ...], set_dict: Any) -> Step:
    """For a record whose `__dict__` holds its fields and nothing else."""
    step_for, learn, usual, skip = table.steps.get, table.learn, table.usual(), table.skip
    allocate = object.__new__

    def map_record(obj: Any, fn: Fn, depth: int) -> Any:
        state = obj.__dict__
        if depth >= MAX_DEPTH or tuple(state) != fields:
            return table.general(obj, fn, depth)
        state = state.copy()
        for name in fields:
            child = state[name]
            try:
                if type(child) is usual:
                    state[name] = fn(child)
                elif (step := step_for(type(child), learn)) is not skip:
                    state[name] = step(child, fn, depth + 1)
            except Exception as error:
                passed(error, obj, name, f".{name}")
                raise
        new: Any = allocate(cls)
        set_dict(new, state)
        return new

    return map_record


def over_slotted_record(table: Table, cls: type, setters: Sequence[tuple[str, Any]]) -> Step:
    step_for, learn, usual = table.steps.get, table.learn, table.usual()
    allocate = object.__new__

    def map_slots(obj: Any, fn: Fn, depth: int) -> Any:
        if depth >= MAX_DEPTH:
            raise too_deep()
        new: Any = allocate(cls)
        for name, set_slot in setters:
            try:
                child = getattr(obj, name)
            except AttributeError:
                continue
            try:
                if type(child) is usual:
                    set_slot(new, fn(child))
                else:
                    set_slot(new, step_for(type(child), learn)(child, fn, depth + 1))
            except Exception as error:
                passed(error, obj, name, f".{name}")
                raise
        return new

    return map_slots
