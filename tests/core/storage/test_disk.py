"""Buffers on disk. They are users' data, so no refusal may change them."""

import json
import shutil
import signal
import subprocess
import sys
import textwrap
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import transferable as tr
from tests.samples import Frozen
from tests.support import ROOT, run_code, same, t
from transferable import Axis, Keep, StructureError, allocate, put, take

STORED = Path(__file__).parent.with_name("stored") / "buffer-0.3"
KEEP = {"state": Axis(1), "mean": Keep.WHOLE, "task": Keep.WHOLE}


def sample(n=0):
    obs = {"pixels": np.full((2, 2), n, np.uint8), "../up/and away": torch.tensor(n).bfloat16()}
    rest = {"state": torch.full((3, 2), n), "done": n == 2, "mean": t(), "task": "sort", "no": None}
    return Frozen(obs, rest)


def filled(folder):
    buffer = allocate(sample(), 4, path=folder, keep=KEEP)
    for n in range(4):
        put(buffer, n, sample(n), keep=KEEP)
    return buffer


EXPECTED = tr.collate(map(sample, range(4)), keep=KEEP)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_the_same_call_opens_it_again_in_another_process(tmp_path):
    buffer = filled(tmp_path / "new" / "buffer")
    assert same(buffer, EXPECTED)
    code = f"""
        from tests.core.storage.test_disk import *
        buffer = allocate(sample(9), 4, path={str(tmp_path / "new" / "buffer")!r}, keep=KEEP)
        print(same(buffer, EXPECTED))
        put(buffer, 0, sample(7), keep=KEEP)
    """
    assert run_code(code) == "True"
    assert same(take(buffer, [0], keep=KEEP), tr.collate([sample(7)], keep=KEEP))


def test_numpy_alone_can_read_it(tmp_path):
    filled(tmp_path)
    assert sorted(contents(tmp_path)) == [*[f"{n}.npy" for n in range(5)], "manifest.json"]
    first = json.loads((tmp_path / "manifest.json").read_text())["tensors"][0]
    assert first.pop("field") == "batch.x['pixels']"
    assert first == {"dtype": "torch.uint8", "shape": [4, 2, 2], "axis": 0}
    assert np.load(tmp_path / "0.npy")[:, 0, 0].tolist() == [0, 1, 2, 3]


def test_what_a_release_stored_opens(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "buffer")
    assert same(allocate(sample(), 4, path=folder, keep=KEEP), EXPECTED)


def test_the_order_of_keys_does_not_count(tmp_path):
    put(allocate({"a": 0, "b": 0}, 1, path=tmp_path), 0, {"a": 1, "b": 2})
    assert same(allocate({"b": 0, "a": 0}, 1, path=tmp_path), {"b": t(2), "a": t(1)})


def test_a_tensor_of_the_whole_batch_is_stored_too(tmp_path):
    keep = {"mean": Keep.WHOLE}
    buffer = allocate({"x": 0, "mean": t()}, 1, path=tmp_path, keep=keep)
    put(buffer, slice(None), {"x": t(1), "mean": t(5.0, 6.0)}, keep=keep)
    assert allocate({"x": 0, "mean": t()}, 1, path=tmp_path, keep=keep)["mean"].tolist() == [5, 6]


@pytest.mark.parametrize("shape", [(2, 3), 0])
def test_other_shapes(tmp_path, shape):
    for _ in range(2):
        assert same(
            allocate(sample(), shape, path=tmp_path, keep=KEEP),
            allocate(sample(), shape, keep=KEEP),
        )


class Steps(torch.utils.data.Dataset):
    def __init__(self, buffer):
        self.buffer = buffer

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return take(self.buffer, index, keep=KEEP)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_map_the_files_and_the_buffer_stays_on_them(tmp_path, start):
    buffer = filled(tmp_path)
    options = {"num_workers": 1, "multiprocessing_context": start, "timeout": 120}
    samples = list(DataLoader(Steps(buffer), None, collate_fn=tr.detach, **options))
    assert same(tr.collate(samples, keep=KEEP), EXPECTED)
    assert not any(each.is_shared() for each in tr.leaves([buffer, samples]))
    put(buffer, 0, sample(7), keep=KEEP)
    assert np.load(tmp_path / "0.npy")[0, 0, 0] == 7


def killed(code):
    script = "from tests.core.storage.test_disk import *\nimport os\n" + textwrap.dedent(code)
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, timeout=120
    )
    assert done.returncode == -signal.SIGKILL, done.stderr


