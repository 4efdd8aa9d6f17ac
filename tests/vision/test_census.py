"""Other libraries' everyday batches, against what those libraries make of the same samples.

`nox -s vision` runs these with the newest release of each library, to show what a release breaks.
"""

import pytest
import torch
from torchvision.tv_tensors import BoundingBoxes, set_return_type

import transferable as tr
from tests.support import offered
from tests.vision.census import (  # noqa: F401 (each module adds its cases)
    from_diffusers,
    from_monai,
    from_pyg,
    from_timm,
    from_torch,
    from_torchvision,
    from_transformers,
)
from tests.vision.census.cases import CASES
from tests.vision.census.contents import contents, differences, tensors

pytestmark = pytest.mark.usefixtures("one_thread")
at_every_size = pytest.mark.parametrize("ids", [[*range(n)] for n in (1, 2, 3, 4)], ids=len)


def for_cases(where=lambda case: True):
    chosen = {name: case for name, case in CASES.items() if where(case)}
    return pytest.mark.parametrize("case", chosen.values(), ids=chosen)


@at_every_size
@for_cases(lambda case: not case.refused_at)
@torch.no_grad()
def test_the_row_functions_give_what_the_library_makes_of_those_samples(case, ids):
    build, keep = case.builder(), case.keep
    batch, turned = build(ids), [*ids[1:], ids[0]]
    assert tr.batch_size(batch, keep=keep) == len(ids)
    taken = tr.take(batch, turned, keep=keep)
    assert differences(taken, build(turned)) == []

    parts = tr.split(batch, 3, keep=keep)
    alone = [build(ids[start : start + 3]) for start in range(0, len(ids), 3)]
    assert differences(parts, alone) == []
    assert differences(tr.concat([*alone, build([0])], keep=keep), build([*ids, 0])) == []

    samples = [sample for n in ids for sample in tr.uncollate(build([n]), keep=keep)]
    assert differences(tr.uncollate(batch, keep=keep), samples) == []


@for_cases(lambda case: not case.refused_at)
@torch.no_grad()
def test_the_samples_differ_enough_for_a_misplaced_one_to_show(case):
    build = case.builder()
    assert differences(build([0, 1]), build([1, 0]))


@at_every_size
@for_cases(lambda case: case.keep is not None)
def test_the_refusal_offers_the_line_that_is_right(case, ids):
    assert case.keep in offered(tr.batch_size, case.builder()(ids))


@at_every_size
@for_cases(lambda case: case.refused_at)
def test_a_field_with_several_rows_for_each_sample_is_refused(case, ids):
    with pytest.raises(tr.StructureError, match=f"size is unclear: .*{case.refused_at}"):
        tr.take(case.builder()(ids), [0])


@for_cases()
def test_a_move_reaches_every_tensor(case):
    batch = case.builder()([0, 1, 2])
    moved = tr.transfer(batch, "meta")
    assert contents(moved).keys() == contents(batch).keys()
    assert [path for path, x in tensors(moved).items() if not x.is_meta] == []
    assert differences(batch, case.builder()([0, 1, 2])) == []


@for_cases()
def test_a_cast_changes_the_floats_but_no_boxes(case):
    batch = case.builder()([0, 1, 2])
    expected = tensors(batch)
    with set_return_type("TVTensor"):
        for path, x in expected.items():
            if x.is_floating_point() and not isinstance(x, BoundingBoxes):
                expected[path] = x.bfloat16()
    assert differences(tensors(tr.transfer(batch, torch.bfloat16)), expected) == []


@for_cases()
def test_detach_reaches_every_tensor(case):
    batch = case.builder()([0, 1, 2])
    for x in tensors(batch).values():
        x.requires_grad_(x.is_floating_point())
    detached = tr.detach(batch)
    assert [path for path, x in tensors(detached).items() if x.requires_grad] == []
    assert differences(detached, batch) == []
