"""A buffer whose files may not be written can be read, and no `put` into it is lost in silence."""

import functools
import gc
import os
import shutil
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import transferable as tr
from tests.core.storage.buffers import EXPECTED, KEEP, STORED, contents, filled, opened, sample
from tests.core.storage.processes import give_up_root, passes
from tests.support import same
from transferable import StructureError, allocate, put, take


def without_root(test):
    """Run the test in a process of a user whom permissions bind."""

    @functools.wraps(test)
    def run(open_folder):
        def job():
            give_up_root()
            test(open_folder)

        filled(open_folder / "imports")  # That user may be unable to read Python's own files.
        shutil.copytree(STORED, open_folder / "stored")
        assert passes(job)

    return run


def set_mode(folder, mode):
    for file in folder.iterdir():
        file.chmod(mode)
    return folder


def refused():
    return pytest.raises(StructureError, match=r"read-only.* Give them write permission")


@without_root
def test_it_is_read_and_put_is_refused_until_it_may_be_written(open_folder):
    filled(folder := open_folder / "buffer")
    buffer, before = opened(set_mode(folder, 0o444)), contents(folder)
    with pytest.raises(StructureError, match=r"At batch.x\['pixels'\]: .* read-only"):
        put(buffer, 0, sample(7), keep=KEEP)
    assert same(buffer, EXPECTED)
    assert contents(folder) == before
    put(opened(set_mode(folder, 0o644)), 0, sample(7), keep=KEEP)
    assert buffer.x["pixels"][0, 0, 0] == 7


@without_root
def test_what_a_release_stored_is_read(open_folder):
    assert same(opened(open_folder / "stored"), EXPECTED)


@without_root
def test_every_way_to_its_memory_is_refused(open_folder):
    allocate(0, 4, path=open_folder / "buffer")
    buffer = allocate(0, 4, path=set_mode(open_folder / "buffer", 0o444))
    sent = ForkingPickler.loads(ForkingPickler.dumps(buffer))
    for view in (buffer[3:], buffer[::2], tr.to_numpy(buffer)[::-1], sent, buffer.share_memory_()):
        with refused():
            put(view, [0], torch.tensor([7]))
    beside = {"mine": torch.zeros(4), "stored": buffer}
    with refused(), torch.inference_mode():
        put(beside, 0, {"mine": 1.0, "stored": 1})
    assert not any(tensor.any() for tensor in beside.values())


@without_root
def test_one_file_without_permission_is_enough(open_folder):
    filled(open_folder / "buffer")
    (open_folder / "buffer" / "3.npy").chmod(0o444)
    with refused():
        put(opened(open_folder / "buffer").x, 0, sample().x)


@without_root
def test_copies_and_later_tensors_can_be_written(open_folder):
    allocate(0, 10**5, path=open_folder / "buffer")
    buffer = allocate(0, 10**5, path=set_mode(open_folder / "buffer", 0o444))
    put(take(buffer, [0, 1]), 0, 7)
    del buffer
    gc.collect()
    # The system gives the next mapping of this size the addresses that were just freed.
    put(allocate(0, 10**5, path=open_folder / "next"), 0, 7)


@without_root
def test_a_write_that_goes_around_put_neither_crashes_nor_reaches_the_file(open_folder):
    allocate(0, 4, path=open_folder / "buffer")
    before = contents(set_mode(open_folder / "buffer", 0o444))
    allocate(0, 4, path=open_folder / "buffer").fill_(1)
    assert contents(open_folder / "buffer") == before


@without_root
def test_a_shifted_put_from_a_read_only_opening_of_the_same_files(open_folder):
    writable = allocate(0, 1000, path=open_folder / "buffer")
    put(writable, slice(None), torch.arange(1000))
    read_only = allocate(0, 1000, path=set_mode(open_folder / "buffer", 0o444))
    put(writable, torch.arange(1, 1000), take(read_only, slice(-1)))
    assert writable.tolist() == [0, *range(999)]


@without_root
def test_it_may_be_larger_than_memory(open_folder):
    folder, rows = open_folder / "buffer", 2**37
    allocate(0, 1, path=folder)
    # A terabyte of holes, which takes no space. The header has room for the longer number.
    header = (folder / "0.npy").read_bytes()[:128]
    longer = f"({rows},), }}".encode()
    (folder / "0.npy").write_bytes(header.replace(b"(1,), }".ljust(len(longer)), longer))
    os.truncate(folder / "0.npy", 128 + 8 * rows)
    manifest = (folder / "manifest.json").read_text()
    (folder / "manifest.json").write_text(manifest.replace(" 1\n", f" {rows}\n"))
    assert allocate(0, rows, path=set_mode(folder, 0o444))[-1] == 0
