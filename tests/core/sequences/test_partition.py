import math
from fractions import Fraction
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import transferable as tr
from tests.support import same, t
from transferable import StructureError, partition

# Sums of quarters are exact in floats.
QUARTERS = st.integers(0, 80).map(lambda n: n / 4)
COSTS = st.lists(st.integers(0, 20), max_size=30) | st.lists(QUARTERS, max_size=30)
FEW_COSTS = st.lists(st.integers(0, 20) | QUARTERS, min_size=1, max_size=6)


def planned(costs, **options):
    """The groups as lists, after checking what holds for every plan."""
    groups = partition(costs, **options)
    assert all(rows.dtype is torch.long and rows.is_cpu for rows in groups)
    listed = [rows.tolist() for rows in groups]
    assert sorted(row for rows in listed for row in rows) == list(range(len(costs)))
    assert all(rows == sorted(rows) for rows in listed)
    assert not len(costs) or max(costs[row] for row in listed[0]) == max(costs)
    return listed


def cost_of(rows, costs, padded=False):
    own = [costs[row] for row in rows]
    return max(own, default=0) * len(own) if padded else sum(own)


def every_plan(rows, parts):
    for choice in product(range(parts), repeat=rows):
        yield [[row for row in range(rows) if choice[row] == part] for part in range(parts)]


