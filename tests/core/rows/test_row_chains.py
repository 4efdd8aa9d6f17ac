"""Random chains of row functions agree with the same steps on a plain list of samples."""

import pickle
import random
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pytest
import torch
from torch import Tensor

import transferable as tr
from tests.samples import Frozen, Graph, Point
from tests.support import same
from transferable import Axis, Fields, Keep, Rows, StructureError

LARGEST = 8


@dataclass
class Ruled:
    state: Annotated[Tensor, Axis(1)]
    n: Tensor
    points: Annotated[Tensor, Axis(counts="n")]
    masks: Annotated[Tensor, Keep.LIST]


def full(n, *shape):
    return torch.full(shape, float(n))


# Samples whose numbers are equal modulo 3 have equal counts, so one can take the other's place.
SAMPLE_FIELDS = [
    lambda n: full(n, 3),
    lambda n: full(n),
    lambda n: f"text {n}",
    lambda n: [f"q{n}", f"a{n}"],
    lambda n: (f"q{n}", f"a{n}", f"c{n}"),
    lambda n: {"listed": full(n, 3, n % 4 + 1, 2)},
    lambda n: {"listed": (f"q{n}", f"a{n}")},
    lambda n: {"listed": [n] * (n % 3)},
    lambda n: {"listed": {"boxes": full(n, n % 3, 4)} if n % 2 else None},
    lambda n: Ruled(full(n, 2, 3), torch.tensor(n % 3), full(n, n % 3, 2), full(n, n % 2)),
]
CONTAINERS = [
    *(lambda *x: list(x), lambda *x: x, lambda *x: Fields(x), lambda x, y: {"x": x, "y": y}),
    *(Point, Frozen, Graph),
]


def stacked(ids, *shape):
    return torch.tensor(ids, dtype=torch.float).view(-1, *[1] * len(shape)).repeat(1, *shape)


def itemwise(make, cls=list):
    return lambda ids: cls(map(make, ids)), make


# As users build batches themselves: how to make the column of some samples, and one's value.
BATCH_FIELDS = [
    (lambda ids: stacked(ids, 3), lambda n: full(n, 3)),
    (lambda ids: stacked(ids, 2, 2).long(), lambda n: full(n, 2, 2).long()),
    (lambda ids: stacked(ids, 2).numpy(), lambda n: full(n, 2).numpy()),
    itemwise(lambda n: f"text {n}"),
    itemwise(lambda n: n if n % 3 else None),
    itemwise(lambda n: [n] * (n % 4)),
    itemwise(lambda n: {"lives": n}),
    itemwise(lambda n: np.ones(n % 4 + 1)),
    itemwise(lambda n: full(n, 3, n % 4 + 1, 2), Rows),
    (lambda ids: "constant", lambda n: "constant"),
    # These could be either, and so are refused.
    itemwise(lambda n: full(n, 3, n % 4 + 1, 2)),
    itemwise(lambda n: {"boxes": full(n, 3, 4)}),
    itemwise(lambda n: n, tuple),
]


def draw_sample_maker(rng, depth=0):
    """A plain list starts with a tensor, since one with none is a single value."""
    if depth > 2 or rng.random() < 0.4:
        return rng.choice(SAMPLE_FIELDS)
    container = rng.choice(CONTAINERS)
    left = SAMPLE_FIELDS[0] if container is CONTAINERS[0] else draw_sample_maker(rng, depth + 1)
    right = draw_sample_maker(rng, depth + 1)
    return lambda n: container(left(n), right(n))


def draw_makers(rng, depth=0):
    """A list or a tuple starts with a tensor, since only its user knows what one of lists is."""
    if depth and (depth > 2 or rng.random() < 0.5):
        return rng.choices(BATCH_FIELDS, [6] * 10 + [1] * 3)[0]
    container = rng.choice(CONTAINERS)
    left = BATCH_FIELDS[0] if container in CONTAINERS[:2] else draw_makers(rng, depth + 1)
    right = draw_makers(rng, depth + 1)
    return [lambda x, at=at: container(left[at](x), right[at](x)) for at in (0, 1)]


def as_lists(value):
    """A list or a tuple that would be misread comes back as Rows or Fields."""
    classes = (list, tuple)
    return tr.apply(lambda items: list(map(as_lists, items)), value, on=classes, exclude=Point)


def some_ids(rng, most):
    return [rng.randrange(12) for _ in range(rng.randint(0, most))]


def replaced(ids, index, new):
    written = {at % len(ids): n for at, n in zip(index, new, strict=True)}
    return [written.get(at, n) for at, n in enumerate(ids)]


def check_chain(rng, batch_of, make):
    def of(ids):
        return batch_of(ids) if ids else tr.take(batch_of([0]), [])

    ids = some_ids(rng, LARGEST)
    batch = of(ids)
    for _ in range(8):
        step = rng.choice(["take", "mask", "put", "put one", "split", "concat", "pack", "pickle"])
        size = len(ids)
        index = [rng.randrange(-size, size) for _ in range(rng.randint(0, LARGEST) if size else 0)]
        new = [ids[at] % 3 + 3 * rng.randrange(4) for at in index]
        if step == "take":
            batch, ids = tr.take(batch, index), [ids[at] for at in index]
        elif step == "mask":
            mask = torch.tensor([rng.random() < 0.7 for _ in ids], dtype=torch.bool)
            batch, ids = tr.take(batch, mask), [n for n, on in zip(ids, mask, strict=True) if on]
        elif step == "put":
            tr.put(batch, index, of(new))
            ids = replaced(ids, index, new)
        elif step == "put one":
            for at, n in zip(index, new, strict=True):
                tr.put(batch, at, make(n))
            ids = replaced(ids, index, new)
        elif step == "split":
            cut = rng.randint(0, size)
            parts = tr.split(batch, [cut, size - cut])
            part, ids = rng.choice([*zip(parts, (ids[:cut], ids[cut:]), strict=True)])
            batch = tr.transfer(part, copy=True)  # A later put must not write into a view.
        elif step == "concat":
            more = some_ids(rng, LARGEST - size)
            batch, ids = tr.concat([batch, of(more)]), ids + more
        else:
            batch = tr.pack(batch).unpack() if step == "pack" else pickle.loads(pickle.dumps(batch))
        assert tr.batch_size(batch) == len(ids)
        assert same(as_lists(tr.uncollate(batch)), as_lists([make(n) for n in ids]))


@pytest.mark.parametrize("seed", range(200))
def test_a_chain_on_a_collated_batch(seed):
    rng = random.Random(seed)
    make = draw_sample_maker(rng)
    keep = {"listed": Keep.LIST} if "listed" in repr(tr.flatten(make(1))[1]) else None
    check_chain(rng, lambda ids: tr.collate(map(make, ids), keep=keep), make)


def verdict(batch):
    try:
        return tr.batch_size(batch)
    except StructureError as error:
        return "without rows" if "size is unknown" in str(error) else "refused"


@pytest.mark.parametrize("seed", range(300))
def test_a_batch_has_one_verdict_at_every_size_and_it_is_never_wrong(seed):
    rng = random.Random(seed)
    batch_of, make = draw_makers(rng)
    verdicts = [verdict(batch_of(list(range(size)))) for size in range(1, LARGEST + 1)]
    if isinstance(verdicts[0], str):
        assert len(set(verdicts)) == 1
    else:
        assert verdicts == list(range(1, LARGEST + 1))
        check_chain(rng, batch_of, make)
