"""Which fields `trim` and `unpad` change, and whether those line up with the mask."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeAlias, TypeVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._dispatch.cache import plan_of
from transferable._messages.errors import StructureError
from transferable._messages.formatting import brief, instance_of
from transferable._rows.data import is_array, kind_of
from transferable._rules.arguments import rules_for
from transferable._rules.keep import AS_IS, LIST, PAD_IS_GIVEN, PADDED, WHOLE, Axis, Pad
from transferable._rules.rules import NO_RULES, Rules
from transferable._sequences.strays import StraySearch
from transferable._sequences.walk import change_flagged
from transferable._walk.keys import check_keys

T = TypeVar("T")
Keys: TypeAlias = str | int | Iterable[str | int]


class TokenFields(Generic[T]):
    """The fields of a batch that go with a mask: the named ones, or else those that have a `Pad`.

    Attributes:
        used: The mask, as a boolean tensor.
    """

    def __init__(self, batch: T, mask: Any, names: Keys | None) -> None:
        self.used = _used_places(mask)
        self._batch, self._rules = batch, _naming(names, batch)
        self._are_named = names is not None
        self._is_one_field = names is None and is_dense(batch)

    def read_checked(self, numbers: Tensor, kept: Callable[[], Tensor]) -> list[int]:
        """`numbers.tolist()`. In the same wait, refuse a field that has tokens outside `kept()`.

        A field that the caller has named is not searched, since the caller means it to be cut.
        """
        if self._are_named or self._is_one_field or is_dynamo_compiling():
            return numbers.tolist()
        search = StraySearch(kept())

        def add(field: Any, rules: Rules) -> Any:
            assert rules.fill is not None
            search.add(field, rules.fill.value)
            return field

        self.change(add)
        listed, has_strays = search.read_with(numbers)
        if any(has_strays):
            self._refuse_first(has_strays)
        return listed

    def change(self, change: Callable[[Any, Rules], Any]) -> T:
        """The batch, with `change(field, rules)` in place of each of the fields."""

        def checked(value: Any, rules: Rules) -> Any:
            if value is None:
                return None
            self._check(value, rules)
            return change(value, rules)

        if self._is_one_field:
            return checked(self._batch, self._rules)  # type: ignore[no-any-return]
        flag = PAD_IS_GIVEN if self._are_named else PADDED
        result, count = change_flagged(checked, self._batch, flag, self._rules)
        if not count and not self._rules.pad:
            raise StructureError(
                "no field is named. Name those that line up with the mask in fields=, or annotate "
                "them with a Pad."
            )
        return result  # type: ignore[no-any-return]

    def _check(self, value: Any, rules: Rules) -> None:
        if rules.flags & (AS_IS | WHOLE | LIST) or (rules.axis or Axis()) != Axis():
            raise self._misfit("has a Keep or an Axis by which its first dimension is not the rows")
        if not is_dense(value) or value.shape[:2] != self.used.shape:
            raise self._misfit(f"is {described(value)}")
        if not self._are_named and rules.fill and not _pads_columns(rules.fill, value.ndim - 1):
            raise self._misfit("has a Pad for another dimension")

    def _refuse_first(self, has_strays: list[bool]) -> None:
        """Walk to the first field that has stray tokens, so that the error gets its path."""
        answers = iter(has_strays)

        def refuse(field: Any, rules: Rules) -> Any:
            if next(answers):
                raise self._misfit("has more than padding in places that the mask does not use")
            return field

        self.change(refuse)

    def _misfit(self, problem: str) -> StructureError:
        rows, width = self.used.shape
        return StructureError(
            f"this {problem}, and the mask is for fields of [{rows}, {width}, ...]. In fields=, "
            "name only those that line up with it."
        )


def _used_places(mask: Any) -> Tensor:
    if not is_dense(mask) or mask.ndim != 2:
        raise StructureError(
            f"mask must be a tensor or array of shape [B, S], but is {described(mask)}."
        )
    return kind_of(mask).as_tensor(mask != 0 if is_array(mask) else mask.bool())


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


def is_dense(value: Any) -> bool:
    return plan_of(type(value)).is_data and kind_of(value).is_dense(value)


def described(value: Any) -> str:
    if is_dense(value):
        return brief(value)
    return "sparse or nested" if isinstance(value, Tensor) else instance_of(type(value))
