"""Objects with a `__del__`, whose copy would release what the original still uses."""

from dataclasses import replace
from typing import Any, NamedTuple

from transferable._dispatch.cache import holds_tensors, plan_of
from transferable._dispatch.form import Children, Form

_DEEPEST = 8


class _Original(NamedTuple):
    obj: object
    children: Children
    frame: object

    def __reduce__(self) -> tuple[object, ...]:
        return next, (iter([self.frame]),)  # A stored structure holds the frame alone.


def sparing(form: Form) -> Form:
    """The same form, except that an object in which nothing changes is not copied."""

    def open_(obj: object) -> tuple[Children, Any]:
        children, frame = form.open(obj)
        return children, frame if holds_tensors(children) else _Original(obj, children, frame)

    def close(children: Children, frame: Any) -> object:
        if type(frame) is not _Original:
            return form.close(children, frame)
        is_unchanged = _is_unchanged(frame.children, children, 0)
        return frame.obj if is_unchanged else form.close(children, frame.frame)

    return replace(form, open=open_, close=close)


def _is_unchanged(old: object, new: object, depth: int) -> bool:
    plan = plan_of(type(old))
    if old is new or type(old) is not type(new) or plan.is_leaf or depth > _DEEPEST:
        return old is new
    mine, theirs = plan.form.open(old)[0], plan.form.open(new)[0]
    return mine.keys() == theirs.keys() and all(
        _is_unchanged(child, theirs[key], depth + 1) for key, child in mine.items()
    )
