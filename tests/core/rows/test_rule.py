"""The rule for rows: each kind of value has one reading, whatever the batch size."""

import enum
import pickle
from collections import UserDict, UserString, deque
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import Annotated

import attrs
import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

import transferable as tr
from tests.samples import Frozen, NamedDict, Plain
from tests.support import same, t, unmarked
from transferable import Axis, Fields, Keep, Rows, StructureError, collate, concat, split, take

every_size = pytest.mark.parametrize("size", range(1, 6))


def each_of(kinds):
    return pytest.mark.parametrize("make", kinds.values(), ids=kinds)


def images(ids):
    return [torch.full((3, n + 1, 2), float(n)) for n in ids]


def targets(ids):
    return [{"boxes": torch.full((3, 4), float(n))} for n in ids]


def column(ids, *shape, dtype=torch.float):
    return torch.tensor(ids, dtype=dtype).view(-1, *[1] * len(shape)).repeat(1, *shape)


# Each makes the value for the samples of those ids.
FOLLOW_THE_ROWS = {
    "tensor": lambda ids: column(ids, 2),
    "array": lambda ids: column(ids, 2).numpy(),
    "array of strings": lambda ids: np.array([f"s{n}" for n in ids]),
    "masked array": lambda ids: np.ma.array(ids, mask=[n % 2 for n in ids]),
    "Rows": lambda ids: Rows(images(ids)),
    "strings": lambda ids: [f"s{n}" for n in ids],
    "numbers": lambda ids: [n if n % 2 else n / 2 for n in ids],
    "gaps": lambda ids: [None if n % 2 else "s" for n in ids],
    "token lists": lambda ids: [[n] * n for n in ids],
    "arrays": lambda ids: [np.ones(n) for n in ids],
    "arrays of strings": lambda ids: [np.array(["s" * (n + 1)]) for n in ids],
    "0-dim tensors": lambda ids: list(column(ids)),
    "infos": lambda ids: [{"lives": n, "state": np.ones(2)} for n in ids],
    "pairs of numbers": lambda ids: [(n, n) for n in ids],
    "deque": lambda ids: deque(f"s{n}" for n in ids),
    "tuple of strings": lambda ids: tuple(f"s{n}" for n in ids),
    "Fields": lambda ids: Fields([column(ids, 2)] * 3),
    "unlike list": lambda ids: [column(ids, 3, 2), column(ids, dtype=torch.long)],
    "list with strings": lambda ids: [column(ids), tuple(f"s{n}" for n in ids)],
    "unlike arrays": lambda ids: [column(ids, 2).numpy(), np.array(ids)],
    "list of Rows": lambda ids: [Rows(ids), Rows(ids)],
    "hidden states": lambda ids: (column(ids, 2, 2), column(ids, 2, 2)),
    "legacy cache": lambda ids: ((column(ids, 2),) * 2,) * 3,
    "tuple of lists": lambda ids: (list(ids), list(ids)),
}
WHOLE = [
    *("text", b"raw", UserString("text"), torch.Size([2, 3]), [], (), 3, 0.5, float("nan"), None),
    *(enum.Enum("Mode", "A").A, PurePath("a"), np.float32(1), np.dtype("f4"), int, {1, 2}),
]
REFUSED = {
    "images": images,
    "detections": targets,
    "responses": lambda ids: [t(n, n) for n in ids],
    "responses with gaps": lambda ids: [*[None] * len(ids[1:]), t()],
    "with an empty one": lambda ids: [t(1, 2), *[torch.tensor([])] * len(ids[1:])],
    "tuples of strings": lambda ids: [("q", "a")] * len(ids),
    "image size": lambda ids: (224, 224),
    "zipped labels": tuple,
    "zipped scalars": lambda ids: tuple(column(ids)),
    "zipped targets": lambda ids: tuple(targets(ids)),
    "zipped records": lambda ids: tuple(Frozen(t(), n) for n in ids),
    "zipped images": lambda ids: tuple(images([*ids, 9])),
    "range": lambda ids: range(len(ids)),
    "dataset": lambda ids: type("Dataset", (), {"shape": (len(ids), 2)})(),
}


def plain(batch):
    """Equal for equal batches, with masks and all."""
    return repr(tr.apply(lambda x: [x.dtype.kind, x.tolist()], unmarked(batch), on=np.ndarray))


