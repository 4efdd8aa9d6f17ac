"""What a buffer on disk takes and reads, and what happens when the disk is full."""

import errno
import os
import resource
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.core.storage.processes import FORKS, exit_code, limit_file_size, passes, start
from transferable import StructureError, allocate, put, take

KIB_ROW = {"x": torch.ones(256)}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads what Linux counts")


def fill_up(disk):
    with suppress(OSError):
        (disk / "other").write_bytes(bytes(5 * 2**20))
    assert shutil.disk_usage(disk).free == 0


def write_all_rows(folder, rows):
    """A write that the disk has no block for kills the process."""
    buffer = allocate(KIB_ROW, rows, path=folder)
    put(buffer, slice(None), {"x": torch.ones(rows, 256)})
    assert np.load(folder / "0.npy").all()


def test_a_buffer_larger_than_the_free_space_is_refused(small_disk):
    (small_disk / "other").write_bytes(bytes(2 * 2**20))
    for folder in (small_disk / "buffer", small_disk / "empty"):
        (small_disk / "empty").mkdir(exist_ok=True)
        with pytest.raises(StructureError, match=r"3.0 MiB, .* 2.0 MiB free.* smaller .* room"):
            allocate(KIB_ROW, 3072, path=folder)
    assert sorted(each.name for each in small_disk.rglob("*")) == ["empty", "other"]
    assert passes(write_all_rows, small_disk / "empty", 512)
    (small_disk / "other").unlink()
    assert passes(write_all_rows, small_disk / "buffer", 3072)


def test_a_disk_that_fills_later_takes_nothing_from_the_buffer(small_disk):
    buffer = allocate(KIB_ROW, 2048, path=small_disk / "buffer")
    fill_up(small_disk)
    assert passes(put, buffer, slice(None), {"x": torch.ones(2048, 256)})
    assert passes(write_all_rows, small_disk / "buffer", 2048)


def test_a_rank_is_not_refused_the_space_that_another_took_for_the_same_buffer(small_disk):
    barrier = FORKS.Barrier(3)

    def rank():
        barrier.wait(30)
        write_all_rows(small_disk / "buffer", 3072)

    assert list(map(exit_code, [start(rank) for _ in range(3)])) == [0] * 3


def with_holes(folder, rows):
    """A buffer as release 0.3 left it, with blocks only for the row that was written."""
    allocate(KIB_ROW, rows, path=folder)
    (folder / "0.npy").unlink()
    np.lib.format.open_memmap(folder / "0.npy", "w+", np.float32, (rows, 256))[0] = 7
    assert (folder / "0.npy").stat().st_blocks < 100
    return folder


def test_a_buffer_with_holes_gets_its_space_when_it_is_opened(small_disk):
    folder = with_holes(small_disk / "buffer", 2048)
    assert allocate(KIB_ROW, 2048, path=folder)["x"][:2, 0].tolist() == [7, 0]
    fill_up(small_disk)
    assert passes(write_all_rows, folder, 2048)


def test_a_buffer_with_holes_on_a_full_disk_is_read_only_until_there_is_room(small_disk):
    def use():
        buffer = allocate(KIB_ROW, 2048, path=folder)
        assert buffer["x"][0, 0] == 7
        with pytest.raises(StructureError, match=r"read-only.* Make room, and open it again"):
            put(buffer, 1000, KIB_ROW)
        (small_disk / "other").unlink()
        write_all_rows(folder, 2048)

    folder = with_holes(small_disk / "buffer", 2048)
    fill_up(small_disk)
    assert passes(use)


def test_a_limit_that_shows_only_in_the_making_leaves_nothing_behind(tmp_path):
    def make():
        limit_file_size(2**20)
        with pytest.raises(StructureError, match=r"File too large.* smaller shape"):
            allocate({"small": 0, **KIB_ROW}, 2048, path=tmp_path)
        assert os.listdir(tmp_path) == []
        write_all_rows(tmp_path, 512)

    assert passes(make)


def cannot_reserve(*_):
    raise OSError(errno.EOPNOTSUPP, "Operation not supported")


def test_a_system_that_cannot_reserve_checks_what_is_free(small_disk, monkeypatch):
    monkeypatch.setattr(os, "posix_fallocate", cannot_reserve)
    with pytest.raises(StructureError, match="free"):
        allocate(KIB_ROW, 5000, path=small_disk)
    assert passes(write_all_rows, small_disk, 512)


def counter(name):
    """A count of this process's traffic with disks, in bytes."""
    return int(Path("/proc/self/io").read_text().split(f"\n{name}: ")[1].split()[0])


@pytest.fixture
def real_disk(tmp_path):
    mount = max(
        (line.split() for line in Path("/proc/mounts").read_text().splitlines()[::-1]),
        key=lambda fields: tmp_path.is_relative_to(fields[1]) * len(fields[1]),
    )
    if mount[2] == "tmpfs":
        pytest.skip("the folder for tests lies in memory: give pytest another --basetemp")
    yield tmp_path
    shutil.rmtree(tmp_path)  # pytest would keep it, with all that is reserved.


@on_linux
def test_ten_gigabytes_are_reserved_without_being_held_or_written(real_disk):
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def make():
        memory, written = peak(), counter("write_bytes")
        buffer = allocate({"x": torch.ones(250)}, 10**7, path=real_disk)
        put(buffer, [-1], {"x": torch.ones(1, 250)})
        assert take(buffer, [0, -1])["x"].sum() == 250
        assert max(peak() - memory, counter("write_bytes") - written) < 10**8

    assert passes(make)
    assert (real_disk / "0.npy").stat().st_blocks * 512 > 10**10


@on_linux
def test_random_rows_are_read_without_their_neighbours(real_disk):
    allocate(KIB_ROW, 2**15, path=real_disk)["x"].fill_(1)
    take(allocate(KIB_ROW, 2), torch.tensor([0]))  # So that torch's own code is in memory.
    with (real_disk / "0.npy").open("rb") as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    buffer, index = allocate(KIB_ROW, 2**15, path=real_disk), torch.randint(2**15, (256,))
    before = counter("read_bytes")
    rows = take(buffer, index)
    assert 0 < counter("read_bytes") - before < 3 * 256 * resource.getpagesize()
    assert rows["x"].all()
