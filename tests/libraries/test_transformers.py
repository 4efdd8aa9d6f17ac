"""Hugging Face's tokenizer outputs, model outputs and caches."""

import pickle

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import DataCollatorForSeq2Seq, DataCollatorWithPadding
from transformers.modeling_outputs import BaseModelOutput

import transferable as tr
from tests import tokenizing
from tests.support import same, t
from transferable.testing import check_collection


@pytest.fixture
def encoding():
    backend = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="?")
    return tokenizer(["a b a", "b"], padding=True, return_tensors="pt")


def test_encoding(encoding):
    encoding["extra"] = {"weights": [t()]}
    check_collection(encoding)
    moved = tr.transfer(encoding, "meta", torch.half, strict=True)
    assert (moved.input_ids.is_meta, moved.input_ids.dtype) == (True, torch.long)
    assert moved["extra"]["weights"][0].dtype == torch.half
    assert moved.word_ids(1) == [0, None, None]
    assert encoding.input_ids.is_cpu


def test_word_ids_follow_their_rows(encoding):
    first, second = tr.split(encoding, 1)
    assert second.word_ids(0) == [0, None, None]
    assert tr.concat([second, first]).word_ids(1) == [0, 1, 2]
    assert tr.collate(tr.uncollate(encoding)).word_ids(1) == [0, None, None]
    assert pickle.loads(pickle.dumps(tr.pack(encoding))).unpack().word_ids(0) == [0, 1, 2]


def test_feature():
    feature = hf.BatchFeature({"pixel_values": t(), "labels": [{"boxes": t(), "ids": t(1)}]})
    check_collection(feature)
    moved = tr.transfer(feature, torch.half)
    assert [x.dtype for x in tr.leaves(moved)] == [torch.half, torch.half, torch.long]
    assert feature.pixel_values.dtype == torch.float


def test_model_output_keeps_both_views_in_step():
    output = BaseModelOutput(last_hidden_state=t(), attentions=(t(),))
    check_collection(output)
    loaded = pickle.loads(pickle.dumps(tr.pack(output))).unpack()
    for result in (tr.transfer(output, "meta"), tr.apply(torch.add, output, dict(output)), loaded):
        assert result.last_hidden_state is result["last_hidden_state"] is result[0]
        assert result.last_hidden_state is not output.last_hidden_state
        assert (list(result), result.hidden_states) == (["last_hidden_state", "attentions"], None)


CONFIG = hf.GPT2Config(n_layer=2, n_head=2, n_embd=8, vocab_size=9, bos_token_id=0, eos_token_id=0)


@pytest.mark.parametrize(
    "make", [hf.DynamicCache, lambda: hf.StaticCache(config=CONFIG, max_cache_len=8)]
)
@torch.no_grad()
def test_a_model_goes_on_from_a_moved_cache(make):
    model, ids = hf.GPT2LMHeadModel(CONFIG).eval(), torch.tensor([[1, 2, 3]])
    cache = make()
    model(ids[:, :2], past_key_values=cache, use_cache=True)
    check_collection(cache)
    assert tr.transfer(cache, "meta", strict=True).layers[0].device.type == "meta"
    moved = tr.transfer(cache, torch.double, strict=True)
    logits = model.double()(ids[:, 2:], past_key_values=moved).logits
    torch.testing.assert_close(logits, model(ids).logits[:, 2:], atol=1e-5, rtol=1e-4)
    assert cache.layers[0].keys.dtype == torch.float


def test_other_caches():
    layer = (torch.rand(1, 2, 3, 4), torch.rand(1, 2, 3, 4))
    both = hf.EncoderDecoderCache(hf.DynamicCache([layer]), hf.DynamicCache([layer]))
    check_collection(both)
    assert tr.transfer(both, "meta", strict=True).cross_attention_cache.layers[0].values.is_meta
    empty = hf.DynamicCache(config=CONFIG)
    tr.transfer(empty, "cpu").update(*layer, 0)
    assert empty.get_seq_length() == 0


