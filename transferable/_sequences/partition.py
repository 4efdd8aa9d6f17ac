"""`partition`, which plans groups of rows by their costs. It never sees the batch.

Each planner takes the costs in descending order, and gives groups of positions in that list.
"""

from __future__ import annotations

import heapq
import math
import reprlib
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Set
from itertools import accumulate, chain, pairwise
from numbers import Integral, Real
from typing import Any, TypeAlias

import torch
from torch import Tensor

from transferable._devices.accelerator import HOST
from transferable._messages.errors import StructureError
from transferable._messages.formatting import instance_of
from transferable._rows.indexing.index import even_cuts

Groups: TypeAlias = list[Iterable[int]]
# Halving an interval this often narrows it to the precision of a float.
_HALVINGS = 80


def partition(
    costs: Iterable[float] | Tensor,
    *,
    parts: int | None = None,
    budget: float | None = None,
    padded: bool = False,
) -> list[Tensor]:
    """Put rows into groups by their costs, such as their numbers of tokens.

    Equal arguments give equal groups, so ranks can each make the same plan.

    Args:
        costs: One finite number of at least 0 for each row, as a list, a tensor or an array.
        parts: Make exactly this many groups, of nearly equal cost. A group is empty only if there
            are fewer rows than groups.
        budget: Instead of `parts`, make few groups, each of which costs at most this much.
        padded: A group costs its greatest cost times its rows, as a padded batch does. Otherwise
            it costs the sum.

    Returns:
        For each group its rows, in ascending order, as an index on the host for :func:`take`. The
        first group has the costliest row.

    Raises:
        StructureError: A cost is negative, infinite or NaN, or is over the budget by itself.

    Example:
        >>> import torch, transferable as tr
        >>> lengths = torch.tensor([2, 7, 3, 5, 1])
        >>> tr.partition(lengths, budget=9)
        [tensor([0, 1]), tensor([2, 3, 4])]
        >>> tr.partition(lengths, budget=10, padded=True)
        [tensor([1]), tensor([2, 3]), tensor([0, 4])]
    """
    if (parts is None) == (budget is None):
        raise TypeError("partition takes either parts= or budget=.")
    numbers = _checked_costs(costs)
    order = sorted(range(len(numbers)), key=numbers.__getitem__, reverse=True)
    descending = [numbers[row] for row in order]
    if parts is not None:
        count = _checked_parts(parts, len(numbers))
        groups = (_balanced_padded if padded else _balanced)(descending, count)
    else:
        limit = _checked_budget(budget, numbers)
        groups = (_filled_padded if padded else _filled)(descending, limit)
    rows = [sorted([order[position] for position in group]) for group in groups]
    index = torch.tensor([*chain.from_iterable(rows)], dtype=torch.long, device=HOST)
    return list(index.split_with_sizes(list(map(len, rows))))


# Checking the arguments.


def _checked_costs(costs: Any) -> list[float]:
    """The costs as Python's numbers, whose sums cannot overflow as those of a small dtype do."""
    if getattr(costs, "ndim", 1) != 1:
        raise StructureError(
            f"costs must have one number for each row, but has the shape {list(costs.shape)}. For "
            "the tokens in each row of a mask, pass mask.sum(1)."
        )
    if isinstance(costs, Mapping | Set) or not isinstance(costs, Iterable):
        raise TypeError(f"costs must be a list, tensor or array, not {instance_of(type(costs))}.")
    numbers: list[Any] = list(map(_plain, costs.tolist() if hasattr(costs, "tolist") else costs))
    for row, cost in enumerate(numbers):
        if not _is_real(cost):
            raise TypeError(
                f"the cost of row {row} is {reprlib.repr(cost)}, and must be a real number, such "
                "as the row's length."
            )
        if not 0 <= cost < math.inf:
            raise StructureError(
                f"the cost of row {row} is {cost}, and must be finite and at least 0."
            )
    return numbers