@every_size
@each_of(FOLLOW_THE_ROWS)
def test_what_follows_the_rows(make, size):
    def batch_of(ids):
        return {"id": column(ids), "it": make(ids)}

    ids = list(range(size))
    batch = batch_of(ids)
    assert plain(take(batch, ids[::-1])) == plain(batch_of(ids[::-1]))
    assert plain(split(batch, 1)) == plain([batch_of([n]) for n in ids])
    nothing = take(batch, [])
    assert plain(concat([nothing, batch, nothing, batch])) == plain(batch_of(ids * 2))
    assert (tr.batch_size({"it": nothing["it"]}), len(tr.uncollate(batch))) == (0, size)
    with pytest.raises(StructureError, match=rf"\['id'\] has {size + 1} rows and batch\['it'\]"):
        take({**batch, "id": torch.ones(size + 1)}, [0])


@every_size
@pytest.mark.parametrize("value", WHOLE, ids=repr)
def test_what_belongs_to_the_whole_batch(value, size):
    batch = {"id": torch.arange(size), "it": value}
    results = [take(batch, [0]), *split(batch, 1), *tr.uncollate(batch), concat([batch, batch])]
    assert all(each["it"] is value for each in results)


@every_size
@each_of(REFUSED)
def test_what_could_be_either_is_refused_until_it_is_settled(make, size):
    batch = {"id": torch.arange(size), "it": (value := make(list(range(size))))}
    for call in (
        *(tr.batch_size, tr.uncollate, lambda b: take(b, [0]), lambda b: split(b, 1)),
        *(lambda b: concat([b, b]), lambda b: tr.put(b, slice(None), b)),
    ):
        with pytest.raises(StructureError, match=r"^At batch\['it'\]: this .* could "):
            call(batch)
    assert take(batch, slice(1), keep={"it": Keep.WHOLE})["it"] is value
    if isinstance(value, list | tuple) and len(value) == size:
        assert take({**batch, "it": Rows(value)}, -1)["it"] is value[-1]
        assert take(take(batch, [-1], keep={"it": Keep.LIST}), 0)["it"] is value[-1]


@every_size
def test_the_outermost_list(size):
    x, y = torch.rand(size, 2), torch.rand(size, 2)
    for pair in ([x, y], tr.to_numpy([x, y])):
        with pytest.raises(StructureError, match=r"keep=Keep\.FIELDS"):
            concat([pair] * 3)
        joined = concat([pair] * 3, keep=Keep.FIELDS)
        assert (type(joined), [len(each) for each in joined]) == (Fields, [3 * size] * 2)
    assert tr.batch_size(default_collate([(t(), 1, "name")] * size)) == size
    assert tr.batch_size(({"x": x}, {"x": y})) == size
    for batch in (images(range(size)), targets(range(size)), [x, y, y], tr.to_numpy([x, y, y])):
        with pytest.raises(StructureError, match="samples or fields"):
            split(batch, 1)
    with pytest.raises(StructureError, match=r"keep=\{0: Keep.LIST, 1: Keep.LIST\}"):
        tr.batch_size(tuple(zip(*zip(images(range(size)), targets(range(size))))))  # noqa: B905


def test_an_axis_or_a_rule_by_position_says_that_a_list_is_fields():
    maps = [torch.rand(2, 3)] * 3
    assert [len(each) for each in take({"maps": maps}, [0], keep=Axis(0))["maps"]] == [1] * 3
    pair = [images(range(3)), targets(range(3))]
    assert tr.batch_size(take(pair, [2], keep={0: Keep.LIST, 1: Keep.LIST})) == 1


def test_a_result_is_marked_only_where_it_would_be_misread():
    batch = {"names": ["a", "b"], "notes": ("a", None), "pair": [t(), t(1, 2)]}
    assert [type(x) for x in take(batch, [0]).values()] == [list, tuple, list]
    assert [type(x) for x in take(batch, [1]).values()] == [list, Rows, list]
    assert [type(x) for x in take(batch, []).values()] == [Rows, Rows, Fields]
    late = {"it": [np.ones(1)] * 16 + [np.ones(1, int)]}
    assert tr.batch_size(take(late, [0, 16])) == 2


@every_size
@pytest.mark.parametrize(
    "sample",
    [
        *([t(), t(), t()], [torch.ones(2, 2)] * 2, ["a", "b"], (None, None, 1), [t()]),
        *({"x": [t(), t()]}, {"x": ({"a": t()}, {"a": t()})}, {"x": t(), "y": (None, None)}),
        *({"x": [("q", "a")]}, {"x": np.array(["a"])}, np.array(["a", "b"])),
    ],
    ids=str,
)
def test_what_collate_returns_is_never_refused(sample, size):
    batch = collate([sample] * size)
    assert tr.batch_size(batch) == size
    assert plain(collate(tr.uncollate(batch))) == plain(batch)


def test_a_list_is_judged_by_its_first_items():
    class Unread(str):
        __transfer__ = lambda self, visit: 1 / 0  # noqa: E731

    batch = {"ids": [[1] * 16 + [Unread()]] * 16 + [Unread()]}
    assert len(take(batch, [0, 1])["ids"]) == 2


