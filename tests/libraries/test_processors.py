"""A tokenizer's output for one input, as a sample, and model outputs that have been joined."""

from dataclasses import dataclass
from typing import Annotated

import pytest
import torch
from transformers import BatchEncoding, BertTokenizer
from transformers.modeling_outputs import SequenceClassifierOutput

import transferable as tr
from tests.support import offered, same
from transferable import Keep, Pad, StructureError

TEXTS = ["cat", "a cat a"]
TOKENIZER = BertTokenizer(vocab={"[CLS]": 0, "[PAD]": 1, "[SEP]": 2, "[UNK]": 3, "a": 4, "cat": 5})


def batches_of_one():
    return [TOKENIZER(text, return_tensors="pt") for text in TEXTS]


def padded_by_the_tokenizer(**options):
    return dict(TOKENIZER(TEXTS, padding=True, return_tensors="pt", **options))


@pytest.mark.parametrize(
    "pad", [None, Pad(0, multiple_of=8), {"input_ids": Pad(1, multiple_of=8), ...: 0}]
)
def test_batches_of_one_as_samples_are_told_to_drop_their_dimension(pad):
    with pytest.raises(StructureError, match=r"take\(output, 0\)"):
        tr.collate(batches_of_one(), pad=pad)
    samples = [tr.take(output, 0) for output in batches_of_one()]
    batch = tr.collate(samples, pad={"input_ids": 1, ...: Pad(0, multiple_of=8)})
    assert same(dict(batch), padded_by_the_tokenizer(pad_to_multiple_of=8))


def test_trim_gives_the_same_advice_for_the_mask_of_such_samples():
    batch = tr.collate(batches_of_one(), pad=0)
    with pytest.raises(StructureError, match=r"take\(output, 0\)"):
        tr.trim(batch, batch.attention_mask, ["input_ids"])


@pytest.mark.parametrize(("dim", "shape"), [(1, (2, 1, 8)), ((0, 1), (2, 8, 8))])
def test_a_dim_says_which_dimension_of_such_samples_has_the_size(dim, shape):
    batch = tr.collate(batches_of_one(), pad=Pad(0, multiple_of=8, dim=dim))
    assert batch.input_ids.shape == shape


def test_stacked_losses_are_offered_their_rule_first():
    """With as many parts as classes, the logits' second dimension fits too."""
    parts = [SequenceClassifierOutput(torch.rand(()), torch.rand(2, 2)) for _ in range(2)]
    joined = tr.concat(parts)
    keep = offered(tr.take, joined, [3])[0]
    assert keep == {"loss": Keep.WHOLE}
    assert torch.equal(tr.take(joined, [3], keep=keep).logits, parts[1].logits[1:])


@dataclass
class Sample:
    text: Annotated[BatchEncoding, Pad(1)]


@pytest.mark.parametrize("join", [tr.collate, tr.concat])
def test_the_pad_id_does_not_fill_an_attention_mask(join):
    texts = batches_of_one() if join is tr.concat else list(map(TOKENIZER, TEXTS))
    samples = [{"text": text} for text in texts]
    for given, pad in [(samples, {"text": 1}), (texts, {...: 1}), ([*map(Sample, texts)], None)]:
        with pytest.raises(StructureError, match=r"attention_mask.*'input_ids'"):
            join(given, pad=pad)
    batch = join(samples, pad={"input_ids": 1, ...: 0})
    assert same(dict(batch["text"]), padded_by_the_tokenizer())
    batch = join([*map(Sample, texts)], pad={"attention_mask": 0, "token_type_ids": 0})
    assert same(dict(batch.text), padded_by_the_tokenizer())
