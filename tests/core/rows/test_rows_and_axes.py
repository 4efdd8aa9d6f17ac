import io
import pickle
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils.data import DataLoader

import transferable as tr
from tests.support import same, t, unmarked
from transferable import Axis, Keep, Rows, StructureError, collate, concat, split, take

IMAGES = [{"image": torch.rand(3, n + 1, 2), "name": str(n)} for n in range(4)]


def listing_images(samples):
    return collate(samples, keep={"image": Keep.LIST})


def test_a_batch_remembers_what_collate_knew():
    batch = listing_images(IMAGES)
    assert (type(batch["image"]), type(batch["name"])) == (Rows, list)
    loader = DataLoader(IMAGES, 4, collate_fn=listing_images, num_workers=1, timeout=120)
    for each in (batch, *loader, tr.pack(batch).unpack(), tr.transfer(batch, torch.float)):
        assert same(split(each, 2)[1], listing_images(IMAGES[2:]))
    assert tr.batch_size(tr.pack(batch)) == 4


def test_collate_gives_a_plain_list_where_that_is_clear():
    @dataclass
    class Declared:
        image: Annotated[Tensor, Keep.LIST]

    assert type(collate([Declared(t())]).image) is list
    assert type(collate([{"ids": [1, 2]}], keep={"ids": Keep.LIST})["ids"]) is list
    assert type(collate([("q", "a")], keep=Keep.LIST)) is Rows


def test_torch_loads_and_flattens_rows():
    batch, file = collate([{"x": t(), "qa": ["q", "a"]}] * 2), io.BytesIO()
    torch.save(batch, file)
    file.seek(0)
    assert same(torch.load(file), batch)
    assert b"transferable._" not in pickle.dumps(batch)
    assert same(_pytree.tree_map_with_path(lambda _, x: -x, Rows([t()])), Rows([-t()]))


def test_rows_must_have_one_item_per_sample():
    with pytest.raises(StructureError, match=r"\['x'\] has 2 rows and batch\['y'\] has 1"):
        split({"x": t(), "y": Rows("a")}, 1)


@pytest.mark.parametrize("cls", [Rows, tr.Fields])
def test_a_marked_list_keeps_its_class(cls):
    items, file = cls([t(), t()]), io.BytesIO()
    torch.save(items, file)
    results = [
        *(items[:1], items + items, [1] + items, items * 2, items.copy()),  # noqa: RUF005
        *(tr.transfer(items, torch.half), tr.to_numpy(items), tr.pack(items).unpack()),
        *(_pytree.tree_map(torch.neg, items), torch.load(io.BytesIO(file.getvalue()))),
    ]
    assert set(map(type, results)) == {cls}


def test_collated_batches_collate_into_a_second_dimension():
    batches = [collate([t(n), t(n + 1)], keep=Keep.LIST) for n in (0, 10)]
    assert same(collate(batches), Rows([Rows([t(0), t(1)]), Rows([t(10), t(11)])]))


def test_an_array_must_fit_its_axis():
    for array in (np.ones(2), np.ones((2, 3))):
        with pytest.raises(StructureError, match=r"\['array'\]"):
            take({"x": torch.ones(3, 2), "array": array}, [0], keep=Axis(1))


def test_a_negative_position_in_a_dotted_key():
    assert [len(x) for x in take({"l": [t(), t()]}, [0], keep={"l.-1": Keep.WHOLE})["l"]] == [1, 2]


def test_rows_join_with_a_plain_list():
    assert same(concat([[None], Rows([t()])]), Rows([None, t()]))


@dataclass
class Rollout:
    tokens: Tensor
    state: Annotated[tuple[Tensor, np.ndarray], Axis(1)]


def test_another_dimension():
    samples = [Rollout(t(), (torch.rand(3, 5), torch.rand(3))) for _ in range(4)]
    batch = collate(samples)
    assert (batch.state[0].shape, tr.batch_size(batch)) == ((3, 4, 5), 4)
    assert same(tr.uncollate(batch), samples)
    assert same(concat(split(batch, 3)), batch)
    assert same(take(batch, [3, 1]), collate([samples[3], samples[1]]))
    tr.put(batch, [0], take(batch, slice(3, 4)))
    assert same(take(batch, 0), samples[3])


def test_an_array_follows_its_axis():
    batch, keep = {"x": t(), "ids": np.arange(6).reshape(3, 2)}, {"ids": Axis(-1)}
    parts = split(batch, 1, keep=keep)
    assert parts[1]["ids"].tolist() == [[1], [3], [5]]
    assert same(concat(parts, keep=keep), batch)


