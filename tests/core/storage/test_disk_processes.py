"""Buffers on disk, among processes that share them, race for them or are killed."""

import itertools
import re
import shutil
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import transferable as tr
from tests.core.storage.buffers import EXPECTED, KEEP, STORED, contents, filled, opened, sample
from tests.core.storage.processes import (
    FORKS,
    countdown,
    die_at_file_operation,
    exit_code,
    is_killed,
    passes,
    start,
)
from tests.support import ROOT, same
from transferable import StructureError, allocate, put, take

BLANK = allocate(sample(), 4, keep=KEEP)


def test_the_same_call_opens_it_again_in_another_process(tmp_path):
    folder = tmp_path / "new" / "buffer"
    assert passes(filled, folder)
    buffer = allocate(sample(9), 4, path=folder, keep=KEEP)
    assert same(buffer, EXPECTED)
    assert passes(lambda: put(opened(folder), 0, sample(7), keep=KEEP))
    assert same(take(buffer, [0], keep=KEEP), tr.collate([sample(7)], keep=KEEP))


class Steps(torch.utils.data.Dataset):
    def __init__(self, buffer):
        self.buffer = buffer

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return take(self.buffer, index, keep=KEEP)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_map_the_files_and_the_buffer_stays_on_them(tmp_path, method):
    buffer = filled(tmp_path)
    options = {"num_workers": 1, "multiprocessing_context": method, "timeout": 120}
    samples = list(DataLoader(Steps(buffer), None, collate_fn=tr.detach, **options))
    assert same(tr.collate(samples, keep=KEEP), EXPECTED)
    put(buffer, 0, sample(7), keep=KEEP)
    assert np.load(tmp_path / "0.npy")[0, 0, 0] == samples[0].x["pixels"][0, 0] == 7


def test_another_process_is_not_given_the_folder_that_took_its_place(tmp_path):
    buffer = filled(tmp_path / "now")
    (tmp_path / "now").rename(tmp_path / "old")
    opened(tmp_path / "now")
    with pytest.raises(StructureError, match=r"moved or replaced.* Open the buffer again"):
        ForkingPickler.loads(ForkingPickler.dumps(buffer))
    assert same(ForkingPickler.loads(ForkingPickler.dumps(opened(tmp_path / "old"))), EXPECTED)


def test_ranks_that_start_together_all_get_the_buffer(tmp_path):
    folders, barrier = [tmp_path / str(n) / "buffer" for n in range(20)], FORKS.Barrier(4)

    def rank(n):
        for folder in folders:
            barrier.wait(30)
            put(opened(folder), n, sample(n), keep=KEEP)

    assert list(map(exit_code, [start(rank, n) for n in range(4)])) == [0] * 4
    assert all(same(opened(folder), EXPECTED) for folder in folders)


def test_a_retry_works_wherever_the_making_was_killed(tmp_path):
    def make(folder, step):
        die_at_file_operation(step)
        opened(folder)

    names, leftovers = sorted(contents(STORED)), set()
    opened(tmp_path / "imports")
    for step in itertools.count():
        folder = tmp_path / str(step)
        if not is_killed(make, folder, step):
            break
        leftovers.add(frozenset(file.suffix for file in folder.glob("*")))
        assert same(opened(folder), BLANK)
        assert sorted(contents(folder)) == names
        if {".json", ".npy"} in leftovers:  # The making was over.
            break
    assert {".draft"} in leftovers
    assert {".draft", ".npy"} in leftovers


def test_a_retry_may_ask_for_another_buffer(tmp_path):
    for name in ("0.npy.draft", "1.npy.draft", "manifest.json.draft"):
        (tmp_path / name).write_text('{"format": 1, "sha')
    assert allocate(0, 2, path=tmp_path).tolist() == [0, 0]
    assert sorted(contents(tmp_path)) == ["0.npy", "manifest.json"]


def test_rows_beside_a_draft_are_never_removed(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "buffer")
    manifest = (folder / "manifest.json").rename(folder / "manifest.json.draft").read_bytes()
    (folder / "manifest.json.draft").write_bytes(b"")
    before = contents(folder)
    with pytest.raises(StructureError, match="no manifest"):
        opened(folder)
    assert contents(folder) == before
    (folder / "manifest.json.draft").write_bytes(manifest)
    assert same(opened(folder), EXPECTED)


def die_at_write(number):
    """Kill this process before one of its writes into a tensor, which is a call of torch's."""
    step = countdown(number)

    class Dying(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ == "_foreach_copy_":  # It writes its tensors in turn.
                return [target.copy_(source) for target, source in steps(zip(*args, strict=True))]
            if function.__name__ in ("copy_", "index_copy_", "__setitem__"):
                step()
            return function(*args, **(kwargs or {}))

    def steps(pairs):
        for pair in pairs:
            step()
            yield pair

    Dying().__enter__()


def test_a_kill_loses_only_the_put_that_it_fell_in(tmp_path):
    def write():
        buffer = filled(tmp_path)
        die_at_write(2)
        put(buffer, 3, sample(9), keep=KEEP)

    assert is_killed(write)
    reopened = opened(tmp_path)
    assert same(take(reopened, slice(3), keep=KEEP), take(EXPECTED, slice(3), keep=KEEP))
    assert not same(reopened, EXPECTED)


def run_replay_recipe(values):
    """Run the manual's recipe in the present folder, on a buffer of three rows."""
    section = (ROOT / "docs/recipes.md").read_text().partition("## A replay buffer on disk")[2]
    code = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    data = [SimpleNamespace(x=torch.full((4,), n), y=torch.full((1,), n)) for n in values]
    names = {"torch": torch, "tr": tr, "data": data}
    exec(code.replace("capacity = 1000", "capacity = 3"), names)
    return names["minibatch"]


def test_the_replay_recipe_never_samples_a_torn_row(tmp_path, monkeypatch):
    def interrupted(step):
        die_at_write(step)
        run_replay_recipe([5.0])

    torn_buffers = 0
    for step in itertools.count():
        (tmp_path / str(step)).mkdir()
        monkeypatch.chdir(tmp_path / str(step))
        run_replay_recipe([1.0, 2.0, 3.0, 4.0])
        was_killed = is_killed(interrupted, step)
        torn_buffers += (np.load("replay/0.npy")[:, :1] != np.load("replay/1.npy")).any()
        minibatch = run_replay_recipe([])
        assert same(minibatch["x"][:, :1], minibatch["y"])
        assert set(minibatch["y"].flatten().tolist()) == ({3, 4} if was_killed else {4, 5})
        if not was_killed:
            break
    assert torn_buffers
