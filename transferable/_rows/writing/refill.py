"""Making a value of the buffer equal to another in place, where a `put` picks no rows of it."""

from functools import partial
from typing import Any

from torch import Tensor

from transferable._dispatch.cache import holds_tensors, plan_of
from transferable._dispatch.form import Children
from transferable._dispatch.plan import Plan
from transferable._messages.errors import StructureError, passed
from transferable._messages.formatting import brief
from transferable._rows.contents import holds_data
from transferable._rows.data import is_array, kind_of
from transferable._rows.joining.numbers import as_tensor
from transferable._rows.writing.writes import Writes
from transferable._tree.equality import same_constant
from transferable._types.layout import layout_of
from transferable._walk.pairing import different_kinds, opposites


class Refill:
    """Adds the writes that make a target equal to its source, or refuses where none could.

    Attributes:
        may_differ: Whether tensors and arrays may change. If not, the source must be equal already.
        has_rows: Whether the target is a type's own batch, and not a constant. Only then do its
            lists and attributes change too, since other batches share those of a constant.
    """

    def __init__(self, writes: Writes, *, may_differ: bool, has_rows: bool = False) -> None:
        self.writes, self.may_differ, self.has_rows = writes, may_differ, has_rows

    def add(self, target: Any, source: Any) -> None:
        if target is source:
            return
        plan = plan_of(type(target))
        if plan.is_tensor:
            self._add_tensor(target, source)
        elif self._needs_no_write(target, source):
            return
        elif plan.is_array:
            self._add_array(target, source)
        elif self.has_rows and type(target) is type(source) is list and not holds_tensors(target):
            self.writes.others.append(partial(target.__setitem__, slice(None), list(source)))
        elif plan.is_leaf or source is None:
            raise _differs(target, source)
        else:
            self._add_children(plan, target, source)

    def _needs_no_write(self, target: object, source: object) -> bool:
        """Tensors on an accelerator are compared by shape alone, so they are written regardless."""
        return same_constant(target, source) and not (self.may_differ and holds_tensors(target))

    def _add_tensor(self, target: Tensor, given: Any) -> None:
        source = as_tensor(given, like=target)
        if source.shape != target.shape:
            raise _cannot_resize(target, source)
        if target.is_cpu or not self.may_differ:
            plain_source = source.as_subclass(Tensor).to(target.dtype)
            if same_constant(target.as_subclass(Tensor), plain_source):
                return
            if not self.may_differ:
                raise _differs(target, source)
        self.writes.add_rows(target, 0, None, source)

    def _add_array(self, target: Any, source: Any) -> None:
        kind, has_its_shape = kind_of(target), target.shape == getattr(source, "shape", None)
        if self.may_differ and has_its_shape and kind.is_writable(target):
            self.writes.add_array(target, kind, 0, None, kind.fitted(source, target))
        elif self.has_rows and is_array(source) and not has_its_shape:
            raise _cannot_resize(target, source)
        else:
            raise _differs(target, source)

    def _add_children(self, plan: Plan, target: object, source: object) -> None:
        children = plan.form.open(target)[0]
        twins = opposites(plan, children, source)
        for key, child in children.items():
            try:
                self.add(child, twins[key])
            except Exception as error:
                passed(error, target, key, plan.label(key))
                raise
        self.writes.drop_cached(target)
        if self.has_rows and plan.has_unknown_frame and type(source) is plan.cls:
            self._add_attributes(target, source, children)

    def _add_attributes(self, target: object, source: object, children: Children) -> None:
        """An attribute that is no child may describe the rows, as their greatest length does."""
        cls: Any = type(target)
        layout, written = layout_of(cls), set(map(id, children.values()))
        old = layout.read(target)
        state = {
            name: value
            for name, value in layout.read(source).items()
            if name in old and not (id(old[name]) in written or holds_data([value]))
        }
        self.writes.others.append(partial(layout.write, target, state))


def _cannot_resize(target: object, source: object) -> StructureError:
    return StructureError(
        f"a put cannot resize the buffer's {brief(target)} to {brief(source)}. Give the buffer "
        "rows of that shape, or use take and concat."
    )


def _differs(target: object, source: object) -> StructureError:
    if (target is None) != (source is None) or not plan_of(type(source)).is_leaf:
        return different_kinds(type(target), source)
    return StructureError(
        "the buffer has one value here for all its rows, and the new rows have another. Give it "
        "one for each sample, as collate does."
    )