def test_a_list_with_a_cycle_in_its_items():
    info = {}
    info["self"] = info["again"] = info
    assert take({"infos": [info, None]}, 0)["infos"] is info


def test_an_open_npz_file_is_its_dict(tmp_path):
    np.savez(tmp_path / "two.npz", a=[1, 2], b=[3, 4])
    with np.load(tmp_path / "two.npz") as file:
        assert plain(take(file, [1, 0])) == plain({"a": np.array([2, 1]), "b": np.array([4, 3])})
        assert concat([file, file])["b"].tolist() == [3, 4, 3, 4]
        with pytest.raises(StructureError, match="Make it a dict"):
            tr.put(file, 0, {"a": 0, "b": 0})


# Joins


@pytest.mark.parametrize("other", [torch.ones(3, 2, 5), torch.ones(10), ["a"]], ids=str)
def test_concat_checks_each_batch(other):
    good = {"ids": torch.ones(2, 5), "it": other[:1] * 2 if type(other) is list else other[:2]}
    with pytest.raises(StructureError, match=r"in batch 1: .*\['ids'\] has 2 rows.*\['it'\]"):
        concat([good, {**good, "it": other}])


def test_concat_reads_each_batch_by_the_rule():
    for first, second in (([None], [t()]), ([t(1.0), t(1)], [t(1.0), t(1.0)])):
        with pytest.raises(StructureError, match=r"At batch\['it'\]: .*samples or fields"):
            concat([{"it": first}, {"it": second}])


@pytest.mark.parametrize("make", [torch.tensor, np.array])
def test_a_batch_with_no_rows_decides_nothing(make):
    full = {"id": make([2**24 + 1]), "names": ["a"], "maps": Fields([make([[1]])] * 3)}
    nothing = {"id": make([]), "names": [], "maps": [make([])] * 3}
    assert plain(concat([nothing, full, nothing])) == plain(full)
    keep = {"id": Axis(counts="n")}
    counted = [{"id": make([]), "n": [0]}, {"id": None, "n": [0]}, {"id": full["id"], "n": [1]}]
    assert concat(counted, keep=keep)["id"].tolist() == [2**24 + 1]


@pytest.mark.parametrize(
    "pair", [(t(2**24 + 1), t(0.5)), (np.array([2**53 + 1]), np.ones(1)), np.split(np.ones(2), 2)]
)
def test_a_join_never_changes_a_value(pair):
    first, second = pair
    with pytest.raises(StructureError, match="would change some values"):
        concat([first, second.astype(str) if first.dtype == second.dtype else second])
    assert concat([t(1), t(0.5)]).tolist() == [1, 0.5]


@pytest.mark.parametrize("join", [collate, concat])
def test_values_of_the_whole_batch_must_be_equal(join):
    def rated(rate):
        return {"x": t(), "rate": rate}

    for one, other in ((16000, 44100), (t(1.0), t(2.0)), ([1], [2])):
        with pytest.raises(StructureError, match=r"\['rate'\]: the values differ.*Keep.LIST"):
            join([rated(one), rated(other)], keep={"rate": Keep.WHOLE})
        assert join([rated(one), rated(other)], keep={"rate": Keep.AS_IS})["rate"] is one
    for one in (t(float("nan")), t().to("meta"), np.array([np.nan])):
        copies = [rated(one), pickle.loads(pickle.dumps(rated(one)))]
        assert repr(join(copies, keep={"rate": Keep.WHOLE})["rate"]) == repr(one)


def test_collate_refuses_a_masked_array():
    with pytest.raises(StructureError, match=r"\['x'\]: .*mask"):
        collate([{"x": np.ma.array([1.0], mask=[True])}] * 2)


# Attributes


def with_attributes(obj, **attributes):
    vars(obj).update(attributes)
    return obj


def test_a_records_public_attributes_are_fields():
    samples = [with_attributes(Plain(t(), 1), path=name, _root="/") for name in "ab"]
    batch = collate(samples)
    assert (batch.path, batch._root) == (["a", "b"], "/")
    assert take(batch, [1, 0]).path == concat(split(batch, 1)[::-1]).path == ["b", "a"]
    tr.put(batch, 0, samples[1])
    assert batch.path == ["b", "b"]
    for pair in ([samples[0], Plain(t(), 1)], [Plain(t(), 1), samples[0]]):
        with pytest.raises(StructureError, match=r"only .* has \['path'\]"):
            collate(pair)


@dataclass
class Derived:
    x: torch.Tensor
    count: int = field(init=False)

    def __post_init__(self):
        self.count = len(self.x)


