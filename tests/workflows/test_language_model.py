"""The language model example, against Python lists with no left padding and no cache."""

from dataclasses import dataclass

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

pytestmark = [pytest.mark.network, pytest.mark.usefixtures("one_thread")]


@dataclass
class Row:
    text: str
    prompt: list[int]
    sampled: list[int]


def right_padded(rows):
    """A causal model needs no mask for these."""
    return pad_sequence([torch.tensor(row.prompt + row.sampled) for row in rows], batch_first=True)


@torch.no_grad()
def generate_by_hand(example, model, tokenizer):
    prompts = [text for text in example.PROMPTS for _ in range(example.SAMPLES)]
    running, finished = [Row(text, tokenizer.encode(text), []) for text in prompts], []
    for _ in range(example.MAX_TOKENS):
        hidden = model.transformer(right_padded(running), use_cache=False).last_hidden_state
        last = [len(row.prompt + row.sampled) - 1 for row in running]
        logits = model.lm_head(hidden[range(len(running)), last])
        tokens = (logits / 0.7).softmax(-1).multinomial(1)
        for row, token in zip(running, tokens.tolist(), strict=True):
            row.sampled += token
            row.text += tokenizer.decode(token)
        finished += [row for row in running if row.text.endswith(".")]
        running = [row for row in running if not row.text.endswith(".")]
        if not running:
            break
    return finished, running


def log_probabilities(model, rows):
    ids = right_padded(rows)
    chosen = model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    pairs = zip(rows, chosen, strict=True)
    return torch.stack([x[len(row.prompt) - 1 :][: len(row.sampled)].sum() for row, x in pairs])


def assert_holds(example, batch, rows):
    assert batch.text == [row.text for row in rows]
    width = batch.ids.shape[1]
    for ids, roles, row in zip(batch.ids.tolist(), batch.roles.tolist(), rows, strict=True):
        gap = width - len(row.prompt) - len(row.sampled)
        assert ids == [0] * gap + row.prompt + row.sampled
        expected = [example.PADDING] * gap + [example.PROMPT] * len(row.prompt)
        assert roles == expected + [example.SAMPLED] * len(row.sampled)


def test_the_rollouts_and_the_gradient_equal_those_made_by_hand(monkeypatch):
    from transformers import AutoTokenizer

    from docs.examples.workflows import language_model as example

    forward, micro_batches = example.forward, []

    def spy(model, batch, cache=None):
        if cache is None:
            micro_batches.append(batch)
        return forward(model, batch, cache)

    monkeypatch.setattr(example, "forward", spy)
    model, rollouts, kept, advantages, scores = example.main("cpu")
    tokenizer = AutoTokenizer.from_pretrained(example.MODEL)
    torch.manual_seed(0)
    finished, cut_off = generate_by_hand(example, model, tokenizer)
    shuffled = [finished[row] for row in torch.randperm(len(finished))]
    lengths = torch.tensor([float(len(row.sampled)) for row in shuffled])

    assert len({len(row.prompt) for row in finished}) > 1, "the prompts must need padding"
    assert len(lengths.unique()) > 2, "rows must leave the cache at several steps"
    assert cut_off, "the filter must drop something"
    assert shuffled != finished
    assert len({len(part.text) for part in micro_batches}) > 1, "the budget must decide the sizes"
    assert [text for part in micro_batches for text in part.text] != kept.text
    for part in micro_batches:
        assert part.ids.numel() <= example.TOKEN_BUDGET
        assert (part.roles != example.PADDING).any(0).all()

    assert_holds(example, rollouts, finished + cut_off)
    assert_holds(example, kept, shuffled)
    assert_close(advantages, lengths.mean() - lengths)
    by_hand = log_probabilities(model, shuffled)
    assert_close(scores, by_hand, rtol=1e-4, atol=1e-4)
    expected = torch.autograd.grad(-by_hand @ advantages / lengths.sum(), [*model.parameters()])
    for (name, weight), wanted in zip(model.named_parameters(), expected, strict=True):
        assert (weight.grad - wanted).norm() < 1e-3 * wanted.norm(), name
