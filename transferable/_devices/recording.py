"""`record_stream`, which makes a batch safe to use on a stream other than its own.

A *memory user* is a tensor, or an object with its own `record_stream`. To *record* one on a stream
tells torch not to reuse its memory until that stream has done its work.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from transferable._arrays import components
from transferable._devices.accelerator import has_streams
from transferable._dispatch.plan import Plan
from transferable._dispatch.search import search
from transferable._rules.rules import NO_RULES, Rules
from transferable._walk.depth import Depth
from transferable._walk.map_loops import folding
from transferable._walk.own_method import ByOwnMethod
from transferable._walk.walk import Step, entry_point, leave


@entry_point
def record_stream(batch: Any, stream: torch.Stream) -> None:
    """Keep the memory of the batch's tensors from reuse until `stream` is done with them.

    Call it on a batch that was made on one stream and is used on another. Tensors on the host are
    skipped, and an object that has its own ``.record_stream(stream)`` is recorded by that method.

    Example:
        >>> import torch, transferable as tr
        >>> device = "cuda" if torch.cuda.is_available() else "cpu"
        >>> batch = tr.transfer({"x": torch.rand(2)}, device)
        >>> side = torch.Stream(device)
        >>> tr.record_stream(batch, side)  # before work on `side` reads the batch
    """
    record_users(memory_users_in(batch), stream)


def memory_users_in(batch: Any, rules: Rules = NO_RULES) -> list[Any]:
    """The memory users in `batch`, with the tensors inside objects that move themselves."""
    users: list[Any] = []
    _MemoryUsers.of("record_stream").under(rules).walk(batch, users)
    return users


def plain_tensors_of(users: Iterable[Any]) -> Iterator[Tensor]:
    """The tensors that own the users' memory, such as a sparse tensor's indices and values."""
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


def record_users(users: list[Any], stream: torch.Stream) -> None:
    """Record each user on `stream`. A tensor on a device without streams needs no record."""
    for owner in {id(user): user for user in users if not isinstance(user, Tensor)}.values():
        owner.record_stream(stream)
    for tensor in plain_tensors_of(user for user in users if isinstance(user, Tensor)):
        if not tensor.is_cpu and has_streams(tensor.device):
            tensor.record_stream(stream)


class _MemoryUsers(ByOwnMethod):
    """The walk of `memory_users_in`. Its `run` is the list to which it adds each user."""

    def by_method(self, plan: Plan) -> Step:
        return lambda obj, users, depth: users.append(obj)

    def derive(self, plan: Plan) -> Step:
        if plan.is_leaf and not plan.moves_itself:
            return self.by_method(plan) if plan.is_tensor else leave
        loop = folding(plan, self.lanes(plan))

        def with_search(obj: object, users: list[Any], depth: Depth) -> None:
            # The user's code may have moved or made tensors that are not among the children.
            children = plan.form.open(obj)[0]
            users += [tensor for _, tensor in search(obj, map(id, children.values())).tensors]
            loop(obj, users, depth)

        return with_search if plan.moves_itself or not plan.form.is_transparent else loop
