"""The manual's recipe for prompts with several images, run on what Qwen2-VL's processor gives."""

import re
from itertools import permutations

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import transferable as tr
from tests.support import ROOT, offered
from tests.tokenizing import tokenizer
from tests.vision.census.cases import picture

MARKS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
IMAGE = "".join(MARKS)
PROMPTS = [f"the {IMAGE} on {IMAGE}", "the cat sat", f"a mat {IMAGE}"]
IMAGES = [[picture(0, 56, 56), picture(1, 56, 84)], [], [picture(2, 84, 84)]]
ORDERS = list(permutations(range(3)))


@pytest.fixture(scope="module")
def processor():
    words = tokenizer()
    words.add_tokens([*MARKS, "<|video_pad|>"], special_tokens=True)
    return hf.Qwen2VLProcessor(hf.Qwen2VLImageProcessor(), words, hf.Qwen2VLVideoProcessor())


def processed(processor, ids):
    images = [IMAGES[n] for n in ids]
    options = {"padding": "max_length", "max_length": 20, "return_tensors": "pt"}
    texts = [PROMPTS[n] for n in ids]
    return processor(text=texts, images=images if any(images) else None, **options)


def run_recipe(inputs, order, monkeypatch):
    """The names that the recipe sets, with `order` as its shuffle and real `inputs`."""
    page = (ROOT / "docs/recipes.md").read_text()
    section = page.partition("## Prompts with several images")[2].partition("\n## ")[0]
    _, recipe = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    monkeypatch.setattr(torch, "randperm", lambda size: torch.tensor(order))
    names = {"torch": torch, "tr": tr, "inputs": inputs, "images": IMAGES}
    exec(recipe, names)
    return names


@pytest.mark.parametrize("order", ORDERS, ids=str)
def test_each_part_is_what_the_processor_gives_for_its_prompts(processor, order, monkeypatch):
    names = run_recipe(processed(processor, range(3)), order, monkeypatch)
    batches = [*names["parts"], names["joined"]]
    for batch, ids in zip(batches, [order[:2], order[2:], order], strict=True):
        assert type(batch) is hf.BatchFeature
        assert batch["n_images"] == [len(IMAGES[n]) for n in ids]
        expected = dict(processed(processor, ids))
        assert_close(names["for_the_model"](batch), expected, rtol=0, atol=0)


@torch.no_grad()
def test_the_model_gives_the_same_for_the_parts_as_for_the_whole(processor, monkeypatch):
    start, image, end = processor.tokenizer.convert_tokens_to_ids(MARKS)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    config = hf.Qwen2VLConfig(
        text_config={"vocab_size": 16, "hidden_size": 16, "rope_parameters": rope, **heads},
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2},
        vision_start_token_id=start,
        image_token_id=image,
        vision_end_token_id=end,
    )
    order = [2, 0, 1]  # The last part has no image.
    inputs = processed(processor, order)
    names = run_recipe(processed(processor, range(3)), order, monkeypatch)
    model = hf.Qwen2VLForConditionalGeneration(config).eval()
    whole, is_token = model(**inputs).logits, inputs["attention_mask"].bool()
    logits = []
    for part in names["parts"]:
        model.model.rope_deltas = None  # The model remembers them from its last call with images.
        logits.append(model(**names["for_the_model"](part)).logits)
    assert_close(torch.cat(logits)[is_token], whole[is_token])


def test_the_refusal_leads_to_the_recipe(processor, monkeypatch):
    inputs = processed(processor, range(3))
    with pytest.raises(tr.StructureError, match="add a field that counts them"):
        tr.split(inputs, 2)
    names = run_recipe(inputs, [0, 1, 2], monkeypatch)
    assert names["keep"] in offered(tr.split, names["inputs"], 2)
