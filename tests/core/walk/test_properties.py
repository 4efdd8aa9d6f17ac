"""Laws over generated nestings of every handler."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.samples import MAKERS
from tests.support import same
from transferable import Keep, apply, apply_with_path, flatten, leaves, pack, transfer, unflatten

# A recipe is a plain value, or `(name of a container, recipe, recipe)`. `build` makes a batch from
# it, with `f` applied to each tensor, which gives expected values that owe nothing to a walk.
recipes = st.recursive(
    st.one_of(st.floats(-9, 9, width=16), st.sampled_from([None, "text", 7, True])),
    lambda inner: st.tuples(st.sampled_from(sorted(set(MAKERS) - {"Hybrid"})), inner, inner),
    max_leaves=10,
)


def build(recipe, f=lambda x: x):
    if isinstance(recipe, tuple):
        return MAKERS[recipe[0]](build(recipe[1], f), build(recipe[2], f))
    return f(torch.tensor([recipe])) if isinstance(recipe, float) else recipe


def numbers(recipe):
    if isinstance(recipe, tuple):
        return numbers(recipe[1]) + numbers(recipe[2])
    return [recipe] if isinstance(recipe, float) else []


@given(recipes)
def test_identity_keeps_classes_and_order(recipe):
    result = apply(lambda x: x, build(recipe))
    assert same(result, build(recipe))
    assert [leaf.item() for leaf in leaves(result)] == numbers(recipe)


@given(recipes)
def test_composition(recipe):
    result = apply(torch.neg, apply(torch.exp, build(recipe)))
    assert same(result, build(recipe, lambda x: -x.exp()))


@given(recipes)
def test_input_is_unchanged(recipe):
    batch = build(recipe)
    apply(torch.exp, batch), transfer(batch, "meta"), apply(torch.add, batch, batch), flatten(batch)
    assert same(batch, build(recipe))


@given(recipes)
def test_flatten_round_trip(recipe):
    found, structure = flatten(build(recipe))
    assert same(unflatten(structure, map(torch.exp, found)), build(recipe, torch.exp))


@given(recipes)
def test_zip_agrees_with_map(recipe):
    batch, other = build(recipe), build(recipe, torch.exp)
    assert same(apply(torch.sub, batch, other), build(recipe, lambda x: x - x.exp()))
    assert same(apply(lambda a, b, c: b, batch, other, batch), other)


@given(recipes)
def test_general_walks_agree_with_the_fast_ones(recipe):
    batch = build(recipe)
    assert same(apply_with_path(lambda _, x: -x, batch), build(recipe, torch.neg))
    # Rules that change nothing, on keys that do occur, keep the loops from their shortcuts.
    for keep in (None, dict.fromkeys(["x?", "z?", "0?"], Keep.DEVICE)):
        moved = transfer(batch, "cpu", torch.half, keep=keep)
        assert same(moved, build(recipe, torch.Tensor.half))


@given(recipes)
def test_pack_commutes_with_transfer(recipe):
    result = transfer(pack(build(recipe)), torch.double).unpack()
    assert same(result, build(recipe, torch.Tensor.double))
