"""Generating the function that reads batches of one structure.

For `{"x": tensor, "names": ["a", "b"]}` it is roughly this, where `given3` and `given4` are keys:

    if type(value0) is not dict: return None
    key1, key2 = value0
    if key1 != given3 or key2 != given4: return None
    value1, value2 = value0.values()
    if type(value1) is not Tensor: return None
    ...
    columns.append(<a Strided for value1>)
    find(given4, value2)(value2, place0, given4, table, 1)  # The reader's own step.
    if len(columns) != 2 or len(branches) != 1: return None

The source knows only of containers and ordinary tensors. Any other value is left to the reader.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, strided

from transferable._messages.errors import passed
from transferable._rows.columns.strided import Strided
from transferable._rows.places import Branch, Place, Top
from transferable._rows.rule import Reading, always_holds_fields, reading_of
from transferable._rows.table import Table
from transferable._rows.unrolled.building import unrolled_build
from transferable._rows.unrolled.outline import Outline, depth_of
from transferable._rows.unrolled.source import Source, as_tuple
from transferable._rules.rules import Rules

# For a batch of another structure, it returns None.
UnrolledRead = Callable[[Any, Top], Table | None]


def unrolled_read(table: Table) -> UnrolledRead:
    """The function for batches like the one in `table`. It holds none of that batch's values."""
    outline, source = Outline(table), Source(["value0", "top"])
    # The tests of classes and keys come first, so that another structure is turned away quickly.
    for branch in table.branches:
        _open(branch, outline, source)
    source.add(f"table = {source.name(Table)}(top)")
    source.add("branches, columns = table.branches, table.columns")
    branches = columns = 0
    for place in outline.numbers:
        if type(place) is Branch:
            branches += 1
            _add_branch(place, outline, source)
            continue
        columns += 1
        if _is_ordinary_tensor(place):
            _add_tensor(place, outline, source)
        else:
            _add_by_reader(place, outline, source)
            source.add(f"if len(columns) != {columns} or len(branches) != {branches}: return None")
    source.add(f"table.unrolled_build = {source.name(unrolled_build(outline))}", "return table")
    return source.function()


def _open(branch: Branch, outline: Outline, source: Source) -> None:
    """Take a container apart, if it has the class and the keys of `branch`."""
    name, value = source.name, outline.value(branch)
    source.add(f"if type({value}) is not {name(branch.plan.cls)}: return None")
    if not always_holds_fields(branch.plan):
        test = partial(_holds_fields, branch.rules, branch.is_outermost)
        _add_at(branch, f"if not {name(test)}({value}): return None", outline, source)
    if branch.plan.cls is tuple:
        _unpack_tuple(branch, outline, source)
    else:
        _unpack_by_key(branch, outline, source)
    for child in filter(_is_ordinary_tensor, outline.beneath(branch)):
        source.add(f"if type({outline.value(child)}) is not {name(Tensor)}: return None")


def _unpack_tuple(branch: Branch, outline: Outline, source: Source) -> None:
    n, value = outline.numbers[branch], outline.value(branch)
    values = list(map(outline.value, outline.beneath(branch)))
    items = ", ".join(f"{at}: {each}" for at, each in enumerate(values))
    source.add(f"if len({value}) != {len(values)}: return None", f"{as_tuple(values)} = {value}")
    source.add(f"children{n}, frame{n} = {{{items}}}, None")


def _unpack_by_key(branch: Branch, outline: Outline, source: Source) -> None:
    name, n, value = source.name, outline.numbers[branch], outline.value(branch)
    if branch.opener.open is None:
        source.add(f"children{n}, frame{n} = {value}, None")
    else:
        opening = f"children{n}, frame{n} = {name(branch.opener.open)}({value})"
        _add_at(branch, opening, outline, source)
        source.add(f"if type(children{n}) is not dict: return None")

    beneath = outline.beneath(branch)
    keys = [f"key{outline.numbers[child]}" for child in beneath]
    source.add(f"if len(children{n}) != {len(keys)}: return None")
    source.add(f"{as_tuple(keys)} = children{n}")
    for key, child in zip(keys, beneath, strict=True):
        # 1 equals True and a str equals a member of a StrEnum, but a result must have the very key.
        known = name(child.key)
        differs = f"type({key}) is not type({known}) or {key} != {known}"
        source.add(f"if {key} is not {known} and ({differs}): return None")
    source.add(f"{as_tuple(map(outline.value, beneath))} = children{n}.values()")


def _holds_fields(rules: Rules, is_outermost: bool, value: object) -> bool:
    return reading_of(value, rules, is_outermost=is_outermost) is Reading.FIELDS


def _is_ordinary_tensor(place: Place) -> bool:
    return type(place) is Strided and type(place.value) is Tensor and place.rules.dim >= 0


def _add_branch(branch: Branch, outline: Outline, source: Source) -> None:
    n = outline.numbers[branch]
    _copy(branch, outline, source, children=f"children{n}", frame=f"frame{n}")
    source.add(f"branches.append(place{n})")


def _add_tensor(column: Place, outline: Outline, source: Source) -> None:
    value, dim = outline.value(column), column.rules.dim
    is_unusual = f"{value}.layout is not {source.name(strided)} or {value}.is_nested"
    source.add(f"if {is_unusual} or len(shape := {value}.shape) <= {dim}: return None")
    _copy(column, outline, source, count=f"shape[{dim}]")
    source.add(f"columns.append(place{outline.numbers[column]})")


def _add_by_reader(column: Place, outline: Outline, source: Source) -> None:
    key, value = source.name(column.key), outline.value(column)
    step = f"{source.name(column.parent.opener.find)}({key}, {value})"
    parent = f"place{outline.numbers[column.parent]}"
    call = f"{step}({value}, {parent}, {key}, table, {depth_of(column)})"
    _add_at(column, call, outline, source)


def _add_at(place: Place, line: str, outline: Outline, source: Source) -> None:
    """Add a line whose errors get the path of `place`, as the reader's loops would give them."""
    name, on_error = source.name, []
    while (parent := place.parent).index:
        key, label = name(place.key), name(parent.plan.label(place.key))
        on_error.append(f"{name(passed)}(error, {outline.value(parent)}, {key}, {label})")
        place = parent
    source.add_with_path(line, on_error)


def _copy(place: Place, outline: Outline, source: Source, **changing: str) -> None:
    """Make a place like this one, slot by slot, in half the time of a call of its class.

    The value, the parent and the slots in `changing` are those of the new batch.
    """
    new, cls = f"place{outline.numbers[place]}", type(place)
    parent = f"place{outline.numbers[place.parent]}" if place.parent.index else "top"
    changing |= {"value": outline.value(place), "parent": parent}
    source.add(f"{new} = {source.name(object.__new__)}({source.name(cls)})")
    for base in cls.__mro__:
        for slot in vars(base).get("__slots__", ()):
            source.add(f"{new}.{slot} = {changing.get(slot) or source.name(getattr(place, slot))}")
