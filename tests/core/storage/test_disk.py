"""What a buffer on disk opens and refuses. No refusal may change a user's data."""

import json
import os
import random
import shutil
from argparse import Namespace

import numpy as np
import pytest
import torch

from tests.core.storage.buffers import EXPECTED, KEEP, STORED, contents, filled, sample
from tests.samples import Frozen
from tests.support import same, t
from transferable import Axis, Keep, StructureError, allocate, put, take


def test_numpy_alone_can_read_it(tmp_path):
    filled(tmp_path)
    assert sorted(contents(tmp_path)) == [*[f"{n}.npy" for n in range(5)], "manifest.json"]
    first = json.loads((tmp_path / "manifest.json").read_text())["tensors"][0]
    assert first.pop("field") == "batch.x['pixels']"
    assert first == {"dtype": "torch.uint8", "shape": [4, 2, 2], "axis": 0}
    assert np.load(tmp_path / "0.npy")[:, 0, 0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("release", ["0.3", "0.4"])
def test_what_a_release_stored_opens(tmp_path, release):
    folder = shutil.copytree(STORED.with_name(f"buffer-{release}"), tmp_path / "buffer")
    assert same(allocate(sample(), 4, path=folder, keep=KEEP), EXPECTED)


def test_a_stored_digest_still_knows_the_first_value_of_a_refilled_tensor(tmp_path):
    folder = shutil.copytree(STORED.with_name("buffer-0.4"), tmp_path / "buffer")
    allocate(sample(), 4, path=folder, keep=KEEP).y["mean"].fill_(7)
    assert allocate(sample(), 4, path=folder, keep=KEEP).y["mean"].tolist() == [7, 7]
    other = sample()
    other.y["mean"] += 1
    with pytest.raises(StructureError, match="other values"):
        allocate(other, 4, path=folder, keep=KEEP)


def test_the_order_of_keys_does_not_count(tmp_path):
    put(allocate({"a": 0, "b": 0}, 1, path=tmp_path), 0, {"a": 1, "b": 2})
    assert same(allocate({"b": 0, "a": 0}, 1, path=tmp_path), {"b": t(2), "a": t(1)})


def test_a_tensor_of_the_whole_batch_is_stored_too(tmp_path):
    keep = {"mean": Keep.WHOLE}
    buffer = allocate({"x": 0, "mean": t()}, 1, path=tmp_path, keep=keep)
    put(buffer, slice(None), {"x": t(1), "mean": t(5.0, 6.0)}, keep=keep)
    assert allocate({"x": 0, "mean": t()}, 1, path=tmp_path, keep=keep)["mean"].tolist() == [5, 6]
    assert allocate({"x": 0, "mean": t(5.0, 6.0)}, 1, path=tmp_path, keep=keep)["x"].item() == 1


@pytest.mark.parametrize(
    "value",
    [torch.tensor(torch.nan), torch.ones(2, 0), torch.eye(3).bfloat16().T[1:], t(1j).conj()],
)
def test_any_dense_tensor_of_the_whole_batch_opens_again(tmp_path, value):
    for _ in range(2):
        buffer = allocate({"x": 0, "it": value}, 1, path=tmp_path, keep={"it": Keep.WHOLE})
        torch.testing.assert_close(buffer["it"], value, equal_nan=True)


def test_a_refilled_tensor_of_a_manifest_without_digests_still_opens(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "buffer")
    allocate(sample(), 4, path=folder, keep=KEEP).y["mean"].fill_(7)
    assert allocate(sample(), 4, path=folder, keep=KEEP).y["mean"].tolist() == [7, 7]


def with_constant(folder, value):
    return allocate({"x": 0, "it": value}, 1, path=folder, keep={"it": Keep.WHOLE})["it"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ({0, 8}, {8, 0}),
        (Frozen({"}": 1, "it's, ": 2}, 0), Frozen({"it's, ": 2, "}": 1}, 0)),
        ({Keep.LIST: frozenset([0, 8]), (1, 2): 0}, {(1, 2): 0, Keep.LIST: frozenset([8, 0])}),
        (Namespace(a=1, b=2), Namespace(b=2, a=1)),
    ],
)
def test_an_equal_constant_in_another_order_opens(tmp_path, first, second):
    assert repr(first) != repr(second)
    with_constant(tmp_path, first)
    assert with_constant(tmp_path, second) == first


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"a": 1, "b": 2}, {"a": 2, "b": 1}),
        ({"a": 1, "b": {"c": 2}}, {"c": 2, "b": {"a": 1}}),
        ({(1, 2)}, {(2, 1)}),
        ("{a, b}", "{b, a}"),
    ],
)
def test_a_constant_whose_order_has_a_meaning_is_refused(tmp_path, first, second):
    with_constant(tmp_path, first)
    with pytest.raises(StructureError, match="where this sample needs"):
        with_constant(tmp_path, second)


