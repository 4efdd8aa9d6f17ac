"""Taking padding off a batch of sequences, and putting it back."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._arrays import is_array, is_numpy
from transferable._dispatch.form import Children
from transferable._dispatch.plan import Plan
from transferable._inspect.unreached import Lookout, is_unknown
from transferable._messages.errors import StructureError
from transferable._messages.formatting import brief, instance_of
from transferable._messages.paths import name_of
from transferable._rows.indexing.index import Picks
from transferable._rows.joining.numbers import as_tensor
from transferable._rows.joining.padding import check_fits, claim_bare_value
from transferable._rules.arguments import rules_for
from transferable._rules.keep import AS_IS, LIST, PAD_IS_GIVEN, PADDED, WHOLE, Axis, Pad
from transferable._rules.rules import NO_RULES, Rules
from transferable._types.rows import Rows
from transferable._walk.depth import Depth
from transferable._walk.keys import check_keys
from transferable._walk.map_loops import folding, rebuilding
from transferable._walk.walk import Step, Walk, entry_point, leave

T = TypeVar("T")
Keys: TypeAlias = str | int | Iterable[str | int]


@entry_point
def trim(batch: T, mask: Any, fields: Keys | None = None) -> T:
    """Drop the leading and trailing columns that no row uses. The results are contiguous.

    Args:
        batch: Any nesting of supported types. It is not changed.
        mask: A ``[B, S]`` tensor or array, in which nonzero means used.
        fields: The ``[B, S, ...]`` fields to cut, by keys as in ``keep=``. By default they are
            those with a :class:`Pad` annotation. Other fields stay as they are.
    """
    used = _used(mask)
    columns = used.any(0).cpu().nonzero()
    span = slice(int(columns[0]), int(columns[-1]) + 1) if len(columns) else slice(0)

    def cut(value: Any) -> Any:
        return value[:, span].copy() if is_array(value) else value[:, span].contiguous()

    return _change_fields(cut, batch, fields, used)


@entry_point
def unpad(batch: T, mask: Any, fields: Keys | None = None) -> "tuple[T, Sequences]":
    """Lay the used tokens of all rows end to end, so that ``[B, S, ...]`` is ``[total, ...]``.

    The arguments are those of :func:`trim`. On an accelerator it waits once.

    Returns:
        The new batch, and where its sequences lie. That has ``lengths``, int32 ``offsets`` and
        ``position_ids`` on the mask's device, the int ``max_length``, and ``pad(flat, value=0)``,
        which turns any nest of ``[total, ...]`` tensors back into ``[B, S, ...]``.
    """
    used = _used(mask)
    lengths = used.long().sum(1)  # On XLA, a sum of bools can be a bool.
    counts = lengths.tolist()
    if used.is_cpu:
        places = used.flatten().nonzero().flatten()
    else:  # `nonzero` would wait again, to learn the total.
        ordinals = torch.arange(1, sum(counts) + 1, device=used.device)
        places = torch.searchsorted(used.flatten().long().cumsum(0), ordinals)
    picks = Picks(places, used.numel())

    def pick(value: Any) -> Any:
        if is_array(value):
            return value.reshape(used.numel(), *value.shape[2:])[_index_for(value, picks)]
        return value.flatten(0, 1).index_select(0, _index_for(value, picks))

    width = used.shape[1]
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    starts = offsets.index_select(0, places // width)
    position_ids = torch.arange(len(places), device=used.device) - starts
    longest = max(counts, default=0)
    sequences = Sequences(lengths, offsets.int(), position_ids, longest, places, width)
    return _change_fields(pick, batch, fields, used), sequences


@dataclass(frozen=True, eq=False)  # torch.compile cannot construct a frozen attrs class.
class Sequences:
    """Where the tokens of an unpadded batch came from."""

    lengths: Tensor
    # Where each sequence starts, and then the total.
    offsets: Tensor
    # The number of tokens before each one in its sequence.
    position_ids: Tensor
    max_length: int
    # The place of each token in the flattened mask, and the number of columns in the mask.
    _places: Tensor = field(repr=False)
    _width: int = field(repr=False)

    @entry_point
    def pad(self, flat: T, value: complex = 0) -> T:
        """Put each token back in its place. A :class:`Pad` annotation wins over `value`."""
        shape, total = (len(self.lengths), self._width), len(self._places)
        picks, memo = Picks(self._places, shape[0] * shape[1]), dict[Any, Any]()

        def spread(tokens: Any, rules: Rules) -> Any:
            if not _is_dense(tokens) or tokens.shape[:1] != (total,) or rules.dim:
                raise StructureError(
                    f"this is {_described(tokens)}, and pad takes [{total}, ...], with a row for "
                    "each token. Reshape it, or leave it out."
                )
            if value and rules.fill is None:
                claim_bare_value(value, memo, "Pad each in a call of its own, or give it a Pad.")
            fill = value if rules.fill is None else rules.fill.value
            canvas = _filled(tokens, picks.total, fill)
            canvas[_index_for(tokens, picks)] = tokens
            return canvas.reshape(*shape, *tokens.shape[1:])

        padded: T = _Tokens.of(_ALL).walk(flat, _Run(spread))
        return padded


def _filled(like: Any, rows: int, value: complex) -> Any:
    size = (rows, *like.shape[1:])
    blank = sys.modules["numpy"].zeros(size, like.dtype) if is_array(like) else like.new_zeros(size)
    if value:
        check_fits(value, as_tensor(like[:0], like).dtype)
        blank[...] = value
    return blank


def _used(mask: Any) -> Tensor:
    if not _is_dense(mask) or mask.ndim != 2:
        raise StructureError(
            f"mask must be a tensor or array of shape [B, S], but is {_described(mask)}."
        )
    return torch.from_numpy(mask != 0) if is_array(mask) else mask.bool()


def _index_for(value: Any, places: Picks) -> Any:
    return places.for_numpy() if is_array(value) else places.on(value.device)


def _change_fields(change: Callable[[Any], Any], batch: T, fields: Keys | None, used: Tensor) -> T:
    def checked(value: Any, rules: Rules) -> Any:
        if rules.flags & (AS_IS | WHOLE | LIST) or (rules.axis or Axis()) != Axis():
            problem = "has a Keep or an Axis by which its first dimension is not the rows"
        elif value is None:
            return None
        elif not _is_dense(value) or value.shape[:2] != used.shape:
            problem = f"is {_described(value)}"
        elif fields is not None or rules.fill is None:
            return change(value)
        elif not _pads_columns(rules.fill, value.ndim - 1):
            problem = "has a Pad for another dimension"
        elif _loses_tokens(value, changed := change(value), rules.fill.value):
            problem = "has more than padding in places that the mask does not use"
        else:
            return changed
        raise StructureError(
            f"this {problem}, and the mask is for fields of [{len(used)}, {used.shape[1]}, ...]. "
            "In fields=, name only those that line up with it."
        )

    if fields is None and _is_dense(batch):
        return checked(batch, NO_RULES)  # type: ignore[no-any-return]
    run = _Run(checked)
    walk = _Tokens.of(PADDED if fields is None else PAD_IS_GIVEN, _naming(fields, batch))
    result: T = walk.walk(batch, run)
    if not run.count and not walk.rules.pad:
        raise StructureError(
            "no field is named. Name those that line up with the mask in fields=, or annotate "
            "them with a Pad."
        )
    return result


def _naming(fields: Keys | None, batch: object) -> Rules:
    """Rules that mark the named fields as a key of `pad=` would."""
    if fields is None:
        return NO_RULES
    keys = [fields] if isinstance(fields, str | int) else list(fields)
    if not all(isinstance(key, str | int) for key in keys):
        raise TypeError("fields= takes the names or positions of fields, such as ['input_ids'].")
    try:
        return check_keys(batch, rules_for(None, dict.fromkeys(keys, 0)))
    except StructureError as error:
        raise StructureError(str(error).replace("pad=", "fields=", 1)) from None


def _pads_columns(pad: Pad, sample_ndim: int) -> bool:
    return pad.dim in (None, 0, -sample_ndim, (0,), (-sample_ndim,))


def _loses_tokens(before: Any, after: Any, padding: complex) -> bool:
    """A target may have the width of its source by chance. Checking would wait for a device."""
    if is_dynamo_compiling() or not getattr(before, "is_cpu", True):
        return False
    old, new = (((x != padding) & (x == x)).sum() for x in (before, after))
    return bool(old != new)


def _is_dense(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.layout is torch.strided and not value.is_nested
    return is_array(value)


def _described(value: Any) -> str:
    if _is_dense(value):
        return brief(value)
    return "sparse or nested" if isinstance(value, Tensor) else instance_of(type(value))


@dataclass
class _Run:
    change: Callable[[Any, Rules], Any]
    # How many values have gone through `change`.
    count: int = 0


# In place of the flag that selects a field: every tensor and array with a dimension is selected.
_ALL = 0


class _Tokens(Walk[int]):
    """Changes the fields that have the flag `setting`, and rebuilds only what holds them."""

    obeys = AS_IS | WHOLE | LIST | PADDED | PAD_IS_GIVEN

    def choose(self, plan: Plan) -> Step:
        flags = self.rules.flags
        is_closed = flags & (AS_IS | WHOLE | LIST) or issubclass(plan.cls, Rows)
        if flags & self.setting and (plan.is_leaf or is_closed):
            return self._change
        if flags & (AS_IS | WHOLE):
            return leave
        if plan.form.own_keep is not None:
            return _refuse_packed
        if not plan.is_leaf:
            return self._enter(plan)
        if self.setting == _ALL and (issubclass(plan.cls, Tensor) or is_numpy(plan.cls, "ndarray")):
            return lambda value, *rest: self._change(value, *rest) if value.ndim else value
        lookout = Lookout(self._is_spared, "it would keep its shape", self.rules)

        def unknown(obj: object, run: _Run, depth: Depth) -> object:
            lookout.check(obj, plan, {}, depth)
            return obj

        return unknown if is_unknown(plan) and self.setting != PADDED else leave

    def _is_spared(self, tensor: Tensor, flags: int) -> bool:
        return self.setting != _ALL and not flags & self.setting

    def inert(self) -> Step:
        return lambda obj, *rest: self.step(type(obj))(obj, *rest) if is_array(obj) else obj

    def _change(self, value: object, run: _Run, depth: Depth) -> object:
        run.count += 1
        return run.change(value, self.rules)

    def _enter(self, plan: Plan) -> Step:
        form, lanes = plan.form, self.lanes(plan)
        is_plain = plan.cls in (dict, list, tuple)
        loop = rebuilding(plan, lanes) if is_plain else folding(plan, lanes, lambda *parts: parts)

        def close(children: Children, frame: object) -> object:
            # Row state, such as a tokenizer's offsets, refers to the old columns.
            stale = [key for key in children if name_of(key) in form.row_state]
            return form.close({**children, **dict.fromkeys(stale)}, frame)

        def enter(obj: object, run: _Run, depth: Depth) -> object:
            count = run.count
            new = loop(obj, run, depth)
            return obj if run.count == count else new if is_plain else close(*new)

        return enter


def _refuse_packed(obj: object, *_: object) -> NoReturn:
    raise StructureError(f"the fields of {instance_of(type(obj))} are out of reach. Unpack it.")
