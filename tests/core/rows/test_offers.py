"""A refusal holds the `keep=` lines that fit the batch, and `Keep.FIELDS` is one of their rules."""

import pickle
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import transferable as tr
from tests.support import offered, same, t, unmarked
from transferable import Axis, Fields, Keep, Rows, StructureError, forms, take
from transferable._rows.advice import offers


def column(ids, *shape):
    return torch.tensor(ids, dtype=torch.float).view(-1, *[1] * len(shape)).repeat(1, *shape)


def boxes(ids):
    return [torch.full((n + 1, 4), float(n)) for n in ids]


def images(ids, is_ragged=True):
    return tuple(torch.full((3, 6 + n * is_ragged, 7), float(n)) for n in ids)


def targets(ids):
    return tuple({"boxes": each} for each in boxes(ids))


def patches(ids):
    grids = [[1, 2, n + 1] for n in ids]
    return {
        "pixel_values": torch.cat([torch.full((2 * n + 2, 9), float(n)) for n in ids]),
        "grid": torch.tensor(grids),
    }


# Each makes the batch of the samples with those ids.
REFUSED = {
    "a DataLoader's pair": lambda ids: [column(ids, 9), column(ids, 1)],
    "two waveforms, and more": lambda ids: [torch.full((90,), float(n)) for n in ids],
    "samples beside fields": lambda ids: {"boxes": boxes(ids), "maps": [column(ids, 8, 8)] * 2},
    "zipped detections": lambda ids: (images(ids), targets(ids)),
    "zipped images of one size": lambda ids: (images(ids, False), targets(ids)),
    "zipped pairs of images": lambda ids: (images(ids), images(ids)),
    "zipped images and labels": lambda ids: (images(ids, False), tuple(ids)),
    "nested names": lambda ids: {"a": {"x": boxes(ids)}, "b": {"x": [column(ids, 9)] * 2}},
    "a dot in a name": lambda ids: {"seen": {"top.images": [column(ids, 8)] * 2}, "n": column(ids)},
    "quotes in a name": lambda ids: {'a "b"\n\\': boxes(ids), "n": column(ids)},
    "a constant": lambda ids: {"x": column(ids), "size": (224, 224), "mean": [0.5] * 7},
    "an LSTM's state": lambda ids: {"x": column(ids, 9), "h": (column(ids, 7).T[..., None],) * 2},
    "a grid of patches": lambda ids: {"ids": column(ids, 9), **patches(ids)},
}


def as_lists(batch):
    return tr.apply(lambda items: list(map(as_lists, items)), batch, on=(list, tuple))


@pytest.mark.parametrize("size", [3, 4, 5])
@pytest.mark.parametrize("make", REFUSED.values(), ids=REFUSED)
def test_one_of_the_lines_is_right_at_every_batch_size(make, size):
    def is_right(keep, ids):
        try:
            joined = tr.concat(tr.split(make(ids), 2, keep=keep), keep=keep)
            taken = take(joined, [-1, 0], keep=keep)
        except StructureError:
            return False
        return same(as_lists(taken), as_lists(make([ids[-1], ids[0]])))

    lines = offered(tr.batch_size, make(list(range(size))))
    assert 1 <= len(lines) <= 3
    assert any(all(is_right(keep, list(range(n))) for n in (1, 2, 3, 6)) for keep in lines)


def test_each_line_says_what_it_means():
    with pytest.raises(StructureError) as caught:
        take(REFUSED["samples beside fields"]([0, 1, 2, 3, 4]), [0])
    assert str(pickle.loads(pickle.dumps(caught.value))).splitlines() == [
        "At batch['boxes']: this list of 5 tensors could hold samples or fields. This reading "
        "fits this batch:",
        '    keep={"boxes": Keep.LIST, "maps": Keep.FIELDS}',
        "        5 rows: 'boxes' has one tensor for each sample, and 'maps' is 2 fields.",
    ]


@pytest.mark.parametrize(
    "call",
    [
        lambda batch, **keep: tr.uncollate(batch, **keep),
        lambda batch, **keep: tr.put(batch, slice(None), batch, **keep),
        lambda batch, **keep: tr.reshape(batch, (1, -1), **keep),
        lambda batch, **keep: tr.where([True] * 5, batch, batch, **keep),
        lambda batch, **keep: tr.concat([batch, batch], **keep),
        lambda batch, **keep: tr.stack([batch, batch], **keep),
    ],
)
def test_every_row_function_offers_them(call):
    (batch,) = DataLoader(TensorDataset(torch.rand(5, 3), torch.rand(5, 1)), 5)
    assert offered(call, batch)[0] is Keep.FIELDS
    call(batch, keep=Keep.FIELDS)


