"""Which fields `trim` and `unpad` change, and whether those line up with the mask."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeAlias, TypeVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._dispatch.cache import plan_of
from transferable._messages.errors import StructureError
from transferable._messages.formatting import brief, instance_of
from transferable._rows.data import is_array, kind_of
from transferable._rules.arguments import rules_for
from transferable._rules.keep import AS_IS, LIST, PAD_IS_GIVEN, PADDED, WHOLE, Axis, Pad
from transferable._rules.rules import NO_RULES, Rules
from transferable._sequences.walk import change_flagged
from transferable._walk.keys import check_keys

T = TypeVar("T")
Keys: TypeAlias = str | int | Iterable[str | int]


def used_places(mask: Any) -> Tensor:
    """The caller's mask as a boolean tensor."""
    if not is_dense(mask) or mask.ndim != 2:
        raise StructureError(
            f"mask must be a tensor or array of shape [B, S], but is {described(mask)}."
        )
    return kind_of(mask).as_tensor(mask != 0 if is_array(mask) else mask.bool())


def change_fields(change: Callable[[Any], Any], batch: T, fields: Keys | None, used: Tensor) -> T:
    """The batch with `change` applied to the named fields, or else to those that have a `Pad`."""
    checked = partial(_changed, change, used, is_named=fields is not None)
    if fields is None and is_dense(batch):
        return checked(batch, NO_RULES)  # type: ignore[no-any-return]
    rules, flag = _naming(fields, batch), PADDED if fields is None else PAD_IS_GIVEN
    result, count = change_flagged(checked, batch, flag, rules)
    if not count and not rules.pad:
        raise StructureError(
            "no field is named. Name those that line up with the mask in fields=, or annotate "
            "them with a Pad."
        )
    return result  # type: ignore[no-any-return]


def _changed(
    change: Callable[[Any], Any], used: Tensor, value: Any, rules: Rules, *, is_named: bool
) -> Any:
    if rules.flags & (AS_IS | WHOLE | LIST) or (rules.axis or Axis()) != Axis():
        problem = "has a Keep or an Axis by which its first dimension is not the rows"
    elif value is None:
        return None
    elif not is_dense(value) or value.shape[:2] != used.shape:
        problem = f"is {described(value)}"
    elif is_named or rules.fill is None:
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
    """Whether the Pad is for a sample's first dimension, which the mask's columns stand for."""
    return pad.dim in (None, 0, -sample_ndim, (0,), (-sample_ndim,))


def _loses_tokens(before: Any, after: Any, padding: complex) -> bool:
    """Whether a change dropped more than padding. Labels may have the mask's width by chance.

    On an accelerator it is not checked, since that would wait.
    """
    if is_dynamo_compiling() or not getattr(before, "is_cpu", True):
        return False
    old, new = (((x != padding) & (x == x)).sum() for x in (before, after))
    return bool(old != new)


def is_dense(value: Any) -> bool:
    return plan_of(type(value)).is_data and kind_of(value).is_dense(value)


def described(value: Any) -> str:
    if is_dense(value):
        return brief(value)
    return "sparse or nested" if isinstance(value, Tensor) else instance_of(type(value))
