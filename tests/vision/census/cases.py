"""The table of the census, and the inputs that its cases share.

A case returns `build(ids)`, which has the library itself make the batch of the samples with those
ids. So what a row function should give is just `build` of other ids.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch


class Case(NamedTuple):
    builder: Callable
    # The line that the refusal must offer, or None for a batch that is read without one.
    keep: Any
    # For a batch that no line can settle: the field that its refusal must name.
    refused_at: str | None


CASES = {}


def case(*, keep=None, refused_at=None):
    def add(builder):
        library = builder.__module__.rpartition(".from_")[2]
        CASES[f"{library}: {builder.__name__}"] = Case(cache(builder), keep, refused_at)
        return builder

    return add


def noise(n, *shape):
    """Numbers in [0, 1) that belong to the sample with the id `n`."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(n))


def noises(ids, *shape):
    return torch.stack([noise(n, *shape) for n in ids])


def picture(n, height=32, width=32):
    return (noise(n, height, width, 3) * 255).byte().numpy()


def loaded(loader_class, sample, **options):
    """The `build` that puts `sample(n)` for each id through a loader."""
    return lambda ids: next(iter(loader_class([*map(sample, ids)], batch_size=len(ids), **options)))


def forward(model, *shape, **options):
    """The `build` that gives a model's output for inputs of that shape."""
    model.eval()
    return lambda ids: model(noises(ids, *shape), **options)
