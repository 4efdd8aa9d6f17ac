"""How Python's and torch's own containers and records are opened and rebuilt."""

import array
import enum
import functools
import pickle
import sqlite3
import time
from collections import ChainMap, OrderedDict, UserDict, UserString, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

import attrs
import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

from tests import samples
from tests.samples import MAKERS, Wrapped
from tests.support import all_meta, paths, same, t
from transferable import (
    Keep,
    RebuildError,
    RegistrationError,
    apply,
    flatten,
    leaves,
    register_attributes,
    transfer,
    unflatten,
)
from transferable.testing import check_collection

every_type = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


@every_type
def test_map_gives_what_the_constructor_would(make):
    x, y = t(1.0), t(2.0)
    batch = make(x, y)
    result = apply(torch.neg, batch)
    assert type(result) is type(batch)
    assert [leaf.item() for leaf in leaves(result)] == [-1, -2]
    assert same(result, make(-x, -y))
    assert all(a is b for a, b in zip(leaves(batch), (x, y), strict=True))


@every_type
def test_contents_count_as_fields(make):
    assert same(apply(lambda n: n + 1, make(10, 20), on=int), make(11, 21))


@every_type
def test_obeys_the_laws(make):
    check_collection(make(t(1.0), t(2, 3)))


@every_type
def test_structure_survives_pickle(make):
    found, structure = flatten(make(t(1.0), [t(2.0), "text"]))
    loaded = pickle.loads(pickle.dumps(structure))
    assert loaded == structure
    assert same(unflatten(loaded, found), make(t(1.0), [t(2.0), "text"]))


def test_container_state_is_kept():
    def moved(name):
        return transfer(MAKERS[name](t(), t()), "meta")

    assert (
        moved("list subclass").tag == moved("tuple subclass").tag == moved("Mapping").tag == "tag"
    )
    assert moved("dict subclass").name == "name"
    assert moved("namedtuple subclass").unit == "m"
    assert (moved("deque").maxlen, moved("deque subclass").maxlen) == (5, 3)
    assert moved("defaultdict").default_factory is moved("Lists").default_factory is list
    assert moved("Caseless")["X"].is_meta


@pytest.mark.parametrize("name", ["SelfDict", "MirrorDict", "ForwardingDict", "Hybrid"])
def test_attribute_and_item_stay_one_object(name):
    calls = []
    result = apply(lambda x: calls.append(x) or -x, MAKERS[name](t(1.0), t(2.0)))
    assert result.x is result["x"]
    assert result.x.item() == -1
    assert len(calls) == 2


def test_a_dict_that_is_its_own_attributes_stays_so():
    result = transfer(samples.SelfDict(x=t()), "meta")
    result.added = 1
    assert result["added"] == 1


def test_ordered_dict_keeps_its_moved_order_and_metadata():
    state = torch.nn.BatchNorm1d(2).state_dict()
    state.move_to_end("weight")
    for result in (transfer(state, "meta"), apply(torch.add, state, state)):
        assert list(result) == list(state)
        assert result._metadata == state._metadata
    assert apply(lambda n: n + 1, state, on=int)._metadata[""]["version"] == 2


def test_tensor_attribute_of_a_container_moves_beside_an_item_of_its_name():
    batch = OrderedDict(scale=t(1.0))
    batch.scale = t(2.0)
    result = apply(torch.add, batch, batch)
    assert (result["scale"].item(), result.scale.item()) == (2, 4)
    assert transfer(batch, "meta").scale.is_meta
    assert paths(batch) == ["['scale']", ".scale"]


def test_wrapper_results_share_no_storage_with_the_input():
    class Ordered(UserDict):
        def __init__(self):
            self.order = []
            super().__init__()

        def __setitem__(self, key, value):
            self.order.append(key)
            super().__setitem__(key, value)

    batch = Ordered()
    transfer(batch, "meta")["new"] = 1
    assert (batch.data, batch.order) == ({}, [])


def test_wrapper_with_links_to_its_parent():
    parent = Wrapped("root", {})
    child = parent._inner["child"] = Wrapped(parent, {"n": 1})
    assert child.tag is parent
    assert transfer({"x": t(), "config": parent}, "meta")["config"]["child"]["n"] == 1


def test_a_lazy_sequence_is_not_iterated():
    class Windows(Sequence):
        def __init__(self, data):
            self.data, self.length = data, 10**9

        def __len__(self):
            return self.length

        def __getitem__(self, index):
            raise AssertionError("iterated")

    result = apply(lambda x: -x, Windows(t(1.0)), on=(torch.Tensor, int))
    assert (result.data.item(), result.length) == (-1, 10**9)


