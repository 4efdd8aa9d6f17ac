"""The rows of key-value caches, judged by what a model does next."""

import copy

import pytest
import torch
import transformers as hf
from transformers.cache_utils import Fp8QuantizedLayer

import transferable as tr
from tests.support import same
from transferable.testing import check_collection

IDS = torch.tensor([[1, 2, 3, 4, 5], [5, 4, 3, 2, 1], [2, 2, 7, 7, 3]])
SMALL = {"vocab_size": 9, "bos_token_id": 0, "eos_token_id": 0}
GPT2 = hf.GPT2Config(n_layer=2, n_head=2, n_embd=8, **SMALL)
MISTRAL = hf.MistralConfig(
    hidden_size=8,
    intermediate_size=8,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    sliding_window=3,
    **SMALL,
)
T5 = hf.T5Config(d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, **SMALL)


def decoder(config, is_static):
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    cache = hf.StaticCache(config=config, max_cache_len=8) if is_static else None

    def step(ids, cache):
        return model(ids, past_key_values=cache, use_cache=True)

    return step(IDS[:, :4], cache), lambda rows, cache: step(IDS[rows, 4:], cache).logits


def encoder_decoder():
    model = hf.T5ForConditionalGeneration(T5).eval()

    def step(rows, ids, cache):
        return model(IDS[rows], decoder_input_ids=ids, past_key_values=cache, use_cache=True)

    return step([0, 1, 2], IDS[:, :4], None), lambda rows, c: step(rows, IDS[rows, 4:], c).logits


MODELS = {
    "dynamic": lambda: decoder(GPT2, False),
    "static": lambda: decoder(GPT2, True),
    "sliding": lambda: decoder(MISTRAL, False),
    "static sliding": lambda: decoder(MISTRAL, True),
    "encoder-decoder": encoder_decoder,
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
@torch.no_grad()
def test_a_model_goes_on_from_any_rows(make):
    output, go_on = make()
    cache = output.past_key_values
    check_collection(cache)
    expected = go_on([0, 1, 2], copy.deepcopy(cache))
    parts = tr.split(output, 2)
    results = [
        ([2, 0, 2, 1], tr.take(output, [2, 0, 2, 1]).past_key_values),
        ([2, 0, 1], tr.concat(parts[::-1]).past_key_values),
        ([1, 0], tr.collate(tr.uncollate(cache)[1::-1])),
        ([2], parts[1].past_key_values),
    ]
    for rows, taken in results:
        torch.testing.assert_close(go_on(rows, taken), expected[rows])

    reordered = copy.deepcopy(cache)
    reordered.reorder_cache(torch.tensor([1, 1, 0]))
    assert same(tr.take(cache, [1, 1, 0]), reordered)
    buffer = tr.take(cache, [1, 1, 1])
    tr.put(buffer, [2], tr.take(cache, [0]))
    assert same(buffer, reordered)


@torch.no_grad()
def test_caches_of_other_lengths_do_not_join():
    for make in (MODELS["dynamic"], MODELS["static"]):
        output, go_on = make()
        longer = copy.deepcopy(output.past_key_values)
        go_on([0, 1, 2], longer)
        with pytest.raises(tr.StructureError, match="differ in their length"):
            tr.concat([output.past_key_values, longer])


def test_a_static_copy_counts_by_itself():
    cache, states = hf.StaticCache(config=GPT2, max_cache_len=8), torch.rand(1, 2, 1, 4)
    cache.update(states, states, 0)
    tr.transfer(cache, torch.double).update(states.double(), states.double(), 0)
    assert cache.get_seq_length() == 1


def test_quantized_storage_is_not_cast():
    layer, states = Fp8QuantizedLayer(), torch.rand(2, 2, 1, 4)
    layer.update(states, states)
    keys, _ = tr.transfer(tr.take(layer, [1]), torch.bfloat16).update(*[states[:1].bfloat16()] * 2)
    assert (keys.shape, keys.dtype) == ((1, 2, 2, 4), torch.bfloat16)