def lengths(count, seed):
    return torch.randint(10, 2001, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


@given(COSTS, st.integers(20, 60), st.booleans())
def test_each_group_is_within_the_budget_and_no_two_could_be_one(costs, budget, padded):
    groups = planned(costs, budget=budget, padded=padded)
    assert all(rows and cost_of(rows, costs, padded) <= budget for rows in groups)
    pairs = [a + b for at, a in enumerate(groups) for b in groups[:at]]
    assert all(cost_of(rows, costs, padded) > budget for rows in pairs)


@given(COSTS, st.integers(1, 8), st.booleans())
def test_there_are_that_many_parts_and_none_is_needlessly_empty(costs, parts, padded):
    groups = planned(costs, parts=parts, padded=padded)
    assert (len(groups), sum(map(bool, groups))) == (parts, min(parts, len(costs)))


@given(COSTS, st.integers(1, 8))
def test_parts_differ_by_at_most_one_rows_cost(costs, parts):
    sums = [cost_of(rows, costs) for rows in planned(costs, parts=parts)]
    assert max(sums) - min(sums) <= max(costs, default=0)


@given(FEW_COSTS, st.integers(1, 3))
def test_no_plan_has_a_cheaper_greatest_padded_part(costs, parts):
    def greatest(groups):
        return max(cost_of(rows, costs, padded=True) for rows in groups)

    best = min(map(greatest, every_plan(len(costs), parts)))
    assert greatest(planned(costs, parts=parts, padded=True)) == best


@given(st.lists(st.integers(0, 20), min_size=1, max_size=5), st.integers(20, 60))
def test_no_plan_has_fewer_padded_groups(costs, budget):
    fewer = len(planned(costs, budget=budget, padded=True)) - 1
    for groups in every_plan(len(costs), fewer):
        assert any(cost_of(rows, costs, padded=True) > budget for rows in groups)


@pytest.mark.parametrize(("count", "seed"), [(512, 0), (512, 1), (512, 2), (100_000, 0)])
def test_a_budget_takes_at_most_three_percent_more_groups_than_the_least(count, seed):
    costs = lengths(count, seed)
    groups = planned(costs, budget=4096)
    assert max(cost_of(rows, costs) for rows in groups) <= 4096
    assert len(groups) <= 1.03 * math.ceil(sum(costs) / 4096)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_the_largest_of_eight_parts_is_near_the_mean(seed, padded):
    costs = lengths(512, seed)
    parts = [cost_of(rows, costs, padded) for rows in planned(costs, parts=8, padded=padded)]
    # A padded part grows by a whole row of its width, which is a fortieth of the widest part.
    assert max(parts) <= (1.03 if padded else 1.01) * sum(parts) / 8


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("cost", [0, 0.1, 3])
def test_equal_rows_are_shared_out_evenly(cost, padded):
    assert list(map(len, planned([cost] * 9, parts=4, padded=padded))) == [3, 2, 2, 2]


@pytest.mark.parametrize("padded", [False, True])
def test_an_infinite_budget_gives_one_group(padded):
    assert planned([3, 0, 5], budget=math.inf, padded=padded) == [[0, 1, 2]]


@pytest.mark.parametrize(
    "convert",
    [
        tuple,
        iter,
        torch.tensor,
        lambda costs: torch.tensor(costs, dtype=torch.bfloat16, requires_grad=True),
        lambda costs: list(torch.tensor(costs)),
        lambda costs: np.array(costs, np.uint8),
        lambda costs: list(np.array(costs, np.uint8)),
        lambda costs: list(map(Fraction, costs)),
    ],
)
def test_the_type_of_the_costs_does_not_change_the_plan(convert):
    costs = [200, 100, 200, 60, 250, 100]
    for options in ({"parts": np.int64(2)}, {"budget": torch.tensor(400)}):
        assert same(partition(convert(costs), **options), partition(costs, **options))


def test_the_groups_are_indices_for_take():
    batch = {"n": t(2, 7, 3, 5, 1), "text": list("abcde")}
    groups = partition(batch["n"], budget=9)
    parts = [tr.take(batch, rows) for rows in groups]
    assert [part["text"] for part in parts] == [["a", "b"], ["c", "d", "e"]]
    assert same(tr.take(tr.concat(parts), torch.cat(groups).argsort()), batch)


@pytest.mark.parametrize("cost", [-1, math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("options", [{"parts": 2}, {"budget": 9}])
@pytest.mark.parametrize("convert", [list, torch.tensor, np.array])
def test_a_bad_cost_is_refused_with_its_row(cost, options, convert):
    with pytest.raises(StructureError, match=rf"cost of row 1 is {cost}, and must be finite"):
        partition(convert([3, cost, 2]), **options)


def test_a_row_that_is_over_the_budget_is_refused():
    with pytest.raises(StructureError, match=r"row 2 costs 12, .*Raise the budget to 12, or"):
        partition([3, 10, 12], budget=9)
    assert planned([3, 10, 12], budget=12) == [[2], [1], [0]]
    assert planned([3], budget=9) == [[0]]


def test_costs_that_are_no_numbers_are_refused():
    mask, rows = t([1, 1], [1, 0]), [[5, 6], [7]]
    with pytest.raises(StructureError, match=r"the shape \[2, 2\]\. .*pass mask\.sum\(1\)"):
        partition(mask, parts=2)
    with pytest.raises(TypeError, match=r"row 0 is \[5, 6\], .* such as the row's length"):
        partition(rows, parts=2)
    assert planned(mask.sum(1), parts=2) == planned([*map(len, rows)], parts=2) == [[0], [1]]
    for costs in ([1, None], "12", [1j]):
        with pytest.raises(TypeError, match="must be a real number"):
            partition(costs, parts=2)
    for costs in ({"ids": mask}, {1, 2}, 7, None):
        with pytest.raises(TypeError, match="costs must be a list, tensor or array"):
            partition(costs, parts=2)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({}, TypeError, "either parts= or budget="),
        ({"parts": 2, "budget": 9}, TypeError, "either parts= or budget="),
        ({"parts": 1.5}, TypeError, "parts must be an int"),
        ({"parts": 0}, StructureError, "into 0 parts"),
        ({"parts": 10**9}, StructureError, "cannot be split"),
        ({"budget": "9"}, TypeError, "budget must be a number"),
        ({"budget": 0}, StructureError, "more than 0"),
        ({"budget": math.nan}, StructureError, "more than 0"),
    ],
)
def test_bad_options_are_refused(options, error, text):
    with pytest.raises(error, match=text):
        partition([1, 2], **options)
