"""Whatever a file holds, `load` gives a batch or one of our errors, and runs nothing of it."""

import json
import random
import sys

import pytest
import safetensors.torch
import torch

from tests.core.storage.files import Color, Rights, every_kind, metadata_of
from tests.samples import Frozen, MirrorDict, Point, SelfDict, TaggedList, Wrapped
from tests.support import same, t
from transferable import RebuildError, StructureError, load, save

pytestmark = pytest.mark.filterwarnings("error")
CLASSES = (Color, Rights, Frozen, MirrorDict, Point, SelfDict, TaggedList, Wrapped)


@pytest.fixture
def file(tmp_path):
    save(every_kind(), tmp_path / "batch.safetensors")
    return tmp_path / "batch.safetensors"


def with_metadata(file, text, tensors=None):
    forged = file.with_name("forged.safetensors")
    forged.unlink(missing_ok=True)
    safetensors.torch.save_file(tensors or {}, forged, {"transferable": text})
    return forged


def with_node(file, node, classes="[]"):
    return with_metadata(file, f'{{"format": 1, "classes": {classes}, "batch": {node}}}')


def test_a_file_that_is_cut_anywhere(file):
    whole = file.read_bytes()
    for length in (*range(0, len(whole), 97), 7, 8, len(whole) - 1):
        file.write_bytes(whole[:length])
        with pytest.raises(StructureError, match=r"batch.safetensors' is cut.* save .* again"):
            load(file)
    save(every_kind(), file)
    assert same(load(file, *CLASSES), every_kind())


def test_foreign_files(file):
    torch.save({"x": t()}, file)
    with pytest.raises(StructureError, match="no safetensors file"):
        load(file)
    safetensors.torch.save_file({"x": t()}, file)
    with pytest.raises(StructureError, match=r"not written by save.* safetensors.torch.load_file"):
        load(file)
    assert same(safetensors.torch.load_file(file), {"x": t()})
    with pytest.raises(FileNotFoundError):
        load(file.with_name("missing"))
    with pytest.raises(IsADirectoryError):
        load(file.parent)


def test_a_newer_format(file):
    with pytest.raises(StructureError, match=r"has format 2\. Upgrade"):
        load(with_metadata(file, '{"format": 2}'))


@pytest.mark.parametrize("length", [10**8 + 1, 2**64 - 1])
def test_metadata_of_absurd_size(file, length):
    with file.open("wb") as stream:
        stream.write(length.to_bytes(8, "little") + b"{")
        stream.truncate(2 * 10**8)
    with pytest.raises(StructureError, match="header too large"):
        load(file)


@pytest.mark.parametrize("levels", [300, 10**6])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"tuple": [', "]}")])
def test_metadata_of_absurd_depth(file, levels, opening, closing):
    with pytest.raises(StructureError, match="nested too deeply"):
        load(with_node(file, opening * levels + closing * levels))


@pytest.mark.parametrize(
    "node",
    [
        "1" * 10**6,
        '{"pickle": "cos\\nsystem\\n."}',
        '{"tensor": "../batch.safetensors"}',
        '{"tuple": "text"}',
        '{"tuple": [], "dict": {}}',
        '{"dtype": "load"}',
        '{"bytes": 1000000000000}',
        '{"dict": [[1, 2], [1, 3]]}',
        '{"set": [[]]}',
        '{"item": 0}',
        '{"object": {"class": -1, "dict": {}}}',
        '{"object_array": {"shape": [1000000000000], "items": []}}',
        '{"numpy_scalar": {"type": "load", "value": "file"}}',
        '{"numpy_scalar": {"type": "bytes_", "value": 1000000000000}}',
        '{"numpy_scalar": {"type": "float16", "value": 1e99}}',
        '{"byte_array": {"dtype": "O", "shape": [1], "data": {"tensor": "x"}}}',
    ],
    ids=lambda node: node[:40],
)
def test_a_node_that_makes_no_sense(file, node):
    with pytest.raises(StructureError, match="has damaged metadata") as refusal:
        load(with_node(file, node))
    assert len(str(refusal.value)) < 500


def test_the_name_of_a_class_is_never_imported(file, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Batch: pass")
    monkeypatch.syspath_prepend(tmp_path)
    classes = json.dumps([{"name": "planted.Batch", "base": "object", "fields": []}])
    assert load(with_node(file, '{"object": {"class": 0, "dict": {"x": 1}}}', classes)) == {"x": 1}
    assert "planted" not in sys.modules


def test_keys_that_look_like_tags_paths_or_classes_stay_text(file):
    batch = {"tensor": "x", "../x": t(), "os.system": {"object": {"class": 0}}, "/": {"item": 0}}
    save(batch, file)
    assert same(load(file), batch)
    assert list(file.parent.iterdir()) == [file]


def places_in(node):
    """Each list or dict within some parsed JSON, once for each of its keys."""
    if isinstance(node, list | dict):
        for key in range(len(node)) if isinstance(node, list) else node:
            yield node, key
            yield from places_in(node[key])


ODD_VALUES = [None, True, -1, 0, 1, 3, 2**70, 1e308, "", "list", "enum", "|O", [], {}, [[]], [-1]]


def mutate(content, chance):
    places = list(places_in(content))
    (holder, key), (other, other_key) = chance.choice(places), chance.choice(places)
    match chance.randrange(4):
        case 0:
            del holder[key]
        case 1:
            holder[key] = json.loads(json.dumps(chance.choice(ODD_VALUES)))
        case 2:
            holder[key] = json.loads(json.dumps(other[other_key]))
        case 3 if isinstance(holder, dict):
            holder[str(other_key)] = holder.pop(key)


def is_refused(file, classes):
    try:
        load(file, *classes)
    except (StructureError, RebuildError):
        return True
    return False


def test_fuzzed_metadata(file):
    text, tensors, chance = metadata_of(file), safetensors.torch.load_file(file), random.Random(0)
    outcomes = []
    for _ in range(1000):
        content = json.loads(text)
        for _ in range(chance.randint(1, 2)):
            mutate(content, chance)
        forged = with_metadata(file, json.dumps(content), tensors)
        outcomes.append(is_refused(forged, chance.choice([(), CLASSES])))
    assert 0.5 < sum(outcomes) / len(outcomes) < 0.95


def test_fuzzed_bytes(file):
    whole, chance, outcomes = file.read_bytes(), random.Random(0), []
    for _ in range(500):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.choice(b'\0\xff 0189-,:"\\[]{}FUe')
        file.unlink()
        file.write_bytes(damaged)
        outcomes.append(is_refused(file, CLASSES))
    assert 0.5 < sum(outcomes) / len(outcomes) < 1
