"""The rows of distributions, of sparse and nested tensors, and of unknown tensor subclasses."""

import pytest
import torch
from torch import distributions as d

import transferable as tr
from tests.support import t
from transferable.testing import check_collection

B = 3


def normal(*shape):
    return d.Normal(torch.rand(B, *shape), 1.0)


class Squashed(d.TransformedDistribution):
    def __init__(self, loc):
        scaling = d.AffineTransform(torch.rand(B), torch.rand(B, 1) + 1)
        super().__init__(d.Normal(loc, 0.1), [d.TanhTransform(), scaling])


# An event has as many elements as the batch has rows, so that a mix-up keeps its shape.
DISTRIBUTIONS = {
    "normal": lambda: normal(B),
    "categorical": lambda: d.Categorical(logits=torch.rand(B, B)),
    "one-hot": lambda: d.OneHotCategorical(torch.rand(B, B)),
    "beta": lambda: d.Beta(torch.rand(B) + 1, 2.0),
    "student": lambda: d.StudentT(torch.rand(B) + 1),
    "gumbel": lambda: d.Gumbel(torch.rand(B), 1.0),
    "independent": lambda: d.Independent(normal(B), 1),
    "one covariance": lambda: d.MultivariateNormal(torch.rand(B, B), torch.eye(B) + 0.3),
    "low rank": lambda: d.LowRankMultivariateNormal(
        torch.rand(B, B), torch.rand(B, B), t(1.0, 2, 3)
    ),
    "mixture": lambda: d.MixtureSameFamily(d.Categorical(torch.rand(B, B)), normal(B)),
    "shared weights": lambda: d.MixtureSameFamily(d.Categorical(torch.rand(B)), normal(B)),
    "relaxed": lambda: d.RelaxedOneHotCategorical(torch.tensor(2.0), torch.rand(B, B)),
    "squashed": lambda: Squashed(torch.rand(B, B)),
}


@pytest.mark.parametrize("make", DISTRIBUTIONS.values(), ids=DISTRIBUTIONS)
def test_log_prob_follows_the_rows(make):
    whole = make()
    value = tr.take(whole, range(B)).sample()  # torch cannot sample with shared weights.
    expected = whole.log_prob(value)
    results = [
        ([2, 0, 2, 2], tr.take(whole, [2, 0, 2, 2])),
        (1, tr.take(whole, 1)),
        ([2], tr.split(whole, 2)[1]),
        ([2, 0, 1], tr.concat(tr.split(whole, 2)[::-1])),
        ([1, 0], tr.collate(tr.uncollate(whole)[1::-1])),
    ]
    for rows, part in results:
        assert (type(part), part.sample().shape) == (type(whole), value[rows].shape)
        torch.testing.assert_close(part.log_prob(value[rows]), expected[rows])
    check_collection(whole)
    tr.put(whole, [0], tr.take(whole, [2]))
    torch.testing.assert_close(whole.log_prob(value[[2, 1, 2]]), expected[[2, 1, 2]])


def scaled(scale):
    return d.TransformedDistribution(normal(), d.AffineTransform(0.0, scale))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (normal(), d.Laplace(torch.rand(B), 1.0)),
        (normal(2), normal(4)),
        (d.Bernoulli(t(0.5)), d.Bernoulli(logits=t(0.5))),
        (scaled(1.0), scaled(2.0)),
        [d.TransformedDistribution(normal(), d.StackTransform([d.ExpTransform()] * B).inv)] * 2,
        [d.RelaxedOneHotCategorical(t(heat), torch.ones(B, B)) for heat in (1.0, 2.0)],
        (d.Normal(0.0, 1.0), d.Normal(0.0, 1.0)),
    ],
)
def test_distributions_that_do_not_join(first, second):
    with pytest.raises(tr.StructureError, match=r"At batch\['it'\]"):
        tr.concat([{"it": first}, {"it": second}])


def dense(tensor):
    return [row.tolist() for row in (tensor.unbind() if tensor.is_nested else tensor.to_dense())]


