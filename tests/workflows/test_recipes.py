"""The manual's recipes, in the failures that their pages do not show."""

import gc
import re
import weakref
from dataclasses import asdict, dataclass, fields
from typing import Annotated

import pytest
import torch
from transformers.modeling_outputs import CausalLMOutput

import transferable as tr
from tests.support import ROOT
from tests.tokenizing import tokenizer

BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL)


def run_block(text, names):
    """Run the block that contains `text`, and return `names` with what the block has set."""
    (block,) = (block for block in BLOCKS if text in block)
    exec(block, names)
    return names


@pytest.fixture
def in_chunks():
    return run_block("def in_chunks", {"torch": torch, "tr": tr})["in_chunks"]


def test_chunks_halve_down_to_one_row_and_then_raise(in_chunks):
    sizes = []

    def never_fits(chunk):
        sizes.append(len(chunk))
        raise torch.OutOfMemoryError("full")

    with pytest.raises(torch.OutOfMemoryError, match="full"):
        in_chunks(never_fits, torch.arange(11), 16)
    assert sizes == [11, 5, 2, 1]


def test_a_late_failure_repeats_no_row_and_frees_even_a_cycle_first(in_chunks):
    failed = []

    def fails_at_row_five(chunk):
        assert all(activation() is None for activation in failed)
        if 5 in chunk and len(chunk) > 1:
            cycle = [chunk * 2]
            cycle.append(cycle)
            failed.append(weakref.ref(cycle[0]))
            raise torch.OutOfMemoryError("full")
        return chunk.tolist()

    gc.disable()
    try:
        chunks = in_chunks(fails_at_row_five, torch.arange(7), 4)
    finally:
        gc.enable()
    assert chunks == [[0, 1, 2, 3], [4], [5], [6]]


def interrupt_call(number, name, monkeypatch):
    """Make `tr.<name>` raise KeyboardInterrupt once, after `number` calls."""
    function, calls = getattr(tr, name), iter(range(number, -100, -1))

    def interrupted(*arguments):
        if next(calls) == 0:
            raise KeyboardInterrupt
        return function(*arguments)

    monkeypatch.setattr(tr, name, interrupted)


@pytest.mark.parametrize(
    ("text", "writer", "writes", "sizes_left"),
    [
        ("def cached_features", "save", 1, [4, 2]),
        ("missing = ", "put", 2, [4, 2]),
        ("missing = ", "put", 3, [4, 2]),  # The features are written, and their marks are not.
        ("missing = ", "put", 4, [2]),
    ],
)
def test_an_interrupted_cache_computes_only_what_it_lacks(
    text, writer, writes, sizes_left, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    names = run_block("class Batch", {"__name__": __name__})
    run_block("import fields, replace", names)
    run_block("def cached_features", names)
    (tmp_path / "second").mkdir()
    monkeypatch.chdir(tmp_path / "second")
    sizes, encoder = [], names["encoder"]
    encoder.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    monkeypatch.setattr(torch.nn, "Linear", lambda *_: encoder)

    interrupt_call(writes, writer, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        run_block(text, names)
    sizes.clear()
    run_block(text, names)
    assert sizes[:-1] == sizes_left  # The last call is the recipe's own check.
    sizes.clear()
    run_block(text, names)
    assert sizes[:-1] == []


def test_the_traps_of_picking_and_merging_are_real():
    @dataclass
    class Timed:
        time: Annotated[torch.Tensor, tr.Keep.DTYPE]

    batch = Timed(torch.ones(2, requires_grad=True) * 1001)
    with pytest.raises(RuntimeError, match="deepcopy"):
        asdict(batch)
    columns = {field.name: getattr(batch, field.name) for field in fields(batch)}
    assert tr.transfer(columns, torch.bfloat16)["time"][0].item() == 1000

    with pytest.raises(tr.StructureError, match="n_images"):
        tr.batch_size({"images": torch.ones(2)}, keep={"images": tr.Axis(counts="n_images")})
    with pytest.raises(tr.StructureError, match="samples or fields"):
        tr.batch_size({"boxes": [2 * each for each in tr.Rows(torch.ones(2, 4))]})
    with pytest.raises(ValueError, match="word_ids"):
        (tokenizer()(["the cat"]) | {"label": [1]}).word_ids(0)

    output = CausalLMOutput(logits=torch.ones(2))
    with pytest.raises(Exception, match="pop"):
        output.pop("logits")
    assert list({**output}) == ["logits"]


def test_a_size_of_zero_gives_chunks_of_one_row(in_chunks):
    assert in_chunks(torch.Tensor.tolist, torch.arange(2), 0) == [[0], [1]]
