"""Sample sentences from a language model, and take the gradient that favours the short ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import transferable as tr

MODEL, SAMPLES, MAX_TOKENS, TOKEN_BUDGET = "distilbert/distilgpt2", 4, 12, 40
PROMPTS = ["The cat sat on", "Yesterday, after a long day at work, I went", "She said it was"]
PADDING, PROMPT, SAMPLED = range(3)


@dataclass(frozen=True)
class Rollouts:
    text: Sequence[str]
    ids: Annotated[Tensor, tr.Pad(0, side="left")]
    roles: Annotated[Tensor, tr.Pad(PADDING, side="left")]


def encode(tokenizer, prompts):
    """A left-padded batch that has each prompt SAMPLES times."""
    pairs = zip(prompts, map(torch.tensor, tokenizer(prompts)["input_ids"]), strict=True)
    batch = tr.collate([Rollouts(text, ids, torch.full_like(ids, PROMPT)) for text, ids in pairs])
    return tr.take(batch, torch.arange(len(prompts)).repeat_interleave(SAMPLES))


def forward(model, batch, cache=None):
    """The logits after each token that the cache has not seen."""
    mask, seen = batch.roles != PADDING, 0 if cache is None else cache.get_seq_length()
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, seen:]
    ids = batch.ids[:, seen:]
    return model(ids, attention_mask=mask, position_ids=positions, cache=cache).logits


@torch.no_grad()
def generate(model, tokenizer, batch):
    """Sample to the end of a sentence. Returns the rows in the order in which they stopped."""
    cache, finished = DynamicCache(), []
    for _ in range(MAX_TOKENS):
        tokens = (forward(model, batch, cache)[:, -1] / 0.7).softmax(-1).multinomial(1)
        batch = Rollouts(
            [old + new for old, new in zip(batch.text, tokenizer.decode(tokens), strict=True)],
            torch.cat([batch.ids, tokens], dim=1),
            pad(batch.roles, (0, 1), value=SAMPLED),
        )
        done = torch.tensor([text.endswith(".") for text in batch.text])
        if done.all():
            break
        if done.any():
            finished.append(tr.take(batch, done))
            batch, cache = tr.take((batch, cache), ~done)
    return tr.concat([*finished, batch])  # pads again, since they stopped at different lengths


def select(rollouts):
    """The whole sentences, shuffled, and the advantage of each: shorter is better."""
    kept = tr.take(rollouts, [text.endswith(".") for text in rollouts.text])
    kept = tr.take(kept, torch.randperm(tr.batch_size(kept)))
    lengths = (kept.roles == SAMPLED).sum(1).float()
    return kept, lengths.mean() - lengths


def accumulate(model, rollouts, advantages):
    """Add the whole batch's policy gradient to the model. Returns each row's log-probability."""
    total, scores = (rollouts.roles == SAMPLED).sum(), []
    groups = tr.partition((rollouts.roles != PADDING).sum(1), budget=TOKEN_BUDGET, padded=True)
    for rows in groups:
        part, weights = tr.take((rollouts, advantages), rows)
        part = tr.trim(part, part.roles != PADDING)  # cuts the fields that have a Pad
        pairs = {"logits": forward(model, part)[:, :-1], "ids": part.ids[:, 1:]}
        flat, sampled = tr.unpad(pairs, part.roles[:, 1:] == SAMPLED, ["logits", "ids"])
        score = -sampled.pad(cross_entropy(flat["logits"], flat["ids"], reduction="none")).sum(1)
        (-score @ weights / total).backward()
        scores.append(score.detach())
    return tr.take(tr.concat(scores), torch.cat(groups).argsort())  # in the rollouts' order again


def main(device):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(device)
    torch.manual_seed(0)
    rollouts = generate(model, tokenizer, tr.transfer(encode(tokenizer, PROMPTS), device))
    kept, advantages = select(rollouts)
    scores = accumulate(model, kept, advantages)

    for rollout, advantage, score in tr.uncollate((kept, advantages, scores)):
        print(f"{advantage:+.1f}  {score:5.1f}  {rollout.text!r}")
    norm = torch.nn.utils.get_total_norm(tr.leaves([weight.grad for weight in model.parameters()]))
    print(f"kept {tr.batch_size(kept)} of {tr.batch_size(rollouts)}, gradient norm {norm:.1f}")
    return model, rollouts, kept, advantages, scores


if __name__ == "__main__":
    main(torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu")