def test_the_nearest_axis_wins():
    batch = {"time": {"obs": torch.rand(5, 2), "first": t()}}
    keep = {"time": Axis(1), "first": Axis(0)}
    assert take(batch, [1], keep=keep)["time"]["obs"].shape == (5, 1)
    with pytest.raises(StructureError, match=r"\['first'\]: Axis\(1\) covers this f32\[2\]"):
        tr.batch_size(batch, keep=Axis(1))


def test_concat_pads_around_the_rows():
    joined = concat([torch.ones(1, 1), torch.ones(2, 2)], pad=0, keep=Axis(1))
    assert joined.tolist() == [[1, 1, 1], [0, 1, 1]]


@dataclass
class Prompt:
    n: int
    patches: Annotated[Tensor, Axis(counts="n")]
    captions: Annotated[list[str], Axis(counts="n")]


def prompts(*counts):
    return [
        Prompt(n, torch.rand(n, 3), [f"{at}.{i}" for i in range(n)]) for at, n in enumerate(counts)
    ]


def test_several_rows_to_a_sample():
    samples = prompts(2, 0, 1)
    batch = collate(samples)
    assert (batch.patches.shape, batch.captions) == ((3, 3), ["0.0", "0.1", "2.0"])
    assert same(unmarked(split(batch, 1)), unmarked([collate([each]) for each in samples]))
    assert same(concat(split(batch, 2)), batch)
    assert same(collate(tr.uncollate(batch)), batch)
    for index in ([2, 0, 1], slice(1, None), slice(None, None, 2)):
        picked = np.array(samples)[index].tolist()
        assert same(take(batch, index), collate(picked))
    assert same(take(batch, 0).patches, samples[0].patches)


def test_a_put_needs_the_same_counts():
    buffer, new = collate(prompts(2, 1)), collate(prompts(1))
    tr.put(buffer, [1], new)
    assert same(take(buffer, [1]), new)
    with pytest.raises(StructureError, match=r"\.patches: .*own \[2\] rows"):
        tr.put(buffer, [0], new)


@pytest.mark.parametrize(
    ("counts", "complaint"),
    [({"n": t(1, 1)}, "add up to 2"), ({}, "needs a field"), ({"n": t(4, -1)}, "one count")],
)
def test_bad_counts(counts, complaint):
    batch, keep = {"x": torch.rand(3), **counts}, {"x": Axis(counts="n")}
    for call in (tr.batch_size, lambda b, keep: concat([b], keep=keep)):
        with pytest.raises(StructureError, match=rf"\['x'\]: .*{complaint}"):
            call(batch, keep=keep)


def test_a_loss_gathers_in_a_loop():
    outputs = [{"x": t(), "names": ["a", "b"], "loss": torch.tensor(float(n))} for n in range(4)]
    total = outputs[0]
    for output in outputs[1:]:
        total = concat([total, output])
    assert same(total, concat(outputs))
    assert total["loss"].tolist() == [0, 1, 2, 3]


def test_ordinary_input_is_accepted():
    assert tr.batch_size({"ids": [[1, 2], [3], [4]], "array": np.ones(3)}) == 3
    assert [len(part) for part in split(torch.ones(4), torch.tensor([1, 3]))] == [1, 3]
    constant = {"x": t(), "limits": np.array([np.nan, 1, 2])}
    copies = [constant, pickle.loads(pickle.dumps(constant))]
    assert concat(copies, keep={"limits": Keep.WHOLE})["limits"].shape == (3,)
    keep = {"mean": Keep.WHOLE}
    assert tr.batch_size(tr.pack({"x": t(), "mean": t(1.0)}, keep=keep)) == 2


def test_a_packed_pairs_only_with_its_like():
    first = tr.pack({"a": t(1.0), "b": t(2.0)})
    assert tr.apply(torch.add, first, first).unpack()["b"].item() == 4
    with pytest.raises(StructureError, match="same places"):
        tr.apply(torch.add, first, tr.pack({"b": t(2.0), "a": t(1.0)}))


BY_N = {"images": Axis(counts="n")}


def test_a_bare_size_does_not_pad_the_channels_of_counted_images():
    samples = [{"ids": [1] * n, "n": n, "images": torch.ones(n, 3, 2, 2)} for n in (1, 2)]
    batch = tr.collate(samples, pad=tr.Pad(0, multiple_of=8), keep=BY_N)
    assert (batch["ids"].shape, batch["images"].shape) == ((2, 8), (3, 3, 2, 2))


def test_an_empty_list_is_no_counted_rows():
    none, one = {"n": 0, "images": []}, {"n": 1, "images": torch.ones(1, 3)}
    empty = tr.collate([none, {"n": 0, "images": torch.ones(0, 3)}], keep=BY_N)
    batch = tr.collate([none, one], keep=BY_N)
    tr.put(batch, 0, none, keep=BY_N)
    assert (empty["images"].shape, batch["images"].tolist()) == ((0, 3), [[1, 1, 1]])
