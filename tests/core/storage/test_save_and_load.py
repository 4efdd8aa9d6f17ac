"""What `save` stores and `load` gives back, with and without the classes."""

import enum
import gc
import json
import math
import pickle
import sys
import weakref
from collections import ChainMap, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, field, make_dataclass
from functools import cached_property
from multiprocessing.reduction import ForkingPickler
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Annotated, Any, AnyStr, Generic

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import transferable as tr
from tests import samples
from tests.core.storage.files import Color, Rights, every_kind, metadata_of, reloaded
from tests.samples import MAKERS, Frozen, Graph, Plain, Point
from tests.support import same, t
from transferable import Fields, Keep, RebuildError, Rows, load, save

STORED = Path(__file__).parent.with_name("stored") / "batch-0.4.safetensors"
SAMPLE_CLASSES = [type(make(1, 2)) for make in MAKERS.values()]

DTYPES = [
    *(torch.bool, torch.uint8, torch.int16, torch.int64, torch.half, torch.bfloat16),
    *(torch.float, torch.double, torch.cfloat, torch.cdouble),
]
VIEWS = [lambda x: x, lambda x: x.T, lambda x: x[1:], lambda x: x[0, 1], lambda x: x[:0, ::2]]
keys = st.one_of(
    st.sampled_from(["dict", "tensor", "item", "a.b", "a", "b", "", "__metadata__", "../up"]),
    st.text(),
    st.integers(),
    st.binary(max_size=3),
    st.tuples(st.text(max_size=2), st.none()),
)
leaves = st.one_of(
    st.builds(
        lambda start, dtype, view: view((torch.arange(6) + start).view(2, 3).to(dtype)),
        st.integers(0, 99),
        st.sampled_from(DTYPES),
        st.sampled_from(VIEWS),
    ),
    st.builds(
        lambda dtype, view: view(np.arange(6).reshape(2, 3).astype(dtype)),
        st.sampled_from(["?", "u2", "i8", "f2", "f8", "c16", ">f4", "U3", "S2", "M8[s]", "O"]),
        st.sampled_from(VIEWS[:3] + VIEWS[4:]),
    ),
    keys,
    st.floats(allow_nan=False),
    st.sampled_from([True, None, Color.RED, torch.half, torch.Size([2])]),
)
batches = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.builds(lambda name, x, y: MAKERS[name](x, y), st.sampled_from([*MAKERS]), inner, inner),
        st.dictionaries(keys, inner, max_size=3),
        st.builds(lambda cls, x: cls(x), st.sampled_from([list, Rows, Fields]), st.lists(inner)),
    ),
    max_leaves=8,
)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "batch.safetensors"


@given(batches)
def test_a_random_batch_comes_back(batch):
    assert same(reloaded(batch, Color, *SAMPLE_CLASSES), batch)


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_each_container_comes_back_and_outlives_its_class(make):
    batch = make(t(1.0), [t(2), "text"])
    assert same(reloaded(batch, type(batch)), batch)
    plain = reloaded(batch)
    assert type(plain).__module__ in ("builtins", "collections", "types")
    assert same(tr.leaves(plain), tr.leaves(batch))


def test_what_a_release_stored_opens():
    assert same(load(STORED, Color, Rights, *SAMPLE_CLASSES), every_kind())


def test_the_format_is_as_it_was_stored(file):
    """A node that changes or is added needs a new format version, and a new stored file."""
    save(every_kind(), file)
    assert metadata_of(file) == metadata_of(STORED)