@attrs.define
class AttrsDerived:
    x: torch.Tensor
    count: int = attrs.field(init=False)

    def __attrs_post_init__(self):
        self.count = len(self.x)


@pytest.mark.parametrize(
    "batch",
    [
        *(Derived(t()), AttrsDerived(t())),
        *[with_attributes(Plain(t(), 1), count=x) for x in (2, t().sum(), t().shape)],
        with_attributes(NamedDict("name", x=t()), count=["a", "b"]),
    ],
)
def test_what_may_describe_the_old_rows_is_refused(batch):
    for call in (lambda **k: split(batch, 1, **k)[0], lambda **k: concat([batch] * 2, **k)):
        with pytest.raises(StructureError, match=r"At batch\.count: .*old rows.*Keep.WHOLE"):
            call()
        assert call(keep={"count": Keep.WHOLE}).count == batch.count
    assert tr.batch_size(batch) == 2


def test_a_record_with_no_rows_describes_none():
    config = with_attributes(Plain(1, 2), total=3)
    assert take({"x": t(), "config": config}, [0])["config"].total == 3


def test_a_collections_attributes_must_agree():
    assert collate([NamedDict("a", x=1)] * 2).name == "a"
    with pytest.raises(StructureError, match=r"\.name: the values differ"):
        collate([NamedDict("a", x=1), NamedDict("b", x=1)])
    batch = with_attributes(UserDict(x=t()), names=Rows("ab"))
    assert take(batch, [1]).names == ["b"]


@dataclass(frozen=True)
class Cached:
    x: torch.Tensor

    @cached_property
    def total(self):
        return self.x.sum().item()


def test_cached_properties_are_dropped():
    batch = {"it": Cached(t(1.0, 2.0))}
    assert (batch["it"].total, take(batch, [1])["it"].total) == (3, 2)
    tr.put(batch, 0, {"it": Cached(5.0)})
    assert batch["it"].total == 7


# Counts


@dataclass
class Pictures:
    n: int
    patches: Annotated[torch.Tensor, Axis(counts="n")]
    pixels: Annotated[torch.Tensor, Axis(counts="patches")]


def pictures(*patches):
    if not patches:
        return Pictures(0, None, None)
    return Pictures(len(patches), list(patches), torch.rand(sum(patches), 2))


def test_counts_nest():
    samples = [pictures(3, 1), pictures(), pictures(2)]
    batch = collate(samples)
    assert (tr.batch_size(batch), batch.patches.tolist()) == (3, [3, 1, 2])
    assert [len(part.pixels) for part in split(batch, 1)] == [4, 0, 2]
    assert same(take(batch, [2, 1, 0]), collate(samples[::-1]))
    assert same(concat([collate([each]) for each in samples]), batch)
    assert same(collate(tr.uncollate(batch)), batch)
    tr.put(batch, 0, new := pictures(2, 2))
    assert same(batch, collate([new, *samples[1:]]))


@pytest.mark.parametrize("length", [3, 1000])
def test_short_and_long_runs_of_counted_rows(length):
    clouds = [torch.rand(n * length, 3) for n in (2, 0, 1, 3)]
    keep = {"points": Axis(counts="n")}
    batch = collate([{"points": each, "n": len(each)} for each in clouds], keep=keep)
    order = [3, 1, 0, 3]
    assert same(take(batch, order, keep=keep)["points"], torch.cat([clouds[at] for at in order]))


def test_a_list_of_tensors_under_counts_must_be_marked():
    batch, keep = {"it": images(range(3)), "n": t(2, 1)}, {"it": Axis(counts="n")}
    with pytest.raises(StructureError, match=r"At batch\['it'\]: .*samples or fields"):
        split(batch, 1, keep=keep)
    assert len(split({**batch, "it": Rows(batch["it"])}, 1, keep=keep)[0]["it"]) == 2


def test_absurd_sizes_get_a_short_refusal():
    with pytest.raises(StructureError) as caught:
        split(t(), range(10**12))
    assert len(str(caught.value)) < 200


def test_a_batch_in_which_every_sample_has_none_joins_one_with_a_list():
    some, gaps = (
        collate([{"i": 0, "note": x} for x in notes]) for notes in (["a", None], [None] * 2)
    )
    assert gaps["note"] is None
    assert concat([gaps, some, gaps])["note"] == [None, None, "a", None, None, None]
    assert tr.stack([gaps, some])["note"] == [[None, None], ["a", None]]
    with pytest.raises(StructureError, match=r"\['note'\]: this list lacks some rows"):
        concat([gaps, {**some, "note": ["a"]}])
    tr.put(some, [1, 0], gaps)
    assert some["note"] == [None, None]