@pytest.mark.network
@torch.no_grad()
def test_a_pretrained_tokenizer_and_model():
    name = "distilbert/distilgpt2"
    model = hf.AutoModelForCausalLM.from_pretrained(name).double()
    encoding = hf.AutoTokenizer.from_pretrained(name)("Batches are nested", return_tensors="pt")
    inputs = tr.transfer(encoding, torch.double, strict=True)
    assert (inputs.input_ids.dtype, inputs.word_ids()) == (torch.long, encoding.word_ids())
    output = model(**inputs, use_cache=True)
    moved = tr.transfer(output, "meta", torch.float, strict=True)
    assert moved.logits is moved["logits"]
    assert len(tr.leaves(moved)) == 1 + 2 * model.config.n_layer
    assert {(x.device.type, x.dtype) for x in tr.leaves(moved)} == {("meta", torch.float)}
    assert {x.dtype for x in tr.leaves(output)} == {torch.double}


TEXTS = ["the cat sat on a mat", "a cat", "the mat sat"]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("sizing", [{}, {"multiple_of": 8}, {"length": 7}])
def test_padding_agrees_with_the_collators(side, sizing):
    words = tokenizing.tokenizer(side)
    options = {"pad_to_multiple_of": sizing.get("multiple_of"), "max_length": sizing.get("length")}
    options["padding"] = "max_length" if "length" in sizing else True
    values = {"input_ids": words.pad_token_id, "attention_mask": 0, "labels?": -100}
    pad = {name: tr.Pad(value, side=side, **sizing) for name, value in values.items()}

    encoded = [words(text) for text in TEXTS]
    batch = tr.collate(encoded, pad=pad)
    assert same(dict(batch), dict(DataCollatorWithPadding(words, **options)(encoded)))
    assert type(batch) is type(encoded[0])

    rows = [{**each, "labels": each["input_ids"][1:]} for each in encoded]
    assert same(tr.collate(rows, pad=pad), dict(DataCollatorForSeq2Seq(words, **options)(rows)))


def test_word_ids_follow_take_and_put():
    batch = tokenizing.tokenizer()(TEXTS, padding=True, return_tensors="pt")
    taken = tr.take(batch, [1, 0])
    assert taken.word_ids(0) == batch.word_ids(1)
    tr.put(taken, [0], tr.take(batch, [2]))
    assert taken.word_ids(0) == batch.word_ids(2)
    assert tr.batch_size(tokenizing.tokenizer()(TEXTS)) == 3


def test_word_ids_are_never_out_of_step_with_padding():
    encoded = list(map(tokenizing.tokenizer(), TEXTS))
    assert tr.collate(encoded, pad=dict.fromkeys(encoded[0], 0)).word_ids(1) == [0, 1]
    shifted = tr.collate(encoded, pad=dict.fromkeys(encoded[0], tr.Pad(side="left")))
    with pytest.raises(ValueError, match="not available"):
        shifted.word_ids(1)


@pytest.mark.parametrize(
    "make", [tokenizing.tokenizer, tokenizing.python_tokenizer, tokenizing.byte_pair_tokenizer]
)
def test_a_batch_may_carry_a_tokenizer_and_a_config(make):
    batch = {"x": t(), "tokenizer": make(), "config": hf.CLIPConfig()}
    for moved in (tr.transfer(batch, "meta"), tr.pack(batch).to("meta").unpack()):
        assert moved["x"].is_meta
        assert (moved["tokenizer"], moved["config"]) == (batch["tokenizer"], batch["config"])
    assert tr.detach(batch)["tokenizer"] is tr.to_numpy(batch)["tokenizer"] is batch["tokenizer"]
    batch["tokenizer"].weights = [t()]
    with pytest.raises(tr.LeftBehindError, match=r"\['tokenizer'\]\.weights\[0\]"):
        tr.transfer(batch, "meta")
    assert tr.transfer(batch, "meta", keep={"tokenizer": tr.Keep.AS_IS})["x"].is_meta
