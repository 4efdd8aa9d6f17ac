"""`trim` and `unpad`, judged by Hugging Face's models, collator and tokenizer."""

import re

import pytest
import torch
from tensordict import TensorDict
from torch.nn.functional import pad
from torch.testing import assert_close
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    DataCollatorWithFlattening,
    LlamaConfig,
    LlamaForCausalLM,
)

import transferable as tr
from tests.support import ROOT, same, t
from tests.tokenizing import tokenizer

ROWS = [[3, 1, 4, 1, 5], [9, 2], [6], [5, 3, 5]]
GAPS = {"left": lambda gap: gap, "right": lambda gap: 0, "both": lambda gap: gap // 2}
TEXTS = ["the cat", "the cat sat on a mat", "a cat sat"]


@pytest.fixture(params=GAPS)
def batch(request):
    def padded(row):
        before = GAPS[request.param](8 - len(row))
        return pad(torch.tensor(row), (before, 8 - len(row) - before))

    ids = torch.stack([padded(row) for row in ROWS])
    positions = (ids != 0).cumsum(1) - 1
    return {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "position_ids": positions.clamp(min=0),
        "labels": ids.masked_fill((ids == 0) | (positions == 0), -100),
    }


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_loss_and_the_gradients_are_those_of_the_padded_batch(batch, attention):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=10, num_hidden_layers=2, initializer_range=0.5, **sizes)
    model = LlamaForCausalLM(config)
    model.set_attn_implementation(attention)

    def run(inputs):
        output = model(**inputs, use_cache=False)
        return output.logits, (output.loss, torch.autograd.grad(output.loss, [*model.parameters()]))

    mask, close = batch["attention_mask"], {"rtol": 1e-4, "atol": 1e-5}
    logits, expected = run(batch)

    trimmed = tr.trim(batch, mask, batch.keys())
    assert trimmed["input_ids"].shape == (4, 5)
    assert_close(run(trimmed)[1], expected, **close)

    flat, sequences = tr.unpad(batch, mask, ["input_ids", "labels"])
    packed = {key: flat[key][None] for key in ("input_ids", "labels")}
    flat_logits, found = run({**packed, "position_ids": sequences.position_ids[None]})
    assert_close(found, expected, **close)
    assert_close(sequences.pad(flat_logits[0]), logits * mask[..., None], **close)


@pytest.mark.parametrize(
    ("name", "loader", "options"),
    [
        ("bloom", AutoModelForCausalLM, {"n_head": 2}),
        ("mamba", AutoModelForCausalLM, {}),
        ("modernbert", AutoModelForMaskedLM, {"num_attention_heads": 2, "pad_token_id": 0}),
    ],
)
def test_the_recipes_check_finds_a_model_that_mixes_packed_sequences(name, loader, options):
    section = (ROOT / "docs/recipes.md").read_text().partition("## Packed sequences")[2]
    recipe = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    torch.manual_seed(0)
    sizes = {"vocab_size": 8, "hidden_size": 64, "num_hidden_layers": 2}
    model = loader.from_config(AutoConfig.for_model(name, **sizes, **options)).eval()
    with pytest.raises(AssertionError, match="not close"):
        exec(recipe[recipe.index("text = ") :], {"torch": torch, "tr": tr, "llama": model})


def test_offsets_and_positions_are_those_of_the_flattening_collator(batch):
    collator = DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    theirs = collator([{"input_ids": row} for row in ROWS])
    flat, sequences = tr.unpad(batch, batch["attention_mask"], ["input_ids", "labels"])
    assert same(
        [flat["input_ids"], flat["labels"], sequences.position_ids],
        [theirs[key][0] for key in ("input_ids", "labels", "position_ids")],
    )
    assert same(sequences.offsets, theirs["cu_seq_lens_q"])
    assert sequences.max_length == theirs["max_length_q"]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["pt", "np"])
def test_a_tokenizers_output_is_cut_and_has_no_stale_offsets(side, kind):
    options = {"padding": True, "return_tensors": kind, "return_offsets_mapping": True}
    part = tr.take(tokenizer(side)(TEXTS, **options), [0, 2])
    expected, mask = tokenizer(side)(TEXTS[::2], **options), part["attention_mask"]
    trimmed = tr.trim(part, mask, part.keys())
    assert type(trimmed) is type(part)
    assert {k: x.tolist() for k, x in trimmed.items()} == {
        k: x.tolist() for k, x in expected.items()
    }
    nested = tr.trim({"text": part}, mask, ["text"])["text"]
    for result in (trimmed, nested, tr.unpad(part, mask, ["input_ids"])[0]):
        with pytest.raises(ValueError, match="word_ids"):
            result.word_ids(0)
    assert len(part.word_ids(0)) == 6
    assert tr.trim({"text": part, "mask": mask}, mask, ["mask"])["text"] is part


def test_a_tokenizers_lists_are_refused():
    lists = tokenizer()(TEXTS, padding=True)
    with pytest.raises(tr.StructureError, match=r"At batch\['input_ids'\]"):
        tr.trim(lists, torch.tensor(lists["attention_mask"]), ["input_ids"])


def test_a_tensordict_follows_its_entries():
    ids, mask = torch.arange(6).view(2, 3), t([1, 1, 0], [1, 0, 0])
    trimmed = tr.trim(TensorDict(ids=ids, reward=t(), batch_size=[2]), mask, ["ids"])
    assert (trimmed.batch_size, trimmed["ids"].tolist()) == ((2,), [[0, 1], [3, 4]])
    steps = TensorDict(ids=ids, batch_size=[2, 3])
    assert tr.trim(steps, mask, ["ids"]).batch_size == (2, 2)
    flat, sequences = tr.unpad(steps, mask, ["ids"])
    assert (flat.batch_size, flat["ids"].tolist()) == ((3,), [0, 1, 3])
    assert same(sequences.pad(flat)["ids"], ids * mask)