@pytest.mark.parametrize(
    "value",
    [
        *(2**63, -(10**5000), [1, 2**70], [0.5, -math.inf], -0.0, complex(-0.0, math.inf)),
        *("\udc80 \0 é", b"\xff", bytearray(b"a"), range(2**70, 0, -3), torch.device("cuda:1")),
        *(Path("a/b"), PurePosixPath("/a"), PureWindowsPath(r"c:\a")),
        *(Rights.READ | Rights.WRITE, Rights(0)),
        *(np.float32(0.1), np.float64(0.1), np.uint64(2**64 - 1), np.True_, np.str_("")),
        *(np.datetime64("2001-02-03"), np.complex64(1j), np.bytes_(b"a"), {np.int8(1): 2}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_plain_value_keeps_its_class_and_its_bits(file, value):
    save(value, file)
    assert pickle.dumps(load(file, Rights)) == pickle.dumps(value)
    json.loads(metadata_of(file), parse_constant=pytest.fail)


def test_nan_is_strict_json(file):
    save([math.nan, 1.0], file)
    assert math.isnan(load(file)[0])
    assert "NaN" not in metadata_of(file)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(
    "dtype", [*DTYPES, torch.uint64, torch.complex32, torch.float8_e4m3fn, torch.float8_e5m2fnuz]
)
def test_every_bit_of_a_dtype_comes_back(dtype):
    bits = torch.randint(2 if dtype is torch.bool else 256, (3, 32), dtype=torch.uint8)
    back = reloaded(bits.view(dtype))
    assert back.dtype is dtype
    assert torch.equal(back.view(torch.uint8), bits)


def test_views_that_torch_works_out_lazily():
    number = t(1 + 2j)
    batch = [number, number.conj(), number.conj().imag, number.imag, t().expand(3, 2)]
    assert [each.tolist() for each in reloaded(batch)] == [each.tolist() for each in batch]


def test_arrays_that_torch_cannot_share(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(3))
    mapped, ragged = np.load(tmp_path / "x.npy", "r"), np.array([np.ones(1), np.ones(2)], object)
    batch = [np.arange(3)[::-1], np.array(5), np.array("a")]
    assert reloaded(np.arange(2, dtype=np.ulonglong)).dtype == np.uint64
    assert same(reloaded([*batch, mapped]), [*batch, np.arange(3)])
    assert [each.tolist() for each in reloaded(ragged)] == [[1], [1, 1]]


def test_a_view_stores_only_its_own_elements(file):
    large = torch.arange(10.0**6)
    batch = {"first": large[:4], "overlapping": large[2:6], "within": large[3:4], "no": large[3:3]}
    save(batch, file)
    assert file.stat().st_size < 1000
    assert same(load(file), batch)


def test_a_state_dict_with_tied_weights(file):
    def model():
        net = torch.nn.Sequential(*[torch.nn.Linear(9, 9) for _ in "ab"], torch.nn.BatchNorm1d(9))
        net[1].weight = net[0].weight
        return net

    state = model().state_dict()
    save(state, file)
    back = load(file)
    assert same(back, state)
    assert back["1.weight"] is back["0.weight"]
    assert back._metadata == state._metadata
    assert set(safetensors.numpy.load_file(file)) == set(state) - {"1.weight"}
    model().load_state_dict(back)


def test_an_optimizer_goes_on_from_its_saved_state():
    weight = torch.nn.Parameter(t())
    weight.grad = t()
    optimizer = torch.optim.Adam([weight])
    optimizer.step()
    resumed = torch.optim.Adam([weight], lr=1)
    resumed.load_state_dict(reloaded(optimizer.state_dict()))
    assert same(resumed.state_dict(), optimizer.state_dict())


def test_a_parameter_stays_one_and_a_graph_is_left_behind():
    weight, fixed = torch.nn.Parameter(t()), torch.nn.Parameter(t(1j).cdouble(), False)
    back = reloaded([weight, fixed, weight * 2])
    assert same(back[:2], [weight, fixed])
    assert [each.requires_grad for each in back] == [True, False, False]


@pytest.mark.parametrize("device", [None, "meta"])
def test_a_parameter_or_a_wide_complex_tensor_in_two_places_comes_back_as_one(device):
    weight, wide = torch.nn.Parameter(t()), t(1j).cdouble()
    back = reloaded([weight, weight, wide, wide, weight.detach()], device=device)
    assert (back[0] is back[1], back[2] is back[3]) == (True, True)
    assert [each.requires_grad for each in back] == [True, True, False, False, False]


def test_a_detectors_rows():
    found = Rows({"boxes": torch.rand(n, 4), "labels": torch.arange(n)} for n in (2, 0, 1))
    back = reloaded({"found": found, "maps": Fields([torch.rand(3, 2), torch.rand(3, 2)])})
    assert same(tr.take(back, [2, 1])["found"], Rows([found[2], found[1]]))


def test_a_rollout_with_strings():
    steps = [{"obs": np.full((2, 3), n), "room": [f"a{n}", f"b{n}"]} for n in range(4)]
    back = reloaded(tr.stack(steps))
    assert same(back, tr.stack(steps))
    assert tr.take(back, (slice(None), 1))["room"] == ["b0", "b1", "b2", "b3"]


def test_torchs_own_tuples():
    batch = [pack_sequence([t(), t(3.0)]), t().max(0)]
    assert same(reloaded(batch, PackedSequence, torch.return_types.max), batch)
    assert list(reloaded(batch)[1]) == ["values", "indices"]


def test_any_reader_finds_the_tensors_under_readable_names(file):
    batch = {"obs": Frozen(t(1), [t(2), np.ones(1)]), "obs.x": t(3), "obs.x#2": t(4), "\udc80": t()}
    save({**batch, "__metadata__": t(5)}, file)
    found = {name: array.tolist() for name, array in safetensors.numpy.load_file(file).items()}
    assert found == {
        "obs.x": [1],
        "obs.y.0": [2],
        "obs.y.1": [1],
        "obs.x#2": [3],
        "obs.x#2#2": [4],
        r"\udc80": [1, 2],
        "__metadata__#2": [5],
    }


def test_without_its_classes_a_batch_is_plain_values():
    record = Plain(Point(Color.RED, samples.TaggedTuple("tag", 1)), Graph(1, 2, "name"))
    record.public, record._private = samples.Row(3), 4
    assert reloaded(record) == {
        "x": {"x": "red", "y": (1,)},
        "y": {"x": 1, "y": 2, "name": "name"},
        "public": [3],
    }
    assert reloaded(record, Plain)._private == 4


def test_a_dict_that_has_fields_beside_its_items():
    both = make_dataclass("Both", ["x"], bases=(dict,))(1)
    both["y"] = 2
    assert reloaded(both) == {"y": 2, "x": 1}


def test_pythons_containers_keep_their_settings():
    window, groups, layers = reloaded([deque([1], 2), defaultdict(set), ChainMap({1: 2}, {1: 3})])
    assert (window.maxlen, groups["new"], layers.maps) == (2, set(), [{1: 2}, {1: 3}])


def test_an_attribute_that_is_an_item_stays_the_same_object():
    mirror, own = reloaded([samples.MirrorDict(x=[1]), samples.SelfDict(x=[1])], *SAMPLE_CLASSES)
    assert mirror.x is mirror["x"]
    assert vars(own) is own


def test_no_constructor_runs_and_no_cached_value_is_stored():
    @dataclass(frozen=True)
    class Doubling:
        x: Any

        def __post_init__(self):
            object.__setattr__(self, "x", self.x * 2)

        tool = cached_property(lambda self: object())

    batch = Doubling(1)
    assert batch.tool
    assert vars(reloaded(batch, Doubling)) == {"x": 2}


def test_an_instance_of_a_generic_alias():
    @dataclass
    class Pair(Generic[AnyStr]):
        x: AnyStr

    assert reloaded(Pair[str]("a"), Pair) == Pair("a")


def record(*fields, module="now", **options):
    cls = make_dataclass("Batch", fields, **options)
    cls.__module__ = module
    return cls


def test_a_class_may_move_and_gain_a_field_with_a_default():
    moved = record("y", "x", ("z", int, 3))
    assert reloaded(record("x", "y", module="__main__")(1, 2), moved) == moved(2, 1, 3)


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        (record("x"), "lacks the file's field 'y'"),
        (record("x", "y", "z"), "has the field 'z', which the file lacks"),
        (record("x", "y", ("z", list, field(default_factory=list))), "has the field 'z'"),
        (namedtuple("Batch", "x y"), "built on tuple"),
        (record("x", "y", slots=True), "no place for an attribute"),
    ],
)
def test_a_class_that_has_changed_is_refused(file, changed, complaint):
    batch = record("x", "y")(1, 2)
    batch._note = 3
    save(batch, file)
    with pytest.raises(RebuildError, match=f"{complaint}.* without this class"):
        load(file, changed)
    assert load(file) == {"x": 1, "y": 2}


def test_classes_of_one_name_are_told_apart_by_their_modules(file):
    first, second, third = (record("x", module=name) for name in "abc")
    save([first(1), second(2)], file)
    assert load(file, second) == [{"x": 1}, second(2)]
    assert load(file, third, second) == [third(1), second(2)]
    with pytest.raises(RebuildError, match=r"could be the file's a.Batch or its b.Batch"):
        load(file, third)
    with pytest.raises(RebuildError, match="Give only one"):
        load(file, first, record("x", module="a"))


def test_an_enum_that_has_changed_or_is_needed(file):
    save({Color.RED: 1, "red": 2}, file)
    with pytest.raises(RebuildError, match="Give the enum to load"):
        load(file)
    assert load(file, Color) == {Color.RED: 1, "red": 2}
    with pytest.raises(RebuildError, match="lost a member"):
        load(file, enum.Enum("Color", "BLUE"))


def test_a_device_is_as_for_transfer(file):
    cls = record("x", ("lengths", Annotated[torch.Tensor, Keep.DEVICE]))
    save(cls(t(), t(2)), file)
    back = load(file, cls, device="meta")
    assert (back.x.is_meta, back.lengths.is_cpu) == (True, True)
    with pytest.raises(TypeError, match="a device as device="):
        load(file, "meta")


def test_the_default_device_has_no_say(file):
    batch = OrderedDict(x=t(), empty=t()[:0], array=np.ones(2))
    with torch.device("meta"):
        save(batch, file)
        back = load(file)
    assert same(back, batch)


def test_a_loaded_batch_is_apart_from_its_file(file):
    save({"x": t(), "y": np.ones(1)}, file)
    first, second = load(file), load(file)
    first["x"] += 1
    first["y"] += 1
    assert same(load(file), {"x": t(), "y": np.ones(1)})
    save(first, file)
    assert same(load(file), {"x": t(2.0, 3.0), "y": np.full(1, 2.0)})
    file.unlink()
    assert same(ForkingPickler.loads(ForkingPickler.dumps(second)), {"x": t(), "y": np.ones(1)})


def test_no_tensor_waits_for_the_garbage_collector(file, request):
    request.addfinalizer(gc.enable)
    gc.disable()
    batch = Frozen(t(), {"y": t()})
    saved = weakref.ref(batch.x)
    save(batch, file)
    del batch
    loaded = weakref.ref(load(file, Frozen).x)
    assert (saved(), loaded()) == (None, None)


def test_a_buffer_on_disk_can_be_saved(tmp_path):
    buffer = tr.allocate({"x": t()}, 3, path=tmp_path)
    tr.put(buffer, 1, {"x": t()})
    assert same(reloaded(buffer), buffer)


def test_without_safetensors_the_error_says_what_to_install(file, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors.torch", None)
    with pytest.raises(ImportError, match=r"pip install"):
        save(1, file)
