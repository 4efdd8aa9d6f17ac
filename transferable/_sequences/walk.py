"""The walk that changes some fields of a batch, and rebuilds only the containers above them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, TypeAlias

from torch import Tensor

from transferable._dispatch.form import Children
from transferable._dispatch.plan import Plan
from transferable._inspect.unreached import Cleared, StrayFinder, is_unknown
from transferable._messages.errors import StructureError
from transferable._messages.formatting import instance_of
from transferable._messages.paths import name_of
from transferable._rows.data import is_array
from transferable._rules.keep import AS_IS, LIST, PAD_IS_GIVEN, PADDED, WHOLE
from transferable._rules.rules import Rules
from transferable._types.rows import Rows
from transferable._walk.depth import Depth
from transferable._walk.map_loops import folding, rebuilding
from transferable._walk.walk import Step, Walk, leave

# Given a field's value and its rules, it returns the new value.
Change: TypeAlias = Callable[[Any, Rules], Any]
# In place of the flag that selects a field: every tensor and array with a dimension is selected.
_ALL = 0


class Outcome(NamedTuple):
    """The new batch, how many fields were changed, and the tensors and arrays that were not."""

    batch: Any
    changed: int
    passed_over: list[Any]


def change_flagged(change: Change, batch: object, flag: int, rules: Rules) -> Outcome:
    """Change each field whose rules have `flag`."""
    run = _Run(change)
    return Outcome(_Tokens.of(flag, rules).walk(batch, run), run.count, run.passed_over)


def change_all_data(change: Change, batch: object, rules: Rules) -> Any:
    return change_flagged(change, batch, _ALL, rules).batch


@dataclass
class _Run:
    change: Change
    # How many values have gone through `change`.
    count: int = 0
    # The unknown objects that this call need not search again.
    cleared: Cleared = field(default_factory=dict)
    passed_over: list[Any] = field(default_factory=list)


class _Tokens(Walk[int]):
    """The walk that changes the selected fields. Its setting is the flag that selects one."""

    obeys = AS_IS | WHOLE | LIST | PADDED | PAD_IS_GIVEN

    def choose(self, plan: Plan) -> Step:
        flags = self.rules.flags
        # A selected value that holds samples or a constant goes to `change` whole, to be refused.
        is_closed = flags & (AS_IS | WHOLE | LIST) or issubclass(plan.cls, Rows)
        if flags & self.setting and (plan.is_leaf or is_closed):
            return self._change
        if flags & (AS_IS | WHOLE):
            return leave
        if plan.form.own_keep is not None:
            return _refuse_packed
        return self._for_leaf(plan) if plan.is_leaf else self._enter(plan)

    def _for_leaf(self, plan: Plan) -> Step:
        """The step for a leaf that no flag selects."""
        if self.setting == _ALL and plan.is_data:
            return lambda value, *rest: self._change(value, *rest) if value.ndim else value
        if plan.is_data:
            return _pass_over
        return self._unknown(plan) if is_unknown(plan) and self.setting != PADDED else leave

    def _unknown(self, plan: Plan) -> Step:
        """The step that refuses an unknown object if it hides a tensor that is selected."""
        stray_finder = StrayFinder(self._is_spared, "it would keep its shape", self.rules)

        def unknown(obj: object, run: _Run, depth: Depth) -> object:
            stray_finder.check(obj, plan, run.cleared, depth)
            return obj

        return unknown

    def _is_spared(self, tensor: Tensor, flags: int) -> bool:
        return self.setting != _ALL and not flags & self.setting

    def inert(self) -> Step:
        """An attribute that is no field and holds no tensor is changed only if it is an array."""
        return lambda obj, *rest: self.step(type(obj))(obj, *rest) if is_array(obj) else obj

    def _change(self, value: object, run: _Run, depth: Depth) -> object:
        run.count += 1
        return run.change(value, self.rules)

    def _enter(self, plan: Plan) -> Step:
        """A container in which nothing changes is passed on as it is, and is not rebuilt."""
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


def _pass_over(value: object, run: _Run, depth: Depth) -> object:
    run.passed_over.append(value)
    return value


def _refuse_packed(obj: object, *_: object) -> NoReturn:
    raise StructureError(f"the fields of {instance_of(type(obj))} are out of reach. Unpack it.")
