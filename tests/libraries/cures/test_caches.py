"""The cures that errors name for Hugging Face's caches."""

import torch
from transformers import DynamicCache
from transformers.cache_utils import Cache, QuantizedLayer
from transformers.models.reformer.modeling_reformer import ReformerDynamicCache

import transferable as tr
from tests.libraries.cures.following import check_listed, refused

FOR_EACH = "hold one for each sample in a Keep.LIST field"


class Rounded(QuantizedLayer):
    """The real quantized layers need a backend that is not installed."""

    def _quantize(self, tensor, axis):
        return tensor.flatten().to(torch.int8)

    def _dequantize(self, q_tensor):
        return q_tensor.float().view(-1, 1, 1, 1)


def filled(cache, values, length=1):
    states = torch.tensor(values).view(-1, 1, 1, 1).repeat(1, 1, length, 1)
    cache.update(states, states, 0)
    return cache


def test_caches_of_other_lengths():
    caches = [filled(DynamicCache(), [n], length) for n, length in ((1.0, 1), (2.0, 2), (3.0, 1))]
    with refused(f"Join those of equal length, or {FOR_EACH}"):
        tr.concat(caches)
    assert tr.concat(caches[::2]).layers[0].keys.flatten().tolist() == [1, 3]
    check_listed(caches)


def test_a_quantized_cache():
    with refused(f"Use one that is not quantized, or {FOR_EACH}"):
        tr.take({"x": torch.ones(2), "it": filled(Cache(layers=[Rounded()]), [1.0, 2.0])}, [1])
    assert tr.take(filled(DynamicCache(), [1.0, 2.0]), [1]).layers[0].keys.item() == 2
    check_listed([filled(Cache(layers=[Rounded()]), [n]) for n in (1.0, 2.0)])


def test_a_models_own_cache():
    def make(states):
        return ReformerDynamicCache([(torch.zeros(len(states), 1, 1, 1).long(), states)])

    states = torch.arange(2.0).view(2, 1, 1)
    with refused(f"Register its batching operations, or {FOR_EACH}"):
        tr.take(make(states), [1])
    check_listed(list(map(make, states.split(1))))

    @tr.register_collection(ReformerDynamicCache)
    class ByRows(tr.Handler):
        def batch_size(self, obj):
            return len(obj.states_cache[0])

        def take(self, obj, indices):
            return tr.apply(lambda x: x[indices], obj)

    try:
        assert tr.take(make(states), [1]).states_cache[0].item() == 1
    finally:
        tr.unregister(ReformerDynamicCache)
