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


class Ragged:
    def __init__(self, values, lengths, unit="m"):
        self.values, self.lengths, self.unit = values, lengths, unit
        self.longest = max(lengths.tolist(), default=0)


def ragged(form, *lengths, unit="m"):
    """Its operations forget the unit."""

    class Own(Ragged): ...

    class Operations(tr.Handler):
        def batch_size(self, obj):
            return len(obj.lengths)

        def take(self, obj, indices):
            rows = obj.values.split(obj.lengths.tolist())
            return Own(
                torch.cat([rows[0][:0], *(rows[at] for at in indices)]), obj.lengths[indices]
            )

        def concat(self, obj, others):
            parts = [(each.values, each.lengths) for each in (obj, *others)]
            return Own(*map(torch.cat, zip(*parts, strict=True)))

    if form:
        Operations.form = lambda self, cls: form(cls)
    tr.register_collection(Own)(Operations)
    return Own(torch.rand(sum(lengths)), t(*lengths), unit)


def by_hand(cls):
    def open_(obj):
        return {"values": obj.values, "lengths": obj.lengths}, None

    return forms.Form(forms.Kind.RECORD, open_, lambda children, _: cls(**children))


def test_a_put_leaves_no_attribute_that_describes_the_old_rows():
    buffer = ragged(by_hand, 2, 2, 1)
    tr.put(buffer, [0, 1], type(buffer)(torch.ones(4), t(4, 0)))
    assert (buffer.lengths.tolist(), buffer.longest) == ([4, 0, 1], 4)


def test_a_put_needs_a_form():
    buffer = ragged(None, 1, 1)
    with pytest.raises(StructureError, match="a `form` or a `put`"):
        tr.put(buffer, [0], tr.take(buffer, [1]))


def test_check_collection_finds_state_that_a_record_loses():
    batch = ragged(lambda cls: forms.record(cls, ("values", "lengths")), 1, 2, 3, unit="Hz")
    with pytest.raises(AssertionError, match=r"\.unit is lost"):
        check_collection(batch)


def test_a_refusal_says_how_to_go_on():
    images, targets = zip(*[(torch.rand(3, 2, 2), {"y": t(n)}) for n in range(3)], strict=True)
    with pytest.raises(StructureError, match=r"keep=\{0: Keep.LIST, 1: Keep.LIST\}"):
        tr.split((images, targets), 2)
    with pytest.raises(StructureError, match="Call to_torch"):
        tr.where([True, False], t(), t().numpy())
