"""Leaving to Lightning the parts of a batch that only Lightning can handle.

A batch that works under stock Lightning, such as one with a cycle, must work with this library too.
So where our move or cast fails, Lightning's is used, for as small a part as possible.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

from transferable._dispatch.cache import plan_of
from transferable._dispatch.inlining import inline_only
from transferable._dispatch.plan import Plan
from transferable._messages.errors import RebuildError, RegistrationError
from transferable._rules.keep import AS_IS, DEVICE, DTYPE


def has_rules(plan: Plan) -> bool:
    """Whether a class has Keep rules that spare some of its fields from a move or a cast."""
    is_marked = any(mark.flags & (DEVICE | DTYPE | AS_IS) for mark in plan.rules.values())
    return is_marked or plan.form.own_keep is not None


def or_stock(ours: Callable[[Any], Any], stock: Callable[[Any], Any], batch: Any) -> Any:
    """`ours(batch)`, with Lightning's function `stock` for the parts on which `ours` fails.

    A container that fails is tried again child by child. The error stands if the part for `stock`
    has Keep rules.
    """
    try:
        return ours(batch)
    except RegistrationError:
        raise
    except Exception as error:
        plan = plan_of(type(batch))
        # Whether the fault lies in the object itself, so that trying its children cannot help.
        is_culprit = plan.moves_itself or (isinstance(error, RebuildError) and not len(error.path))
        if is_culprit or has_rules(plan) or not _is_container(batch):
            if _has_rules_at_any_depth(batch):  # Lightning would ignore the rules.
                raise
            return stock(batch)
    children, frame = plan.form.open(batch)
    parts = {key: or_stock(ours, stock, child) for key, child in children.items()}
    return plan.form.close(parts, frame)


def _is_container(obj: object) -> bool:
    """Whether both Lightning and a walk look inside `obj`, as they do in a dict or a dataclass."""
    is_known = isinstance(obj, (Mapping, Sequence)) or is_dataclass(obj)
    return is_known and not plan_of(type(obj)).is_leaf


def _has_rules_at_any_depth(obj: object) -> bool:
    plan = plan_of(type(obj))
    return has_rules(plan) or (
        _is_container(obj) and any(map(_has_rules_at_any_depth, plan.contents()(obj)))
    )


inline_only(__name__)
