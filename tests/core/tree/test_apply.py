"""`apply` and its kin: paths, the choice of leaves, zips, and stored hashes."""

import typing
import weakref
from abc import ABC
from collections import OrderedDict, UserDict, namedtuple
from collections.abc import Mapping, Sequence

import pytest
import torch
from torch import Tensor, nn

from tests.samples import MAKERS, Box, Frozen, Graph, Plain, Point
from tests.support import paths, same, t
from transferable import StructureError, apply, apply_with_path, detach, leaves


def test_paths_read_as_python():
    batch = Frozen(t(), {"w": [t(), Point(t(), Graph(t(), None))]})
    assert paths(batch) == [".x", ".y['w'][0]", ".y['w'][1].x", ".y['w'][1].y.x"]
    assert paths(t()) == [""]


def test_a_path_is_a_hashable_sequence_of_keys():
    first, second = (
        apply_with_path(lambda p, *_: p, {"a": [t()]}, {"a": [1]})["a"][0] for _ in "12"
    )
    assert (list(first), first[-1], len(first), repr(first)) == (["a", 0], 0, 2, "Path(['a'][0])")
    assert {first} == {second}


@typing.runtime_checkable
class HasX(typing.Protocol):
    x: int


class Even(metaclass=type("Meta", (type,), {"__instancecheck__": lambda _, v: v in (2, 4)})):
    pass


@pytest.mark.parametrize(
    "on",
    [int, (int, (str,)), int | str, typing.Optional[int], Even, typing.SupportsIndex, ()],  # noqa: UP045
)
@pytest.mark.parametrize("exclude", [(), bool, Even])
def test_selection_is_isinstance(on, exclude):
    values = [1, 2, 3, 4, True, "a", None, 2.5]
    expected = ["hit" if isinstance(v, on) and not isinstance(v, exclude) else v for v in values]
    assert apply(lambda _: "hit", values, on=on, exclude=exclude) == expected
    assert apply(lambda *_: "hit", values, values, on=on, exclude=exclude) == expected


def test_selection_by_instance_and_by_disguise():
    with_x, without_x = Box(1, 2), Box(1, 2)
    del without_x.x
    assert apply(lambda _: 0, [with_x, without_x, with_x], on=HasX) == [0, without_x, 0]
    flagged = t()
    flagged._is_param = True
    assert [x is None for x in apply(lambda _: None, [t(), flagged], on=nn.Parameter)] == [
        False,
        True,
    ]
    assert apply(lambda _: 0, [weakref.proxy(with_x)], on=Box) == [0]


def test_a_virtual_subclass_counts_from_the_moment_it_is_registered():
    class Marked(ABC):  # noqa: B024
        pass

    assert apply(str, [1], on=Marked) == [1]
    Marked.register(int)
    assert apply(str, [1], on=Marked) == ["1"]


def test_a_match_wins_over_entering_and_an_excluded_container_is_entered():
    assert apply(len, {"a": [1, 2]}, on=list) == {"a": 2}
    assert leaves({"a": [1], "b": (2,)}, on=(Sequence, Mapping), exclude=Mapping) == [[1], (2,)]


@pytest.mark.parametrize("bad", ["Tensor", [int], list[int]])
def test_bad_selectors_are_explained(bad):
    with pytest.raises(TypeError, match="on= takes what isinstance takes"):
        apply(str, [], on=bad)


def test_many_selectors():
    for index in range(100):
        cls = type(f"C{index}", (), {})
        assert apply(lambda _: 0, [cls(), 1], on=cls) == [0, 1]


def test_long_plain_lists_come_back_new_and_are_still_searched():
    ids = list(range(50))
    assert apply(torch.neg, ids) == ids
    assert apply(torch.neg, ids) is not ids
    assert apply(torch.neg, [*ids, t(1.0)])[-1].item() == -1
    assert apply(torch.add, ids, ids[::-1]) == ids
    with pytest.raises(StructureError, match=r"\[49\]"):
        apply(torch.add, ids, [*ids[1:], [t()]])