def test_extension_collection_is_kept_if_unchanged_and_else_explained():
    connection = sqlite3.connect(":memory:")
    connection.row_factory = sqlite3.Row
    row = connection.execute("select 1, 'a'").fetchone()
    connection.close()
    assert transfer([row], "meta")[0] is row
    with pytest.raises(RebuildError, match=r"batch\[0\].*register_leaf"):
        apply(lambda n: n + 1, [row], on=int)


def test_virtual_mapping():
    @Mapping.register
    class Virtual:
        def __init__(self, inner):
            self.inner = inner

        __getitem__ = lambda self, key: self.inner[key]  # noqa: E731
        __iter__ = lambda self: iter(self.inner)  # noqa: E731
        __len__ = lambda self: len(self.inner)  # noqa: E731

    assert paths(Virtual({"a": t()})) == ["['a']"]


class Color(enum.Enum):
    RED = (1, 2)


@pytest.mark.parametrize(
    "value",
    [
        *("text", b"raw", bytearray(2), memoryview(b"a"), UserString("a"), range(3)),
        *(torch.Size([2]), {1}, frozenset([1]), Color.RED, samples.Plain, np.ones(2)),
        *(array.array("i", [1]), time.gmtime(0), object(), None, torch.float32),
    ],
    ids=lambda value: type(value).__name__,
)
def test_leaves_are_left_alone(value):
    assert transfer([t(), value], "meta")[1] is value
    assert apply(lambda n: n + 1, [value], on=int)[0] is value


def test_return_types():
    result = transfer(torch.rand(2, 3).max(0), torch.half)
    assert type(result) is torch.return_types.max
    assert (result.values.dtype, result.indices.dtype) == (torch.half, torch.long)
    assert paths(result) == [".values", ".indices"]
    check_collection(torch.rand(3).sort())


def test_packed_sequence_keeps_batch_sizes_on_the_host():
    packed = pack_sequence([t(1.0), t(2.0, 3.0)], enforce_sorted=False)
    for moved in (transfer(packed, "meta", strict=True), apply(lambda x: x.to("meta"), packed)):
        assert moved.batch_sizes is packed.batch_sizes
        assert moved.data.is_meta
        assert moved.sorted_indices.is_meta
    assert unpack_sequence(transfer(packed, torch.half))[1].tolist() == [2, 3]
    check_collection(packed)


def test_no_hook_converter_or_validator_runs():
    calls = []

    @dataclass(frozen=True)
    class Hooked:
        x: torch.Tensor

        def __post_init__(self):
            calls.append("post_init")
            object.__setattr__(self, "twice", self.x * 2)
            object.__setattr__(self, "rows", len(self.x))

    @attrs.define
    class Converted:
        x: torch.Tensor = attrs.field(
            converter=lambda x: calls.append("convert") or x,
            validator=lambda *_: calls.append("validate"),
        )

    batch = [Hooked(t()), Converted(t())]
    calls.clear()
    moved = transfer(batch, "meta")
    assert not calls
    assert moved[0].twice.is_meta
    assert moved[1].x.is_meta
    assert apply(lambda n: n + 1, batch, on=int)[0].rows == 2


@pytest.mark.parametrize("slots", [False, True])
def test_unset_fields_stay_unset(slots):
    @dataclass(slots=slots)
    class Partial:
        x: torch.Tensor
        later: torch.Tensor = field(init=False)

    batch = Partial(t())
    assert not hasattr(transfer(batch, "meta"), "later")
    assert not hasattr(apply(torch.add, batch, batch), "later")
    batch.later = t()
    assert transfer(batch, "meta").later.is_meta


def test_a_default_that_is_read_from_the_class_is_moved():
    @dataclass
    class Weighted:
        weight: torch.Tensor = field(init=False, default=t())

    assert transfer(Weighted(), "meta").weight.is_meta
    assert not Weighted.weight.is_meta


def test_other_state_is_searched_for_tensors_only():
    batch, other = samples.Plain(1, 2), samples.Plain(3, 4)
    batch.extra, other.extra = {"w": t(1.0), "ids": [1]}, {"w": t(2.0), "ids": [1, 2]}
    batch.loop = []
    batch.loop.append(batch.loop)
    result = apply(lambda a, b: a + b, batch, other, on=(int, torch.Tensor))
    assert (result.x, result.extra["w"].item(), result.extra["ids"]) == (4, 3, [1])
    assert result.loop is batch.loop