@pytest.mark.parametrize("shape", [(2, 3), 0])
def test_other_shapes(tmp_path, shape):
    for _ in range(2):
        assert same(
            allocate(sample(), shape, path=tmp_path, keep=KEEP),
            allocate(sample(), shape, keep=KEEP),
        )


def replacing(name, old, new):
    return lambda folder: (folder / name).write_bytes(
        (folder / name).read_bytes().replace(old, new)
    )


def cut(file, by):
    file.write_bytes(file.read_bytes()[:-by])


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda folder: cut(folder / "2.npy", 1), r"part of 2.npy, batch.y\['state'\]"),
        (lambda folder: cut(folder / "2.npy", 250), "part of 2.npy"),
        (lambda folder: (folder / "2.npy").write_bytes(b""), "part of 2.npy"),
        (lambda folder: (folder / "2.npy").unlink(), "part of 2.npy"),
        (lambda folder: np.save(folder / "2.npy", np.ones(3)), "another array"),
        (replacing("2.npy", b"}", b"("), "damaged header in 2.npy"),
        (replacing("2.npy", b"NUMPY", b"NUMBY"), "damaged header in 2.npy"),
        (replacing("2.npy", b"\x00v\x00", b"\x00p\x00"), "damaged header in 2.npy"),
        (replacing("manifest.json", b'"axis": 1', b'"axis": null'), "damaged manifest"),
        (replacing("manifest.json", b'"format": 1', b'"format": "1"'), "damaged manifest"),
        (replacing("manifest.json", b'"None"', b"null"), "damaged manifest"),
        (replacing("manifest.json", b"['done']", b"['mean']"), "damaged manifest"),
        (lambda folder: (folder / "manifest.json").write_text("[" * 10**6), "damaged manifest"),
        (lambda folder: cut(folder / "manifest.json", 9), "damaged manifest"),
        (lambda folder: (folder / "manifest.json").write_text("[]"), "damaged manifest"),
        (lambda folder: (folder / "manifest.json").unlink(), "no manifest"),
        (lambda folder: (folder / "manifest.json").write_text('{"format": 2}'), "Upgrade"),
    ],
)
def test_a_damaged_folder_is_refused_and_left_as_it_is(tmp_path, damage, complaint):
    folder = shutil.copytree(STORED, tmp_path / "buffer")
    damage(folder)
    before = contents(folder)
    with pytest.raises(StructureError, match=complaint):
        filled(folder)
    assert contents(folder) == before
    shutil.copytree(STORED, folder, dirs_exist_ok=True)
    assert same(allocate(sample(), 4, path=folder, keep=KEEP), EXPECTED)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "length"), [("2.npy", 128), ("manifest.json", 600)])
def test_any_changed_byte_of_a_header_is_refused_or_harmless(tmp_path, name, length):
    folder = shutil.copytree(STORED, tmp_path / "buffer")
    sound, chance, refusals = (folder / name).read_bytes(), random.Random(0), 0
    for _ in range(100):
        damaged = bytearray(sound)
        damaged[chance.randrange(length)] = chance.choice(b"\0\xff\n 019-.,:'\"()[]{}Lax")
        (folder / name).write_bytes(damaged)
        try:
            assert same(allocate(sample(), 4, path=folder, keep=KEEP), EXPECTED)
        except StructureError:
            refusals += 1
    assert refusals > 50


@pytest.mark.parametrize(
    ("shape", "change", "complaint"),
    [
        (5, {}, r"shape \[4\], not \[5\]"),
        (4, {"done": 1}, r"torch.bool \[4\] at batch.y\['done'\]"),
        (4, {"state": torch.ones(3, 3).long()}, r"at batch.y\['state'\]"),
        (4, {"new": 1}, r"nothing at batch.y\['new'\]"),
        (4, {"done": None}, "needs nothing"),
        (4, {"task": "other"}, "'sort' at"),
        (4, {"mean": t(1.0, 3.0)}, r"other values at batch.y\['mean'\]"),
    ],
)
def test_a_changed_sample_is_refused_and_nothing_is_lost(tmp_path, shape, change, complaint):
    filled(tmp_path)
    before, changed = contents(tmp_path), Frozen(sample().x, {**sample().y, **change})
    with pytest.raises(StructureError, match=complaint):
        allocate(changed, shape, path=tmp_path, keep=KEEP)
    assert contents(tmp_path) == before
    assert same(allocate(sample(), 4, path=tmp_path, keep=KEEP), EXPECTED)