def test_zip_pairs_by_key_field_and_position():
    swapped = namedtuple("swapped", "y x")
    first = {
        "a": [t(1.0)],
        "b": Point(t(2.0), "mine"),
        "c": Point(t(3.0), 0),
        "d": Plain(t(4.0), 0),
    }
    second = OrderedDict(d=Graph(40, 1), c=[30, 1], b=swapped("theirs", 20), a=(10,))
    expected = {
        "a": [t(11.0)],
        "b": Point(t(22.0), "mine"),
        "c": Point(t(33.0), 0),
        "d": Plain(t(44.0), 0),
    }
    assert same(apply(torch.add, first, second), expected)


def test_a_selected_leaf_pairs_with_a_whole_container():
    assert apply(lambda _, other: other, [t()], [{"a": 1}]) == [{"a": 1}]


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_zip_with_none(make):
    both = make(t(1.0), None)
    assert same(apply(torch.add, both, both), make(t(2.0), None))
    for pair in ((both, make(t(), t())), (make(t(), t()), both)):
        with pytest.raises(StructureError, match="At batch"):
            apply(torch.add, *pair)


class Bag:
    def __init__(self, **items):
        self.items = items

    def __transfer__(self, visit):
        return Bag(**{key: visit(key, value) for key, value in self.items.items()})


@pytest.mark.parametrize(
    ("first", "second", "complaint"),
    [
        ({"a": t()}, {"b": t()}, r"only the first batch has \['a'\], and only another has \['b'\]"),
        ({"a": t()}, {"a": t(), "b": 1}, "only another has"),
        ([t()], [t(), t()], "1 against 2"),
        ([t()], {0: t()}, "list cannot be paired with a dict"),
        (Plain(t(), 1), {"x": t(), "y": 1}, "Plain cannot be paired"),
        (3, [t()], "int cannot be paired"),
        (None, [t()], "None"),
        ([t()], None, "None"),
        (Bag(a=t()), Bag(b=t()), "keys differ"),
        (Bag(a=t()), Bag(a=t(), b=t()), "keys differ"),
    ],
)
@pytest.mark.parametrize("copies", [1, 2])
def test_zip_mismatches_name_the_path(first, second, complaint, copies):
    with pytest.raises(StructureError, match=rf"At batch\['k'\]: .*{complaint}"):
        apply(lambda *x: x[0], {"k": first}, *[{"k": second}] * copies)


def test_zip_needs_tensor_state_on_both_sides():
    first = Plain(1, 2)
    first.extra = t()
    with pytest.raises(StructureError, match="extra"):
        apply(torch.add, first, Plain(1, 2))
    assert not hasattr(apply(torch.add, Plain(1, 2), first), "extra")


def test_detach():
    weight = t().requires_grad_()
    result = detach(Frozen(weight * 2, [weight]))
    assert [leaf.requires_grad for leaf in leaves(result, on=Tensor)] == [False, False]


class LikeFrozendict(dict):
    __slots__ = ("_hash",)

    def __init__(self, **items):
        super().__init__(items)
        self._hash = -1

    def __hash__(self):
        if self._hash == -1:
            object.__setattr__(self, "_hash", hash(frozenset(self.items())))
        return self._hash


class HashStartsAsNone(UserDict):
    _hash = None

    def __hash__(self):
        if self._hash is None:
            self._hash = hash(frozenset(self.items()))
        return self._hash


class HashStartsUnset(UserDict):
    def __hash__(self):
        if not hasattr(self, "_hash"):
            self._hash = hash(frozenset(self.items()))
        return self._hash


@pytest.mark.parametrize("cls", [LikeFrozendict, HashStartsAsNone, HashStartsUnset])
def test_a_hash_that_was_read_is_computed_again(cls):
    frozen = cls(n=1)
    before = hash(frozen)
    assert hash(apply(lambda n: n + 1, frozen, on=int)) == hash(cls(n=2))
    assert hash(frozen) == before


def test_an_attribute_that_a_hash_only_reads_is_kept():
    class Commit(dict):
        def __hash__(self):
            return hash(self.content_hash)

    commit = Commit(x=t())
    commit.content_hash = "abc"
    assert apply(torch.neg, commit).content_hash == "abc"