@pytest.mark.parametrize("slots", [False, True])
def test_attrs_caches_are_dropped(slots):
    @attrs.frozen(slots=slots, cache_hash=True)
    class Cached:
        n: int

        @functools.cached_property
        def twice(self):
            return self.n * 2

    batch = Cached(1)
    assert (batch.twice, hash(batch)) == (2, hash(Cached(1)))
    result = apply(lambda n: n + 1, batch, on=int)
    assert (result.twice, hash(result)) == (4, hash(Cached(2)))


def test_property_setters_do_not_run():
    @register_attributes
    class Guarded:
        def __init__(self):
            vars(self)["x"] = t()

        x = property(lambda self: vars(self)["x"], lambda self, value: 1 / 0)

    assert transfer(Guarded(), "meta").x.is_meta


@pytest.mark.parametrize("base", [dict, list, deque, defaultdict, tuple])
def test_register_attributes_keeps_the_items_of_a_container(base):
    cls = register_attributes(type("Both", (base,), {}))
    items = {"a": t()} if issubclass(base, dict) else [t()]
    batch = cls(None, items) if base is defaultdict else cls(items)
    batch.count = 1
    assert all_meta(transfer(batch, "meta"))
    assert apply(lambda n: n + 1, batch, on=int).count == 2


def test_distributions():
    d = torch.distributions
    affine = d.AffineTransform(t(), t(), cache_size=1)
    flow = d.TransformedDistribution(
        d.Normal(t(), t()), [affine, d.ExpTransform().inv.inv, affine.inv]
    )
    mixture = d.MixtureSameFamily(d.Categorical(t()), d.Normal(t(), t()))
    gaussian = d.MultivariateNormal(t(), covariance_matrix=torch.eye(2))
    for each in (
        flow,
        mixture,
        gaussian,
        d.Independent(d.Bernoulli(logits=t()), 1),
        d.Beta(t(), t()),
    ):
        value = each.sample()
        expected = each.log_prob(value)
        check_collection(each)
        moved = transfer(each, torch.double, strict=True)
        assert moved.sample().dtype == torch.double
        torch.testing.assert_close(moved.log_prob(value.double()).float(), expected)
        assert each.sample().dtype == torch.float


def test_distribution_drops_lazy_caches_and_keeps_real_parameters():
    coin = torch.distributions.Bernoulli(logits=t(1.0, 2.0))
    assert coin.probs[0] > 0.5
    assert paths(coin) == [".logits"]
    flipped = apply(lambda logits: -logits[:1], coin)
    assert flipped.probs[0] < 0.5
    assert flipped._param is flipped.logits
    assert flipped.batch_shape == (1,)


@pytest.mark.parametrize("cls", [samples.Parallel, samples.Caseless, lambda **kw: ChainMap({}, kw)])
def test_mappings_pair_by_key_however_they_store_it(cls):
    assert dict(apply(max, cls(a=1, b=2), cls(b=20, a=10), on=int)) == {"a": 10, "b": 20}
    assert dict(apply(max, cls(a=1), {"a": 5}, on=int)) == {"a": 5}
    assert dict(apply(str.upper, cls(a="x"), on=str)) == {"a": "X"}


def test_a_chain_map_keeps_its_layers():
    result = transfer(ChainMap({"a": t()}, {"a": t(), "b": 1}), "meta")
    assert [list(layer) for layer in result.maps] == [["a"], ["a", "b"]]
    assert result.maps[1]["a"].is_meta


def test_the_storage_of_a_record_that_is_a_collection_is_a_field():
    @dataclass
    class Both(Wrapped):
        _inner: Annotated[dict, Keep.DEVICE]

    assert transfer(Both({"a": t()}), "meta", torch.half)["a"].is_cpu


def test_a_field_behind_a_descriptor():
    @dataclass
    class Checked:
        x: Annotated[torch.Tensor, Keep.DTYPE] = property(  # noqa: RUF009
            lambda self: self._x, lambda self, value: setattr(self, "_x", value)
        )

    result = transfer(Checked(t()), "meta", torch.half)
    assert (result.x.is_meta, result.x.dtype, paths(result)) == (True, torch.float, [".x"])


def test_register_attributes_refuses_contents_that_it_would_lose():
    with pytest.raises(RegistrationError, match="register_collection"):
        register_attributes(type("Tags", (set,), {}))


def test_distribution_parameters_that_are_one_tensor_stay_two_parameters():
    x, gamma = t(1.0), torch.distributions.Gamma
    assert apply(torch.add, gamma(x, x), gamma(x * 3, x * 5)).rate.item() == 6
