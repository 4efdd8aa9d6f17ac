"""A form may say what a list holds: by a function among its `rules`, or by its `list_rule`."""

from dataclasses import replace

import pytest
import torch

import transferable as tr
from tests.support import same, t, unmarked
from transferable import Fields, Handler, Keep, Rows, StructureError, forms


class Scenes:
    def __init__(self, labels, other=None):
        self.labels, self.other = labels, other


class Cloud:
    def __init__(self, points, role="sample"):
        self.points, self.role = points, role


def by_dtype(items):
    return {torch.long: Keep.LIST, torch.float: Keep.FIELDS}.get(items[0].dtype)


def by_role(clouds):
    return {"sample": Keep.LIST, "view": Keep.FIELDS}.get(clouds[0].role)


@tr.register_collection(Scenes)
class ScenesHandler(Handler):
    def form(self, cls):
        return replace(forms.record(cls), rules={"labels": by_dtype})


@tr.register_collection(Cloud)
class CloudHandler(Handler):
    def form(self, cls):
        return replace(forms.record(cls), list_rule=by_role)


INTS, FLOATS = [t(1, 2, 3), t(4, 5, 6)], [t(1.0, 2.0, 3.0), t(4.0, 5.0, 6.0)]


def clouds(role, columns=FLOATS):
    return [Cloud(points, role) for points in columns]


@pytest.mark.parametrize(
    ("batch", "second"),
    [
        (Scenes(INTS), Scenes(INTS[1:])),
        (Scenes(FLOATS), Scenes([t(2.0), t(5.0)])),
        (Scenes(t(7, 8)), Scenes(t(8))),
        (clouds("sample"), clouds("sample")[1:]),
        ({"views": clouds("view")}, {"views": clouds("view", [t(2.0), t(5.0)])}),
    ],
    ids=["samples", "fields", "no list", "items that are samples", "items that are fields"],
)
def test_the_function_decides(batch, second):
    assert same(unmarked(tr.take(batch, [1])), second)
    assert same(unmarked(tr.concat(tr.split(batch, 1))), batch)
    assert tr.batch_size(tr.concat([batch, second])) == tr.batch_size(batch) + 1


@pytest.mark.parametrize(
    "batch",
    [Scenes([x.double() for x in FLOATS]), clouds("unknown"), Scenes(None, other=INTS)],
    ids=["None from a field's", "None from list_rule", "another field"],
)
def test_any_other_list_is_left_to_the_rule_for_rows(batch):
    with pytest.raises(StructureError, match="could hold samples or fields"):
        tr.batch_size(batch)


@pytest.mark.parametrize(
    ("holder", "samples", "fields"),
    [(Scenes, INTS, FLOATS), (lambda x: {"labels": x}, clouds("sample"), clouds("view"))],
    ids=["rules", "list_rule"],
)
def test_what_the_user_says_outranks_the_function(holder, samples, fields):
    assert tr.batch_size(holder(samples), keep={"labels": Keep.FIELDS}) == 3
    assert tr.batch_size(holder(Fields(samples))) == 3
    assert tr.batch_size(holder(fields), keep={"labels": Keep.LIST}) == 2
    assert tr.batch_size(holder(Rows(fields))) == 2
