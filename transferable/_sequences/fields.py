"""Which fields `trim` and `unpad` change, and whether those line up with the mask."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._messages.errors import StructureError
from transferable._messages.formatting import brief, instance_of
from transferable._rows.data import is_array, is_data, kind_of
from transferable._rows.indexing.index import Picks
from transferable._rows.joining.shapes import DROP_THE_ONE
from transferable._rules.arguments import rules_for
from transferable._rules.keep import AS_IS, LIST, PAD_IS_GIVEN, PADDED, WHOLE, KeepRules, Pad
from transferable._rules.rules import Rules
from transferable._sequences.dropped_tokens import DroppedTokenSearch
from transferable._sequences.layout import Layout, layout_of
from transferable._sequences.walk import Change, Outcome, change_flagged
from transferable._walk.keys import check_keys

Keys: TypeAlias = str | int | Iterable[str | int]

_FOR_OTHER_DIMENSIONS = (
    " For rows in another dimension, give the field an Axis, in keep= or as an annotation. For "
    "columns that do not follow the rows, annotate it with Pad(dim=), or write that in fields=, as "
    "in fields={'audio': Pad(dim=1)}."
)


class TokenFields:
    """The fields of a batch that go with a mask: the named ones, or else those that have a `Pad`.

    Attributes:
        used: The mask, as a boolean tensor.
    """

    def __init__(
        self, batch: object, mask: Any, names: Keys | None, keep: KeepRules | None
    ) -> None:
        self.used = _used_places(mask)
        self._batch, self._rules = batch, _rules_for(batch, names, keep)
        self._are_named = names is not None
        self._is_one_field = names is None and is_dense(batch)

    def read_checked(self, numbers: Tensor, kept: Callable[[], Tensor]) -> list[int]:
        """Return `numbers.tolist()`, and refuse a field that has tokens outside the mask `kept()`.

        The two are done together so that the host waits for an accelerator only once. A field that
        the caller has named is not searched, since the caller means it to be cut.
        """
        if self._are_named or self._is_one_field or is_dynamo_compiling():
            return numbers.tolist()
        search = DroppedTokenSearch(kept())

        def add(grid: Any, rules: Rules) -> None:
            assert rules.fill is not None
            search.add(grid, rules.fill.value)

        self._visit(add)
        listed, loses_tokens = search.read_with(numbers)
        if any(loses_tokens):
            self._refuse_first(loses_tokens)
        return listed

    def change(self, change: Callable[[Any, Layout], Any]) -> Outcome:
        """Replace each field by `change(grid, layout)`. `grid` is the field as `[B, S, ...]`."""

        def changed(value: Any, rules: Rules) -> Any:
            layout = self._checked_layout(value, rules)
            return change(layout.padded_in_front(value), layout)

        return self._walk(changed)

    def _visit(self, visit: Callable[[Any, Rules], None]) -> None:
        def visited(value: Any, rules: Rules) -> Any:
            visit(self._checked_layout(value, rules).padded_in_front(value), rules)
            return value

        self._walk(visited)

    def _walk(self, change: Change) -> Outcome:
        def unless_absent(value: Any, rules: Rules) -> Any:
            return None if value is None else change(value, rules)

        if self._is_one_field:
            return Outcome(change(self._batch, self._rules), 1, [])
        flag = PAD_IS_GIVEN if self._are_named else PADDED
        outcome = change_flagged(unless_absent, self._batch, flag, self._rules)
        if not outcome.changed and not self._rules.pad:
            raise StructureError(
                "no field is named. Name those that line up with the mask in fields=, or annotate "
                "them with a Pad."
            )
        return outcome

    def _checked_layout(self, value: Any, rules: Rules) -> Layout:
        if rules.flags & (AS_IS | WHOLE | LIST) or (rules.axis and rules.axis.counts):
            raise self._misfit("has a Keep or an Axis by which it has no row for each sample")
        if not is_dense(value):
            raise self._misfit(f"is {described(value)}")
        layout = layout_of(rules, value.ndim)
        if layout is None or layout.sizes_of(value) != self.used.shape:
            where = f" with rows and columns in dimensions {tuple(layout)}" if layout else ""
            problem = f"is {described(value)}{'' if layout == (0, 1) else where}"
            has_both_sizes = all(size in value.shape for size in self.used.shape)
            raise self._misfit(problem, _FOR_OTHER_DIMENSIONS if has_both_sizes else "")
        return layout

    def _refuse_first(self, loses_tokens: list[bool]) -> None:
        """Walk to the first field that would lose tokens, so that the error gets its path."""
        answers = iter(loses_tokens)

        def refuse(grid: Any, rules: Rules) -> None:
            if next(answers):
                raise self._misfit("has more than padding in places that the mask does not use")

        self._visit(refuse)

    def _misfit(self, problem: str, other_cures: str = "") -> StructureError:
        rows, width = self.used.shape
        return StructureError(
            f"this {problem}, and the mask is for fields of [{rows}, {width}, ...]. In fields=, "
            f"name only those that line up with it.{other_cures}"
        )


def _used_places(mask: Any) -> Tensor:
    if not is_dense(mask) or mask.ndim != 2:
        cure = "Pass the mask itself, such as batch['attention_mask']."
        if is_dense(mask) and mask.ndim == 3 and mask.shape[1] == 1:
            cure = DROP_THE_ONE
        raise StructureError(
            f"mask must be a tensor or array of shape [B, S], but is {described(mask)}. {cure}"
        )
    return kind_of(mask).as_tensor(mask != 0 if is_array(mask) else mask.bool())


def _rules_for(batch: object, fields: Keys | None, keep: KeepRules | None) -> Rules:
    """The rules of `keep`, which also mark the named fields as a key of `pad=` would."""
    keys = [fields] if isinstance(fields, str | int) else list(() if fields is None else fields)
    if not all(isinstance(key, str | int) for key in keys):
        raise TypeError("fields= takes the names or positions of fields, such as ['input_ids'].")
    # A mapping may give a field's Pad. Its other values are ignored, so `fields=batch` works too.
    given = fields if isinstance(fields, Mapping) else {}
    pads = {key: given[key] if isinstance(given.get(key), Pad) else 0 for key in keys}
    try:
        return check_keys(batch, rules_for(keep, pads or None))
    except StructureError as error:
        raise StructureError(str(error).replace("pad=", "fields=", 1)) from None


def tokens_at(places: Picks, grid: Any) -> Any:
    """The tokens of a `[B, S, ...]` tensor or array at some places of the flattened mask."""
    if isinstance(grid, Tensor):
        return places.of_tensor(grid.flatten(0, 1), 0)
    return places.of_array(grid.reshape(places.total, *grid.shape[2:]), 0)


def is_dense(value: Any) -> bool:
    return is_data(value) and kind_of(value).is_dense(value)


def described(value: Any) -> str:
    if is_dense(value):
        return brief(value)
    return "sparse or nested" if isinstance(value, Tensor) else instance_of(type(value))