def test_another_axis_is_refused_even_if_the_sizes_agree(tmp_path):
    allocate(torch.ones(2, 3), 2, path=tmp_path, keep=Axis(1))
    with pytest.raises(StructureError, match=r"under Axis\(1\)"):
        allocate(torch.ones(2, 3), 2, path=tmp_path)


def test_a_constant_need_not_lie_at_the_same_address(tmp_path):
    for tool in (object(), object()):
        buffer = allocate({"x": 0, "tool": tool}, 1, path=tmp_path, keep={"tool": Keep.WHOLE})
        assert buffer["tool"] is tool


def test_what_a_file_cannot_hold_is_refused_before_anything_is_made(tmp_path):
    for value in ("name", torch.distributions.Normal(0.0, 1.0)):
        with pytest.raises(StructureError, match=r"At batch\['it'\]: a buffer on disk holds plain"):
            allocate({"x": 1, "it": value}, 2, path=tmp_path / "buffer")
    with pytest.raises(StructureError, match=r"would need .* free"):
        allocate(torch.ones(10**6), 10**12, path=tmp_path / "buffer")
    with pytest.raises(ValueError, match="on the host"):
        allocate(1, 2, path=tmp_path / "buffer", device="meta")
    assert contents(tmp_path) == {}
    (tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, tmp_path / "notes.txt", tmp_path / "notes.txt" / "buffer"):
        with pytest.raises(StructureError, match=r"no (buffer|folder).* missing or empty folder"):
            allocate(1, 2, path=path)
    assert contents(tmp_path) == {"notes.txt": b"mine"}


def test_keys_that_read_alike_are_refused(tmp_path):
    with pytest.raises(StructureError, match="Use strings"):
        allocate({float("nan"): 1, float("nan"): 2}, 2, path=tmp_path)
    assert len(allocate({"first": 1, "second": 2}, 2, path=tmp_path)) == 2


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    filled("~/replay")
    assert (os.listdir(), os.listdir("home")) == (["home"], ["replay"])


def test_a_folder_with_only_clutter_is_new(tmp_path):
    (tmp_path / "lost+found").mkdir()
    for name in (".DS_Store", ".gitkeep"):
        (tmp_path / name).write_text("mine")
    assert same(filled(tmp_path), EXPECTED)
    assert (tmp_path / ".gitkeep").read_text() == "mine"


def by_symbolic_link(folder, other):
    other.symlink_to(folder)
    return other


def by_hard_links(folder, other):
    return shutil.copytree(folder, other, copy_function=os.link)


@pytest.mark.parametrize(
    "second_path",
    [by_symbolic_link, by_hard_links, lambda folder, _: folder / ".." / folder.name],
)
def test_a_shifted_put_between_two_paths_to_one_buffer(tmp_path, second_path):
    first = allocate(0, 100_000, path=tmp_path / "buffer")
    put(first, slice(None), torch.arange(100_000))
    second = allocate(0, 100_000, path=second_path(tmp_path / "buffer", tmp_path / "other"))
    put(first, torch.arange(1, 100_000), take(second, slice(-1)))
    assert first.tolist() == [0, *range(99_999)]


def test_a_folder_that_was_copied_over_while_open(tmp_path):
    small = allocate(0, 2, path=tmp_path / "buffer")
    put(allocate(0, 9000, path=tmp_path / "larger"), -1, 7)
    shutil.copytree(tmp_path / "larger", tmp_path / "buffer", dirs_exist_ok=True)
    assert (len(small), allocate(0, 9000, path=tmp_path / "buffer")[-1]) == (2, 7)


@pytest.mark.parametrize("strategy", sorted(torch.multiprocessing.get_all_sharing_strategies()))
def test_share_memory_leaves_a_tensor_on_its_file(tmp_path, monkeypatch, strategy):
    monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", strategy)
    buffer = allocate({"n": 0}, 3, path=tmp_path)
    assert buffer["n"].share_memory_().is_shared()
    buffer["n"][1:].share_memory_()
    assert buffer["n"].untyped_storage().share_memory_() is buffer["n"].untyped_storage()
    put(buffer, 1, {"n": 7})
    assert np.load(tmp_path / "0.npy").tolist() == [0, 7, 0]


def test_torch_can_save_a_buffer(tmp_path):
    torch.save(allocate(torch.ones(2), 3, path=tmp_path / "buffer").add_(1), tmp_path / "copy.pt")
    assert same(torch.load(tmp_path / "copy.pt"), torch.ones(3, 2))
