"""`ops.sample`, a type's own shortcut to one sample."""

import pytest
import torch

import transferable as tr
from transferable import forms
from transferable.testing import check_collection


class Column:
    def __init__(self, x):
        self.x = x


class Handler(tr.Handler):
    """Its `sample` shows that it was called, and so breaks the law for one."""

    def form(self, cls):
        return forms.record(cls)

    def sample(self, obj, index):
        return "shortcut", index


@pytest.fixture
def cls():
    return type("Fresh", (Column,), {})


def test_only_an_int_takes_the_shortcut_and_it_is_in_range(cls):
    tr.register_collection(cls)(Handler)
    batch = cls(torch.arange(3))
    assert tr.take({"a": batch}, -1) == {"a": ("shortcut", 2)}
    assert tr.ops.sample(batch, -2) == ("shortcut", 1)
    assert tr.take(batch, [1]).x.tolist() == [1]
    for function in (tr.take, tr.ops.sample):
        with pytest.raises(IndexError, match="out of range"):
            function(batch, 3)


def test_an_override_can_call_the_derived_sample(cls):
    tr.register_attributes(cls)
    derived = tr.ops.sample.dispatch(cls)
    tr.ops.sample.register(cls, lambda obj, index: [derived(obj, index).x.item()])
    assert tr.take(cls(torch.arange(5, 8)), 1) == [6]


def test_a_later_split_puts_the_shortcut_out_of_use(cls):
    tr.register_collection(cls)(Handler)
    tr.ops.split.register(cls, lambda obj, sizes: list(map(cls, (obj.x + 10).split(sizes))))
    assert tr.take(cls(torch.arange(3)), 1).x.item() == 11


def test_an_inherited_shortcut_does_not_bypass_a_nearer_method(cls):
    @tr.register_collection(cls)
    class Nearer(Handler):
        def split(self, obj, sizes):
            return list(map(cls, (obj.x + 10).split(sizes)))

    assert tr.take(cls(torch.arange(3)), 1).x.item() == 11


def test_check_collection_compares_the_shortcut_with_uncollate():
    tr.register_collection(Column)(Handler)
    try:
        with pytest.raises(AssertionError, match="`sample` with the index 0"):
            check_collection(Column(torch.arange(3.0)))
    finally:
        tr.unregister(Column)


def test_check_collection_finds_a_sample_with_another_frame():
    class Lengths:
        def __init__(self, x, unit):
            self.x, self.unit = x, unit

    @tr.register_collection(Lengths)
    class WithUnit(tr.Handler):
        def form(self, cls):
            return forms.Form(
                forms.Kind.RECORD,
                open=lambda obj: ({"x": obj.x}, obj.unit),
                close=lambda children, unit: cls(children["x"], unit),
            )

        def sample(self, obj, index):
            return Lengths(obj.x[index], "metres")

    check_collection(Lengths(torch.rand(3), "metres"))
    with pytest.raises(AssertionError, match="unit is lost or changed by `sample`"):
        check_collection(Lengths(torch.rand(3), "feet"))
