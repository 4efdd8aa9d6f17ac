"""The rows of key-value caches, judged by what a model does next."""

import copy

import pytest
import torch
import transformers as hf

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
    layer, states = hf.cache_utils.Fp8QuantizedLayer(), torch.rand(2, 2, 1, 4)
    layer.update(states, states)
    keys, _ = tr.transfer(tr.take(layer, [1]), torch.bfloat16).update(*[states[:1].bfloat16()] * 2)
    assert (keys.shape, keys.dtype) == ((1, 2, 2, 4), torch.bfloat16)


@torch.no_grad()
def test_an_xlstm_goes_on_from_its_cache():
    config = hf.xLSTMConfig(hidden_size=128, num_hidden_layers=1, num_heads=2, **SMALL)
    model = hf.xLSTMForCausalLM(config).eval()
    cache = model(IDS[:, :4], use_cache=True).cache
    check_collection(cache)
    moved = tr.transfer(cache, "meta", torch.double, strict=True)
    assert (moved.dtype, moved.rnn_state[0][0].is_meta) == (torch.double, True)
    longer = copy.deepcopy(cache)
    expected = model(IDS[:, 4:], cache=longer, use_cache=True).logits
    joined = tr.concat(tr.split(cache, 2)[::-1])
    found = model(IDS[[2, 0, 1], 4:], cache=joined, use_cache=True).logits
    torch.testing.assert_close(found, expected[[2, 0, 1]])
    assert cache.seqlen_offset.item() == 4
    with pytest.raises(tr.StructureError, match="differ in their length"):
        tr.concat([cache, longer])


def test_a_models_own_cache_moves_and_has_no_known_rows():
    from transformers.models.reformer.modeling_reformer import ReformerDynamicCache

    cache = ReformerDynamicCache([(torch.zeros(2, 1, 1, 3).long(), torch.rand(2, 3, 4))])
    moved = tr.transfer(cache, "meta", strict=True)
    assert (moved.states_cache[0].is_meta, cache.states_cache[0].is_meta) == (True, False)
    for call in (tr.uncollate, lambda x: tr.concat([x, x]), lambda x: tr.collate([x, x])):
        with pytest.raises(tr.StructureError, match="ReformerDynamicCache are unknown"):
            call(cache)


def test_a_static_cache_that_does_not_count_does_not_join():
    """The static layers of transformers 5.2 and before have no `cumulative_length`."""
    cache, states = hf.StaticCache(config=GPT2, max_cache_len=8), torch.rand(1, 2, 1, 4)
    cache.update(states, states, 0)
    vars(cache.layers[0]).pop("cumulative_length", None)
    with pytest.raises(tr.StructureError, match="upgrade transformers"):
        tr.concat([cache, cache])