def test_a_line_for_a_join_fits_all_its_batches():
    batches = [{"x": [torch.ones(2)] * 2}, {"x": [torch.ones(1), torch.ones(3)]}]
    assert offered(tr.concat, batches) == [{"x": Keep.LIST}]


def test_a_line_keeps_the_rules_that_were_given():
    batch = {"boxes": boxes([0, 1]), "mean": torch.ones(3), "x": t()}
    given = {"mean": Keep.WHOLE | Keep.DTYPE, "boxes": Keep.DEVICE}
    (line,) = offered(take, batch, [1], keep=given)
    assert line == {**given, "boxes": (Keep.DEVICE, Keep.LIST)}
    assert take(batch, 1, keep=line)["boxes"] is batch["boxes"][1]


def test_no_line_hands_every_part_all_of_a_tensor():
    with pytest.raises(StructureError, match=r"Axis\(counts=...\).*Only for a constant") as caught:
        take({"ids": torch.ones(2, 5), "patches": torch.ones(7, 9)}, [0])
    assert "keep=" not in str(caught.value)


def test_a_place_that_no_key_can_name_is_settled_by_its_class():
    key = ("user", "item")
    with pytest.raises(StructureError, match=r"samples, make it Rows\. For fields, make it Fields"):
        take({key: boxes([0, 1])}, [1])
    assert same(take({key: Rows(boxes([0, 1]))}, 1), {key: boxes([1])[0]})
    assert same(take({key: Fields([t(1, 2), t(3, 4)])}, [1]), {key: Fields([t(2), t(4)])})


def test_the_search_reads_a_long_list_only_a_few_times(monkeypatch):
    reads, read = [], offers.Reader.read
    monkeypatch.setattr(offers.Reader, "read", lambda *args: reads.append(1) or read(*args))
    batch = {"images": torch.ones(4096), "targets": [{"boxes": torch.ones(2, 4)}] * 4096}
    assert offered(tr.batch_size, batch) == [{"targets": Keep.LIST}]
    assert len(reads) < 20
    reads.clear()
    assert (tr.batch_size(batch, keep={"targets": Keep.LIST}), len(reads)) == (4096, 1)


def test_fields_holds_at_any_depth_and_spares_what_is_surely_samples():
    batch = {
        "views": [[column([0, 1])] * 2, [np.arange(2), np.arange(2)]],
        "text": ["a", "b"],
        "paths": ("c", "d"),
        "boxes": Rows(boxes([0, 1])),
    }
    taken = take(batch, [1], keep=Keep.FIELDS)
    expected = {
        "views": [[column([1])] * 2, [np.array([1])] * 2],
        "text": ["b"],
        "paths": ("d",),
        "boxes": boxes([1]),
    }
    assert same(unmarked(taken), expected)
    assert same(take(taken, [0]), taken)  # The result says it by itself.


@dataclass
class Pyramid:
    maps: Annotated[list, Keep.FIELDS]
    boxes: list


def test_the_nearer_of_list_and_fields_wins():
    batch = Pyramid([column([0, 1, 2], 2)] * 2, boxes([0, 1, 2]))
    expected = Pyramid([column([2], 2)] * 2, boxes([2]))
    assert same(unmarked(take(batch, [2], keep=Keep.LIST)), expected)
    keep = {"all": Keep.FIELDS, "boxes": Keep.LIST}
    assert same(unmarked(take({"all": batch}, [2], keep=keep)), {"all": expected})
    assert tr.batch_size(Pyramid(batch.maps, ["a", "b"]), keep={"maps": Keep.LIST}) == 2


def test_list_and_fields_at_once_are_refused():
    @dataclass
    class Both:
        x: Annotated[list, Keep.LIST, Keep.FIELDS]

    with pytest.raises(tr.RegistrationError, match="only one of the two"):
        tr.batch_size(Both([t()]))
    for both in (Keep.LIST | Keep.FIELDS, {"x": (Keep.LIST, Keep.FIELDS)}):
        with pytest.raises(ValueError, match="only one of the two"):
            tr.batch_size({"x": [t()]}, keep=both)