def _plain(value: Any) -> Any:
    """A 0-dim tensor, or a NumPy scalar, as Python's number."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _is_real(value: object) -> bool:
    return isinstance(value, (int, float, Real))  # The first two are much quicker to test for.


def _checked_parts(parts: Any, rows: int) -> int:
    if not isinstance(parts := _plain(parts), Integral):
        raise TypeError(f"parts must be an int, not {parts!r}.")
    return len(even_cuts(int(parts), rows).sizes)  # `even_cuts` refuses a bad count.


def _checked_budget(given: object, costs: list[float]) -> float:
    budget: float = _plain(given)
    if not _is_real(budget):
        raise TypeError(f"budget must be a number, not {budget!r}.")
    if not budget > 0:
        raise StructureError(f"the budget must be more than 0, not {budget}.")
    if (greatest := max(costs, default=0)) > budget:
        raise StructureError(
            f"row {costs.index(greatest)} costs {greatest}, which is over the budget of {budget}. "
            f"Raise the budget to {greatest}, or shorten or drop the rows that are over it."
        )
    return budget


# Planners for groups that cost their sum.


def _balanced(costs: list[float], parts: int) -> Groups:
    """Give each row in turn to the group that costs least, or on a tie has the fewest rows."""
    groups: list[list[int]] = [[] for _ in range(parts)]
    loads: list[tuple[float, int, int]] = [(0, 0, at) for at in range(parts)]
    for position, cost in enumerate(costs):
        load, rows, at = loads[0]
        groups[at].append(position)
        heapq.heapreplace(loads, (load + cost, rows + 1, at))
    return [*groups]


def _filled(costs: list[float], budget: float) -> Groups:
    """First fit decreasing: fill one group at a time, always with the costliest row that fits."""
    negated, end = [-cost for cost in costs], len(costs)  # `bisect` needs an ascending list.
    # A row that is still free links to itself, and one that is taken links to a later row.
    links = list(range(end + 1))
    groups: Groups = []
    while (position := _next_free(links, 0)) < end:
        group, room = [], budget
        while position < end:
            group.append(position)
            links[position], room = position + 1, room - costs[position]
            position = _next_free(links, bisect_left(negated, -room, position))
        groups.append(group)
    return groups


def _next_free(links: list[int], position: int) -> int:
    """The first free row from `position` on. It shortens the links on its way, to stay quick."""
    while links[position] != position:
        links[position] = links[links[position]]
        position = links[position]
    return position


# Planners for groups that cost their greatest cost times their rows. Among the best plans there is
# always one whose groups are runs of the sorted rows, so these only choose where to cut.


def _filled_padded(costs: list[float], budget: float) -> Groups:
    """Make each run as long as the budget allows, which gives the fewest groups."""
    edges = [0]
    while (start := edges[-1]) < len(costs):
        edges.append(start + _rows_within(budget, costs[start], len(costs) - start))
    return [range(*ends) for ends in pairwise(edges)]


def _balanced_padded(costs: list[float], parts: int) -> Groups:
    """Search for the least budget under which that many runs hold all the rows."""
    low = max(costs, default=0)
    high = low * len(costs)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        holds_all = sum(_run_sizes(costs, parts, middle)) == len(costs)
        low, high = (low, middle) if holds_all else (middle, high)
    edges = accumulate(_run_sizes(costs, parts, high), initial=0)
    return [range(*ends) for ends in pairwise(edges)]


def _run_sizes(costs: list[float], parts: int, budget: float) -> list[int]:
    """The sizes of `parts` runs within the budget, which may leave rows over.

    No run takes more than its share of the remaining rows. That loses nothing, since later rows
    are cheaper, and it keeps the last runs from being empty.
    """
    sizes, start = [], 0
    for remaining in range(parts, 0, -1):
        share = math.ceil((len(costs) - start) / remaining)
        sizes.append(_rows_within(budget, costs[start], share) if share else 0)
        start += sizes[-1]
    return sizes


def _rows_within(budget: float, cost: float, most: int) -> int:
    """How many rows of one cost the budget pays for, up to `most`."""
    return most if cost * most <= budget else int(budget // cost)
