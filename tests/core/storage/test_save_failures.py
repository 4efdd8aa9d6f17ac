"""A `save` that is refused, fails or is killed leaves the old file as it was."""

import itertools
import os
import signal
import stat
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import transferable as tr
from tests.core.storage.buffers import contents
from tests.core.storage.processes import (
    die_at_file_operation,
    exit_code,
    give_up_root,
    is_killed,
    limit_file_size,
    passes,
    start,
)
from tests.samples import Box, Frozen
from tests.support import same, t
from transferable import DepthError, StructureError, load, save

OLD = {"x": t(), "name": "old"}


@pytest.fixture
def file(tmp_path):
    save(OLD, tmp_path / "batch.safetensors")
    return tmp_path / "batch.safetensors"


class Tagged(torch.Tensor):
    pass


class Text(str):
    pass


@dataclass
class Failure(Exception):
    x: int


def with_attribute():
    tensor = t()
    tensor.unit = "m"
    return tensor


def quantized():
    return torch.quantize_per_tensor(t(), 1, 0, torch.qint8)


# A maker of each value, what the error says, and the cure that the error names.
REFUSED = {
    "subclass": (
        lambda: t().as_subclass(Tagged),
        r"a Tagged.*as_subclass",
        lambda x: x.as_subclass(torch.Tensor),
    ),
    "attribute": (with_attribute, r"'unit'.*detach", torch.detach),
    "sparse": (lambda: t().to_sparse(), "to_dense", lambda x: x.to_dense()),
    "nested": (lambda: torch.nested.nested_tensor([t()]), "unbind", lambda x: tr.Rows(x.unbind())),
    "meta": (lambda: t().to("meta"), r"no values.*\.shape", lambda x: x.shape),
    "bits": (lambda: t().view(torch.bits8), "view", lambda x: x.view(torch.uint8)),
    "masked": (lambda: np.ma.array([1], mask=[True]), "MaskedArray.*asarray", np.asarray),
    "structured": (lambda: np.zeros(1, "i4,f4"), "tolist", np.ndarray.tolist),
    "unknown": (lambda: Box(t(), 1), "a Box.*register_attributes", vars),
    "module": (lambda: torch.nn.Linear(1, 1), "a Linear.*state_dict", torch.nn.Module.state_dict),
    "text": (lambda: Text("a"), "a Text.*a string", str),
    "state in C": (lambda: Failure(1), "a Failure whole.*leaves", tr.leaves),
    "packed": (lambda: tr.pack([t()]), "unpack", tr.Packed.unpack),
    "factory": (lambda: defaultdict(lambda: 0, a=1), "factory.*a dict", dict),
    "key": (lambda: {(Frozen(1, 2),): 3}, "a Frozen as a key.*strings", lambda x: {"1, 2": 3}),
    "member": (lambda: {t()}, "a Tensor as a key or in a set", list),
}
if hasattr(torch, "quantize_per_tensor"):
    REFUSED["quantized"] = (quantized, "dequantize", lambda x: x.dequantize())


@pytest.mark.parametrize(("make", "complaint", "cure"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_stored_whole_is_refused_with_its_path(file, make, complaint, cure):
    value, before = make(), contents(file.parent)
    with pytest.raises(StructureError, match=rf"At batch\['it'\]\.y\[0\]: .*{complaint}"):
        save({"it": Frozen(t(), [value])}, file)
    assert contents(file.parent) == before
    save(cure(value), file)
    assert same(load(file), cure(value))


def test_a_lazy_parameter_is_saved_once_its_module_has_run(file):
    module = torch.nn.LazyLinear(1)
    with pytest.raises(StructureError, match=r"At batch\['weight'\]: .*lazy.*Run its module"):
        save(module.state_dict(), file)
    module(t())
    save(module.state_dict(), file)
    assert same(load(file), module.state_dict())


def test_swapped_arguments(file):
    with pytest.raises(TypeError, match="the batch first and then a path, but got a dict"):
        save(file, OLD)


def test_a_class_of_ones_own_needs_one_line(file, temporary):
    cls = temporary(tr.register_attributes(type("Mine", (Box,), {})))
    save(cls(t(), "text"), file)
    assert same(load(file, cls), cls(t(), "text"))


def nested(levels, wrap=lambda x: [x]):
    batch = np.float32(1)
    for _ in range(levels):
        batch = wrap(batch)
    return batch


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {1: x}, lambda x: Frozen(x, None)])
def test_all_that_is_shallow_enough_to_save_can_be_loaded(file, wrap):
    save(nested(127, wrap), file)
    assert tr.leaves(load(file, Frozen), on=np.float32) == [1]
    with pytest.raises(DepthError, match=r"128 levels.*Flatten it\.$"):
        save(nested(129, wrap), file)