def test_a_process_that_is_killed_while_it_makes_the_buffer(tmp_path):
    killed(f"""
        make = np.lib.format.open_memmap
        def dying(file, *arguments):
            if file.name == "2.npy":
                os.kill(os.getpid(), signal.SIGKILL)
            return make(file, *arguments)
        np.lib.format.open_memmap = dying
        filled({str(tmp_path)!r})
    """)
    before = contents(tmp_path)
    with pytest.raises(StructureError, match="half made"):
        filled(tmp_path)
    assert contents(tmp_path) == before


def test_a_process_that_is_killed_while_it_writes(tmp_path):
    killed(f"""
        buffer = filled({str(tmp_path)!r})
        def dying(target, source):
            os.kill(os.getpid(), signal.SIGKILL)
        torch.Tensor.copy_ = dying
        put(buffer, 3, sample(9), keep=KEEP)
    """)
    reopened = allocate(sample(), 4, path=tmp_path, keep=KEEP)
    assert same(take(reopened, slice(3), keep=KEEP), take(EXPECTED, slice(3), keep=KEEP))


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
        (lambda folder: cut(folder / "manifest.json", 9), "no sound manifest"),
        (lambda folder: (folder / "manifest.json").write_text("[]"), "no sound manifest"),
        (lambda folder: (folder / "manifest.json").unlink(), "half made"),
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


@pytest.mark.parametrize(
    ("shape", "change", "complaint"),
    [
        (5, {}, r"shape \[4\], not \[5\]"),
        (4, {"done": 1}, r"torch.bool \[4\] at batch.y\['done'\]"),
        (4, {"state": torch.ones(3, 3).long()}, r"at batch.y\['state'\]"),
        (4, {"new": 1}, r"nothing at batch.y\['new'\]"),
        (4, {"done": None}, "needs nothing"),
        (4, {"task": "other"}, "'sort' at"),
    ],
)
def test_a_changed_sample_is_refused_and_nothing_is_lost(tmp_path, shape, change, complaint):
    filled(tmp_path)
    before, changed = contents(tmp_path), Frozen(sample().x, {**sample().y, **change})
    with pytest.raises(StructureError, match=complaint):
        allocate(changed, shape, path=tmp_path, keep=KEEP)
    assert contents(tmp_path) == before


def test_another_axis_is_refused_even_if_the_sizes_agree(tmp_path):
    allocate(torch.ones(2, 3), 2, path=tmp_path, keep=Axis(1))
    with pytest.raises(StructureError, match=r"under Axis\(1\)"):
        allocate(torch.ones(2, 3), 2, path=tmp_path)


def test_a_constant_need_not_lie_at_the_same_address(tmp_path):
    for tool in (object(), object()):
        buffer = allocate({"x": 0, "tool": tool}, 1, path=tmp_path, keep={"tool": Keep.WHOLE})
        assert buffer["tool"] is tool


def test_another_process_is_not_given_the_folder_that_took_its_place(tmp_path):
    sent = ForkingPickler.dumps(filled(tmp_path / "now"))
    (tmp_path / "now").rename(tmp_path / "old")
    filled(tmp_path / "now")
    with pytest.raises(StructureError, match="moved or replaced"):
        ForkingPickler.loads(sent)


def test_what_a_file_cannot_hold_is_refused_before_anything_is_made(tmp_path):
    for value in ("name", torch.distributions.Normal(0.0, 1.0)):
        with pytest.raises(StructureError, match=r"At batch\['it'\]: a buffer on disk holds plain"):
            allocate({"x": 1, "it": value}, 2, path=tmp_path / "buffer")
    with pytest.raises(StructureError, match="more than its whole disk"):
        allocate(torch.ones(10**6), 10**12, path=tmp_path / "buffer")
    with pytest.raises(ValueError, match="on the host"):
        allocate(1, 2, path=tmp_path / "buffer", device="meta")
    assert contents(tmp_path) == {}
    (tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(StructureError, match="no buffer"):
            allocate(1, 2, path=path)
    assert contents(tmp_path) == {"notes.txt": b"mine"}


@pytest.mark.skipif(
    sys.platform != "linux", reason="it reads memory and blocks as Linux counts them"
)
def test_ten_gigabytes_take_neither_memory_nor_blocks(tmp_path):
    code = f"""
        import resource, torch, transferable as tr
        def peak():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        before = peak()
        buffer = tr.allocate({{"x": torch.ones(250)}}, 10**7, path={str(tmp_path)!r})
        tr.put(buffer, [-1], {{"x": torch.ones(1, 250)}})
        print(peak() - before, tr.take(buffer, [0, -1])["x"].sum().item())
    """
    grown, total = map(float, run_code(code).split())
    stat = (tmp_path / "0.npy").stat()
    assert (total, stat.st_size > 10**10) == (250, True)
    assert max(grown, stat.st_blocks * 512) < 10**8
