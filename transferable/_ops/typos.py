"""Refusing a key of `keep=` or `pad=` that would have no effect."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._core.cache import plan_of
from transferable._core.errors import StructureError
from transferable._core.form import SEQUENCE, Children
from transferable._core.formatting import instance_of
from transferable._core.hidden import is_searchable, search
from transferable._core.keep import AS_IS
from transferable._core.paths import ROOT, Attr, extend, name_of
from transferable._core.plan import Plan
from transferable._core.rules import Entries, Entry, Rules, advance, at_length, length_of
from transferable._core.storage import Positions

# The way to a value: each owner's plan, and the key in it.
Way = tuple[tuple[Plan, Hashable], ...]

# Where each name last matched. Batches repeat, so looking there first saves the search.
_last_found: dict[Hashable, tuple[Hashable, ...]] = {}
_MAX_REMEMBERED = 1024


class _Match(NamedTuple):
    entry: Entry
    way: Way
    # If not, the way leads to a `None` or the like, beneath which the field could lie.
    is_present: bool = True


def check_keys(
    batch: object,
    rules: Rules,
    *,
    is_closed: Callable[[Plan], bool] | None = None,
    others: Sequence[object] = (),
) -> Rules:
    """Refuse a key that names no field, or one inside a type that `is_closed` to rules.

    A field of one of the `others` counts too. Returns the rules to go by, which differ from
    `rules` only if a field's own name ends in "?".
    """
    if is_dynamo_compiling():
        return rules
    has_optional = False
    for argument, entries in (("keep", rules.keep), ("pad", rules.pad)):
        for entry in entries:
            if _is_optional(entry):
                has_optional = True
            elif not _exists(batch, _last_found.get(entry.key)):
                _require(argument, entry.key, entries, [batch, *others])
    if not (has_optional or (is_closed and (rules.keep or rules.pad))):
        return rules
    names, plans = _names_and_plans(batch)
    if any(e.path[-1] in names and _is_literal(e) for e in rules.keep + rules.pad):
        keep, pad = (_as_named(batch, entries, names) for entries in (rules.keep, rules.pad))
        rules = rules._replace(keep=keep, pad=pad)
    if is_closed and any(map(is_closed, plans)):
        refuse_keys_inside("keep", batch, rules.keep, is_closed)
        refuse_keys_inside("pad", batch, rules.pad, is_closed)
    return rules


def refuse_keys_inside(
    argument: str, batch: object, entries: Entries, is_closed: Callable[[Plan], bool]
) -> None:
    for entry, way, is_present in _matches(batch, entries):
        path = ROOT
        for plan, key in way if is_present else ():
            if is_closed(plan):
                error = StructureError(
                    f"{argument}= has {entry.key!r}, which names a field of "
                    f"{instance_of(plan.cls)}. Rules do not reach into it, since it does this "
                    "work itself. Give the rule to the whole object, or leave the key out."
                )
                error.path = path
                raise error
            path = extend(path, key, plan.label(key))


def _require(argument: str, key: Hashable, entries: Entries, batches: list[object]) -> None:
    readings = tuple(entry for entry in entries if entry.key == key)
    for batch in batches:
        for _, way, is_present in _matches(batch, readings):
            if is_present:
                _remember(key, tuple(each for _, each in way))
            return
    raise StructureError(
        f"{argument}= has {key!r}, which names no field of the batch. Correct it, or write "
        f"'{key}?' if the field may be absent."
    )


def _is_optional(entry: Entry) -> bool:
    return isinstance(entry.key, str) and entry.key[-1:] == "?"


def _is_literal(entry: Entry) -> bool:
    """Whether it is the reading of a key in which the question mark belongs to the name."""
    return str(entry.path[-1])[-1:] == "?"


def _as_named(batch: object, entries: Entries, names: set[Hashable]) -> Entries:
    """Where a field has the very name, question mark and all, the key means nothing else."""
    literal = tuple(e for e in entries if e.path[-1] in names and _is_literal(e))
    found = {match.entry.key for match in _matches(batch, literal) if match.is_present}
    return tuple(entry for entry in entries if entry.key not in found or entry in literal)


def _children(obj: Any) -> Children:
    return obj if type(obj) is dict else plan_of(type(obj)).form.open(obj)[0]


def _exists(obj: object, keys: tuple[Hashable, ...] | None) -> bool:
    for key in keys or ():
        children = _children(obj)
        if key not in children:
            return False
        obj = children[key]
    return keys is not None


def _remember(key: Hashable, keys: tuple[Hashable, ...]) -> None:
    if len(_last_found) >= _MAX_REMEMBERED:
        _last_found.clear()
    # Where a position matches depends on the kinds of the containers too.
    if isinstance(key, str) and all(type(each) in (str, int, Attr) for each in keys):
        _last_found[key] = keys


def _names_and_plans(batch: object) -> tuple[set[Hashable], list[Plan]]:
    """All that occur in the batch. Unlike `_matches`, this is quick enough for every call."""
    names, plans, seen = set[Hashable](), dict[type, Plan](), dict[int, object]()
    pending: list[Any] = [[batch]]
    for values in pending:
        for cls in set(map(type, values)):
            if (plan := plans.get(cls) or plans.setdefault(cls, plan_of(cls))).is_leaf:
                continue
            for obj in values:
                if type(obj) is not cls or id(obj) in seen:
                    continue
                seen[id(obj)] = obj
                if cls is list or cls is tuple:
                    pending.append(obj)
                    continue
                children = _children(obj)
                names.update(children)
                if plan.rules:
                    children = {k: x for k, x in children.items() if not _is_as_is(plan, k)}
                pending.append(children.values())
    return names, list(plans.values())


def _is_as_is(plan: Plan, key: Any) -> bool:
    return key in plan.rules and bool(plan.rules[key].flags & AS_IS)


def _matches(batch: object, entries: Entries) -> Iterator[_Match]:
    """Each place where one of the entries applies, nearest first."""
    seen = {(id(batch), entries): batch}
    pending: deque[tuple[Any, Entries, Way]] = deque([(batch, entries, ())] if entries else [])
    while pending:
        obj, entries, way = pending.popleft()
        plan = plan_of(type(obj))
        if plan.form.own_keep is not None or _is_vacant(obj, way):
            yield from (_Match(entry, way, is_present=False) for entry in entries)
        if plan.is_leaf:
            yield from _hidden_matches(obj, entries, way)
            continue
        has_positions = any(entry.is_position for entry in entries)
        if not has_positions and isinstance(plan.storage, Positions) and _is_flat(plan, obj):
            continue
        children = _children(obj)
        if plan.kind & SEQUENCE:
            entries = at_length(entries, length_of(children))
        rest, heads = advance(entries, plan, None)[0], {entry.path[0] for entry in entries}
        for key, child in children.items():
            below, to_child = rest, (*way, (plan, key))
            if has_positions or name_of(key) in heads:
                below, matched = advance(entries, plan, key)
                yield from (_Match(entry, to_child) for entry in matched)
            if not below or type(child) is Tensor or _is_as_is(plan, name_of(key)):
                continue
            if child is None or (id(child), below) not in seen:
                seen[id(child), below] = child
                pending.append((child, below, to_child))


def _is_vacant(obj: object, way: Way) -> bool:
    """Whether another batch may have fields here. A type's private state has none."""
    is_empty = obj is None or (isinstance(obj, list | tuple) and not obj)
    return is_empty and not any(type(key) is Attr and key.name[:1] == "_" for _, key in way)


def _hidden_matches(obj: object, entries: Entries, way: Way) -> Iterator[_Match]:
    """A rule can excuse a tensor that an unknown object hides."""
    for steps, _ in search(obj).tensors if _is_hiding(type(obj)) else ():
        below = entries
        for key, _ in steps:
            below, matched = advance(below, None, key)
            yield from (_Match(entry, (*way, (plan_of(type(obj)), key))) for entry in matched)


def _is_hiding(cls: type) -> bool:
    return is_searchable(cls) and not issubclass(cls, Tensor)


def _is_flat(plan: Plan, items: Any) -> bool:
    """Whether a list has no names and only plain values, however long it is."""
    return not plan.form.fields and all(
        plan_of(cls).is_leaf and not (cls is type(None) or _is_hiding(cls))
        for cls in set(map(type, items))
    )
