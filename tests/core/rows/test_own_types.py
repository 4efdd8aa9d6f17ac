"""The row functions on types that users describe."""

import pytest
import torch

import transferable as tr
from tests.support import t
from transferable import StructureError, forms
from transferable.testing import check_collection


class Sized:
    def __init__(self, x, size):
        self.x, self.size, self.count = x, size, x.numel()


class ByProtocol(Sized):
    def __transfer__(self, visit):
        return type(self)(visit("x", self.x), self.size)


class ByForm(Sized): ...


@tr.register_collection(ByForm)
class ByFormHandler(tr.Handler[ByForm]):
    def form(self, cls):
        return forms.Form(
            forms.Kind.RECORD,
            open=lambda obj: ({"x": obj.x}, obj.size),
            close=lambda children, size: cls(children["x"], size),
        )


@pytest.mark.parametrize("cls", [ByProtocol, ByForm])
@pytest.mark.parametrize(
    "join",
    [
        tr.concat,
        tr.collate,
        tr.stack,
        lambda both: tr.where([True, False], *both),
        lambda both: tr.put(both[0], [0, 1], both[1]),
    ],
)
def test_what_is_no_child_must_be_equal(cls, join):
    join([{"it": cls(t(1, 2), (8, 8))}, {"it": cls(t(3, 4), (8, 8))}])
    first = cls(t(1, 2), (8, 8))
    with pytest.raises(StructureError, match=r"At batch\['it'\]: the .size of this By"):
        join([{"it": first}, {"it": cls(t(3, 4), (9, 9))}])
    assert first.x.tolist() == [1, 2]


@pytest.mark.parametrize("cls", [ByProtocol, ByForm])
def test_what_the_constructor_works_out_may_differ(cls):
    assert tr.concat([cls(t(1, 2), 8), cls(t(3), 8)]).count == 3


def with_rows(**faulty):
    class Own(ByProtocol): ...

    operations = {
        "batch_size": lambda obj: len(obj.x),
        "take": lambda obj, indices: Own(obj.x[indices], obj.size),
        "concat": lambda obj, others: Own(torch.cat([obj.x, *[x.x for x in others]]), obj.size),
    }
    for name, operation in (operations | faulty).items():
        getattr(tr.ops, name).register(Own)(operation)
    return Own(t(1.0, 2.0, 3.0), 8)


def test_an_own_concat_is_not_handed_another_kind():
    with pytest.raises(StructureError, match=r"At batch\['it'\]: .*cannot be paired"):
        tr.concat([{"it": with_rows()}, {"it": t(1.0)}])


@pytest.mark.parametrize(
    ("faulty", "complaint"),
    [
        ({"concat": lambda a, b: type(a)(torch.cat([a.x, b[0].x]), 8)}, "6 samples where 9"),
        ({"take": lambda a, rows: type(a)(a.x[rows], None)}, ".size is lost"),
        ({"take": lambda a, rows: type(a)(a.x[rows].double(), 8)}, "changes a dtype"),
        ({"take": lambda a, rows: type(a)(torch.stack([a.x[i] for i in rows]), 8)}, "it raised"),
    ],
)
def test_check_collection_finds_faulty_row_operations(faulty, complaint):
    check_collection(with_rows())
    with pytest.raises(AssertionError, match=complaint):
        check_collection(with_rows(**faulty))
