"""The row functions on torch's distributions."""

import pytest
import torch
from torch import distributions as d
from torch.testing import assert_close

import transferable as tr


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize(
    "make",
    [
        lambda n: d.RelaxedBernoulli(torch.rand(n) + 0.5, torch.rand(n)),
        lambda n: d.RelaxedBernoulli(torch.rand(n, 1) + 0.5, torch.rand(n, 3)),
        lambda n: d.RelaxedBernoulli(torch.rand(3) + 0.5, torch.rand(n, 3)),
        lambda n: d.Independent(d.RelaxedBernoulli(torch.tensor([2.0]), torch.rand(n, 3)), 1),
        lambda n: d.RelaxedOneHotCategorical(torch.tensor(2.0), torch.rand(n, 3)),
        lambda n: d.Wishart(torch.rand(n) + 9, torch.eye(2) * torch.arange(1, n + 1).view(n, 1, 1)),
    ],
)
def test_every_parameter_follows_the_rows(make, size):
    torch.manual_seed(0)
    whole, rows = make(size), [size - 1, 0, size - 1]
    value = whole.sample()
    expected = whole.log_prob(value)
    samples, parts = tr.uncollate(whole), tr.split(whole, 1)
    buffer = tr.take(whole, [0, 0, 0])
    tr.put(buffer, [0, 2], tr.take(whole, [-1, -1]))
    for result in (
        buffer,
        tr.take(whole, rows),
        tr.collate([samples[row] for row in rows]),
        tr.concat([parts[row] for row in rows]),
    ):
        assert result.sample().shape == value[rows].shape
        assert_close(result.log_prob(value[rows]), expected[rows])
    assert samples[0].sample().shape == value.shape[1:]


def test_wisharts_collate_into_one_that_samples():
    batch = tr.collate([d.Wishart(torch.tensor(df), torch.eye(2)) for df in (9.0, 12.0)])
    assert (batch.sample().shape, batch.mean[:, 0, 0].tolist()) == ((2, 2, 2), [9, 12])


def test_a_put_drops_cached_parameters_and_keeps_the_dtype():
    buffer = d.Bernoulli(logits=torch.zeros(2))
    assert buffer.probs.tolist() == [0.5, 0.5]
    tr.put(buffer, [1], d.Bernoulli(logits=torch.tensor([99.0], dtype=torch.double)))
    assert (buffer.probs.tolist(), buffer.probs.dtype) == ([0.5, 1], torch.float)