def test_an_empty_list_beside_rows_is_absent():
    batch, keep = {"x": t(1, 2), "extra": []}, {"extra": Keep.LIST}
    assert same(take(batch, [1], keep=keep), {"x": t(2), "extra": []})
    assert same(tr.concat([batch, batch], keep=keep), {"x": t(1, 2, 1, 2), "extra": []})
    assert tr.batch_size({"extra": []}, keep=keep) == 0
    with pytest.raises(StructureError, match="the counts in 'x' add up to 3"):
        take(batch, [1], keep={"extra": (Keep.LIST, Axis(counts="x"))})


def test_a_grid_counts_by_the_product_of_each_row():
    keep, batch = {"pixel_values": Axis(counts="grid")}, patches([0, 1, 2])
    assert same(take(batch, [2, 0], keep=keep), patches([2, 0]))
    assert same(tr.collate(tr.uncollate(batch, keep=keep), keep=keep), batch)
    sample = take(batch, 1, keep=keep)
    tr.put(batch, 1, {**sample, "pixel_values": -sample["pixel_values"]}, keep=keep)
    assert batch["pixel_values"][:, 0].tolist() == [0] * 2 + [-1] * 4 + [2] * 6


def test_a_grid_is_counted_in_turn():
    batch = {**patches([0, 1, 2]), "n": t(2, 0, 1)}
    (keep,) = offered(tr.batch_size, {**batch, "n": t(2, 0, 1, 0)})
    assert keep == {"pixel_values": Axis(counts="grid"), "grid": Axis(counts="n")}
    assert same(take(batch, [2, 1, 0], keep=keep), {**patches([2, 0, 1]), "n": t(1, 0, 2)})
    assert same(tr.collate(tr.uncollate(batch, keep=keep), keep=keep), batch)


@pytest.mark.parametrize(
    "convert",
    [
        lambda batch: tr.transfer(batch, torch.half),
        lambda batch: tr.to_numpy(batch),
        lambda batch: tr.to_torch(tr.to_numpy(batch), torch.half),
    ],
)
def test_fields_that_a_conversion_makes_alike_stay_fields(convert):
    batch = {"pair": [torch.ones(3, 2), torch.ones(3, 2).bfloat16()], "samples": [t(), t()][:0]}
    assert tr.batch_size(convert(batch)) == tr.batch_size(batch) == 3
    assert type(convert([t(), t(1, 2)])) is list


def test_as_many_images_as_prompts_need_not_be_one_for_each():
    batch = {"ids": column([0, 1, 2], 9), **patches([0, 1, 2])}
    with pytest.raises(StructureError, match=r"(?s)exactly one row of 'grid'.*add a field that"):
        take(batch, [0])
    batch["n"] = [2, 0, 1]
    one_for_each, counted = offered(take, batch, [0])
    assert one_for_each == {"pixel_values": Axis(counts="grid")}
    assert same(
        take(batch, [0], keep=counted), {"ids": column([0], 9), **patches([0, 1]), "n": [2]}
    )
    with pytest.raises(StructureError, match="3 rows: each row of 'grid' counts its rows of 'pix"):
        take(batch, [0])


def test_only_a_grid_that_counts_a_field_is_offered_counts_of_its_own():
    batch = {"boxes": boxes([0, 1, 2]), "sizes": torch.full((3, 2), 5), "labels": t(2, 0, 1)}
    assert offered(take, batch, [0]) == [{"boxes": Keep.LIST}]


def test_no_line_makes_samples_of_what_a_class_says_are_fields():
    two_layers = [column([0, 1], 5).T] * 2
    assert offered(take, Pyramid(two_layers, t()), [0]) == [{"maps": Axis(1)}]
    batch = {"all": {"boxes": boxes([0, 1]), "n": t()}}
    assert offered(take, batch, [0], keep={"all": Keep.FIELDS})[0]["all.boxes"] is Keep.LIST


def test_a_line_leaves_out_the_lists_that_a_form_settles(temporary):
    class Features(dict): ...

    @tr.register_collection(temporary(Features))
    class Handler(tr.Handler):
        def form(self, cls):
            return replace(forms.mapping(cls), rules={"masks": lambda items: Keep.LIST})

    batch = Features(masks=boxes([0, 1]), boxes=boxes([0, 1]))
    assert offered(take, batch, [0]) == [{"boxes": Keep.LIST}]


def test_no_line_has_hundreds_of_rules():
    batch = {f"image {n}": boxes([0, 1]) for n in range(200)}
    assert offered(take, batch, [0]) == []
    assert tr.batch_size({name: Rows(each) for name, each in batch.items()}) == 2
