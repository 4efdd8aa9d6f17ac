"""The cures that errors name for torch's distributions and packed sequences."""

import pytest
import torch
from torch import distributions as d
from torch.nn.utils.rnn import pack_sequence

import transferable as tr
from tests.libraries.cures.following import check_listed, refused
from tests.support import t

FOR_EACH = "one (distribution )?for each sample in a Keep.LIST field"


def test_a_distribution_with_no_batch_shape():
    prior = d.Normal(3.0, 1.0)
    with refused(r"Expand it to the rows.*Keep.WHOLE"):
        tr.take({"x": t(), "it": prior}, [1])
    assert tr.take({"x": t(), "it": prior.expand([2])}, [1])["it"].loc.tolist() == [3]
    assert tr.take({"x": t(), "it": prior}, [1], keep={"it": tr.Keep.WHOLE})["it"].loc == 3


def test_a_transform_alone():
    shifts, shared = t(1.0, 2.0), d.ExpTransform()
    with refused(f"Batch the tensors.*{FOR_EACH}. If it is the same for all.*Keep.WHOLE"):
        tr.take({"it": d.AffineTransform(shifts, 1)}, [1])
    assert d.AffineTransform(tr.take(shifts, [1]), 1)(t(0.0)).tolist() == [2]
    check_listed([d.AffineTransform(each, 1) for each in shifts])
    taken = tr.take({"x": t(), "it": shared}, [1], keep={"it": tr.Keep.WHOLE})
    assert taken["it"](t(0.0)).tolist() == [1]


def test_batch_shapes_that_differ():
    narrow, wide = d.Normal(torch.ones(1, 1), 1), d.Normal(torch.zeros(1, 2), 1)
    with refused("Call .expand on each"):
        tr.concat([narrow, wide])
    assert tr.concat([x.expand([1, 2]) for x in (narrow, wide)]).loc.tolist() == [[1, 1], [0, 0]]


def shifted(shift):
    return d.TransformedDistribution(d.Normal(t(0.0), 1), d.AffineTransform(shift, 1.0))


@pytest.mark.parametrize("join", [tr.collate, tr.concat])
@pytest.mark.parametrize(
    "parts",
    [
        [d.Bernoulli(probs=t(0.5)), d.Bernoulli(logits=t(0.5))],
        [shifted(1.0), shifted(2.0)],
        [d.Normal(t(0.0), 1), d.Laplace(t(0.0), 1)],
        [d.RelaxedOneHotCategorical(torch.tensor(n), torch.ones(1, 2)) for n in (1.0, 2.0)],
    ],
    ids=["parameters", "numbers", "classes", "temperatures"],
)
def test_distributions_that_do_not_join(join, parts):
    with refused(FOR_EACH):
        join(parts)
    check_listed([tr.take(each, 0) for each in parts])


def test_the_same_parameters_as_tensors():
    with refused("Give them the same parameters, as tensors"):
        tr.concat([shifted(1.0), shifted(2.0)])
    joined = tr.concat([shifted(t(1.0)), shifted(t(2.0))])
    assert joined.icdf(t(0.5, 0.5)).tolist() == [1, 2]


def test_a_transform_of_slices():
    def make(loc):
        slices = d.StackTransform([d.ExpTransform(), d.identity_transform], dim=-1)
        return d.TransformedDistribution(d.Normal(loc, 1), slices)

    loc = torch.arange(4.0).view(2, 2)
    with refused(f"Batch the tensors.*{FOR_EACH}"):
        tr.take(make(loc), [1])
    assert make(tr.take(loc, [1])).base_dist.mean.tolist() == [[2, 3]]
    check_listed(list(map(make, loc)))


def test_parameters_that_hide_the_batch_shape():
    class TimeMajor(d.Distribution):
        def __init__(self, steps):
            self.steps = steps
            super().__init__(steps.shape[1:], validate_args=False)

    steps = torch.arange(6).view(3, 2)
    with refused(f"Register its batching operations, or hold {FOR_EACH}"):
        tr.take(TimeMajor(steps), [1])
    check_listed(list(map(TimeMajor, steps.T)))
    tr.ops.take.register(TimeMajor)(lambda obj, rows: TimeMajor(obj.steps[:, rows]))
    assert tr.take(TimeMajor(steps), [1]).steps.tolist() == [[1], [3], [5]]


def test_an_empty_pack():
    packed = pack_sequence([t(1, 2), t(3)])
    with refused("Give each part at least one row"):
        tr.split(packed, [2, 0])
    assert [each.data.tolist() for each in tr.split(packed, [1, 1])] == [[1, 2], [3]]
