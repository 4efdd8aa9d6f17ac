"""The hot loops of a two-way zip, the twins of those in `map_loops.py`.

They handle two objects of one class and shape. Anything else, every mismatch included, goes to
`table.general`.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from transferable._core.paths import item_label
from transferable._core.table import Step, Table
from transferable._core.trail import MAX_DEPTH, passed
from transferable._types.map_loops import LONG, passed_position

Fn = Callable[[Any, Any], Any]


def over_dict(table: Table, cls: Any, is_inert: Callable[[Any], bool]) -> Step:
    """For `dict` and `OrderedDict`."""
    step_for, learn, usual = table.steps.get, table.learn, table.usual()

    def zip_dict(obj: Any, other: Any, fn: Fn, depth: int) -> Any:
        if depth >= MAX_DEPTH or type(other) is not cls or len(obj) != len(other):
            return table.general(obj, other, fn, depth)
        if cls is dict:
            new: Any = {}
        elif is_inert(obj):
            new = OrderedDict()
            new.__dict__.update(obj.__dict__)
        else:
            return table.general(obj, other, fn, depth)
        for key, child in obj.items():
            try:
                twin = other[key]
            except KeyError:
                break
            try:
                if type(child) is usual and twin is not None:
                    new[key] = fn(child, twin)
                else:
                    new[key] = step_for(type(child), learn)(child, twin, fn, depth + 1)
            except Exception as error:
                passed(error, obj, key, item_label(key))
                raise
        else:
            return new
        return table.general(obj, other, fn, depth)  # It raises, and explains the mismatch.

    return zip_dict


def over_sequence(table: Table, cls: Any, keys: Sequence[str] | None = None) -> Step:
    step_for, learn, usual = table.steps.get, table.learn, table.usual()
    all_skipped, new_tuple = table.skipped.issuperset, tuple.__new__

    def zip_sequence(obj: Sequence[Any], other: Any, fn: Fn, depth: int) -> Any:
        length = len(obj)
        if depth >= MAX_DEPTH or type(other) is not cls or len(other) != length:
            return table.general(obj, other, fn, depth)
        if length >= LONG and all_skipped(map(type, obj)) and all_skipped(map(type, other)):
            new = [*obj]
        else:
            new, index = [], 0
            try:
                for child in obj:
                    twin = other[index]
                    if type(child) is usual and twin is not None:
                        new.append(fn(child, twin))
                    else:
                        new.append(step_for(type(child), learn)(child, twin, fn, depth + 1))
                    index += 1
            except Exception as error:
                passed_position(error, obj, index, keys)
                raise
        return new if cls is list else tuple(new) if cls is tuple else new_tuple(cls, new)

    return zip_sequence


def over_dict_record(table: Table, cls: type, fields: tuple[str, ...], set_dict: Any) -> Step:
    step_for, learn, usual = table.steps.get, table.learn, table.usual()
    allocate = object.__new__

    def zip_record(obj: Any, other: Any, fn: Fn, depth: int) -> Any:
        if depth >= MAX_DEPTH or type(other) is not cls:
            return table.general(obj, other, fn, depth)
        state, twins = obj.__dict__, other.__dict__
        if not tuple(state) == fields == tuple(twins):
            return table.general(obj, other, fn, depth)
        state = state.copy()
        for name in fields:
            child, twin = state[name], twins[name]
            try:
                if type(child) is usual and twin is not None:
                    state[name] = fn(child, twin)
                else:
                    state[name] = step_for(type(child), learn)(child, twin, fn, depth + 1)
            except Exception as error:
                passed(error, obj, name, f".{name}")
                raise
        new: Any = allocate(cls)
        set_dict(new, state)
        return new

    return zip_record


def over_slotted_record(table: Table, cls: type, setters: Sequence[tuple[str, Any]]) -> Step:
    step_for, learn, usual = table.steps.get, table.learn, table.usual()
    allocate, read = object.__new__, _reader([name for name, _ in setters])

    def zip_slots(obj: Any, other: Any, fn: Fn, depth: int) -> Any:
        try:
            children, twins = read(obj), read(other) if type(other) is cls else None
        except AttributeError:
            twins = None
        if depth >= MAX_DEPTH or twins is None:
            return table.general(obj, other, fn, depth)
        new: Any = allocate(cls)
        index = 0
        for name, set_slot in setters:
            child, twin = children[index], twins[index]
            try:
                if type(child) is usual and twin is not None:
                    set_slot(new, fn(child, twin))
                else:
                    set_slot(new, step_for(type(child), learn)(child, twin, fn, depth + 1))
            except Exception as error:
                passed(error, obj, name, f".{name}")
                raise
            index += 1  # noqa: SIM113
        return new

    return zip_slots


def _reader(names: Sequence[str]) -> Callable[[Any], Sequence[Any]]:
    # One name more, since attrgetter returns a tuple only for two or more.
    return attrgetter(*names, "__class__")