LAYOUTS = {
    "coo": lambda: torch.eye(4).to_sparse(),
    "csr": lambda: torch.eye(4).to_sparse_csr(),
    "csc": lambda: torch.eye(4).to_sparse_csc(),
    "jagged": lambda: torch.nested.nested_tensor(
        [torch.rand(n, 2) for n in (1, 3, 0, 2)], layout=torch.jagged
    ),
    "strided nested": lambda: torch.nested.nested_tensor([torch.rand(n) for n in (1, 3, 4, 2)]),
}


@pytest.mark.parametrize("make", LAYOUTS.values(), ids=LAYOUTS)
def test_sparse_and_nested_tensors(make):
    batch = {"it": make(), "y": torch.arange(4)}
    rows = dense(batch["it"])
    for result in (
        tr.take(batch, [3, 0, 3]),
        tr.take(batch, slice(1, 3)),
        tr.split(batch, 3)[0],
        tr.concat(tr.split(batch, [1, 0, 3])[::-1]),
    ):
        assert result["it"].layout == batch["it"].layout
        assert dense(result["it"]) == [rows[at] for at in result["y"]]
    for sample in (tr.take(batch, 1), tr.uncollate(batch)[1]):
        assert sample["it"].to_dense().tolist() == rows[1]


def test_compressed_samples_are_refused():
    with pytest.raises(tr.StructureError, match="to_sparse_coo"):
        tr.collate([LAYOUTS["csr"]()] * 2)


class Tagged(torch.Tensor):
    pass


def tagged(tag):
    tensor = t().as_subclass(Tagged)
    tensor.tag = tag
    return tensor


def test_an_unknown_subclass_does_not_lose_attributes_in_silence():
    batch = tr.collate([tagged("a"), tagged("a")])
    results = [batch, *tr.split(batch, 1), tr.take(batch, 0), tr.concat([batch, batch])]
    assert {(type(each), each.tag) for each in results} == {(Tagged, "a")}
    for call in (
        lambda: tr.collate([[tagged("a")], [tagged("b")]]),
        lambda: tr.concat([(tagged("a"),), (tagged("b"),)]),
        lambda: tr.split((tagged(["a", "b"]),), 1),
        lambda: tr.take((tagged(["a", "b"]),), [1]),
    ):
        with pytest.raises(tr.StructureError, match=r"At batch\[0\]: this Tagged"):
            call()


def test_jagged_fields_keep_their_ragged_dimension_and_share_their_offsets():
    samples = [torch.rand(3, n) for n in (2, 1, 4)]
    x = torch.nested.nested_tensor(samples, layout=torch.jagged)
    batch = {"x": x, "y": x * 2}
    results = {
        (2, 0): tr.take(batch, [2, 0]),
        (1,): tr.take(batch, [1]),
        (1, 2): tr.split(batch, [1, 2])[1],
        (2, 0, 1): tr.concat(tr.split(batch, 2)[::-1]),
    }
    for rows, part in results.items():
        assert part["x"].shape[1] == 3
        expected = [samples[at] * samples[at] * 2 for at in rows]
        assert dense(part["x"] * part["y"]) == [each.tolist() for each in expected]


def jagged_rows(*lengths):
    return torch.nested.nested_tensor([torch.ones(n) for n in lengths], layout=torch.jagged)


def test_jagged_samples_are_refused_with_a_cure():
    samples = [{"x": jagged_rows(1, 2)}, {"x": jagged_rows(2, 3)}]
    with pytest.raises(tr.StructureError, match=r"batch\['x'\].*Keep.LIST"):
        tr.collate(samples)
    assert tr.collate(samples, keep={"x": tr.Keep.LIST})["x"][1] is samples[1]["x"]
    with pytest.raises(tr.StructureError, match="has one batch dimension"):
        tr.stack(samples)


def test_a_jagged_field_does_not_hide_the_error_of_another():
    with pytest.raises(tr.StructureError, match="the batch size is unclear"):
        tr.batch_size({"x": jagged_rows(1, 2), "y": torch.ones(3)})
