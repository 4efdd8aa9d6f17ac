"""`record_stream`, and finding what in a batch uses memory."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from transferable._dense import components
from transferable._devices.accelerator import has_streams
from transferable._devices.own_method import ByOwnMethod
from transferable._dispatch.plan import Plan
from transferable._dispatch.search import search
from transferable._rules.rules import NO_RULES, Rules
from transferable._walk.depth import Depth
from transferable._walk.entry import entry_point
from transferable._walk.map_loops import folding
from transferable._walk.walk import Step, leave


@entry_point
def record_stream(batch: Any, stream: torch.Stream) -> None:
    """Keep the memory of the batch's tensors from reuse until `stream` is done with them.

    An object that has its own ``.record_stream(stream)`` is recorded by that method.
    """
    record(users_in(batch), stream)


@entry_point
def record_structure(batch: Any, stream: torch.Stream) -> None:
    users: list[Any] = []
    _Users.of("record_stream").derived_step(type(batch))(batch, users, 0)
    record(users, stream)


def users_in(batch: Any, rules: Rules = NO_RULES) -> list[Any]:
    """Tensors, those in objects that move themselves too, and objects that record themselves."""
    users: list[Any] = []
    _Users.of("record_stream").under(rules).walk(batch, users)
    return users


def tensors_of(users: Iterable[Any]) -> Iterator[Tensor]:
    """The ordinary tensors whose memory they use."""
    pending, seen = list(users), dict[int, object]()
    for user in pending:
        if id(user) in seen:
            continue
        seen[id(user)] = user
        # A subclass can hold other tensors, and may be no more than a wrapper of them.
        if type(user) is not Tensor:
            pending += [tensor for _, tensor in search(user).tensors]
        if isinstance(user, Tensor) and not hasattr(user, "__tensor_flatten__"):
            yield from components(user)


def record(users: list[Any], stream: torch.Stream) -> None:
    for owner in {id(user): user for user in users if not isinstance(user, Tensor)}.values():
        owner.record_stream(stream)
    for tensor in tensors_of(user for user in users if isinstance(user, Tensor)):
        if not tensor.is_cpu and has_streams(tensor.device):
            tensor.record_stream(stream)


class _Users(ByOwnMethod):
    def at_end(self, plan: Plan) -> Step:
        return lambda obj, users, depth: users.append(obj)

    def derive(self, plan: Plan) -> Step:
        if plan.is_leaf and not plan.moves_itself:
            return self.at_end(plan) if plan.is_tensor else leave
        loop = folding(plan, self.lanes(plan))

        def with_search(obj: object, users: list[Any], depth: Depth) -> None:
            # Tensors that user code moves or derives are in use all the same.
            children = plan.form.open(obj)[0]
            users += [tensor for _, tensor in search(obj, map(id, children.values())).tensors]
            loop(obj, users, depth)

        return with_search if plan.moves_itself or not plan.form.is_transparent else loop
