"""`detach`, which cuts a batch from the autograd graph.

A *stray* here is a tensor that requires grad, inside an object that no walk enters. A `StrayFinder`
searches for strays.
"""

from __future__ import annotations

from typing import Any, TypeVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._dispatch.own_to import Bodies
from transferable._dispatch.plan import Plan
from transferable._inspect.unreached import StrayFinder, is_unknown
from transferable._rules.rules import Rules
from transferable._tree.apply import Map
from transferable._walk.depth import Depth
from transferable._walk.selector import TENSORS
from transferable._walk.walk import Step, entry_point

T = TypeVar("T")


@entry_point
def detach(batch: T) -> T:
    """Return the batch with every tensor detached from the autograd graph.

    An unknown object is detached by its own ``.detach()``. Modules and optimizers stay as they are.

    Raises:
        LeftBehindError: A tensor that requires grad is inside an unknown object with no such
            method.

    Example:
        >>> import torch, transferable as tr
        >>> weight = torch.ones(2, requires_grad=True)
        >>> tr.detach({"loss": weight.sum(), "step": 3})
        {'loss': tensor(2.), 'step': 3}
    """

    def run(tensor: Tensor) -> Tensor:
        return tensor.detach()

    run.cleared = {}  # type: ignore[attr-defined]
    detached: T = (_Detach.of(TENSORS) if is_dynamo_compiling() else _DETACH).walk(batch, run)
    return detached


class _Detach(Map):
    """The walk of `detach`.

    Its `run` detaches one tensor. `run.cleared` holds the objects in which this call's searches
    have found no stray.
    """

    def __init__(self, setting: Any, rules: Rules) -> None:
        super().__init__(setting, rules)
        fate = "it would stay in the autograd graph"
        self._stray_finder = StrayFinder(lambda tensor, _: not tensor.requires_grad, fate, rules)

    def derive(self, plan: Plan) -> Step:
        # A module or an optimizer is no result of a computation, and must go on training.
        if not is_unknown(plan) or plan.has_shipped_transfer:
            return super().derive(plan)
        is_array = plan.is_array and not is_dynamo_compiling()
        has_method = callable(getattr(plan.cls, "detach", None))

        def step(obj: Any, run: Any, depth: Depth) -> object:
            if is_array and plan.is_plain_array(obj):
                return obj
            if not has_method or (depth == 0 and Bodies(plan.cls, "detach").is_running_on(obj)):
                self._stray_finder.check(obj, plan, run.cleared, depth)
            # A file has a `detach` too, so the method is called only if there is a stray.
            elif self._stray_finder.stray_in(obj, plan, run.cleared):
                return obj if (detached := obj.detach()) is None else detached
            return obj

        return step

    def inert(self) -> Step:
        """The step for an undeclared attribute, which is entered only if it holds a stray."""

        def step(obj: object, run: Any, depth: Depth) -> object:
            is_attached = self._stray_finder.stray_in(obj, None, run.cleared)
            return self.step(type(obj))(obj, run, depth) if is_attached else obj

        return step


_DETACH = _Detach.of(TENSORS)