def test_a_batch_without_end_is_refused(file):
    ring, array = {"next": [None]}, np.empty(1, object)
    ring["next"][0], array[0] = ring, array
    with pytest.raises(DepthError, match=r"At batch\['next'\]\[0\]: .* cycle here"):
        save(ring, file)
    with pytest.raises(DepthError, match="cycle here"):
        save(array, file)
    with pytest.raises(DepthError, match="repeats"):
        save(nested(60, lambda x: [x, x]), file)


def test_more_json_than_safetensors_can_read_is_refused(file):
    with pytest.raises(StructureError, match=r"100 MB.* tensors"):
        save("a" * 10**8, file)
    assert same(load(file), OLD)


def test_a_full_disk(small_disk):
    file = small_disk / "batch.safetensors"
    save(OLD, file)
    with pytest.raises(OSError, match=r"batch.safetensors' could not be written.*No space"):
        save(torch.ones(2**21), file)
    assert os.listdir(small_disk) == [file.name]
    assert same(load(file), OLD)


def test_a_kill_in_the_midst_of_the_writing(file):
    def write():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        limit_file_size(2**16)
        save(torch.ones(2**20), file)

    assert exit_code(start(write)) == -signal.SIGXFSZ
    assert same(load(file), OLD)
    assert [each.suffix for each in file.parent.iterdir() if each != file] == [".draft"]


def test_a_kill_at_any_step_leaves_the_old_batch_or_the_new(file):
    def write(step):
        die_at_file_operation(step)
        save({"x": t(), "name": "new"}, file)

    names = []
    for step in itertools.count():
        if not is_killed(write, step):
            break
        names.append(load(file)["name"])
    assert [name for name, _ in itertools.groupby(names)] == ["old", "new"]


def test_a_user_who_may_not_write_or_read(open_folder):
    def attempt():
        give_up_root()
        file = open_folder / "mine" / "batch.safetensors"
        save(OLD, file)
        file.parent.chmod(0o555)
        with pytest.raises(PermissionError, match="mine'"):
            save("new", file)
        file.parent.chmod(0o755)
        file.chmod(0o444)
        with pytest.raises(PermissionError, match=r"batch\.safetensors"):
            save("new", file)
        assert same(load(file), OLD)
        file.chmod(0)
        with pytest.raises(PermissionError):
            load(file)

    save(OLD, open_folder / "imports")
    assert passes(attempt)


def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode(tmp_path):
    def write():
        os.umask(0o027)
        save(1, tmp_path / "file")

    assert passes(write)
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == 0o640
    (tmp_path / "file").chmod(0o604)
    save(2, tmp_path / "file")
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == 0o604


def test_a_link_is_followed_and_a_tilde_is_the_home_folder(file, monkeypatch):
    monkeypatch.setenv("HOME", str(file.parent))
    file.with_name("latest").symlink_to(file.name)
    save("new", "~/latest")
    assert (load("~/latest"), load(file)) == ("new", "new")


def test_a_tilde_after_a_dot_is_a_folder_of_that_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    save("here", "./~/batch")
    tr.allocate({"x": 0}, 2, path="./~/buffer")
    assert load("./~/batch") == "here"
    assert sorted(each.name for each in (tmp_path / "~").iterdir()) == ["batch", "buffer"]


def test_what_is_no_file_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(OSError, match="Give save the path of a file"):
            save(1, path)
    assert (tmp_path / "pipe").is_fifo()


def test_a_save_in_the_midst_of_a_load_does_not_mix_the_two_files(file, monkeypatch):
    def overtaken(*arguments, **options):
        save({"x": t(7.0, 8.0), "name": "new"}, file)
        return map_tensors(*arguments, **options)

    map_tensors = torch.UntypedStorage.from_file
    monkeypatch.setattr(torch.UntypedStorage, "from_file", overtaken)
    assert same(load(file), OLD)
    assert load(file)["name"] == "new"


def test_processes_that_save_to_one_path_leave_one_whole_file(file):
    def write(n):
        for _ in range(10):
            save({"x": torch.full((10**4,), n), "n": n}, file)
            batch = load(file)
            assert (batch["x"] == batch["n"]).all()

    assert list(map(exit_code, [start(write, n) for n in range(3)])) == [0] * 3
    assert os.listdir(file.parent) == [file.name]


def test_a_path_that_ends_in_a_slash_is_refused(tmp_path):
    with pytest.raises(OSError, match="names a folder"):
        tr.save(OLD, f"{tmp_path}/new/")
    assert list(tmp_path.iterdir()) == []
    tr.save(OLD, f"{tmp_path}/new/batch")
    assert [each.name for each in (tmp_path / "new").iterdir()] == ["batch"]
